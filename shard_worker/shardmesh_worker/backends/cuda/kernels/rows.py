"""Kernels that treat each token's row by itself. Arithmetic is float32, whatever they store."""

import triton
import triton.language as tl

from shardmesh_worker.backends.cuda.kernels.activations import activated
from shardmesh_worker.backends.cuda.kernels.launching import (
    let_next_start,
    take_turn,
    wait_for_earlier,
)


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
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(ids + token).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    is_held = (row >= 0) & (row < ROWS)
    values = tl.load(matrix + row * STRIDE + columns, (columns < WIDTH) & is_held, other=0.0)
    tl.store(out + token * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def _standardized(
    x: tl.tensor,
    inside: tl.tensor,
    EPSILON: tl.constexpr,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x, -1, keep_dims=True) / WIDTH, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + EPSILON)


@triton.jit
def add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    EPSILON: tl.constexpr,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    let_next_start()
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside)
    wait_for_earlier()
    total = tl.load(residual + row, inside, other=0.0)
    total += tl.load(x + row, inside, other=0.0).to(tl.float32)
    tl.store(residual + row, total, inside)
    normed = _standardized(total, inside, EPSILON, CENTERED, WIDTH) * scale
    if bias is not None:
        normed += tl.load(bias + columns, inside)
    tl.store(out + row, normed, inside)


@triton.jit
def norm_heads(
    x: tl.tensor,
    weight: tl.tensor,
    STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """COUNT of a row's HEADS."""
    let_next_start()
    number, place = tl.program_id(1) * COUNT + tl.arange(0, COUNT), tl.arange(0, BLOCK)[None, :]
    inside, columns = (number < HEADS)[:, None] & (place < WIDTH), number[:, None] * WIDTH + place
    head = x + tl.program_id(0).to(tl.int64) * STRIDE + columns
    scale = tl.load(weight + columns, inside)
    wait_for_earlier()
    values = tl.load(head, inside, other=0.0).to(tl.float32)
    normed = _standardized(values, inside, EPSILON, CENTERED, WIDTH)
    tl.store(head, normed * scale, inside)


@triton.jit
def gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    HAS_UP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of `gate_up` holds the gate's outputs and then the other layer's, if there is one."""
    take_turn()
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    first = gate_up + token * (2 * WIDTH if HAS_UP else WIDTH) + columns
    x, up = tl.load(first, inside, other=0.0).to(tl.float32), None
    if HAS_UP:
        up = tl.load(first + WIDTH, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, activated(x, up, ACTIVATION), inside)
