"""The convolution and the recurrence of the gated delta rule and of Mamba2, in float32.

A span is cut into runs. After each, the state is stored: in a snapshot's slot, or after the last
run in the span's own. `spans` and `runs` have the fields of `ScannedSpan` and `Run`.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class ScannedSpan(NamedTuple):
    first_row: int
    length: int  # 0 if it only fills the grid of a graph
    has_state: int  # otherwise it starts from zeros
    slot: int
    first_run: int
    end_run: int


class Run(NamedTuple):
    end: int  # in tokens of its span
    slot: int
    # Not carried over from the run before: Triton 3.6 and 3.7 lose a variable of an outer loop
    # that only starts an inner one.
    begin: int


_SPAN_FIELDS = tl.constexpr(len(ScannedSpan._fields))
_RUN_FIELDS = tl.constexpr(len(Run._fields))
_FORGOTTEN = tl.constexpr(-30.0)  # the logarithm of a decay


@triton.jit
def convolve(
    qkv: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor | None,
    histories: tl.tensor,
    spans: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some channels of one span. `histories` has the last inputs, as [slot, token, channel].

    The programs of the grid's last axis take its tokens in turn. Only the first uses the history.
    """
    span = spans + tl.program_id(0) * _SPAN_FIELDS
    first_row, length = tl.load(span).to(tl.int64), tl.load(span + 1)
    has_state, slot = tl.load(span + 2) > 0, tl.load(span + 3).to(tl.int64)
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside, offsets = channel < CHANNELS, tl.arange(0, TOKENS)[:, None].to(tl.int64)
    new = qkv + first_row * CHANNELS + channel
    old = histories + (slot + 1) * (TAPS - 1) * CHANNELS + channel

    for first in range(tl.program_id(2) * TOKENS, length, tl.num_programs(2) * TOKENS):
        token = first + offsets
        is_wanted = inside & (token < length)
        total = tl.full((TOKENS, BLOCK), 0, tl.float32)
        for tap in tl.static_range(TAPS):
            x = _inputs(new, old, token + (tap + 1 - TAPS), is_wanted, has_state, CHANNELS)
            total += x * tl.load(taps + channel * TAPS + tap, inside, other=0.0)
        if bias is not None:
            total += tl.load(bias + channel, inside, other=0.0)
        target = out + (first_row + token) * CHANNELS + channel
        tl.store(target, total * tl.sigmoid(total), is_wanted)

    if tl.program_id(2) > 0:
        return
    is_kept = inside & (offsets < TAPS - 1)
    for number in range(tl.load(span + 4), tl.load(span + 5)):
        run = runs + number * _RUN_FIELDS
        last = _inputs(new, old, tl.load(run) + (1 - TAPS) + offsets, is_kept, has_state, CHANNELS)
        tl.debug_barrier()  # other threads may still be reading what this overwrites
        line = tl.load(run + 1).to(tl.int64) * (TAPS - 1) + offsets
        tl.store(histories + line * CHANNELS + channel, last, is_kept)


