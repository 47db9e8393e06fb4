"""Attention over a paged cache of [block, head, token in the block, dimension].

Its heads are the key heads and then the value heads, or the one head of latents.

A softmax subtracts the highest score first, and scales the difference. A GPU fuses
`score * scale - highest` into one instruction that does not round the product, so a huge score
would differ from itself by enough to overflow the exponential.
"""

import math

import triton
import triton.language as tl

from shardmesh_models.sharding import BLOCK_TOKENS
from shardmesh_worker.backends.cuda.kernels.launching import let_next_start, wait_for_earlier
from shardmesh_worker.backends.cuda.kernels.narrow_floats import from_e4m3
from shardmesh_worker.backends.cuda.tiles import Tile

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_TILE_FIELDS = tl.constexpr(len(Tile._fields))
_LOG2_E = tl.constexpr(math.log2(math.e))
# The highest score before any key is seen. Minus infinity would give NaN when taken from itself.
_NO_SCORE = tl.constexpr(-3.4e38)


@triton.jit
def attend(
    queries: tl.tensor,
    ropes: tl.tensor | None,
    sinks: tl.tensor | None,
    selection: tl.tensor | None,
    cache: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    maxima: tl.tensor,
    totals: tl.tensor,
    stride: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    CHOSEN: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_OFFSET: tl.constexpr,
    PACKED: tl.constexpr,
    QUERIES: tl.constexpr,
    KVS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DECODES: tl.constexpr,
) -> None:
    """One tile's queries against one KV head, with a running softmax in base 2.

    The ROWS of a matmul are (token, head) pairs, PACKED to a token, so that the queries of a
    group read their keys once. With DECODES a tile is one token and a part of its context. One
    of several parts writes its own row of `partials`, `maxima` and `totals`, for `merge_parts`.

    With a CAP, scores are tanh(score / CAP), and SCALE applies to those.

    With `ropes`, all groups read one latent, which is their value. With ROPE more dimensions, it
    is also their key. With a `selection`, each token of a tile has a program of its own, and its
    context is its CHOSEN positions.
    """
    let_next_start()
    number, kv = tl.program_id(0) // KVS, tl.program_id(0) % KVS
    tile = tiles + number * _TILE_FIELDS
    first_token, start, length = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table, part, parts = tables + tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
    first_row = 0 if DECODES else (part * tl.num_programs(1) + tl.program_id(1)) * ROWS
    is_idle = first_row >= length * PACKED
    if ~is_idle | (tl.program_id(0) == 0):  # other idle programs make room at once
        wait_for_earlier()
    if is_idle:
        return

    rows = first_row + tl.arange(0, ROWS)
    token = rows // PACKED
    head = tl.maximum(kv * GROUP - GROUP_OFFSET, 0) + rows % PACKED
    is_live = (token < length) & (head < tl.minimum((kv + 1) * GROUP - GROUP_OFFSET, QUERIES))
    dimension = tl.arange(0, PADDED)[None, :]
    inside = is_live[:, None] & (dimension < SIZE)
    step_row = (first_token + token).to(tl.int64)
    q = _queries(queries + (step_row * stride + head * SIZE)[:, None] + dimension, inside)
    q_rope = q  # stands in for what is never used
    if ROPE:
        turned = tl.arange(0, PADDED_ROPE)[None, :]
        rope = ropes + ((step_row * QUERIES + head) * ROPE)[:, None] + turned
        q_rope = _queries(rope, is_live[:, None] & (turned < ROPE))

    position = start + tl.minimum(token, length - 1)
    earliest = start + first_row // PACKED
    # Blocks before the window may belong to another sequence by now, so none is read.
    begin = tl.maximum(earliest + 1 - WINDOW, 0) if WINDOW else 0
    end = start + tl.minimum((first_row + ROWS - 1) // PACKED + 1, length)
    if not CAUSAL:  # each token sees what the chunk's last one does
        end = start + length
        position, earliest = tl.zeros_like(position) + end - 1, end - 1
    chosen = table  # stands in for what is never used
    if CHOSEN:
        chosen = selection + (first_token + first_row // PACKED).to(tl.int64) * CHOSEN
        position, end = tl.minimum(position, CHOSEN - 1), tl.minimum(end, CHOSEN)
    if DECODES:
        share = tl.cdiv(tl.cdiv(end - begin, KEYS), parts) * KEYS
        begin += part * share
        end = tl.minimum(end, begin + share)

    highest, total = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # like a key without a value, before all others
        has_sink = is_live & (part == 0) if DECODES else is_live
        sink = tl.load(sinks + head, has_sink, other=0.0) * (_LOG2_E / SCALE)
        highest, total = tl.where(has_sink, sink, highest), has_sink.to(tl.float32)
    state = tl.zeros((ROWS, PADDED), tl.float32), highest, total
    source = q, q_rope, position, cache if ROPE else cache + kv * _BLOCK * SIZE, table, chosen
    # Every query sees the keys before the earliest one. Wide heads have registers for one loop.
    if not DECODES and not WINDOW and not CHOSEN and PADDED <= 256:
        begin = (earliest + 1) // KEYS * KEYS
        state = _absorb(state, source, 0, begin, SCALE, CAP, 0, 0, KVS, SIZE, ROPE, KEYS, False)
    mixed, highest, total = _absorb(
        state, source, begin, end, SCALE, CAP, WINDOW, CHOSEN, KVS, SIZE, ROPE, KEYS, True
    )

    total = tl.maximum(total, 1.0)  # the highest score's key weighs 1, unless a part has no key
    mixed /= total[:, None]
    if DECODES and parts > 1:
        part_row = number * QUERIES + head
        tl.store(partials + (part_row * SIZE)[:, None] + dimension, mixed, inside)
        # Apart, since a huge score would absorb the total's logarithm.
        tl.store(maxima + part_row, highest, is_live)
        tl.store(totals + part_row, total, is_live)
    else:
        tl.store(out + ((step_row * QUERIES + head) * SIZE)[:, None] + dimension, mixed, inside)


@triton.jit
def _queries(addresses: tl.tensor, inside: tl.tensor) -> tl.tensor:
    q = tl.load(addresses, inside, other=0.0)
    if q.dtype == tl.float32:
        q = q.to(tl.float16)
    return q


@triton.jit
def _cached(addresses: tl.tensor, inside: tl.tensor, q: tl.tensor) -> tl.tensor:
    """In the type of the queries."""
    values = tl.load(addresses, inside, other=0.0)
    if values.dtype == tl.uint8:
        values = from_e4m3(values).to(q.dtype)
    return values


@triton.jit
def _absorb(
    state: tl.tuple,
    source: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    CHOSEN: tl.constexpr,
    KVS: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Take the keys from `begin` to `end` into the running softmax."""
    mixed, highest, total = state
    q, q_rope, position, cache, table, chosen = source
    block_values: tl.constexpr = _BLOCK * (SIZE + ROPE if ROPE else 2 * KVS * SIZE)
    dimension = tl.arange(0, q.shape[1])[None, :]
    for first in range(begin, end, KEYS):
        key = first + tl.arange(0, KEYS)
        # What lies past the end may be anything, even NaN.
        is_held = key < end if MASKED else tl.full((KEYS,), True, tl.int1)
        place = tl.load(chosen + key, is_held, other=0) if CHOSEN else key
        block = tl.load(table + place // _BLOCK, is_held, other=0).to(tl.int64)
        line = cache + (block * block_values + place % _BLOCK * (SIZE + ROPE))[:, None]
        inside = is_held[:, None] & (dimension < SIZE)
        keys = _cached(line + dimension, inside, q)
        scores = tl.dot(q, tl.trans(keys))
        if ROPE:
            turned = tl.arange(0, q_rope.shape[1])[None, :]
            key_ropes = _cached(line + SIZE + turned, is_held[:, None] & (turned < ROPE), q)
            scores = tl.dot(q_rope, tl.trans(key_ropes), scores)
        if CAP > 0:
            scores = 2 * tl.sigmoid(scores * (2 / CAP)) - 1
        if MASKED:
            age = position[:, None] - key[None, :]
            is_visible = (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
            scores = tl.where(is_visible, scores, float("-inf"))

        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2((scores - new_highest[:, None]) * SCALE)
        fading = tl.exp2((highest - new_highest) * SCALE)
        values = keys if ROPE else _cached(line + KVS * _BLOCK * SIZE + dimension, inside, q)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None])
        highest, total = new_highest, total * fading + tl.sum(weights, 1)
    return mixed, highest, total


@triton.jit
def merge_parts(
    partials: tl.tensor,
    maxima: tl.tensor,
    totals: tl.tensor,
    first_parts: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Average one head's results over the parts of a token's context, by their softmax totals."""
    let_next_start()
    token, head = tl.program_id(0), tl.program_id(1)
    begin, end = tl.load(first_parts + token), tl.load(first_parts + token + 1)
    if (end - begin > 1) | (token + head == 0):
        wait_for_earlier()
    if end - begin <= 1:
        return
    dimension = tl.arange(0, PADDED)
    mixed = tl.zeros((PADDED,), tl.float32)
    highest, total = tl.full((), _NO_SCORE, tl.float32), tl.zeros((), tl.float32)
    for first in range(begin, end, PARTS):
        part = first + tl.arange(0, PARTS)
        row = part * QUERIES + head
        scores = tl.load(maxima + row, part < end, other=float("-inf"))
        inside = (part < end)[:, None] & (dimension < SIZE)[None, :]
        results = tl.load(partials + (row * SIZE)[:, None] + dimension[None, :], inside, other=0.0)
        new_highest = tl.maximum(highest, tl.max(scores))
        weights = tl.exp2((scores - new_highest) * SCALE)
        weights *= tl.load(totals + row, part < end, other=0.0)
        fading = tl.exp2((highest - new_highest) * SCALE)
        mixed = mixed * fading + tl.sum(weights[:, None] * results, 0)
        highest, total = new_highest, total * fading + tl.sum(weights)
    tl.store(out + (token * QUERIES + head) * SIZE + dimension, mixed / total, dimension < SIZE)
