"""Rope, fused with the write to a paged cache of [block, head, token in the block, dimension]."""

import triton
import triton.language as tl

from shardmesh_models.sharding import BLOCK_TOKENS
from shardmesh_worker.backends.cuda.kernels.launching import let_next_start, wait_for_earlier
from shardmesh_worker.backends.cuda.kernels.narrow_floats import to_e4m3

_BLOCK = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def rotate_and_cache(
    rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    frequencies: tl.tensor,
    axes: tl.tensor | None,
    cache: tl.tensor,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    AMPLITUDE: tl.constexpr,
    LARGEST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Rotate a row's queries in place, and store its rotated keys and its values.

    Rope turns 2 * PAIRS dimensions from FIRST on. The others are copied, also two at a time.
    All are clamped to LARGEST. `positions` is [token, axis], and a cache of bytes holds FP8.
    """
    let_next_start()
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    pair = tl.arange(0, PADDED // 2)[None, :]
    inside = (head < QUERIES + KEYS + VALUES) & (pair < SIZE // 2)
    first, second = pair, pair + SIZE // 2
    if PAIRS < SIZE // 2:
        first = tl.where(pair < PAIRS, pair, pair + PAIRS)
        second = tl.where(pair < PAIRS, pair + PAIRS, second)
    if FIRST:
        first, second = (first + FIRST) % SIZE, (second + FIRST) % SIZE
    source = rows + (token * (QUERIES + KEYS + VALUES) + head) * SIZE
    slot = tl.load(slots + token).to(tl.int64)

    axis = 0 if axes is None else tl.load(axes + pair, pair < PAIRS, other=0)
    angle = tl.load(positions + 3 * token + axis)
    angle *= tl.load(frequencies + pair, pair < PAIRS, other=0.0)
    turns = (head < QUERIES + KEYS) & (pair < PAIRS)
    cos = tl.where(turns, AMPLITUDE * tl.cos(angle), 1.0)
    sin = tl.where(turns, AMPLITUDE * tl.sin(angle), 0.0)
    wait_for_earlier()
    a = tl.load(source + first, inside, other=0.0).to(tl.float32)
    b = tl.load(source + second, inside, other=0.0).to(tl.float32)
    a, b = a * cos - b * sin, b * cos + a * sin
    a, b = tl.clamp(a, -LARGEST, LARGEST), tl.clamp(b, -LARGEST, LARGEST)

    is_query = head < QUERIES
    tl.store(source + first, a, inside & is_query)
    tl.store(source + second, b, inside & is_query)
    if cache.dtype.element_ty == tl.uint8:  # rounded twice, as on the reference back end
        a = to_e4m3(a.to(rows.dtype.element_ty).to(tl.float32))
        b = to_e4m3(b.to(rows.dtype.element_ty).to(tl.float32))
    line = (slot // _BLOCK * (KEYS + VALUES) + head - QUERIES) * _BLOCK + slot % _BLOCK
    target = cache + line * SIZE
    tl.store(target + first, a, inside & ~is_query)
    tl.store(target + second, b, inside & ~is_query)
