from typing import get_args

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from shardmesh_models.specs.ffns import Activation
from shardmesh_worker.backends.interface import Norm
from shardmesh_worker.weights.matrix import Dense, Int8, Weights

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [(1, 1), (7, 3), (33, 65), (129, 31), (200, 577), (35, 2500)]  # outputs, inputs
ROW_COUNTS = [*range(20), 25, 37, 97, 200]


def weights(outputs, inputs, dtype, bias=True):
    matrix = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    return Weights(Dense(matrix), torch.randn(outputs).to(dtype) if bias else None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_plain_and_gated_matmuls_match_the_reference(compiled, reference, outputs, inputs, dtype):
    gate, up = weights(outputs, inputs, dtype), weights(outputs, inputs, dtype, bias=False)
    pairs = [
        (compiled.linear(gate), reference.linear(gate)),
        (compiled.linear(up), reference.linear(up)),
        (compiled.gated_linear(gate, up, "silu"), reference.gated_linear(gate, up, "silu")),
        (
            compiled.gated_linear(up, gate, "gelu_tanh"),
            reference.gated_linear(up, gate, "gelu_tanh"),
        ),
        (compiled.gated_linear(gate, None, "relu"), reference.gated_linear(gate, None, "relu")),
    ]
    # Rounding to bfloat16 would need 0.05.
    tolerance = 1e-4 if dtype == torch.float32 else 3e-3
    for rows in ROW_COUNTS:
        x = torch.randn(rows, inputs)
        for ours, theirs in pairs:
            assert_allclose(ours(x.numpy()), theirs(x), rtol=1e-4, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("inputs", [77, 2500])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(compiled, one_thread, inputs, dtype):
    gate, up = weights(150, inputs, dtype), weights(150, inputs, dtype)
    x = torch.randn(max(ROW_COUNTS), inputs).numpy()
    x[::5, 70] = 1e4  # these rows get a second pass
    for make in (lambda on: on.linear(gate), lambda on: on.gated_linear(gate, up, "silu")):
        alone, together = make(one_thread), make(compiled)
        expected = np.concatenate([alone(row[None]) for row in x])
        for rows in ROW_COUNTS:
            assert_array_equal(together(x[:rows]), expected[:rows])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 70, 13), (67, 5, 18), (4, 128, 32)], ids=str)
def test_each_head_has_the_bits_of_its_own_matmul(compiled, one_thread, shape, dtype):
    heads, outputs, inputs = shape
    matrices, x = torch.randn(heads, inputs, outputs).to(dtype).mT, torch.randn(100, heads * inputs)
    parts = zip(matrices, x.chunk(heads, 1), strict=True)
    expected = np.hstack(
        [one_thread.linear(Weights(Dense(one)))(own.numpy()) for one, own in parts]
    )
    ours = compiled.per_head_linear(matrices)
    for rows in (0, 1, 13, 100):
        assert_array_equal(ours(x[:rows].numpy()), expected[:rows])
    with pytest.raises(ValueError, match="x does not match"):
        ours(x[:, 1:].numpy())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(7, 3), (129, 64), (70, 577)])
def test_eight_bit_matmuls_are_those_of_rounded_numbers(compiled, outputs, inputs, dtype):
    """Whole numbers up to 127, so that no value lies halfway between two codes."""
    matrix, x = (torch.randint(-127, 128, (rows, inputs)).float() for rows in (outputs, 100))
    matrix[:, 0], x[:, ::32] = 127, -127
    x[:, 32:64] *= 1024
    x[3], matrix[2] = 0, 0
    bias, nudged = torch.randn(outputs), x + 0.3 * (x.abs() < 127) * (x != 0)
    linear = compiled.linear(Weights(Int8(matrix.to(dtype)), bias))
    expected = x.double() @ matrix.double().T + bias
    whole = linear(nudged.numpy())
    assert_allclose(whole, expected, atol=1e-6 * float(expected.abs().max()))
    for rows in ROW_COUNTS[:-1]:
        assert_array_equal(linear(nudged[:rows].numpy()), whole[:rows])