@triton.jit
def _inputs(
    new: tl.tensor,
    old: tl.tensor,
    token: tl.tensor,
    is_wanted: tl.tensor,
    has_state: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Negative tokens are those of the history, which ends at `old`."""
    x = tl.load(new + token * CHANNELS, is_wanted & (token >= 0), other=0.0).to(tl.float32)
    return x + tl.load(old + token * CHANNELS, is_wanted & (token < 0) & has_state, other=0.0)


@triton.jit
def scan(
    qkv: tl.tensor,
    rates: tl.tensor,
    log_decays: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor | None,
    states: tl.tensor,
    spans: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    IS_DELTA: tl.constexpr,
    EPSILON: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some values of one head of one span, token by token, with their state in registers.

    `qkv` has been convolved. `states` is [slot, head, value, key].
    """
    span, head = spans + tl.program_id(0) * _SPAN_FIELDS, tl.program_id(1)
    if tl.load(span + 1) == 0:
        return
    first_row = tl.load(span).to(tl.int64)
    has_state, slot = tl.load(span + 2) > 0, tl.load(span + 3).to(tl.int64)
    key = tl.arange(0, PADDED)[None, :]
    value = (tl.program_id(2) * BLOCK + tl.arange(0, BLOCK))[:, None]
    has_key, has_value = key < KEY_SIZE, value < VALUE_SIZE
    keys: tl.constexpr = GROUPS * KEY_SIZE
    width: tl.constexpr = HEADS * VALUE_SIZE
    query, column = head // (HEADS // GROUPS) * KEY_SIZE + key, head * VALUE_SIZE + value
    cells, has_cell = states + column * KEY_SIZE + key, has_key & has_value
    state = tl.load(cells + slot * (width * KEY_SIZE), has_cell & has_state, other=0.0)
    decay_rate, step_bias = -tl.exp(tl.load(log_decays + head)), tl.load(step_biases + head)

    for number in range(tl.load(span + 4), tl.load(span + 5)):
        run = runs + number * _RUN_FIELDS
        for token in range(tl.load(run + 2), tl.load(run)):
            row = first_row + token
            inputs = qkv + row * (2 * keys + width)
            q = tl.load(inputs + query, has_key, other=0.0)
            k = tl.load(inputs + keys + query, has_key, other=0.0)
            v = tl.load(inputs + 2 * keys + column, has_value, other=0.0)
            rate = rates + row * (2 * HEADS if IS_DELTA else HEADS) + head
            step = _softplus(tl.load(rate).to(tl.float32) + step_bias)
            state *= tl.exp(decay_rate * step)
            if IS_DELTA:
                q *= tl.rsqrt((tl.sum(q * q) + EPSILON) * KEY_SIZE)
                k *= tl.rsqrt(tl.sum(k * k) + EPSILON)
                beta = tl.sigmoid(tl.load(rate + HEADS).to(tl.float32))
                state += beta * (v - tl.sum(state * k, 1, keep_dims=True)) * k
            else:
                state += step * v * k
            mixed = tl.sum(state * q, 1, keep_dims=True)
            if skips is not None:
                mixed += tl.load(skips + head) * v
            tl.store(out + row * width + column, mixed, has_value)
        tl.store(cells + tl.load(run + 1).to(tl.int64) * (width * KEY_SIZE), state, has_cell)


@triton.jit
def scan_chunks(
    qkv: tl.tensor,
    rates: tl.tensor,
    log_decays: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor | None,
    states: tl.tensor,
    spans: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    IS_DELTA: tl.constexpr,
    EPSILON: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """As `scan`, but CHUNK tokens at a time, with matmuls. The state still adds up in float32.

    Each token adds the outer product of its key and an update to the state. In the delta rule, an
    update depends on the chunk's earlier ones, which makes a triangular system.
    """
    span, head = spans + tl.program_id(0) * _SPAN_FIELDS, tl.program_id(1)
    if tl.load(span + 1) == 0:
        return
    first_row = tl.load(span).to(tl.int64)
    has_state, slot = tl.load(span + 2) > 0, tl.load(span + 3).to(tl.int64)
    key, value = tl.arange(0, PADDED), (tl.program_id(2) * BLOCK + tl.arange(0, BLOCK))[None, :]
    has_key, has_value = key < KEY_SIZE, value < VALUE_SIZE
    keys: tl.constexpr = GROUPS * KEY_SIZE
    width: tl.constexpr = HEADS * VALUE_SIZE
    query, column = head // (HEADS // GROUPS) * KEY_SIZE + key[None, :], head * VALUE_SIZE + value
    cells, has_cell = states + column * KEY_SIZE + key[:, None], has_key[:, None] & has_value
    state = tl.load(cells + slot * (width * KEY_SIZE), has_cell & has_state, other=0.0)
    decay_rate, step_bias = -tl.exp(tl.load(log_decays + head)), tl.load(step_biases + head)
    # The type of the large matmuls' inputs. A state could overflow float16.
    low: tl.constexpr = tl.bfloat16 if out.dtype.element_ty == tl.bfloat16 else tl.float32
    token = tl.arange(0, CHUNK)
    age = token[:, None] - token[None, :]

    for number in range(tl.load(span + 4), tl.load(span + 5)):
        run = runs + number * _RUN_FIELDS
        end = tl.load(run)
        for first in range(tl.load(run + 2), end, CHUNK):
            row, is_live = first_row + first + token, first + token < end
            inputs, inside = qkv + row[:, None] * (2 * keys + width), is_live[:, None]
            q = tl.load(inputs + query, inside & has_key[None, :], other=0.0)
            k = tl.load(inputs + keys + query, inside & has_key[None, :], other=0.0)
            v = tl.load(inputs + 2 * keys + column, inside & has_value, other=0.0)
            rate = rates + row * (2 * HEADS if IS_DELTA else HEADS) + head
            step = _softplus(tl.load(rate, is_live, other=0.0).to(tl.float32) + step_bias)
            # A decay that leaves nothing must not swallow the digits of later ones.
            decay = tl.where(is_live, tl.maximum(decay_rate * step, _FORGOTTEN), 0.0)
            so_far, overall = tl.cumsum(decay, 0), tl.sum(decay)
            fading = tl.where(age >= 0, tl.exp(so_far[:, None] - so_far[None, :]), 0.0)
            left = tl.exp(so_far)[:, None]  # of the state before the chunk
            if IS_DELTA:
                q *= tl.rsqrt((tl.sum(q * q, 1, keep_dims=True) + EPSILON) * KEY_SIZE)
                k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + EPSILON)
            q, k, before = q.to(low), k.to(low), state.to(low)
            if IS_DELTA:
                beta = tl.sigmoid(tl.load(rate + HEADS, is_live, other=0.0).to(tl.float32))[:, None]
                overlaps = tl.where(age > 0, beta * fading * tl.dot(k, k.T), 0.0)
                updates = tl.dot(_inverse(overlaps), beta * (v - left * tl.dot(k, before)))
            else:
                updates = step[:, None] * v
            scores = (fading * tl.dot(q, k.T)).to(low)
            mixed = tl.dot(scores, updates.to(low), left * tl.dot(q, before))
            if skips is not None:
                mixed += tl.load(skips + head) * v
            tl.store(out + row[:, None] * width + column, mixed, inside & has_value)
            updates *= tl.exp(overall - so_far)[:, None]
            state = tl.dot(k.T, updates.to(low), state * tl.exp(overall))
        tl.store(cells + tl.load(run + 1).to(tl.int64) * (width * KEY_SIZE), state, has_cell)


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Of the identity plus a strictly lower triangle, by doubling the blocks on the diagonal.

    A series of its powers would take as many matmuls, but those grow huge where keys repeat.
    """
    place = tl.arange(0, lower.shape[0])
    distance = place[:, None] ^ place[None, :]
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -lower, 0.0))
    for level in tl.static_range(1, 8):
        if 1 << level < lower.shape[0]:
            between = tl.where(distance >> level == 1, lower, 0.0)
            inverse -= tl.dot(tl.dot(inverse, between), inverse)
    return inverse


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Far below zero, adding 1 would round the exponential away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
