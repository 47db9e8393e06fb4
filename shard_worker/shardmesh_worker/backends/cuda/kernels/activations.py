"""The activation of an MLP, for the kernels that end with it."""

import triton
import triton.language as tl

from shardmesh_models.specs.ffns import SWIGLU_ALPHA, SWIGLU_LIMIT

_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


@triton.jit
def activated(x: tl.tensor, up: tl.tensor | None, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x))
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "clamped_swiglu":
        x = tl.minimum(x, _LIMIT)
        x *= tl.sigmoid(x * _ALPHA)
    elif ACTIVATION == "relu2":
        x *= tl.maximum(x, 0.0)
    else:
        x = tl.maximum(x, 0.0)
    if up is not None:
        x *= tl.clamp(up, -_LIMIT, _LIMIT) + 1 if ACTIVATION == "clamped_swiglu" else up
    return x


@triton.jit
def lines_of(
    block: tl.tensor, OUTPUTS: tl.constexpr, HAS_UP: tl.constexpr, LINES: tl.constexpr
) -> tl.tensor:
    """The rows of a matrix that one program multiplies. Those of gate and up take turns.

    Past the last output, they repeat it.
    """
    line = block * LINES + tl.arange(0, LINES)
    if HAS_UP:
        line = tl.minimum(line // 2, OUTPUTS - 1) + line % 2 * OUTPUTS
    else:
        line = tl.minimum(line, OUTPUTS - 1)
    return line


@triton.jit
def store_outputs(
    sums: tl.tensor,
    targets: tl.tensor,
    is_wanted: tl.tensor,
    block: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HAS_UP: tl.constexpr,
) -> None:
    """`sums` is [row, line], in the order of `lines_of`. `targets` point to the rows' starts."""
    if HAS_UP:
        gate, up = sums.reshape(sums.shape[0], sums.shape[1] // 2, 2).split()
        sums = activated(gate, up, ACTIVATION)
    elif ACTIVATION is not None:
        sums = activated(sums, None, ACTIVATION)
    column = block * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    tl.store(targets + column, sums, is_wanted & (column < OUTPUTS))
