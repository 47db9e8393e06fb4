"""Quantized weights and experts."""

import pytest
import torch

from shardmesh_models.errors import ModelError
from shardmesh_models.specs.ffns import MoeSpec
from shardmesh_worker.backends.interface import Mlp, Router
from shardmesh_worker.weights.eight_bit import EightBit
from shardmesh_worker.weights.four_bit import FourBit
from shardmesh_worker.weights.fp8 import Fp8
from shardmesh_worker.weights.matrix import Dense, Weights
from shardmesh_worker.weights.mxfp4 import Mxfp4
from tests.gpu.device import (
    DEVICE,
    FULL_SIZE,
    HALF_TYPES,
    OWN,
    REFERENCE,
    assert_close,
    backend,
    randn,
)
from tests.kernels.matrices import GROUPED

TYPES = pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=str)


def dense(outputs, inputs, group):
    return Dense((torch.randn(outputs, inputs) / inputs**0.5).bfloat16())


@TYPES
@pytest.mark.parametrize(
    ("name", "rows", "inputs", "group"),
    [
        ("four_bit", 1, 256, 128),
        ("four_bit", 1, 80, 16),
        ("four_bit", 20, 80, 16),
        ("symmetric_four_bit", 1, 96, 32),
        ("symmetric_four_bit", 3, 72, 24),
        ("fp8_blocks", 1, 256, 128),
        ("fp8_blocks", 9, 1024, 128),
        ("fp8_blocks", 70, 256, 128),
        ("fp8", 1, 72, 72),
        ("fp8", 5, 72, 72),
        ("eight_bit", 1, 96, 32),
        ("eight_bit", 3, 96, 32),
        ("mxfp4", 1, 96, 32),
        ("mxfp4", 35, 96, 32),
        *(
            (name, rows, 4352, group)
            for name, group in [("four_bit", 128), ("fp8_blocks", 128), ("mxfp4", 32)]
            for rows in (1, 16, 17, 60, 200, 800) * FULL_SIZE
        ),
    ],
)
def test_a_quantized_layer_matches_the_reference(dtype, name, rows, inputs, group):
    packed = Weights(GROUPED[name](72, inputs, group), randn(72, dtype=dtype))
    x = randn(rows, inputs + 8, dtype=dtype)[:, :inputs]  # as a gate's results may be
    ours, expected = backend(dtype).linear(packed), REFERENCE.linear(packed)(x.float())
    for _ in range(2):  # a split matmul must leave its counters ready for the next
        assert_close(ours(x), expected, dtype)


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("name", ["dense", "four_bit", "fp8_blocks"])
def test_a_matmul_with_its_activation_matches_the_reference(name, rows):
    """It has the tiles of this GPU, or of an H100."""
    dtype, matrix = HALF_TYPES[-1], GROUPED.get(name, dense)
    gate, up = (Weights(matrix(96, 512, 128), randn(96, dtype=dtype)) for _ in range(2))
    x, ours = randn(rows, 512, dtype=dtype), backend(dtype, gpu=OWN)
    expected = REFERENCE.gated_linear(gate, up, "silu")(x.float())
    assert_close(ours.gated_linear(gate, up, "silu")(x), expected, dtype)


