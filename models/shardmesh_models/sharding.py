"""Which part of a model each rank of a group holds."""

from dataclasses import dataclass

from shardmesh_models.architecture import Architecture
from shardmesh_models.errors import ModelError

BLOCK_TOKENS = 16
_KV_VALUE_BYTES = 2


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def split(total: int, parts: int, index: int) -> range:
    """Consecutive shares that differ by at most one. Earlier parts get the larger ones."""
    share, extra = divmod(total, parts)
    return range(index * share + min(index, extra), (index + 1) * share + min(index + 1, extra))


def check_shard_count(model: Architecture, shards: int) -> None:
    if shards > model.query_heads:
        raise ModelError(
            f"bad-layout: this model has {model.query_heads} query heads, too few for {shards} "
            f"shards. Use a --tensor-parallel-size from 1 to {model.query_heads}."
        )


@dataclass(frozen=True)
class Heads:
    """A rank's query heads. It also holds every KV head that they read, so ranks may share one."""

    queries: range
    group_size: int
    size: int

    @property
    def kvs(self) -> range:
        return range(self.queries[0] // self.group_size, self.queries[-1] // self.group_size + 1)

    def columns(self, heads: range) -> range:
        return range(heads.start * self.size, heads.stop * self.size)


@dataclass(frozen=True)
class Shard:
    model: Architecture
    rank: int
    size: int

    @property
    def heads(self) -> Heads:
        model = self.model
        queries = split(model.query_heads, self.size, self.rank)
        return Heads(queries, model.query_heads // model.kv_heads, model.head_size)

    @property
    def mlp(self) -> range:
        return split(self.model.mlp_size, self.size, self.rank)

    @property
    def vocabulary(self) -> range:
        return split(self.model.vocab_size, self.size, self.rank)

    @property
    def kv_block_bytes(self) -> int:
        values = self.model.layers * 2 * len(self.heads.kvs) * self.model.head_size
        return values * BLOCK_TOKENS * _KV_VALUE_BYTES
