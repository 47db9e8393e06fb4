"""The paged KV cache on the device, and the launches of the attention kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import triton
from torch import Tensor

from shardmesh_models.sharding import BLOCK_TOKENS, Heads, blocks_for
from shardmesh_models.specs.attention import Attention
from shardmesh_worker.backends.cuda.gpu import GpuProperties
from shardmesh_worker.backends.cuda.kernels import attention as kernels
from shardmesh_worker.backends.cuda.kernels import rope as rope_kernels
from shardmesh_worker.backends.cuda.kernels.launching import launch
from shardmesh_worker.backends.cuda.tiles import Tile, lay_out
from shardmesh_worker.backends.interface import Span, SpanColumns, cache_dtype, rope_positions_of
from shardmesh_worker.backends.staging import GRAPH_PROMPTS, Staging, StepLimits

PROGRAMS_PER_MULTIPROCESSOR = 4
_SMALLEST_DOT = 16  # tl.dot takes no shorter side
_MOST_ROTATED_HEADS, _MOST_ROTATED_VALUES = 16, 4096  # by one program
_PARTS_PER_MERGE = 16
_FIELDS = len(Tile._fields)


class Tiling(NamedTuple):
    """Launch settings of `attend`, by the names that it and Triton give them."""

    ROWS: int
    KEYS: int
    num_warps: int
    num_stages: int


def padded(size: int) -> int:
    """As a side of a matmul."""
    return max(_SMALLEST_DOT, int(triton.next_power_of_2(size)))


def stored_dtype(activations: torch.dtype, value_bytes: int) -> torch.dtype:
    """FP8 is held as bytes, since Triton refuses that type before sm_89."""
    return torch.uint8 if value_bytes == 1 else cache_dtype(activations)


def _tilings(gpu: GpuProperties, heads: Heads, packed: int) -> tuple[Tiling, Tiling]:
    """For decoding and for prefill. Each stage holds a tile of keys and one of values."""
    group_rows, size = padded(packed), heads.size
    if gpu.is_turing:  # which cannot load ahead
        # It multiplies without tensor cores, which takes the registers of more warps.
        side = 32 if size <= 128 else 16
        return Tiling(group_rows, side, 8, 1), Tiling(side, side, 8, 1)
    if size > 256:
        keys = 32 if gpu.has_large_shared_memory else 16
        return Tiling(group_rows, keys, 8, 2), Tiling(32, keys, 8, 2)
    # FP8 is widened in registers, which have room for fewer keys.
    keys = (32 if size <= 128 else 16) * heads.value_bytes
    return Tiling(group_rows, keys, 4, 2), Tiling(64, keys, 4, 2)


class PagedStep:
    """A step's tiles and block tables on the device, and the launches that read them."""

    def __init__(
        self,
        heads: Heads,
        layers: Sequence[Attention],
        cache: Tensor,
        limits: StepLimits,
        gpu: GpuProperties,
        packed: int,
        tilings: tuple[Tiling, Tiling],
    ) -> None:
        """`cache` is [layer, block, head, token, dimension]. A token has `packed` tile rows."""
        queries, device = len(heads.queries), cache.device
        self._heads = heads
        self._caches = cache.unbind()
        self._layers = layers
        # One more frequency, because a tensor without values has no address.
        ropes = {
            rope: (
                torch.tensor([*rope.frequencies, 0.0], device=device),
                torch.tensor(rope.axes, device=device) if rope.axes else None,
            )
            for rope, *_ in {*layers}
        }
        self._ropes = [ropes[one.rope] for one in layers]
        self._packed = packed
        self._decode_tiling, self._prefill_tiling = tilings
        programs = PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors
        self._spare_tiles = math.ceil(programs / len(heads.kvs))

        self._limits = limits
        most_parts = limits.spans + self._spare_tiles
        most_tiles = limits.spans + limits.tokens * packed // self._prefill_tiling.ROWS
        self._partials = torch.empty((most_parts, queries, heads.size), device=device)
        self._maxima = torch.empty((most_parts, queries), device=device)
        self._totals = torch.empty_like(self._maxima)
        self._inputs = Staging(
            device,
            positions=(torch.int32, (limits.tokens,)),
            rope_positions=(torch.int32, (limits.tokens, 3)),
            slots=(torch.int32, (limits.tokens,)),
            row_tables=(torch.int32, (limits.tokens,)),
            first_parts=(torch.int32, (limits.spans + 1,)),
            decode_tiles=(torch.int32, (most_parts, _FIELDS)),
            prefill_tiles=(torch.int32, (most_tiles, _FIELDS)),
            tables=(torch.int32, (limits.spans * blocks_for(limits.length),)),
        )

    def begin_step(self, spans: Sequence[Span]) -> None:
        spans, height, limits = SpanColumns.of(spans), self._prefill_tiling.ROWS, self._limits
        layout = lay_out(spans, self._spare_tiles, self._packed, height)
        tokens, decodes = len(layout.positions), len(layout.first_parts) - 1
        self._decodes, self._prefill_tiles = decodes, len(layout.prefill_tiles)
        if limits.fits_graph(tokens, len(spans) - decodes):
            # Which graph runs is not known here, so there are tiles for either kind.
            most = min(tokens, limits.spans)
            tiles = min(most, GRAPH_PROMPTS) + tokens * self._packed // height
            layout = layout.with_idle_tiles(most, self._spare_tiles, tiles)
            if decodes < tokens:
                self._decodes, self._prefill_tiles = most, tiles
        has_images = {*map(type, spans.ropes)} != {type(None)}
        by_axis = rope_positions_of(spans) if has_images else layout.positions[None]
        self._inputs.send(rope_positions=by_axis.T, **layout._asdict())

    def shift(self, by: Tensor) -> None:
        """Move each token of a step that only decodes so many positions on, on the device."""
        names = "positions", "rope_positions", "slots", "row_tables"
        positions, rope_positions, slots, row_tables = (
            self._inputs[one][: len(by)] for one in names
        )
        positions += by
        rope_positions += by[:, None]
        blocks = self._inputs["tables"][row_tables + positions // BLOCK_TOKENS]
        slots.copy_(blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS)
        tiles = Tile(*self._inputs["decode_tiles"][: len(by) + self._spare_tiles].T)
        cast(Tensor, tiles.start).add_(by[tiles.first_token])

    def _rotate(
        self,
        layer: int,
        rows: Tensor,
        cache: Tensor,
        *,
        queries: int = 0,
        keys: int = 0,
        values: int = 0,
        first: int = 0,
    ) -> None:
        """A row has so many heads of each kind. Rope starts at their dimension `first`."""
        rope, count = self._layers[layer].rope, queries + keys + values
        size = rows.shape[1] // count
        heads = min(_MOST_ROTATED_HEADS, _MOST_ROTATED_VALUES // padded(size))
        heads = min(heads, triton.next_power_of_2(count))
        launch(rope_kernels.rotate_and_cache, len(rows), math.ceil(count / heads))(
            *(rows, self._inputs["rope_positions"], self._inputs["slots"]),
            *(*self._ropes[layer], cache),
            FIRST=first,
            PAIRS=len(rope.frequencies),
            AMPLITUDE=rope.amplitude,
            LARGEST=torch.finfo(cache_dtype(rows.dtype)).max,
            QUERIES=queries,
            KEYS=keys,
            VALUES=values,
            SIZE=size,
            PADDED=padded(size),
            HEADS=heads,
        )

    def _attend(
        self,
        layer: int,
        rows: Tensor,
        *,
        ropes: Tensor | None = None,
        sinks: Tensor | None = None,
        selection: Tensor | None = None,
    ) -> Tensor:
        """`rows` begin with the queries."""
        _, scale, window, cap, is_causal = self._layers[layer]
        heads, inputs = self._heads, self._inputs
        parts = self._partials, self._maxima, self._totals
        queries, kvs = len(heads.queries), len(heads.kvs)
        rope_size = 0 if ropes is None else ropes.shape[1] // queries
        shared = {"QUERIES": queries, "SIZE": heads.size, "PADDED": padded(heads.size)}
        exponent_scale = math.log2(math.e) * (cap or scale)

        out = rows.new_empty((len(rows), queries * heads.size))

        def attend(tiles: str, count: int, tiling: Tiling, pieces: int = 1) -> None:
            launch(kernels.attend, count * kvs, pieces)(
                *(rows, ropes, sinks, selection, self._caches[layer], inputs[tiles]),
                *(inputs["tables"], out, *parts, rows.shape[1]),
                SCALE=exponent_scale,
                CAP=cap / scale,
                WINDOW=window,
                CAUSAL=is_causal,
                CHOSEN=0 if selection is None else selection.shape[1],
                GROUP=heads.group_size,
                GROUP_OFFSET=heads.queries.start % heads.group_size,
                PACKED=self._packed,
                KVS=kvs,
                ROPE=rope_size,
                PADDED_ROPE=padded(rope_size),
                DECODES=tiles == "decode_tiles",
                **shared,
                **tiling._asdict(),
            )

        if self._prefill_tiles:  # tokens with selections of their own cannot share a matmul
            tiling = self._prefill_tiling if selection is None else self._decode_tiling
            pieces = self._prefill_tiling.ROWS // tiling.ROWS
            attend("prefill_tiles", self._prefill_tiles, tiling, pieces)
        if self._decodes:
            attend("decode_tiles", self._decodes + self._spare_tiles, self._decode_tiling)
            launch(kernels.merge_parts, self._decodes, queries)(
                *(*parts, inputs["first_parts"], out),
                SCALE=exponent_scale,
                PARTS=_PARTS_PER_MERGE,
                num_warps=max(1, padded(heads.size) // 64),
                **shared,
            )
        return out


class PagedAttention(PagedStep):
    def __init__(
        self,
        heads: Heads,
        layers: Sequence[Attention],
        cache: Tensor,
        limits: StepLimits,
        gpu: GpuProperties,
    ) -> None:
        """`cache` has the key heads and then the value heads."""
        packed = min(heads.group_size, len(heads.queries))
        tilings = _tilings(gpu, heads, packed)
        super().__init__(heads, layers, cache, limits, gpu, packed, tilings)

    def positions(self, tokens: int) -> Tensor:
        return self._inputs["positions"][:tokens]

    def __call__(self, layer: int, qkv: Tensor, sinks: Tensor | None = None, /) -> Tensor:
        queries = len(self._heads.queries)
        kvs = (qkv.shape[1] // self._heads.size - queries) // 2
        self._rotate(layer, qkv, self._caches[layer], queries=queries, keys=kvs, values=kvs)
        return self._attend(layer, qkv, sinks=sinks)
