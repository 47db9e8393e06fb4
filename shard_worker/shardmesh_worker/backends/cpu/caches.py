"""The layers that keep something of earlier tokens: keys and values, latents, or a state."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardmesh_models.sharding import BLOCK_TOKENS, Heads, LatentHeads, StateHeads
from shardmesh_models.specs.attention import Attention
from shardmesh_worker import _kernels
from shardmesh_worker.backends.cpu.pages import HUGE_PAGE_BYTES, untouched
from shardmesh_worker.backends.interface import (
    Floats,
    Ids,
    Recurrence,
    Span,
    StateSpan,
    positions_of,
    rope_positions_of,
)

Blocks = list[NDArray[np.uint16]]  # for each layer, a row for each block
Selection = NDArray[np.int32]  # [row, chosen] positions, in order. A short context has fewer.


class _PagedStep:
    def __init__(self, kernels: _kernels.Kernels, layers: Sequence[Attention]) -> None:
        self._kernels = kernels
        self._kinds = list(dict.fromkeys(layers))
        self._kind_of_layer = list(map(self._kinds.index, layers))

    def begin_step(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        chunks, has_rope = [span[:3] for span in spans], any(s.rope is not None for s in spans)
        positions = rope_positions_of(spans).tolist() if has_rope else []
        self._steps = [_kernels.StepLayout(chunks, positions, *one) for one in self._kinds]

    def positions(self, tokens: int) -> Ids:
        return positions_of(self._spans)

    def _step(self, layer: int) -> _kernels.StepLayout:
        return self._steps[self._kind_of_layer[layer]]


class CpuAttention(_PagedStep):
    def __init__(
        self,
        kernels: _kernels.Kernels,
        heads: Heads,
        layers: Sequence[Attention],
        memory: Blocks,
        may_use_int16: bool,
    ) -> None:
        super().__init__(kernels, layers)
        cache_type = _kernels.CacheType.float16
        if heads.value_bytes == 1:
            cache_type = _kernels.CacheType.fp8
        elif may_use_int16 and heads.size % _kernels.INT16_HEAD_UNIT == 0:
            cache_type = _kernels.CacheType.int16
        group_offset = heads.queries.start % heads.group_size
        self._heads = _kernels.Heads(
            len(heads.queries), heads.size, heads.group_size, group_offset, cache_type
        )
        self._caches = memory

    def __call__(self, layer: int, qkv: Floats, sinks: Floats | None = None, /) -> Floats:
        return self._kernels.attend(self._heads, self._step(layer), qkv, sinks, self._caches[layer])


class CpuLatentAttention(_PagedStep):
    def __init__(
        self,
        kernels: _kernels.Kernels,
        heads: LatentHeads,
        layers: Sequence[Attention],
        blocks: int,
    ) -> None:
        super().__init__(kernels, layers)
        self._heads = _kernels.LatentHeads(
            len(heads.queries), heads.latent_size, heads.rope_size, heads.value_bytes
        )
        self._indexer = heads.indexer
        key_bytes = 2 * BLOCK_TOKENS * heads.indexer.size if heads.indexer else 0
        self._latents = untouched_blocks(len(layers), blocks, heads.block_bytes - key_bytes)
        self._keys = untouched_blocks(len(layers) if key_bytes else 0, blocks, key_bytes)

    def select(self, layer: int, queries: Floats, keys: Floats, weights: Floats, /) -> Selection:
        assert self._indexer
        selection = np.empty((len(queries), self._indexer.chosen), np.int32)
        step, cache = self._step(layer), self._keys[layer]
        self._kernels.select_tokens(step, queries, keys, weights, cache, selection)
        return selection

    def __call__(
        self,
        layer: int,
        queries: Floats,
        ropes: Floats,
        latents: Floats,
        selection: Selection | None,
        /,
    ) -> Floats:
        step, cache = self._step(layer), self._latents[layer]
        return self._kernels.attend_latents(
            self._heads, step, queries, ropes, latents, selection, cache
        )


class CpuState:
    def __init__(
        self, kernels: _kernels.Kernels, heads: StateHeads, layers: int, slots: int
    ) -> None:
        self._kernels = kernels
        self._heads = _kernels.StateHeads(
            heads.groups,
            heads.group_size,
            heads.key_size,
            heads.value_size,
            heads.conv_size,
            heads.is_delta,
        )
        slot_bytes = 4 * layers * self._heads.state_floats
        # A slot is written as a whole, so large ones waste little in huge pages.
        size = slots * slot_bytes
        memory = untouched(size, small_pages=0 if slot_bytes >= HUGE_PAGE_BYTES else size)
        self._states = np.frombuffer(memory, np.float32).reshape(slots, layers, -1)

    def begin_step(self, spans: Sequence[StateSpan]) -> None:
        self._step = _kernels.StateLayout(spans)

    def copy(self, source: int, target: int) -> None:
        if not all(0 <= slot < len(self._states) for slot in (source, target)):
            raise ValueError("the states have no such slot")
        self._states[target] = self._states[source]

    def __call__(self, layer: int, weights: Recurrence, qkv: Floats, rates: Floats, /) -> Floats:
        return self._kernels.recur(
            self._heads, self._step, weights, qkv, rates, self._states, layer
        )


def untouched_blocks(layers: int, blocks: int, block_bytes: int) -> Blocks:
    return [
        np.frombuffer(untouched(blocks * block_bytes), np.uint16).reshape(blocks, -1)
        for _ in range(layers)
    ]
