import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_worker.backends.interface import Factors, LoraShape
from shardmesh_worker.weights.matrix import Dense, Weights
from tests.kernels.matrices import GROUPED

INPUTS = 96
RANKS = {1: (16, 16, 16), 2: (0, 33, 1), 3: (0, 0, 0)}  # of each module, by slot


def adapted(backend, matrix, outputs, is_gated):
    torch.manual_seed(0)
    loras, shape = backend.loras(LoraLimits(3, 33)), LoraShape(INPUTS, outputs)
    if is_gated:
        gate, up = (Weights(matrix(one), torch.randn(one)) for one in outputs)
        layer = loras.gated_linear(gate, up, "gelu", shape)
    else:
        layer = loras.linear(Weights(matrix(sum(outputs))), shape)
    for slot, ranks in [(3, RANKS[1]), *RANKS.items()]:  # the last replaces what its slot held
        modules = [
            Factors(torch.rand(rank, INPUTS) - 0.5, torch.rand(width, rank) - 0.5, 0.1)
            for rank, width in zip(ranks, outputs, strict=False)
        ]
        layer.load(slot, [one if len(one.a) else None for one in modules])

    def call(x, slots):
        loras.begin_step(slots, None)
        return layer(x)

    return call


@pytest.mark.parametrize(
    "matrix",
    [
        lambda outputs: Dense(torch.randn(outputs, INPUTS) / 10),
        lambda outputs: Dense(torch.randn(outputs, INPUTS).bfloat16() / 10),
        lambda outputs: GROUPED["four_bit"](outputs, INPUTS, 32),
        lambda outputs: GROUPED["fp8"](outputs, INPUTS, 32),
    ],
    ids=["float32", "bfloat16", "four_bit", "fp8"],
)
@pytest.mark.parametrize(("outputs", "is_gated"), [((70, 5, 21), False), ((45, 45), True)], ids=str)
def test_rows_of_any_adapters_match_the_reference_and_themselves_alone(
    compiled, one_thread, reference, matrix, outputs, is_gated
):
    ours, alone, theirs = (
        adapted(one, matrix, outputs, is_gated) for one in (compiled, one_thread, reference)
    )
    x = torch.randn(150, INPUTS)
    slots = np.concatenate([np.arange(50) % 4, np.arange(100) // 30])
    singly = np.concatenate([alone(x[at, None].numpy(), slots[at, None]) for at in range(150)])
    assert_allclose(singly, theirs(x, slots), rtol=0.003, atol=0.01)
    for rows in (2, 7, 16, 150):
        assert_array_equal(ours(x[:rows].numpy(), slots[:rows]), singly[:rows])