@TYPES
@pytest.mark.parametrize("kind", [Fp8, Mxfp4, EightBit, FourBit])
def test_every_code_has_its_exact_value(kind, dtype):
    """In a tile, for a single row, and widened."""
    codes = torch.arange(256, dtype=torch.uint8).view(-1, 16)
    codes, ones = torch.cat([codes, codes.roll(1, 1)]), torch.ones(32, 1)
    matrix = {
        Fp8: Fp8(codes.masked_fill(codes % 128 == 127, 0), ones),  # without the two codes for NaN
        Mxfp4: Mxfp4(codes, codes[:, 1:2] // 16 + 120),
        EightBit: EightBit(codes.view(torch.int8), ones),
        FourBit: FourBit(codes, ones.half(), (codes[:, :1] // 16).half()),
    }[kind]
    layer = backend(dtype).linear(Weights(matrix))
    rows, expected = torch.eye(matrix.slots, dtype=dtype, device=DEVICE), matrix.widened().T
    for count in (16, 1):
        assert torch.equal(torch.cat([*map(layer, rows.split(count))]).float().cpu(), expected)
    assert torch.equal(layer(rows.repeat(50, 1))[: len(rows)].float().cpu(), expected)


def test_block_scales_take_under_a_hundredth_of_the_memory():
    layer = backend(torch.float16).linear(Weights(GROUPED["fp8_blocks"](576, 256, 128)))
    assert sum(part.nbytes for part in layer._matrix.parts.values()) < 1.01 * 576 * 256


def experts_of(spec, formats):
    def weights(name, outputs, inputs):
        return Weights(
            GROUPED.get(name, dense)(outputs, inputs, 32),
            torch.randn(outputs).bfloat16() if spec.has_bias else None,
        )

    return [
        Mlp(
            weights(name, spec.size, 64),
            None if spec.activation == "relu2" else weights(name, spec.size, 64),
            weights(name, 64, spec.size),
        )
        for name in formats
    ]


def router_of(spec):
    """Its logits are exact in float32, and too close together for 16 bits."""
    matrix = torch.randint(-64, 65, (spec.number, 24)) / 1024
    bias = torch.full((spec.number,), 512.0) if spec.scoring == "softmax" else None
    choice_bias = torch.randn(spec.number) / 100
    return Router(Weights(Dense(matrix), bias), choice_bias, 0.5 + torch.rand(spec.number))


_GROUPED = MoeSpec(32, "silu", 8, 3, True, "sigmoid", groups=4, chosen_groups=2)
_BIASED = MoeSpec(32, "clamped_swiglu", 3, 2, True, has_bias=True)
MOES = {
    "grouped, with block scales": (_GROUPED, range(2, 5), ["fp8_blocks"] * 3, 5),
    "block scales in only some": (_GROUPED, range(5, 8), ["fp8_blocks", "fp8", "fp8_blocks"], 5),
    "several tiles for an expert": (_BIASED, range(3), ["mxfp4"] * 3, 120),
    "one token": (_GROUPED, range(1, 7), ["four_bit"] * 6, 1),
    "a few tokens": (MoeSpec(32, "silu", 24, 2, True), range(12), ["dense"] * 12, 3),
    "one expert without up": (MoeSpec(40, "relu2", 3, 2, False), range(1, 2), ["dense"], 30),
}
if FULL_SIZE:
    MOES["many"] = MoeSpec(32, "silu", 512, 10, True), range(256, 512), ["eight_bit"] * 256, 500


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("name", MOES)
def test_a_moe_matches_the_reference(name, dtype):
    spec, mine, formats, tokens = MOES[name]
    arguments = spec, router_of(spec), mine, experts_of(spec, formats)
    x, routed_by = randn(tokens, 64, dtype=dtype), torch.randint(-3, 4, (tokens, 24)).to(DEVICE)
    ours = backend(dtype).moe(*arguments)(x, routed_by.to(dtype))
    expected = REFERENCE.moe(*arguments)(x.float(), routed_by.float())
    has_mine = expected.any(1)
    assert not ours[~has_mine].any()
    assert_close(ours[has_mine], expected[has_mine], dtype)


@pytest.mark.parametrize("spec", [_GROUPED, _BIASED], ids=["groups", "softmax"])
def test_a_token_of_nan_harms_no_other(spec):
    """A graph's padding can be anything."""
    dtype, router = HALF_TYPES[-1], router_of(spec)
    experts = experts_of(spec, ["dense"] * spec.number)
    moe = backend(dtype).moe(spec, router, range(spec.number), experts)
    x, routed_by = randn(4, 64, dtype=dtype), randn(4, 24, dtype=dtype)
    expected = moe(x, routed_by)
    x[0] = routed_by[0] = torch.nan
    assert torch.equal(moe(x, routed_by)[1:], expected[1:])


def test_experts_in_different_formats_are_refused():
    experts = experts_of(_BIASED, ["fp8", "eight_bit", "fp8"])
    with pytest.raises(ModelError, match="experts of one layer in different ways"):
        backend(torch.float16).moe(_BIASED, router_of(_BIASED), range(3), experts)
