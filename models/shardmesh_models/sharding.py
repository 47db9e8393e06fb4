"""Which part of a model each rank of a group holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from shardmesh_models.errors import ModelError

if TYPE_CHECKING:  # specs split themselves with this module
    from shardmesh_models.specs.architecture import Architecture
    from shardmesh_models.specs.attention import CachedLayer

BLOCK_TOKENS = 16
_OUTPUT_UNIT = 64  # the CPU kernels pad a matrix to a multiple of so many outputs


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def split(total: int, parts: int, index: int, unit: int = 1) -> range:
    """Consecutive shares, the larger ones first. They are whole units, if there are enough."""
    if total // unit < parts:
        unit = 1
    share, extra = divmod(-(-total // unit), parts)
    first, end = (unit * (i * share + min(i, extra)) for i in (index, index + 1))
    return range(first, min(end, total))


def apportion(count: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers from 1 that add up to `count`, with the largest for its share least."""
    total = sum(shares)
    counts = [max(1, int((count - len(shares)) * share / total)) for share in shares]
    for _ in range(count - sum(counts)):
        counts[min(range(len(shares)), key=lambda i: (counts[i] + 1) / shares[i])] += 1
    return counts


def split_by(total: int, shares: Sequence[float], index: int, unit: int = 1) -> range:
    """As `split`, but in proportion to the shares."""
    if total < len(shares):
        return split(total, len(shares), index)
    if total // unit < len(shares):
        unit = 1
    counts = apportion(-(-total // unit), shares)
    first = unit * sum(counts[:index])
    return range(first, min(first + unit * counts[index], total))


def check_shard_count(model: "Architecture", shards: int) -> None:
    if shards > (most := model.most_shards):
        heads = "query" if not Shard(model, 0, 1).recurrent_layers else "query or recurrent key"
        raise ModelError(
            f"bad-layout: this model has {most} {heads} heads, too few for {shards} "
            f"shards. Use a --tensor-parallel-size from 1 to {most}."
        )


@dataclass(frozen=True)
class Heads:
    """A rank's query heads. It also holds every KV head that they read, so ranks may share one."""

    queries: range
    group_size: int
    size: int
    value_bytes: int = 2  # in the cache. With one byte, values are FP8 (E4M3).

    @property
    def kvs(self) -> range:
        return range(self.queries[0] // self.group_size, self.queries[-1] // self.group_size + 1)

    @property
    def block_bytes(self) -> int:
        """Of one layer's KV cache."""
        return 2 * len(self.kvs) * self.size * BLOCK_TOKENS * self.value_bytes

    def columns(self, heads: range) -> range:
        return range(heads.start * self.size, heads.stop * self.size)


class Indexer(NamedTuple):
    """It scores a token's whole context cheaply, and attention reads only the best tokens."""

    heads: int
    size: int
    chosen: int


@dataclass(frozen=True)
class LatentHeads:
    """A rank's heads of latent attention. A token has one latent, which is both key and value."""

    queries: range
    latent_size: int
    rope_size: int  # a further part of the key
    indexer: Indexer | None = None  # whose keys always take two bytes
    value_bytes: int = 2
    kvs = range(1)

    @property
    def block_bytes(self) -> int:
        index = 2 * self.indexer.size if self.indexer else 0
        return BLOCK_TOKENS * ((self.latent_size + self.rope_size) * self.value_bytes + index)


@dataclass(frozen=True)
class StateHeads:
    """A rank's heads of a recurrent layer. Each has a state of [key size, value size]."""

    groups: int  # each has one query and one key
    group_size: int
    key_size: int
    value_size: int
    conv_size: int  # the tokens that its convolution sees
    is_delta: bool  # the gated delta rule; otherwise Mamba2's

    @property
    def heads(self) -> int:
        return self.groups * self.group_size

    @property
    def group_width(self) -> int:
        return self.group_size * self.value_size

    @property
    def width(self) -> int:
        return self.groups * self.group_width

    @property
    def channels(self) -> int:
        """Its queries, keys and values, which all go through the convolution."""
        return 2 * self.groups * self.key_size + self.width

    @property
    def state_bytes(self) -> int:
        """A sequence's: the heads' states, and the convolution's last inputs, in float32."""
        return 4 * (self.width * self.key_size + (self.conv_size - 1) * self.channels)


@dataclass(frozen=True)
class Shard:
    """`rank` and `size` count within a pipeline stage. Without one, it has a part of all layers."""

    model: "Architecture"
    rank: int
    size: int
    stage: range | None = None
    shares: tuple[int, ...] = ()  # of each rank of the stage, unless they are equal

    @classmethod
    def of_group(
        cls, model: "Architecture", rank: int, size: int, layers: range, shares: Sequence[int]
    ) -> "Shard":
        """`rank` and `shares` count over all stages."""
        own = tuple(shares[rank - rank % size :][:size])
        return cls(model, rank % size, size, layers, own if len({*own}) > 1 else ())

    @property
    def layers(self) -> range:
        return self.stage or range(len(self.model.layers))

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.model.layers)

    @property
    def mtp_layers(self) -> range:
        count, mtp = len(self.model.layers), self.model.mtp
        return range(count, count + (len(mtp.layers) if mtp and self.is_last else 0))

    @property
    def loaded_layers(self) -> range:
        return range(self.layers.start, self.layers.stop + len(self.mtp_layers))

    @property
    def cached_layers(self) -> "list[CachedLayer]":
        return list(self.caches(self.layers).values())

    def caches(self, layers: range) -> "dict[int, CachedLayer]":
        """An encoder's layers share one, since none reads its keys and values a second time."""
        own = layers[:1] if self.model.family.is_encoder else layers
        mixers = ((i, self.model.block(i).mixer) for i in own)
        return {i: cache for i, mixer in mixers if mixer and (cache := mixer.cache(self))}

    @property
    def recurrent_layers(self) -> dict[int, StateHeads]:
        mixers = ((i, self.model.layers[i].mixer) for i in self.layers)
        return {i: one.state(self) for i, one in mixers if one and hasattr(one, "state")}

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state."""
        return sum(heads.state_bytes for heads in self.recurrent_layers.values())

    @property
    def sees_images(self) -> bool:
        if not (vision := self.model.vision):
            return False
        return len(self.cached_layers) < len(self.layers) if vision.is_attended else self.is_first

    @property
    def heads(self) -> Heads | LatentHeads:
        """Those of the model's first layer with attention."""
        return next(iter(self.caches(range(len(self.model.layers))).values())).heads

    @property
    def gathers(self) -> bool:
        """Its layers give whole results, where otherwise the ranks' results must be summed."""
        return self.model.splits_only_outputs and self.size > 1

    @property
    def whole_stage(self) -> "list[Shard]":
        return [replace(self, rank=rank) for rank in range(self.size)]

    def part(self, total: int, unit: int = 1) -> range:
        if self.shares:
            return split_by(total, self.shares, self.rank, unit)
        return split(total, self.size, self.rank, unit)

    def outputs(self, total: int) -> range:
        return self.part(total, _OUTPUT_UNIT)

    def mlp(self, width: int) -> range:
        if self.gathers:
            return self.outputs(width)
        return self.part(width, self.model.weight_format.input_unit)
