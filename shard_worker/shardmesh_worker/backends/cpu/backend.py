"""The CPU back end's operations, each of which is one call of a kernel."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shardmesh_models.sharding import Heads, LatentHeads, StateHeads
from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_models.specs.attention import Attention
from shardmesh_models.specs.ffns import Activation, MoeSpec
from shardmesh_worker import _kernels
from shardmesh_worker.agent.hashes import stamp
from shardmesh_worker.backends.cpu.caches import (
    Blocks,
    CpuAttention,
    CpuLatentAttention,
    CpuState,
    untouched_blocks,
)
from shardmesh_worker.backends.cpu.lora import CpuLoras
from shardmesh_worker.backends.cpu.moe import CpuMoe
from shardmesh_worker.backends.cpu.packing import WEIGHT_FORMATS, Pack, floats, pack, pack_heads
from shardmesh_worker.backends.interface import Capabilities, Draw, Floats, Ids, Mlp, Norm, Router
from shardmesh_worker.kept_weights import KeptWeights
from shardmesh_worker.sampling.host_sampler import HostSampler
from shardmesh_worker.weights.matrix import Weights


class CpuBackend:
    device = torch.device("cpu")
    capabilities = Capabilities(weight_formats=WEIGHT_FORMATS, is_repeatable=True)

    def __init__(
        self, threads: int, instruction_set: str | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        """With a 16-bit `dtype`, attention multiplies in int16, as such weights always do."""
        self._is_sixteen_bit = dtype != torch.float32
        instruction_set = instruction_set or _kernels.instruction_sets()[0]
        self.name = f"cpu ({instruction_set})"
        self._kernels = _kernels.Kernels(instruction_set, threads)
        self._pack: Pack = functools.partial(pack, self._kernels)

    @contextlib.contextmanager
    def packing_into(self, file: KeptWeights, key: bytes) -> Iterator[bool]:
        """Says whether the file has these matrices already. If so, those given are ignored."""
        # The file has the kernels' own structures, which another build may lay out otherwise.
        key += f"{self.name} {stamp(Path(_kernels.__file__))}".encode()
        is_filled = file.holds(key)
        if is_filled:
            self._pack = lambda *_: self._kernels.map_next()
        else:
            file.clear()
        self._kernels.pack_into(file.descriptor, is_filled)
        yield is_filled
        self._kernels.seal()
        file.label(key)

    def linear(self, weights: Weights) -> "_Linear":
        return _Linear(self._kernels, self._pack(weights))

    def gated_linear(self, gate: Weights, up: Weights | None, activation: Activation) -> "_Linear":
        return _Linear(self._kernels, self._pack(gate, up, activation))

    def loras(self, limits: LoraLimits) -> CpuLoras:
        return CpuLoras(self._kernels, self._pack)

    def per_head_linear(self, matrices: Tensor) -> Callable[[Floats], Floats]:
        heads, outputs, _ = matrices.shape
        packed = pack_heads(self._pack, matrices)
        return functools.partial(self._kernels.matmul_per_head, packed, heads, outputs)

    def moe(self, spec: MoeSpec, router: Router, mine: range, experts: Iterable[Mlp]) -> CpuMoe:
        return CpuMoe(self._kernels, self._pack, spec, router, mine, experts)

    def add_norm(self, norm: Norm) -> Callable[[Floats, Floats], Floats]:
        return functools.partial(self._kernels.add_norm, _held(norm))

    def head_norm(self, norm: Norm) -> Callable[[Floats], None]:
        return functools.partial(self._kernels.norm_heads, _held(norm))

    def kv_memory(self, heads: Heads, layers: int, blocks: int) -> Blocks:
        return untouched_blocks(layers, blocks, heads.block_bytes)

    def paged_attention(
        self, heads: Heads, layers: Sequence[Attention], memory: Blocks
    ) -> CpuAttention:
        return CpuAttention(self._kernels, heads, layers, memory, self._is_sixteen_bit)

    def latent_attention(
        self, heads: LatentHeads, layers: Sequence[Attention], blocks: int
    ) -> CpuLatentAttention:
        return CpuLatentAttention(self._kernels, heads, layers, blocks)

    def recurrent_state(self, heads: StateHeads, layers: int, slots: int) -> CpuState:
        return CpuState(self._kernels, heads, layers, slots)

    def vector(self, values: Tensor) -> Floats:
        return floats(values)

    def sampler(self, vocabulary: int, rows: int) -> HostSampler:
        return HostSampler(self.sample, self, rows)

    def indices(self, values: Sequence[int]) -> Ids:
        return np.array(values, np.int64)

    def residual(self, rows: int, width: int) -> Floats:
        return np.zeros((rows, width), np.float32)

    def from_tensor(self, rows: Tensor) -> Floats:
        return rows.float().contiguous().numpy()

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return self._kernels.sample(logits.numpy(), draws)


class _Linear:
    def __init__(self, kernels: _kernels.Kernels, matrix: _kernels.PackedMatrix) -> None:
        self._kernels = kernels
        self._matrix = matrix

    def __call__(self, x: Floats, /) -> Floats:
        return self._kernels.matmul(self._matrix, x)

    def lookup(self, ids: Ids) -> Floats:
        return self._kernels.lookup(self._matrix, np.asarray(ids))


def _held(norm: Norm) -> _kernels.Norm:
    bias = [] if norm.bias is None else norm.bias.tolist()
    weight, width = norm.weight.flatten().tolist(), norm.weight.shape[-1]
    return _kernels.Norm(weight, bias, width, norm.epsilon, norm.centered)
