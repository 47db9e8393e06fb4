"""The operations of `backends/interface.py` on a GPU."""

from collections.abc import Callable, Iterable, Sequence

import torch
import triton
from torch import Tensor

from shardmesh_models.sharding import BLOCK_TOKENS, Heads, LatentHeads, StateHeads
from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_models.specs.attention import Attention
from shardmesh_models.specs.ffns import Activation, MoeSpec
from shardmesh_worker.backends.cuda.attention import PagedAttention, stored_dtype
from shardmesh_worker.backends.cuda.gpu import GpuProperties
from shardmesh_worker.backends.cuda.kernels import rows as kernels
from shardmesh_worker.backends.cuda.kernels.launching import launch
from shardmesh_worker.backends.cuda.latent_attention import LatentAttention
from shardmesh_worker.backends.cuda.linear import CudaLinear, with_aligned_outputs
from shardmesh_worker.backends.cuda.lora import CudaLoras
from shardmesh_worker.backends.cuda.matmul import Gate
from shardmesh_worker.backends.cuda.moe import Moe
from shardmesh_worker.backends.cuda.operations import Operation, Operations
from shardmesh_worker.backends.cuda.packed import PackedMatrices
from shardmesh_worker.backends.cuda.recurrence import RecurrentState
from shardmesh_worker.backends.cuda.sampling import TritonSampler
from shardmesh_worker.backends.interface import Capabilities, Linear, Mlp, Norm, Router, Sampler
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.backends.reference_attention import ReferenceAttention
from shardmesh_worker.backends.reference_latent import ReferenceLatentAttention
from shardmesh_worker.backends.reference_recurrence import ReferenceState
from shardmesh_worker.backends.staging import StepLimits
from shardmesh_worker.weights.eight_bit import EightBit
from shardmesh_worker.weights.four_bit import FourBit
from shardmesh_worker.weights.fp8 import Fp8
from shardmesh_worker.weights.matrix import Dense, Weights, stacked
from shardmesh_worker.weights.mxfp4 import Mxfp4

_NORMED_VALUES = 2048  # by one program


