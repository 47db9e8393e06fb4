"""Runs the back end with each launch turned into a compilation for a card that need not be here.

Arguments: the compute capability, the card's shared bytes, and the type. Prints a line of JSON for
each kernel, with the shared bytes that it needs.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from shardmesh_models.architecture import Experts
from shardmesh_models.sharding import Heads
from shardmesh_worker.backends.cuda.backend import CudaBackend
from shardmesh_worker.backends.cuda.card import Card
from shardmesh_worker.backends.cuda.sampling import Sampler
from shardmesh_worker.backends.cuda.staging import StepLimits
from shardmesh_worker.backends.interface import Mlp, Norm, Span
from shardmesh_worker.backends.matrices import Weights
from tests.support.attention import attention_of
from tests.support.quantized import random_four_bit

CPU = torch.device("cpu")


class AbsentCard:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead(kernel, grid):
    def launch(*arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        assert compiled.asm["cubin"]
        print(json.dumps([kernel.__name__, compiled.metadata.shared]), flush=True)

    return launch


def launch_everything(card, dtype):
    backend = CudaBackend(CPU, dtype, StepLimits(64, 2, 64), card)
    weights, x = Weights(torch.zeros(16, 4096)), torch.zeros(1, 4096, dtype=dtype)
    backend.linear(weights).lookup(torch.zeros(1, dtype=torch.int32))
    backend.add_norm(Norm(x[0], 1e-5, x[0], centered=True))(x, backend.residual(*x.shape))
    backend.head_norm(Norm(torch.ones(4, 128), 1e-5))(x)
    backend.linear(Weights(random_four_bit(16, 4096, 128)))(x.expand(40, -1))
    expert = Mlp(weights, weights, Weights(random_four_bit(4096, 16, 16)))
    backend.mixture(Experts(16, 2, 16, True), weights, [expert] * 16, "gelu_tanh")(x)
    for size, variant in [(64, {"window": 100, "turned": 32, "cap": 50}), (128, {}), (256, {})]:
        attend = backend.paged_attention(
            Heads(range(8), 4, size), [attention_of(size, **variant)], 2
        )
        attend.begin_step([Span(0, 1, [0]), Span(0, 2, [1])])
        attend(0, torch.zeros(3, 12 * size, dtype=dtype))
    sampler, tokens = Sampler(CPU, 128_256, 1, 1), torch.zeros(1, dtype=torch.int32)
    sampler.pick(torch.zeros(1, 128_256), tokens)
    sampler.remember(tokens)


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentCard(int(sys.argv[1])))
    triton.JITFunction.__getitem__ = compile_instead
    launch_everything(Card(100, int(sys.argv[2])), getattr(torch, sys.argv[3]))
