"""Plain torch on any device: slow, easy to read, and the oracle for the other back ends."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh_models.sharding import BLOCK_TOKENS, Heads, LatentHeads, StateHeads
from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_models.specs.attention import Attention
from shardmesh_models.specs.ffns import Activation, MoeSpec
from shardmesh_worker.backends.activations import activated
from shardmesh_worker.backends.interface import (
    Capabilities,
    Draw,
    Ids,
    Mlp,
    Norm,
    Router,
    cache_dtype,
)
from shardmesh_worker.backends.moe import host_moe
from shardmesh_worker.backends.reference_attention import ReferenceAttention
from shardmesh_worker.backends.reference_latent import ReferenceLatentAttention
from shardmesh_worker.backends.reference_lora import ReferenceLoras
from shardmesh_worker.backends.reference_recurrence import ReferenceState
from shardmesh_worker.backends.staging import start_upload
from shardmesh_worker.sampling.host_sampler import HostSampler
from shardmesh_worker.weights.eight_bit import EightBit
from shardmesh_worker.weights.four_bit import FourBit
from shardmesh_worker.weights.fp8 import Fp8
from shardmesh_worker.weights.matrix import Dense, Matrix, Weights
from shardmesh_worker.weights.mxfp4 import Mxfp4

_LOW_32_BITS = 0xFFFFFFFF


class ReferenceBackend:
    name = "reference"
    capabilities = Capabilities(weight_formats=(Dense, FourBit, EightBit, Fp8, Mxfp4))

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        """Weights and activations take `dtype`."""
        self.device = device
        self.dtype = dtype

    def linear(self, weights: Weights) -> "_Linear":
        bias = None if weights.bias is None else self._place(weights.bias)
        return _Linear(weights.matrix.to(self.device, self.dtype), bias)

    def gated_linear(
        self, gate: Weights, up: Weights | None, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        gate_linear = self.linear(gate)
        if up is None:
            return lambda x: activated(gate_linear(x), activation)
        up_linear = self.linear(up)
        return lambda x: activated(gate_linear(x), activation, up_linear(x))

    def loras(self, limits: LoraLimits) -> ReferenceLoras:
        return ReferenceLoras(self, limits, self.dtype)

    def per_head_linear(self, matrices: Tensor) -> Callable[[Tensor], Tensor]:
        held = self._place(matrices)
        return lambda x: torch.einsum(
            "thi,hoi->tho", x.unflatten(1, (len(held), -1)), held
        ).flatten(1)

    def moe(
        self, spec: MoeSpec, router: Router, mine: range, experts: Iterable[Mlp]
    ) -> Callable[[Tensor, Tensor], Tensor]:
        return host_moe(self, spec, router, mine, experts)

    def add_norm(self, norm: Norm) -> Callable[[Tensor, Tensor], Tensor]:
        normalize = self._normalizer(norm)
        return lambda x, residual: normalize(residual.add_(x))

    def head_norm(self, norm: Norm) -> Callable[[Tensor], None]:
        normalize, shape = self._normalizer(norm), norm.weight.shape

        def head_norm(x: Tensor) -> None:
            heads = x[:, : shape.numel()].unflatten(1, shape)
            heads.copy_(normalize(heads))

        return head_norm

    def kv_memory(self, heads: Heads, layers: int, blocks: int) -> Tensor:
        shape = (layers, 2, blocks * BLOCK_TOKENS, len(heads.kvs), heads.size)
        return torch.empty(
            shape, dtype=cache_dtype(self.dtype, heads.value_bytes), device=self.device
        )

    def paged_attention(
        self, heads: Heads, layers: Sequence[Attention], memory: Tensor
    ) -> ReferenceAttention:
        return ReferenceAttention(heads, layers, memory)

    def latent_attention(
        self, heads: LatentHeads, layers: Sequence[Attention], blocks: int
    ) -> ReferenceLatentAttention:
        return ReferenceLatentAttention(heads, layers, blocks, self.device, self.dtype)

    def recurrent_state(self, heads: StateHeads, layers: int, slots: int) -> ReferenceState:
        return ReferenceState(heads, layers, slots, self.device)

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32, copy=True).contiguous()

    def sampler(self, vocabulary: int, rows: int) -> HostSampler:
        return HostSampler(self.sample, self, rows)

    def indices(self, values: Sequence[int]) -> Tensor:
        return start_upload(torch.from_numpy(np.array(values, np.int64)), self.device)

    def residual(self, rows: int, width: int) -> Tensor:
        return torch.zeros((rows, width), device=self.device)

    def from_tensor(self, rows: Tensor) -> Tensor:
        return rows.to(self.device, self.dtype)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]

    def _normalizer(self, norm: Norm) -> Callable[[Tensor], Tensor]:
        scale = norm.weight.to(self.device, torch.float32, copy=True)
        shift = 0 if norm.bias is None else self._place(norm.bias)
        standardize = F.layer_norm if norm.centered else F.rms_norm
        width, epsilon = scale.shape[-1:], norm.epsilon
        return lambda x: self.from_tensor(
            standardize(x.float(), width, eps=epsilon) * scale + shift
        )

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True)


class _Linear:
    def __init__(self, matrix: Matrix, bias: Tensor | None) -> None:
        self._matrix = matrix
        self._bias = bias

    def __call__(self, x: Tensor, /) -> Tensor:
        return self._matrix.multiply(x, self._bias)

    def lookup(self, ids: Ids) -> Tensor:
        return look_up(self._matrix.weights, ids)


def look_up(matrix: Tensor, ids: Ids) -> Tensor:
    wanted = torch.as_tensor(ids, device=matrix.device)
    nearest = wanted.clamp(0, len(matrix) - 1)
    return matrix[nearest].masked_fill((nearest != wanted)[:, None], 0)


def _sample_row(logits: Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / draw.temperature).exp().double()
    if 0 < draw.top_k < len(logits):
        weights[logits < logits.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ordered, order = logits.sort(descending=True)
        covered = weights[order].cumsum(0)
        weights[logits < ordered[(covered < draw.top_p * covered[-1]).sum()]] = 0
    weights[weights < draw.min_p] = 0
    # The Gumbel-max trick: the largest weight, after each is divided by exponential noise.
    return int((weights / -_uniform(draw.noise_key, len(logits), logits.device).log()).argmax())


def _uniform(key: int, count: int, device: torch.device) -> Tensor:
    """A number in (0, 1) for each token. The compiled kernels compute the same function."""

    def scramble(x: Tensor) -> Tensor:
        x = (x ^ x >> 16) * 0x21F0AAAD & _LOW_32_BITS
        x = (x ^ x >> 15) * 0x735A2D97 & _LOW_32_BITS
        return x ^ x >> 15

    tokens = torch.arange(count, device=device)
    bits = scramble(scramble(tokens ^ key & _LOW_32_BITS) ^ key >> 32)
    return (bits.double() + 0.5) / 2**32