class CudaBackend:
    capabilities = Capabilities(
        (Dense, FourBit, EightBit, Fp8, Mxfp4),
        is_synchronous=False,
        compiles_kernels=True,
        logit_rows=0,
    )

    def __init__(
        self, device: torch.device, dtype: torch.dtype, limits: StepLimits, gpu: GpuProperties
    ) -> None:
        """Weights and activations take `dtype`."""
        self.name = f"cuda ({str(dtype).removeprefix('torch.')})"
        self.device = device
        self.limits = limits
        self.dtype = dtype
        self.gpu = gpu
        self.operations = Operations()
        self._reference = ReferenceBackend(device, dtype)

    def linear(self, weights: Weights) -> Linear[Tensor]:
        return self._linear(weights, Gate())

    def gated_linear(
        self, gate: Weights, up: Weights | None, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        """Its outputs are padded to a width for which the next linear layer has zero weights."""
        parts = [gate, up] if up else [gate]
        weights = stacked([*map(with_aligned_outputs, parts)])
        return self._linear(weights, Gate(activation, up is not None))

    def _linear(self, weights: Weights, gate: Gate) -> CudaLinear:
        (matrix := PackedMatrices(self.device, self.dtype)).set(0, weights)
        return CudaLinear(self.operations, self.gpu, matrix, gate)

    def loras(self, limits: LoraLimits) -> CudaLoras:
        rows = max(self.limits.tokens, self.limits.spans)
        return CudaLoras(self, limits, self.dtype, self.operations, self.gpu, rows)

    def per_head_linear(self, matrices: Tensor) -> Callable[[Tensor], Tensor]:
        held = Dense(matrices).to(self.device, self.dtype).weights.mT

        def per_head_linear(x: Tensor) -> Tensor:
            out = x.new_empty((len(x), len(held), held.shape[2]))
            by_head = x.unflatten(1, held.shape[:2]).transpose(0, 1)
            torch.bmm(by_head, held, out=out.transpose(0, 1))
            return out.flatten(1)

        return per_head_linear

    def moe(self, spec: MoeSpec, router: Router, mine: range, experts: Iterable[Mlp]) -> Moe:
        return Moe(self.operations, self.gpu, self.device, self.dtype, spec, router, mine, experts)

    def add_norm(self, norm: Norm) -> Callable[[Tensor, Tensor], Tensor]:
        scale, width = self.vector(norm.weight), len(norm.weight)
        bias = None if norm.bias is None else self.vector(norm.bias)
        block = triton.next_power_of_2(width)
        shape = norm.epsilon, norm.centered, width, block
        warps = min(max(block // 256, 1), 16)

        def add_norm(x: Tensor, residual: Tensor) -> Tensor:
            out = torch.empty_like(x, dtype=self.dtype)
            launch(kernels.add_norm, len(x))(x, residual, scale, bias, out, *shape, num_warps=warps)
            return out

        variant, reference = (shape, bias is None), self._reference.add_norm(norm)
        return self.operations.switch(Operation.NORM, variant, add_norm, reference)

    def head_norm(self, norm: Norm) -> Callable[[Tensor], None]:
        scale, (heads, size) = self.vector(norm.weight), norm.weight.shape
        block = triton.next_power_of_2(size)
        count = min(max(1, _NORMED_VALUES // block), triton.next_power_of_2(heads))
        shape, parts = (norm.epsilon, norm.centered, size, block, heads, count), -(-heads // count)

        def head_norm(x: Tensor) -> None:
            launch(kernels.norm_heads, len(x), parts)(x, scale, x.shape[1], *shape)

        variant, reference = shape, self._reference.head_norm(norm)
        return self.operations.switch(Operation.HEAD_NORM, variant, head_norm, reference)

    def kv_memory(self, heads: Heads, layers: int, blocks: int) -> Tensor:
        if Operation.ATTENTION in self.operations.replaced:
            return self._reference.kv_memory(heads, layers, blocks)
        shape = (layers, blocks, 2 * len(heads.kvs), BLOCK_TOKENS, heads.size)
        return torch.empty(
            shape, dtype=stored_dtype(self.dtype, heads.value_bytes), device=self.device
        )

    def paged_attention(
        self, heads: Heads, layers: Sequence[Attention], memory: Tensor
    ) -> PagedAttention | ReferenceAttention:
        if Operation.ATTENTION in self.operations.replaced:
            return ReferenceAttention(heads, layers, memory)
        return PagedAttention(heads, layers, memory, self.limits, self.gpu)

    def latent_attention(
        self, heads: LatentHeads, layers: Sequence[Attention], blocks: int
    ) -> LatentAttention | ReferenceLatentAttention:
        if Operation.ATTENTION in self.operations.replaced:
            return self._reference.latent_attention(heads, layers, blocks)
        shape = (len(layers), blocks, 1, BLOCK_TOKENS, heads.latent_size + heads.rope_size)
        kind = stored_dtype(self.dtype, heads.value_bytes)
        cache = torch.empty(shape, dtype=kind, device=self.device)
        return LatentAttention(heads, layers, cache, self.dtype, self.limits, self.gpu)

    def recurrent_state(
        self, heads: StateHeads, layers: int, slots: int
    ) -> RecurrentState | ReferenceState:
        if Operation.RECURRENCE in self.operations.replaced:
            return self._reference.recurrent_state(heads, layers, slots)
        chunks = self.dtype != torch.float32 and not self.gpu.is_turing
        return RecurrentState(heads, layers, slots, self.limits, self.device, takes_chunks=chunks)

    def vector(self, values: Tensor) -> Tensor:
        return self._reference.vector(values)

    def sampler(self, vocabulary: int, rows: int) -> Sampler:
        if Operation.SAMPLING in self.operations.replaced:
            return self._reference.sampler(vocabulary, rows)
        return TritonSampler(self.device, vocabulary, rows)

    def indices(self, values: Sequence[int]) -> Tensor:
        return self._reference.indices(values)

    def residual(self, rows: int, width: int) -> Tensor:
        """In float32: the residual of a model trained in bfloat16 can overflow float16."""
        return torch.zeros((rows, width), device=self.device)

    def from_tensor(self, rows: Tensor) -> Tensor:
        return rows.to(self.device, self.dtype).contiguous()
