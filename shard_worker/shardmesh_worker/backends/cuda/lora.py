"""LoRA on a GPU. Its launches depend only on the number of rows, so that graphs can hold them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_models.specs.ffns import Activation, MoeSpec
from shardmesh_models.specs.lora import RANK_UNIT
from shardmesh_worker.backends.cuda.gpu import GpuProperties
from shardmesh_worker.backends.cuda.kernels import lora as kernels
from shardmesh_worker.backends.cuda.kernels.launching import launch
from shardmesh_worker.backends.cuda.kernels.lora import TILE_ROWS
from shardmesh_worker.backends.cuda.linear import activation_of, with_aligned_outputs
from shardmesh_worker.backends.cuda.matmul import Gate
from shardmesh_worker.backends.cuda.moe import Moe
from shardmesh_worker.backends.cuda.operations import Operation, Operations
from shardmesh_worker.backends.interface import (
    Backend,
    LoadFactors,
    LoraShape,
    Mlp,
    MoeShapes,
    Router,
)
from shardmesh_worker.backends.reference_lora import (
    AdaptedLinear,
    HeldFactors,
    ReferenceLoras,
    Routing,
)
from shardmesh_worker.backends.staging import Staging
from shardmesh_worker.weights.matrix import Weights, stacked

_INPUT_BLOCK, _OUTPUT_BLOCK = 256, 128
_NARROW_INPUT_BLOCK = 32  # without tensor cores, a wide one spills registers
_MOST_PARTS = 16  # of the inputs, which a few rows need to keep the GPU busy
_SCANNED_ROWS = 1024  # at a time


class Variant(NamedTuple):
    """What Triton compiles the kernels for."""

    shape: LoraShape
    x_width: int
    y_width: int
    columns: tuple[int, ...]
    y_dtype: torch.dtype
    chosen: int = 0  # the matrices of a token, if it chooses some
    uses: int = 1  # of a row of x


class CudaLoras(ReferenceLoras):
    def __init__(
        self,
        backend: Backend[Tensor],
        limits: LoraLimits,
        dtype: torch.dtype,
        operations: Operations,
        gpu: GpuProperties,
        most_rows: int,
    ) -> None:
        super().__init__(backend, limits, dtype)
        self._operations, self._gpu = operations, gpu
        tiles = torch.int32, (self._most_tiles(most_rows), 1 + TILE_ROWS)
        slots = torch.int32, (most_rows,)
        self._inputs = Staging(
            backend.device, all=tiles, wanted=tiles, all_slots=slots, wanted_slots=slots
        )
        self._wanted_rows = 0
        self.variants: dict[Variant, None] = {}  # those that have been called

    def begin_step(self, slots: NDArray[np.int64], wanted: Sequence[int] | None) -> None:
        super().begin_step(slots, wanted)
        self._wanted_rows = len(wanted) if wanted and len(wanted) < len(slots) else 0
        some = self._slots[self._wanted_rows] if self._wanted_rows else slots[:0]
        tiles = self._tiles(some) if self._wanted_rows else ()
        self._inputs.send(all=self._tiles(slots), wanted=tiles, all_slots=slots, wanted_slots=some)

    def gated_linear(
        self, gate: Weights, up: Weights | None, activation: Activation, shape: LoraShape
    ) -> AdaptedLinear:
        weights = stacked([with_aligned_outputs(one) for one in (gate, up) if one])
        activate = activation_of(self._operations, Gate(activation, up is not None))
        return self._adapted(self._backend.linear(weights), shape, activate, is_gated=True)

    def moe(
        self, spec: MoeSpec, router: Router, mine: range, experts: Iterable[Mlp], shapes: MoeShapes
    ) -> tuple[Callable[[Tensor, Tensor], Tensor], Sequence[LoadFactors]]:
        logits, gate_ups, downs = map(self.hold, shapes, (1, len(mine), len(mine)))
        place = self._operations, self._gpu, self._backend.device, self._dtype
        moe = Moe(*place, spec, router, mine, experts, (self, logits, gate_ups, downs))
        pairs = zip(gate_ups.loaders, downs.loaders, strict=True)
        return moe, [*logits.loaders, *(one for pair in pairs for one in pair)]

    def route(self, chosen: Tensor, count: int) -> Routing:
        if Operation.LORA in self._operations.replaced:
            return super().route(chosen, count)
        (tokens, each), rows = chosen.shape, chosen.numel()
        tiles = chosen.new_full((1 + self._most_tiles(rows, count), 1 + TILE_ROWS), -1)
        slots = self._inputs["wanted_slots" if tokens == self._wanted_rows else "all_slots"]
        launch(kernels.tile_rows, count, self._limits.slots)(
            chosen, slots, rows, tiles, each, _SCANNED_ROWS
        )
        return Routing(chosen, tiles[1:])

    def add(
        self,
        held: HeldFactors,
        x: Tensor,
        y: Tensor,
        columns: Sequence[int],
        routing: Routing | None = None,
    ) -> None:
        x, rows, uses = x.to(held.a.dtype), len(y), len(y) // len(x)
        # A single row may have any stride.
        x_stride, y_stride = (max(one.stride(0), one.shape[1]) for one in (x, y))
        chosen = routing.chosen.shape[1] if routing else 0
        variant = Variant(held.shape, x_stride, y_stride, tuple(columns), y.dtype, chosen, uses)
        self.variants[variant] = None
        if Operation.LORA in self._operations.replaced:
            super().add(held, x, y, columns, routing)
            return
        _, modules, rank, inputs = held.a.shape
        name = "wanted" if rows == self._wanted_rows else "all"
        tiles = routing.tiles if routing else self._inputs[name]
        count, lines = self._most_tiles(rows, held.count), modules * rank // RANK_UNIT
        programs = max(math.ceil(rows / TILE_ROWS), min(rows, held.count)) * modules
        is_narrow = self._gpu.is_turing or self._dtype == torch.float32
        block = _NARROW_INPUT_BLOCK if is_narrow else _INPUT_BLOCK
        parts = math.ceil(min(inputs / block, self._gpu.multiprocessors / programs))
        parts = min(parts, _MOST_PARTS)
        shrunk = torch.empty((rows, parts, modules * rank), device=x.device)
        launch(kernels.shrink, count, lines, parts)(
            *(x, held.a, held.ranks, tiles, shrunk),
            *(x_stride, inputs, modules, rank, block, uses, bool(routing)),
        )
        blocks = sum(math.ceil(width / _OUTPUT_BLOCK) for width in held.shape.outputs)
        launch(kernels.expand, count, blocks)(
            *(shrunk, held.b, held.ranks, held.scales, tiles, y, parts, y_stride, held.shrinkage),
            *(held.shape.outputs, tuple(columns), rank, _OUTPUT_BLOCK, _MOST_PARTS, bool(routing)),
        )

    def _most_tiles(self, rows: int, matrices: int = 1) -> int:
        """Each adapter may leave one that is not full, for each matrix."""
        partial = min(rows, self._limits.slots * matrices)
        return partial + (rows - partial) // TILE_ROWS

    def _tiles(self, slots: NDArray[np.int64]) -> NDArray[np.int32]:
        tiles = np.full((self._most_tiles(len(slots)), 1 + TILE_ROWS), -1, np.int32)
        tiles[:, 0] = 0
        counts = np.bincount(slots)
        rows, counts[0] = slots.argsort(kind="stable")[counts[0] :], 0
        room = -(-counts // TILE_ROWS) * TILE_ROWS
        gaps = (room - counts).cumsum() - (room - counts)  # the unused places before each slot's
        tile, place = np.divmod(np.arange(len(rows)) + gaps[slots[rows]], TILE_ROWS)
        tiles[tile, 0], tiles[tile, 1 + place] = slots[rows], rows
        return tiles
