"""LoRA on a GPU. Its launches depend only on the number of rows, so that graphs can hold them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_models.specs.ffns import Activation
from shardmesh_models.specs.lora import RANK_UNIT
from shardmesh_worker.backends.cuda.gpu import GpuProperties
from shardmesh_worker.backends.cuda.kernels import lora as kernels
from shardmesh_worker.backends.cuda.kernels.launching import launch
from shardmesh_worker.backends.cuda.kernels.lora import TILE_ROWS
from shardmesh_worker.backends.cuda.linear import activation_of, with_aligned_outputs
from shardmesh_worker.backends.cuda.matmul import Gate
from shardmesh_worker.backends.cuda.operations import Operation, Operations
from shardmesh_worker.backends.interface import Backend, LoraShape
from shardmesh_worker.backends.reference_lora import AdaptedLinear, HeldFactors, ReferenceLoras
from shardmesh_worker.backends.staging import Staging
from shardmesh_worker.weights.matrix import Weights, stacked

_INPUT_BLOCK, _OUTPUT_BLOCK = 256, 128
_NARROW_INPUT_BLOCK = 32  # without tensor cores, a wide one spills registers
_MOST_PARTS = 16  # of the inputs, which a few rows need to keep the GPU busy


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
        self._inputs = Staging(backend.device, all=tiles, wanted=tiles)
        self._wanted_rows = 0
        # Each layer that has been called, with the widths of x and y and y's columns.
        self.variants: dict[tuple[LoraShape, int, int, tuple[int, ...]], None] = {}

    def begin_step(self, slots: NDArray[np.int64], wanted: Sequence[int] | None) -> None:
        super().begin_step(slots, wanted)
        self._wanted_rows = len(wanted) if wanted and len(wanted) < len(slots) else 0
        some = self._tiles(self._slots[self._wanted_rows]) if self._wanted_rows else ()
        self._inputs.send(all=self._tiles(slots), wanted=some)

    def gated_linear(
        self, gate: Weights, up: Weights | None, activation: Activation, shape: LoraShape
    ) -> AdaptedLinear:
        weights = stacked([with_aligned_outputs(one) for one in (gate, up) if one])
        activate = activation_of(self._operations, Gate(activation, up is not None))
        return self._adapted(self._backend.linear(weights), shape, activate, is_gated=True)

    def add(self, held: HeldFactors, x: Tensor, y: Tensor, columns: Sequence[int]) -> None:
        x = x.to(held.a.dtype)
        # A single row may have any stride.
        x_stride, y_stride = (max(one.stride(0), one.shape[1]) for one in (x, y))
        self.variants[held.shape, x_stride, y_stride, tuple(columns)] = None
        if Operation.LORA in self._operations.replaced:
            super().add(held, x, y, columns)
            return
        _, modules, rank, inputs = held.a.shape
        tiles = self._inputs["wanted" if len(x) == self._wanted_rows else "all"]
        count, lines = self._most_tiles(len(x)), modules * rank // RANK_UNIT
        programs = math.ceil(len(x) / TILE_ROWS) * modules
        is_narrow = self._gpu.is_turing or self._dtype == torch.float32
        block = _NARROW_INPUT_BLOCK if is_narrow else _INPUT_BLOCK
        parts = math.ceil(min(inputs / block, self._gpu.multiprocessors / programs))
        parts = min(parts, _MOST_PARTS)
        shrunk = torch.empty((len(x), parts, modules * rank), device=x.device)
        launch(kernels.shrink, count, lines, parts)(
            *(x, held.a, held.ranks, tiles, shrunk),
            *(x_stride, inputs, modules, rank, block),
        )
        blocks = sum(math.ceil(width / _OUTPUT_BLOCK) for width in held.shape.outputs)
        launch(kernels.expand, count, blocks)(
            *(shrunk, held.b, held.ranks, held.scales, tiles, y, parts, y_stride),
            *(held.shrinkage, held.shape.outputs, tuple(columns), rank, _OUTPUT_BLOCK, _MOST_PARTS),
        )

    def _most_tiles(self, rows: int) -> int:
        """Each adapter may leave one that is not full."""
        adapters = min(rows, self._limits.slots)
        return adapters + (rows - adapters) // TILE_ROWS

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
