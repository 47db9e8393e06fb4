from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from shardmesh_models.specs.ffns import MoeSpec
from shardmesh_worker.backends.interface import Mlp, Router
from shardmesh_worker.backends.moe import host_moe
from shardmesh_worker.weights.matrix import Dense, Int8, Weights
from tests.kernels.matrices import GROUPED

WIDTH, ROUTED_WIDTH = 37, 21
SPECS = {
    "softmax": MoeSpec(19, "silu", 5, 2, normalizes=True),
    "one_expert": MoeSpec(1, "gelu_tanh", 1, 1, normalizes=False),
    "biases": MoeSpec(70, "clamped_swiglu", 17, 4, normalizes=False, has_bias=True),
    "groups": MoeSpec(8, "silu", 90, 6, True, "sigmoid", groups=6, chosen_groups=2),
    "groups_of_one": MoeSpec(8, "silu", 4, 2, False, "sigmoid", groups=4, chosen_groups=3),
    "no_up": MoeSpec(33, "relu2", 8, 3, True, "sigmoid"),
}


def dense(outputs, inputs):
    return Dense(torch.randn(outputs, inputs) / inputs**0.5)


def short(outputs, inputs):
    return Dense(dense(outputs, inputs).weights.bfloat16())


def reordered(outputs, inputs):
    order = torch.arange(inputs + 8).flip(0) % inputs
    return replace(GROUPED["four_bit"](outputs, inputs + 8, 8), order=order)


def layer(spec, mine=None, matrix=dense, width=WIDTH):
    """The arguments of `Backend.moe`."""

    def weights(outputs, inputs, make=matrix):
        return Weights(make(outputs, inputs), torch.randn(outputs) if spec.has_bias else None)

    def expert():
        up = None if spec.activation == "relu2" else weights(spec.size, width)
        return Mlp(weights(spec.size, width), up, weights(width, spec.size))

    mine, adjustments = range(spec.number) if mine is None else mine, torch.rand(2, spec.number)
    router = Router(weights(spec.number, ROUTED_WIDTH, dense), adjustments[0] / 8, adjustments[1])
    return spec, router, mine, [expert() for _ in mine]


def inputs(rows, width=WIDTH):
    return torch.randn(rows, width), torch.randn(rows, ROUTED_WIDTH)


def run(moe, x, routed_by):
    return moe(x.numpy(), routed_by.numpy())


@pytest.mark.parametrize(
    ("name", "mine"),
    [*((name, None) for name in SPECS), ("groups", range(31, 47))],
)
def test_a_layer_matches_the_reference(compiled, reference, name, mine):
    arguments = layer(SPECS[name], mine)
    ours, theirs = compiled.moe(*arguments), reference.moe(*arguments)
    for rows in (0, 1, 2, 13, 300):
        x = inputs(rows)
        assert_allclose(run(ours, *x), theirs(*x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "width"), [("softmax", 1100), ("groups", WIDTH)])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(compiled, one_thread, name, width):
    arguments, (x, routed_by) = layer(SPECS[name], None, short, width), inputs(600, width)
    alone, together = one_thread.moe(*arguments), compiled.moe(*arguments)
    rows = [run(alone, *row) for row in zip(x.split(1), routed_by.split(1), strict=True)]
    for count in (1, 7, 100, 600):
        assert_array_equal(
            run(together, x[:count], routed_by[:count]), np.concatenate(rows[:count])
        )


@pytest.mark.parametrize("kind", [*GROUPED, "rounded", "reordered"])
def test_quantized_experts_give_what_their_own_matmuls_give(compiled, kind):
    def matrix(outputs, inputs):
        if kind in GROUPED:
            return GROUPED[kind](outputs, inputs, 32)
        return (
            Int8(dense(outputs, inputs).weights)
            if kind == "rounded"
            else reordered(outputs, inputs)
        )

    spec = MoeSpec(32, "silu", 6, 2, normalizes=True, has_bias=True)
    arguments, x = layer(spec, range(1, 5), matrix, width=96), inputs(50, 96)
    arguments[3][2] = layer(spec, None, short, 96)[3][
        0
    ]  # a checkpoint may leave an expert as it was
    expected = run(host_moe(compiled, *arguments), *x)
    assert_allclose(run(compiled.moe(*arguments), *x), expected, rtol=1e-5, atol=1e-5)


def test_a_row_of_nan_harms_no_other_row(compiled):
    moe, (x, routed_by) = compiled.moe(*layer(SPECS["groups"])), inputs(5)
    expected = run(moe, x, routed_by)
    routed_by[0] = torch.nan
    result = run(moe, x, routed_by)
    assert np.isnan(result[0]).all()
    assert_array_equal(result[1:], expected[1:])


def test_shapes_that_do_not_match_are_an_error(compiled):
    spec, router, mine, experts = layer(SPECS["softmax"])
    narrow = experts[0]._replace(down=Weights(dense(WIDTH, spec.size - 1)))
    for arguments in [
        (spec, router, range(1, 6), experts),
        (spec, router, range(2, 2), []),
        (spec, router._replace(scales=torch.ones(4)), mine, experts),
        (replace(spec, chosen=6), router, mine, experts),
        (replace(spec, groups=2), router, mine, experts),
    ]:
        with pytest.raises(ValueError, match="expert"):
            compiled.moe(*arguments)
    moe, (x, routed_by) = compiled.moe(spec, router, mine, experts), inputs(3)
    with pytest.raises(ValueError, match="does not match"):
        run(compiled.moe(spec, router, mine, [*experts[1:], narrow]), x, routed_by)
    for rows in [(x[:, 1:], routed_by), (x, routed_by[:, 1:]), (x, routed_by[1:])]:
        with pytest.raises(ValueError, match="does not match"):
            run(moe, *rows)
