"""What each rank will hold, worked out before anything is loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from shardmesh_common.wording import size
from shardmesh_models import memory
from shardmesh_models.errors import ModelError
from shardmesh_models.kv_layout import KvLayout
from shardmesh_models.sharding import BLOCK_TOKENS, LatentHeads, Shard, blocks_for
from shardmesh_models.specs.architecture import Architecture
from shardmesh_models.specs.lora import adapter_bytes
from shardmesh_scheduler.settings import EngineSettings

_LENGTHS = (1024, 4096, 16384, 65536)
_HIGH_SHARE = 0.95
_MAX_STAGES = 16  # that a remedy would name


@dataclass(frozen=True)
class Device:
    kind: str
    total: int
    free: int
    ranks: int = 1  # whose weights all come out of `free`
    sharers: int = 1  # ranks of any group, among which a CPU's default KV cache is divided
    has_cpu_kernels: bool = True


@dataclass(frozen=True)
class RankPlan:
    shard: Shard
    device: Device
    budget: int  # the bytes that it may take
    weights: int
    working: int  # an estimate, on a GPU
    cache: int  # for KV blocks and recurrent states together
    block_bytes: int
    state_slots: int
    fits: bool

    @property
    def states(self) -> int:
        return self.state_slots * self.shard.state_bytes

    @property
    def kv_cache(self) -> int:
        return max(0, self.cache - self.states)

    @property
    def has_latents(self) -> bool:
        return isinstance(self.shard.heads, LatentHeads)

    @property
    def experts(self) -> range | None:
        """Those that it has whole, with expert parallelism."""
        moe = self.shard.model.experts
        return moe.experts(self.shard) if moe and moe.has_whole_experts(self.shard) else None

    def __str__(self) -> str:
        heads = self.shard.heads
        working = f", about {size(self.working)} to work in" if self.working else ""
        is_whole = self.shard.is_first and self.shard.is_last
        layers = "" if is_whole else f"layers {span(self.shard.layers)}, "
        kvs = "" if self.has_latents else f"KV heads {span(heads.kvs)}, "
        experts = f"experts {span(self.experts)}, " if self.experts else ""
        states = f", {size(self.states)} of recurrent state" if self.states else ""
        return (
            f"{layers}query heads {span(heads.queries)}, {kvs}{experts}"
            f"{size(self.weights)} of weights{working}{states}, "
            f"{size(self.kv_cache)} of {'latent' if self.has_latents else 'KV'} cache "
            f"({'taken as it is used' if self.device.kind == 'cpu' else 'reserved at start'})"
        )


@dataclass(frozen=True)
class MemoryPlan:
    model: Architecture
    settings: EngineSettings
    devices: Sequence[Device]  # one for each rank
    stored_dtype: str
    draft: Architecture | None = None
    is_lower_bound: bool = False  # leave out estimates, so that a refusal is never a guess

    @property
    def max_length(self) -> int:
        return self.settings.max_model_len or self.model.default_length

    @property
    def needed_tokens(self) -> int:
        """Without --max-model-len, the context shrinks to what fits."""
        return self.settings.max_model_len or BLOCK_TOKENS

    @cached_property
    def layout(self) -> KvLayout:
        return self.settings.kv_layout(self.model)

    @cached_property
    def ranks(self) -> list[RankPlan]:
        return list(self._each_rank())

    def _each_rank(self) -> Iterator[RankPlan]:
        stages = self.settings.stages_of(self.model)
        size = len(self.devices) // len(stages)
        has_kernels = all(one.kind == "cpu" and one.has_cpu_kernels for one in self.devices)
        uses_kernels = has_kernels and self.settings.backend in ("auto", "cpu")
        model = replace(self.model, splits_only_outputs=uses_kernels)
        shares = self.settings.rank_shares()
        shards = [
            Shard.of_group(model, stage * size + index, size, layers, shares)
            for stage, layers in enumerate(stages)
            for index in range(size)
        ]
        return map(self._rank, shards, self.devices)

    @property
    def fits(self) -> bool:
        return all(rank.fits for rank in self.ranks)

    @property
    def blocks(self) -> int:
        """All ranks use the smallest count."""
        return min(rank.kv_cache // rank.block_bytes for rank in self.ranks)

    @property
    def tokens(self) -> int:
        return self.layout.longest(self.blocks)

    @property
    def state_slots(self) -> int:
        """The smallest count among ranks with recurrent layers. 0 if none has any."""
        return min((rank.state_slots for rank in self.ranks if rank.state_slots), default=0)

    def requests(self) -> dict[int, int]:
        """How many requests of each length fit at once, up to the longest that is admitted."""
        blocks, longest = self.blocks, min(self.max_length, self.tokens)
        most = self.settings.sequences(self.devices[0].kind)
        most = min(most, self.state_slots or most)
        lengths = [n for n in _LENGTHS if n < longest] + ([longest] if longest else [])
        return {n: min(most, blocks // self.layout.blocks_needed(n)) for n in lengths}

    def capacity(self) -> str:
        fitting = ", ".join(f"{count} of {length}" for length, count in self.requests().items())
        return f"{self.tokens} tokens of KV cache. Requests at once: {fitting} tokens."

    def needs(self, rank: RankPlan) -> int:
        asked = (
            self.settings.kv_cache_bytes()
            or self._request_bytes(rank.block_bytes) + rank.shard.state_bytes
        )
        return rank.weights + rank.working + asked

    def shortfall(self, rank: RankPlan) -> tuple[str, str]:
        """Why it does not fit, to follow the rank's name, and what would."""
        asked = self.settings.kv_cache_bytes()
        request = self._request_bytes(rank.block_bytes) + rank.shard.state_bytes
        is_too_small = asked is not None and asked < request
        if is_too_small:
            message = (
                f"needs {size(request)} of KV cache for a request of {self.needed_tokens} tokens, "
                f"and --kv-cache-memory gives it {size(asked or 0)}."
            )
        else:
            cache = "--kv-cache-memory" if asked else f"a request of {self.needed_tokens} tokens"
            working = f", about {size(rank.working)} to work in" if rank.working else ""
            message = (
                f"needs {size(rank.weights)} for weights{working} and {size(asked or request)} "
                f"for {cache}, and may take {size(rank.budget)} of {size(rank.device.total)}."
            )
        options = ["raise --kv-cache-memory"] if is_too_small else []
        return message, _either([*options, *replace(self, is_lower_bound=False)._remedies(rank)])

    def _remedies(self, rank: RankPlan) -> list[str]:
        def fits(devices: Sequence[Device] = self.devices, **flags: Any) -> bool:
            plan = replace(self, settings=replace(self.settings, **flags), devices=devices)
            try:
                return all(one.fits for one in plan._each_rank())
            except ModelError:  # it cannot be cut into so many stages
                return False

        settings, found = self.settings, []
        if settings.kv_cache_memory and fits(kv_cache_memory=None):
            found.append("leave out --kv-cache-memory")
        if rank.device.kind == "cuda" and fits(gpu_memory_utilization=_HIGH_SHARE):
            found.append(f"use --gpu-memory-utilization {_HIGH_SHARE}")
        stages, hosts = (
            settings.pipeline_parallel_size,
            " on more hosts" * (rank.device.kind == "cpu"),
        )
        most = min(one.most_shards for one in (self.model, self.draft) if one)
        for shards in range(rank.shard.size + 1, most + 1):
            if fits([rank.device] * shards * stages, tensor_shares=None):
                found.append(f"use --tensor-parallel-size {shards}{hosts}")
                break
        wants_stages = (stages > 1 or not found) and not settings.speculation()
        for more in range(stages + 1, wants_stages * min(len(self.model.layers), _MAX_STAGES) + 1):
            devices = [rank.device] * rank.shard.size * more
            if fits(devices, pipeline_parallel_size=more, pipeline_layers=None, tensor_shares=None):
                found.append(f"use --pipeline-parallel-size {more}{hosts}")
                break
        if (tokens := self.tokens) and fits(max_model_len=tokens):
            found.append(f"use --max-model-len {tokens}")
        return found

    def _rank(self, shard: Shard, device: Device) -> RankPlan:
        settings, asked = self.settings, self.settings.kv_cache_bytes()
        dtype = self.stored_dtype if settings.dtype == "auto" else settings.dtype
        is_plain = settings.backend == "reference" or not device.has_cpu_kernels
        is_wide = dtype in ("float32", "float") or (device.kind == "cpu" and is_plain)
        value_bytes = 4 if is_wide else 2
        weights = memory.weight_bytes(shard, value_bytes)
        weights += adapter_bytes(shard, 2 if device.kind == "cpu" and not is_plain else value_bytes)
        if shard.sees_images and (vision := self.model.vision):
            weights += vision.encoder_values * (4 if device.kind == "cpu" else value_bytes)
        cached = [shard.cached_layers]
        if shard.mtp_layers:
            cached.append(list(shard.caches(shard.mtp_layers).values()))
        if self.draft:
            draft = Shard(self.draft, shard.rank, shard.size)
            weights += memory.weight_bytes(draft, value_bytes)
            cached.append(draft.cached_layers)
        block_bytes, state = sum(map(self.layout.block_bytes, cached)), shard.state_bytes
        needed, sequences = (
            self._request_bytes(block_bytes) + state,
            settings.sequences(device.kind),
        )
        if device.kind == "cpu":
            budget, working = device.free // device.ranks, 0
            left = device.free - weights * device.ranks
            default = memory.default_cpu_kv_bytes(left, device.sharers, needed)
        else:
            share = int(device.total * settings.gpu_memory_utilization)
            budget = device.free if asked else min(device.free, share)
            limits = settings.step_tokens(device.kind), sequences
            working = (
                0 if self.is_lower_bound else memory.gpu_working_bytes(shard, *limits, value_bytes)
            )
            left = default = budget - weights - working
        tokens = settings.most_kv_tokens(self.max_length, self.model)
        blocks = len(self.layout.tables) * blocks_for(tokens)
        most = memory.most_cache_bytes(blocks * block_bytes, state, sequences)
        cache = max(0, min(default, most)) if asked is None else asked
        slots = memory.state_slots(cache, state, sequences, needed - state)
        fits = needed <= cache <= left
        return RankPlan(shard, device, budget, weights, working, cache, block_bytes, slots, fits)

    def _request_bytes(self, block_bytes: int) -> int:
        return block_bytes * self.layout.blocks_needed(self.needed_tokens)


def draft_of(config: dict[str, Any], settings: EngineSettings) -> Architecture | None:
    return settings.applied_to(Architecture.from_config(config), is_draft=True) if config else None


def span(heads: range) -> str:
    return str(heads[0]) if len(heads) == 1 else f"{heads[0]}-{heads[-1]}"


def _either(options: list[str]) -> str:
    text = ", or ".join(options) or "use devices with more memory, or a smaller model"
    return f"{text[0].upper()}{text[1:]}."
