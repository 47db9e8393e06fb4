"""The operations of `backends/interface.py` on a GPU."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from shardmesh_models.sharding import BLOCK_TOKENS, Heads
from shardmesh_worker.backends.cuda import row_kernels as kernels
from shardmesh_worker.backends.cuda.attention import PagedAttention
from shardmesh_worker.backends.cuda.card import Card
from shardmesh_worker.backends.cuda.staging import StepLimits
from shardmesh_worker.backends.interface import Ids, Weights, cache_dtype

# cuBLAS has its fast kernels only for rows of whole 16 bytes, which an uneven split would spoil.
_ALIGNMENT = 8
_GATE_BLOCK = 1024


class CudaBackend:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, limits: StepLimits, card: Card
    ) -> None:
        """Weights and activations take `dtype`."""
        self.name = f"cuda ({str(dtype).removeprefix('torch.')})"
        self.device = device
        self.limits = limits
        self._dtype = dtype
        self._card = card

    def linear(self, weights: Weights) -> "_Linear":
        bias = None if weights.bias is None else self._place(weights.bias)
        return _Linear(self._place(weights.matrix), bias)

    def gated_linear(self, gate: Weights, up: Weights) -> Callable[[Tensor], Tensor]:
        """Its outputs are followed by zeros, up to the width that a linear layer pads to."""
        outputs = len(gate.matrix)
        width = _aligned(outputs)

        def joined(first: Tensor, second: Tensor) -> Tensor:
            both = torch.zeros((2, width, *first.shape[1:]), dtype=self._dtype, device=self.device)
            both[0, :outputs], both[1, :outputs] = first, second
            return both.flatten(0, 1)

        bias = None if gate.bias is None or up.bias is None else joined(gate.bias, up.bias)
        gate_up = _Linear(joined(gate.matrix, up.matrix), bias)

        def gated_linear(x: Tensor) -> Tensor:
            out = x.new_empty((len(x), width))
            programs = len(x) * math.ceil(width / _GATE_BLOCK)
            kernels.gate[programs,](gate_up(x), out, width, _GATE_BLOCK)
            return out

        return gated_linear

    def add_norm(self, weight: Tensor, epsilon: float) -> Callable[[Tensor, Tensor], Tensor]:
        scale, width = self._place(weight), len(weight)
        block = triton.next_power_of_2(width)
        warps = min(max(block // 256, 1), 16)

        def add_norm(x: Tensor, residual: Tensor) -> Tensor:
            out = torch.empty_like(x)
            kernels.add_norm[len(x),](
                x, residual, scale, out, epsilon, width, block, num_warps=warps
            )
            return out

        return add_norm

    def paged_attention(
        self, heads: Heads, frequencies: Sequence[float], layers: int, blocks: int
    ) -> PagedAttention:
        shape = (layers, blocks, 2 * len(heads.kvs), BLOCK_TOKENS, heads.size)
        cache = torch.empty(shape, dtype=cache_dtype(self._dtype), device=self.device)
        return PagedAttention(heads, frequencies, cache, self.limits, self._card)

    def zeros_like(self, x: Tensor) -> Tensor:
        """In float32: the residual of a model trained in bfloat16 can overflow float16."""
        return torch.zeros_like(x, dtype=torch.float32)

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self._dtype, copy=True, memory_format=torch.contiguous_format)


class _Linear:
    def __init__(self, matrix: Tensor, bias: Tensor | None) -> None:
        self._inputs = matrix.shape[1]
        self._matrix = _padded(matrix)
        self._bias = bias

    def __call__(self, x: Tensor, /) -> Tensor:
        return F.linear(_padded(x), self._matrix, self._bias)

    def lookup(self, ids: Ids) -> Tensor:
        out = self._matrix.new_empty((len(ids), self._inputs))
        kernels.lookup[len(ids),](
            *(ids, self._matrix, out),
            *(*self._matrix.shape, self._inputs, triton.next_power_of_2(self._inputs)),
        )
        return out


def _aligned(width: int) -> int:
    return width + -width % _ALIGNMENT


def _padded(rows: Tensor) -> Tensor:
    missing = -rows.shape[1] % _ALIGNMENT
    return F.pad(rows, (0, missing)) if missing else rows
