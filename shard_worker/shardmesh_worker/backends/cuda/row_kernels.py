"""Kernels that treat each token's row by itself. Arithmetic is float32, whatever they store."""

import triton
import triton.language as tl


@triton.jit
def lookup(
    ids: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(ids + token).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    is_held = (row >= 0) & (row < ROWS)
    values = tl.load(matrix + row * STRIDE + columns, (columns < WIDTH) & is_held, other=0.0)
    tl.store(out + token * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    total = tl.load(residual + row, inside, other=0.0)
    total += tl.load(x + row, inside, other=0.0).to(tl.float32)
    tl.store(residual + row, total, inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPSILON)
    tl.store(out + row, normed * scale, inside)


@triton.jit
def gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """A row of `gate_up` holds the gate's outputs and then the other layer's."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    first = gate_up + token * 2 * WIDTH + columns
    opening = tl.load(first, inside, other=0.0).to(tl.float32)
    up = tl.load(first + WIDTH, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, opening * tl.sigmoid(opening) * up, inside)