@pytest.mark.parametrize("activation", get_args(Activation))
def test_the_activation_survives_huge_inputs(compiled, reference, activation):
    identity = Weights(Dense(torch.eye(12)))
    x = torch.tensor([[-1e4, -200, -88, -20, -2, -1, 0, 0.5, 6, 20, 200, 1e4]])
    ours = compiled.gated_linear(identity, identity, activation)(x.numpy())
    assert_allclose(
        ours, reference.gated_linear(identity, identity, activation)(x), rtol=1e-5, atol=1e-20
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_lookup_returns_rows_and_zeros_for_other_ranks_ids(compiled, reference, dtype):
    table = weights(131, 37, dtype, bias=False)
    ids = np.arange(-3, 200)
    ours, theirs = compiled.linear(table).lookup(ids), reference.linear(table).lookup(ids)
    assert_allclose(ours, theirs, rtol=0, atol=0 if dtype == torch.float32 else 2**-15)
    assert not ours[:3].any() and not ours[134:].any()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_weight_is_rounded_to_a_fixed_share_of_its_rows_norm(compiled, dtype):
    sizes = torch.logspace(-3, 3, 150)[:, None] * torch.rand(150, 203) ** 8
    table = (torch.randn(150, 203) * sizes).to(dtype)
    table[5], table[40, 1:] = 0, 0
    ours = compiled.linear(Weights(Dense(table))).lookup(np.arange(150))
    errors = (torch.as_tensor(ours) - table.float()).abs()
    assert (errors <= table.float().norm(dim=1, keepdim=True) / 32760).all()


def test_twelve_bits_hold_every_code_of_a_bfloat16_weight(compiled):
    """With AVX-512, bfloat16 weights are packed so. The same numbers in float16 are not."""
    mantissas = torch.arange(-255, 256.0)
    codes = (mantissas * 2.0 ** torch.arange(8)[:, None]).flatten()
    table = torch.zeros(8 * len(codes), 9)
    for place, rows in enumerate(table.chunk(8)):
        rows[:, place], rows[:, 8] = codes, (codes.abs() < 20_000) * 20_480
    x, ids = torch.randn(40, 9).numpy(), np.arange(len(table))
    short, whole = (compiled.linear(Weights(Dense(table.to(dtype)))) for dtype in DTYPES[:2])
    assert_array_equal(short.lookup(ids), table)
    assert_array_equal(short(x), whole(x))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("inputs", [1, 2, 3, 4, 5, 127, 128, 16384])
def test_the_largest_dot_products_do_not_overflow(compiled, inputs, dtype):
    """Each row is parallel to its weights, whose norms sweep past a power of two."""
    signs = torch.randn(inputs).sign()
    matrix = (torch.linspace(1, 2, 129)[:, None] * signs).to(dtype)
    x = torch.tensor([1e-10, -1, 3.3, 1e15])[:, None] * signs
    ours = compiled.linear(Weights(Dense(matrix)))(x.numpy())
    assert_allclose(ours, x.double() @ matrix.double().T, rtol=1e-3)


@pytest.mark.parametrize("rows", [1, 40])
def test_huge_activations_take_no_bits_from_the_others_in_a_wide_layer(compiled, rows):
    layer, x, huge = (
        weights(64, 8190, torch.bfloat16, bias=False),
        torch.randn(rows, 8190),
        [300, 301, 8189],
    )
    layer.matrix.weights[:, huge], x[::3, huge] = 0, 1e5
    expected = x.double() @ layer.matrix.weights.double().T
    assert_allclose(compiled.linear(layer)(x.numpy()), expected, atol=1e-3)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_no_number_stays_so_and_harms_no_other_result(compiled, value):
    layer, x = weights(40, 600, torch.bfloat16), torch.randn(5, 600)
    expected = compiled.linear(layer)(x.numpy())
    layer.matrix.weights[7, 3], x[2, 300] = value, value
    expected[:, 7] = expected[2] = np.nan
    assert_array_equal(compiled.linear(layer)(x.numpy()), expected)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 15), (17, 577), (100, 64)])
@pytest.mark.parametrize("centered", [False, True])
def test_add_norm_matches_the_reference(compiled, reference, rows, width, centered):
    x, residual = torch.randn(rows, width) + 1, torch.randn(rows, width)
    norm = Norm(torch.randn(width), 1e-2, torch.randn(width) if centered else None, centered)
    our_residual = residual.numpy().copy()
    ours = compiled.add_norm(norm)(x.numpy(), our_residual)
    assert_allclose(ours, reference.add_norm(norm)(x, residual), rtol=1e-5, atol=1e-6)
    assert_array_equal(our_residual, residual)


def test_a_wrong_shape_is_an_error_and_not_a_stray_read(compiled):
    with pytest.raises(ValueError, match="x does not match"):
        compiled.linear(weights(4, 8, torch.float32))(np.zeros((2, 7), np.float32))


def test_gelu_is_exact_over_its_whole_range(compiled):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30])])[:, None]
    ours = compiled.gated_linear(Weights(Dense(torch.ones(1, 1))), None, "gelu")(x.numpy())
    assert_allclose(ours, torch.nn.functional.gelu(x.double()), rtol=2e-7, atol=2e-7)
