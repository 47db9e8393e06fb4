"""Launches the matmul kernels, with settings that were measured on an H100."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from shardmesh_models.specs.ffns import Activation
from shardmesh_worker.backends.cuda.gpu import GpuProperties
from shardmesh_worker.backends.cuda.kernels import matmul as kernels
from shardmesh_worker.backends.cuda.kernels import row_matmul
from shardmesh_worker.backends.cuda.kernels.codes import CHUNK_WORDS
from shardmesh_worker.backends.cuda.kernels.launching import IS_INTERPRETED, launch
from shardmesh_worker.backends.cuda.operations import LaunchSettings
from shardmesh_worker.backends.cuda.packed import PackedMatrices

# For a single row: the lines of a program and its most warps, by the slots in a word.
_ROW_SETTINGS = {1: (4, 8), 2: (4, 4), 4: (8, 2)}
_WARP_BYTES = 512  # that a warp reads of a line at once
# The slots are split until each multiprocessor has so many programs, by the rows of a tile.
_PROGRAMS = {16: 6, 32: 4, 64: 2, 128: 1}
_WIDENED_LINES, _WIDENED_DEPTH = 32, 128


class Gate(NamedTuple):
    """An activation after a matmul. With `has_up`, the gate's lines come first, then up's."""

    activation: Activation | None = None
    has_up: bool = False


class Tiling(NamedTuple):
    """Launch settings of `multiply`, by the names that it and Triton give them."""

    ROWS: int
    LINES: int
    DEPTH: int
    num_warps: int
    num_stages: int


def tilings_of(matrices: PackedMatrices, gpu: GpuProperties) -> list[Tiling]:
    """From few rows to many."""
    if gpu.is_turing or matrices.dtype == torch.float32:  # both sides must fit the registers
        return [Tiling(16, 32, 64, 4, 2), Tiling(64, 32, 32, 8, 2)]
    is_roomy = gpu.has_large_shared_memory
    depth, stages = (256, 3) if matrices.per_word == 4 and is_roomy else (128, 4)
    return [
        Tiling(16, 64, depth, 4, stages),
        Tiling(32, 64, 128, 4, 3 + is_roomy),
        Tiling(64, 64, 128, 4, 3),
        Tiling(128, 128, *((128, 8, 3) if matrices.is_quantized and is_roomy else (64, 8, 4))),
    ]


class Matmul:
    """Each method is one kernel. Rows are contiguous, and may be wider than the matrices."""

    def __init__(self, matrices: PackedMatrices, gate: Gate, gpu: GpuProperties) -> None:
        self.outputs = matrices.lines // (1 + gate.has_up)
        self.tilings = tilings_of(matrices, gpu)
        chunk = CHUNK_WORDS.value * matrices.per_word
        self.takes_single_rows = matrices.group % chunk == 0 or matrices.group == matrices.slots
        self._matrices, self._gpu = matrices, gpu
        self._weights = [matrices.parts.get(one) for one in ("bias", "weights", "scales", "zeros")]
        self._constants: dict[str, Any] = matrices.constants | {
            "OUTPUTS": self.outputs,
            "ACTIVATION": gate.activation,
            "HAS_UP": gate.has_up,
        }
        self._row_settings = functools.cache(functools.partial(_row_settings, matrices))
        if matrices.is_quantized:
            most = _PROGRAMS[16] * gpu.multiprocessors  # tiles that are split, even after tuning
            self._arrivals = torch.zeros(most, dtype=torch.int32, device=matrices.device)

    def by_rows(self, x: Tensor, tuned: LaunchSettings, chosen: Tensor | None = None) -> Tensor:
        """Each row reads the weights for itself. In a MoE, `chosen` has each row's matrix."""
        out = self._new_output(len(x) if chosen is None else chosen.numel())
        settings = self._row_settings(tuned)
        blocks = math.ceil(self._matrices.lines / settings["LINES"])
        launch(row_matmul.multiply_row, blocks, len(out))(
            *(x, chosen, out, *self._weights),
            INPUTS=x.shape[1],
            USES=len(out) // len(x),
            **self._constants,
            **settings,
        )
        return out

    def by_tiles(self, x: Tensor, tuned: LaunchSettings) -> Tensor:
        """For one quantized matrix."""
        tiling, out = self._tiling_for(len(x)), self._new_output(len(x))
        grid = math.ceil(len(x) / tiling.ROWS), math.ceil(self._matrices.lines / tiling.LINES)
        programs = int(_PROGRAMS[tiling.ROWS] * self._gpu.multiprocessors * tuned.split_programs)
        most = min(programs // math.prod(grid), self._matrices.slots // (2 * tiling.DEPTH))
        parts = 2 ** (max(most, 1).bit_length() - 1)
        size = math.prod(grid) * parts * tiling.ROWS * tiling.LINES if parts > 1 else 1
        partials = x.new_empty(size, dtype=torch.float32)
        self._multiply((*grid, parts), tiling, x, out, None, None, None, partials, self._arrivals)
        return out

    def by_experts(self, x: Tensor, starts: Tensor, members: Tensor, usual_rows: int) -> Tensor:
        """Matrix n takes the `members` from `starts[n]` to the next start. Others give junk."""
        tiling, out = self._tiling_for(usual_rows), self._new_output(len(members))
        # Each matrix that has rows may leave its last tile nearly empty.
        tiles = (len(out) + min(len(out), self._matrices.count) * (tiling.ROWS - 1)) // tiling.ROWS
        grid = math.ceil(self._matrices.lines / tiling.LINES), tiles, 1
        order = self._matrices.parts.get("order")
        self._multiply(grid, tiling, x, out, starts, members, order, None, None)
        return out

    def widened(self) -> Tensor:
        """One quantized matrix in floats, as [line, slot]."""
        lines, slots = self._matrices.lines, self._matrices.slots
        out = torch.empty((lines, slots), dtype=self._matrices.dtype, device=self._matrices.device)
        grid = math.ceil(slots / _WIDENED_DEPTH), math.ceil(lines / _WIDENED_LINES)
        launch(kernels.widen, *grid)(
            *(out, *self._weights[1:]),
            ALL_LINES=lines,
            LINES=_WIDENED_LINES,
            DEPTH=_WIDENED_DEPTH,
            **self._matrices.constants,
        )
        return out

    def _tiling_for(self, rows: int) -> Tiling:
        return next((one for one in self.tilings if rows <= one.ROWS), self.tilings[-1])

    def _new_output(self, rows: int) -> Tensor:
        matrices = self._matrices
        return torch.empty((rows, self.outputs), dtype=matrices.dtype, device=matrices.device)

    def _multiply(
        self, grid: tuple[int, ...], tiling: Tiling, x: Tensor, out: Tensor, *others: Tensor | None
    ) -> None:
        launch(kernels.multiply, *grid)(
            *(x, len(out), *others, out, *self._weights),
            INPUTS=x.shape[1],
            USES=len(out) // len(x),
            MATRICES=self._matrices.count,
            PADDED_MATRICES=triton.next_power_of_2(self._matrices.count),
            **self._constants,
            **tiling._asdict(),
        )


def _row_settings(matrices: PackedMatrices, tuned: LaunchSettings) -> dict[str, int]:
    """Each thread reads 16 bytes of each line at a time."""
    words = matrices.parts["weights"]
    lines, most_warps = _ROW_SETTINGS[matrices.per_word]
    lines, most_warps = int(lines * tuned.row_lines), int(most_warps * tuned.row_warps)
    line_bytes = triton.next_power_of_2(words.shape[2] * words.itemsize)
    step_bytes = min(line_bytes, most_warps * _WARP_BYTES)
    lines *= max(1, _WARP_BYTES // step_bytes)
    return {
        "LINES": max(lines, 128) if IS_INTERPRETED else lines,  # which runs programs in turn
        "DEPTH": step_bytes // words.itemsize * matrices.per_word,
        "num_warps": max(1, step_bytes // _WARP_BYTES),
    }
