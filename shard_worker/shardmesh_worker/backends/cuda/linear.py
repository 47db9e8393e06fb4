"""Linear layers, with the activation that may follow one, and embedding tables."""

import functools
import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from shardmesh_worker.backends.activations import activated
from shardmesh_worker.backends.cuda.gpu import GpuProperties
from shardmesh_worker.backends.cuda.kernels import rows as kernels
from shardmesh_worker.backends.cuda.kernels.launching import launch
from shardmesh_worker.backends.cuda.matmul import Gate, Matmul
from shardmesh_worker.backends.cuda.operations import Operation, Operations, layer_kind, noise
from shardmesh_worker.backends.cuda.packed import ALIGNMENT, PackedMatrices, aligned_rows
from shardmesh_worker.backends.interface import Ids
from shardmesh_worker.backends.reference import look_up
from shardmesh_worker.weights.matrix import Dense, Weights

_GATE_BLOCK = 1024
# With more rows, it is faster to widen quantized weights and leave the matmul to cuBLAS.
_MOST_TILED_ROWS, _MOST_ROWS_WITHOUT_TENSOR_CORES = 768, 32


class CudaLinear:
    def __init__(
        self,
        operations: Operations,
        gpu: GpuProperties,
        matrix: PackedMatrices,
        gate: Gate = Gate(),  # noqa: B008
        single_rows: int = 1,
    ) -> None:
        """Up to `single_rows` rows each read the weights for themselves."""
        self._operations, self._matrix, self._gate = operations, matrix, gate
        self._matmul = Matmul(matrix, gate, gpu)
        self._single_rows = single_rows * self._matmul.takes_single_rows
        tiled = _MOST_ROWS_WITHOUT_TENSOR_CORES if gpu.is_turing else _MOST_TILED_ROWS
        self._tiled_rows = tiled * matrix.is_quantized
        parts = {name: part[0] for name, part in matrix.parts.items()}
        self._words, self._bias, self._order = parts["weights"], *map(parts.get, ("bias", "order"))
        self._kind = layer_kind(matrix.lines, matrix.slots, is_quantized=matrix.is_quantized)
        self._activate = activation_of(operations, gate)
        self._multiply: Callable[[Tensor], Tensor] = operations.switch(
            Operation.MATMUL,
            (self._kind, matrix.layout, matrix.sharing, gate),
            *(self._launch, self._reference, self._examples),
        )

    def __call__(self, x: Tensor, /) -> Tensor:
        return self._multiply(x)

    def lookup(self, ids: Ids) -> Tensor:
        assert isinstance(ids, Tensor) and not self._matrix.is_quantized
        return self._look_up(ids.int())  # one type, so that the kernel that runs is the checked one

    @functools.cached_property
    def _look_up(self) -> Callable[[Tensor], Tensor]:
        rows, width = self._matrix.lines, self._matrix.slots
        return self._operations.switch(
            Operation.LOOKUP,
            (rows, width),
            functools.partial(_look_up, self._words, width),
            functools.partial(look_up, self._words[:, :width]),
            lambda like: [(torch.tensor([rows - 1, -1, rows // 2, rows, 0]).to(like),)],
        )

    def _launch(self, x: Tensor) -> Tensor:
        x = x.contiguous() if self._order is None else x.index_select(1, self._order)
        if len(x) <= self._single_rows:
            return self._matmul.by_rows(x, self._operations.settings[self._kind])
        x = x.to(self._matrix.dtype)
        if len(x) <= self._tiled_rows:
            return self._matmul.by_tiles(x, self._operations.settings[self._kind])
        if self._matrix.is_quantized:
            out = F.linear(x[:, : self._matrix.slots], self._matmul.widened(), self._bias)
        else:
            out = F.linear(aligned_rows(x), self._words, self._bias)
        return self._activate(out) if self._gate.activation else out

    def _reference(self, x: Tensor) -> Tensor:
        out = self._matrix.multiply(0, x.to(torch.promote_types(x.dtype, self._matrix.dtype)))
        return reference_activated(out, self._gate)

    def _examples(self, x: Tensor) -> Iterable[tuple[Tensor, ...]]:
        """The most rows come first, so that a wrong activation is not blamed on the matmul."""
        tiled = {min(one.ROWS - 1, self._tiled_rows) for one in self._matmul.tilings}
        most = max(self._tiled_rows, self._single_rows) + 1
        for rows in sorted({most, *tiled, self._single_rows} - {0}, reverse=True):
            yield (noise(rows, x.shape[1]).to(x),)


def activation_of(operations: Operations, gate: Gate) -> Callable[[Tensor], Tensor]:
    versions = (functools.partial(one, gate=gate) for one in (_activated, reference_activated))
    return operations.switch(Operation.ACTIVATION, gate, *versions)


def with_aligned_outputs(weights: Weights) -> Weights:
    matrix, bias = weights.matrix.weights, weights.bias
    if not isinstance(weights.matrix, Dense) or not (missing := -len(matrix) % ALIGNMENT):
        return weights
    padded = Dense(F.pad(matrix, (0, 0, 0, missing)))
    return Weights(padded, None if bias is None else F.pad(bias, (0, missing)))


def reference_activated(gate_up: Tensor, gate: Gate) -> Tensor:
    first, *up = gate_up.chunk(1 + gate.has_up, dim=1)
    return activated(first, gate.activation, *up) if gate.activation else gate_up


def _activated(gate_up: Tensor, gate: Gate) -> Tensor:
    width = gate_up.shape[1] // (1 + gate.has_up)
    out = gate_up.new_empty((len(gate_up), width))
    programs = len(out) * math.ceil(width / _GATE_BLOCK)
    launch(kernels.gate, programs)(gate_up, out, *gate, width, _GATE_BLOCK)
    return out


def _look_up(matrix: Tensor, width: int, ids: Tensor) -> Tensor:
    out, block = matrix.new_empty((len(ids), width)), triton.next_power_of_2(width)
    launch(kernels.lookup, len(ids))(ids, matrix, out, *matrix.shape, width, block)
    return out
