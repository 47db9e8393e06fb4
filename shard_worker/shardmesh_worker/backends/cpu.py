"""The compiled kernels. A row's result never depends on the other rows of its batch."""

import contextlib
import mmap
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_models.sharding import BLOCK_TOKENS, Heads
from shardmesh_worker import _kernels
from shardmesh_worker.backends.interface import Draw, Floats, Ids, Span, Weights

_WEIGHT_TYPES = {
    torch.bfloat16: _kernels.WeightType.bfloat16,
    torch.float16: _kernels.WeightType.float16,
    torch.float32: _kernels.WeightType.float32,
}


class CpuBackend:
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or _kernels.instruction_sets()[0]
        self.name = f"cpu ({instruction_set})"
        self._kernels = _kernels.Kernels(instruction_set, threads)

    def linear(self, weights: Weights) -> "_Linear":
        return _Linear(self._kernels, weights)

    def gated_linear(self, gate: Weights, up: Weights) -> "_Linear":
        return _Linear(self._kernels, gate, up)

    def add_norm(self, weight: Tensor, epsilon: float) -> Callable[[Floats, Floats], Floats]:
        scale = _floats(weight)

        def add_norm(x: Floats, residual: Floats) -> Floats:
            out = np.empty(x.shape, np.float32)
            self._kernels.add_norm(x, residual, scale, epsilon, out)
            return out

        return add_norm

    def paged_attention(
        self, heads: Heads, frequencies: Sequence[float], layers: int, blocks: int
    ) -> "_PagedAttention":
        return _PagedAttention(self._kernels, heads, frequencies, layers, blocks)

    def zeros_like(self, x: Floats) -> Floats:
        return np.zeros(x.shape, np.float32)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return self._kernels.sample(logits.numpy(), draws)


class _Linear:
    def __init__(
        self, kernels: _kernels.Kernels, first: Weights, up: Weights | None = None
    ) -> None:
        self._kernels = kernels
        self._outputs, self._inputs = first.matrix.shape
        second = _unpacked(up) if up else (None, None)
        self._matrix = kernels.pack(_WEIGHT_TYPES[first.matrix.dtype], *_unpacked(first), *second)

    def __call__(self, x: Floats, /) -> Floats:
        out = np.empty((len(x), self._outputs), np.float32)
        self._kernels.product(self._matrix, x, out)
        return out

    def lookup(self, ids: Ids) -> Floats:
        out = np.empty((len(ids), self._inputs), np.float32)
        self._kernels.lookup(self._matrix, np.asarray(ids), out)
        return out


class _PagedAttention:
    def __init__(
        self,
        kernels: _kernels.Kernels,
        heads: Heads,
        frequencies: Sequence[float],
        layers: int,
        blocks: int,
    ) -> None:
        self._kernels = kernels
        self._frequencies = frequencies
        self._width = len(heads.queries) * heads.size
        group_offset = heads.queries.start % heads.group_size
        self._heads = _kernels.Heads(len(heads.queries), heads.size, heads.group_size, group_offset)
        block_values = len(heads.kvs) * 2 * BLOCK_TOKENS * heads.size
        self._caches = [_untouched_halves(blocks, block_values) for _ in range(layers)]

    def begin_step(self, spans: Sequence[Span]) -> None:
        self._step = _kernels.StepLayout(spans, self._frequencies)

    def __call__(self, layer: int, qkv: Floats, /) -> Floats:
        out = np.empty((len(qkv), self._width), np.float32)
        self._kernels.attend(self._heads, self._step, qkv, self._caches[layer], out)
        return out


def _untouched_halves(rows: int, width: int) -> NDArray[np.uint16]:
    """Zeros that take memory only as they are written, a small page at a time."""
    memory = mmap.mmap(-1, rows * width * 2, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages refuses the advice
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint16).reshape(rows, width)


def _floats(tensor: Tensor) -> Floats:
    return tensor.to(torch.float32, copy=True).numpy()


def _unpacked(weights: Weights) -> tuple[NDArray[np.uint8], Floats | None]:
    matrix = weights.matrix.contiguous().view(torch.uint8).numpy()
    return matrix, None if weights.bias is None else _floats(weights.bias)
