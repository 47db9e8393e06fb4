"""Picking a token from each row of logits. Nothing here sorts the vocabulary.

A row is cut into segments, and the first pass keeps each one's maximum. Later passes read only the
segments that can matter. Tokens that the filters keep are drawn by the Gumbel-max trick. The noise
is the same hash of the row's key as on the other back ends.

`history` has a row for each running sequence: twice the times that a token was generated, plus one
if it is in the prompt. So do `biases`, which count only where the settings say so, and `allowed`,
with a bit for each token. A row of `settings` has a `Choice`'s numbers in order, without its key.
"""

import triton
import triton.language as tl

from shardmesh_worker.backends.cuda.kernels.launching import take_turn

SEGMENT = tl.constexpr(64)
_SETTINGS = tl.constexpr(8)
# Logits are held within this, and NaN is taken as its negative, so that every search ends.
_LIMIT = tl.constexpr(1e30)


@triton.jit
def adjust_logits(
    logits: tl.tensor,
    history: tl.tensor,
    biases: tl.tensor,
    allowed: tl.tensor,
    sampler_rows: tl.tensor,
    settings: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    VOCABULARY: tl.constexpr,
    SEGMENTS: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Apply the bias, the penalties and the mask to COUNT segments of a row, in place.

    For top-p, `masses` gets the sum of each segment's weights, of which its maximum has 1.
    """
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    segment = tl.program_id(1) * COUNT + tl.arange(0, COUNT)
    tokens = segment[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    inside, own = tokens < VOCABULARY, settings + row * _SETTINGS
    sampler_row = tl.load(sampler_rows + row).to(tl.int64)
    repetition, presence, frequency = tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    given = tl.load(logits + row * VOCABULARY + tokens, inside, other=0.0)
    x = given
    if tl.load(own + 7) != 0:
        x += tl.load(biases + sampler_row * VOCABULARY + tokens, inside, other=0.0)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        seen = tl.load(history + sampler_row * VOCABULARY + tokens, inside, other=0)
        x = tl.where(seen > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x -= tl.where(seen > 1, (seen >> 1) * frequency + presence, 0.0)
    mask = allowed + sampler_row * ((VOCABULARY + 7) // 8)
    bits = tl.load(mask + (tokens >> 3), inside, other=0).to(tl.int32)
    is_allowed = (bits >> (tokens & 7) & 1) != 0
    x = tl.where(is_allowed & (x > -_LIMIT), tl.minimum(x, _LIMIT), -_LIMIT)
    tl.store(logits + row * VOCABULARY + tokens, x, inside & (x != given))

    highest = tl.max(tl.where(inside, x, -_LIMIT), 1)
    tl.store(maxima + row * SEGMENTS + segment, highest, segment < SEGMENTS)
    if tl.load(own + 2) < 1:
        weights = tl.exp(_coldness(tl.load(own)) * (x - highest[:, None]))
        mass = tl.sum(tl.where(inside, weights, 0.0), 1)
        tl.store(masses + row * SEGMENTS + segment, mass, segment < SEGMENTS)


@triton.jit
def _coldness(temperature: tl.tensor) -> tl.tensor:
    """A logit weighs exp(coldness * (logit - highest)), so a coldness of 0 counts logits."""
    return 1 / tl.maximum(temperature, 1 / _LIMIT)


@triton.jit
def _cut(
    row: tl.tuple,
    pivot: tl.tensor,
    coldness: tl.tensor,
    VOCABULARY: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """The weight of the logits from `pivot` up, the least of them, and the greatest of the rest."""
    logits, listed, maxima, highest = row
    is_listed = (maxima >= pivot).to(tl.int32)
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(listed + tl.cumsum(is_listed, 0) - 1, tl.arange(0, maxima.shape[0]), is_listed > 0)
    tl.debug_barrier()
    count = tl.sum(is_listed)
    # Nothing is reduced inside the loop, and the list is read one step ahead.
    weight = tl.zeros((COUNT, SEGMENT), tl.float32)
    above, below = (
        tl.full(weight.shape, _LIMIT, tl.float32),
        tl.full(weight.shape, -_LIMIT, tl.float32),
    )
    place, outside = tl.arange(0, COUNT)[:, None], tl.cdiv(VOCABULARY, SEGMENT)
    segment = tl.load(listed + place, place < count, other=outside)
    for end in range(COUNT, count + COUNT, COUNT):
        tokens = segment * SEGMENT + tl.arange(0, SEGMENT)[None, :]
        x = tl.load(logits + tokens, tokens < VOCABULARY, other=-2 * _LIMIT)
        segment = tl.load(listed + end + place, end + place < count, other=outside)
        weight += tl.where(x >= pivot, tl.exp(coldness * (x - highest)), 0.0)
        above = tl.where(x >= pivot, tl.minimum(above, x), above)
        below = tl.where(x >= pivot, below, tl.maximum(below, x))
    unlisted = tl.max(tl.where(is_listed > 0, -_LIMIT, maxima))
    return tl.sum(weight), tl.min(above), tl.maximum(tl.max(below), unlisted)


@triton.jit
def _last_needed(
    row: tl.tuple,
    goal: tl.tensor,
    low: tl.tensor,
    coldness: tl.tensor,
    VOCABULARY: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The greatest logit from which the weights up to the highest reach `goal`.

    Bisects. Both ends move to real logits, so about ten steps are enough.
    """
    _, _, maxima, highest = row
    weights, high = tl.exp(coldness * (maxima - highest)), highest
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((low < middle) & (middle < high), middle, high)
        if tl.sum(tl.where(maxima >= pivot, weights, 0.0)) >= goal:  # by the maxima alone
            low = tl.min(tl.where(maxima >= pivot, maxima, _LIMIT))
        else:
            weight, above, below = _cut(row, pivot, coldness, VOCABULARY, COUNT)
            low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return low


@triton.jit
def find_floors(
    logits: tl.tensor,
    settings: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    listed: tl.tensor,
    floors: tl.tensor,
    VOCABULARY: tl.constexpr,
    SEGMENTS: tl.constexpr,
    PADDED: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """The least logit that top-k, then top-p, then min-p keep. Greedy keeps only the highest."""
    take_turn()
    index, segment = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    own, place = settings + index * _SETTINGS, index * SEGMENTS + segment
    temperature, top_k = tl.load(own), tl.load(own + 1)
    top_p, min_p = tl.load(own + 2), tl.load(own + 3)
    peaks = tl.load(maxima + place, segment < SEGMENTS, other=-2 * _LIMIT)
    highest = tl.max(peaks)
    floor = highest
    if temperature > 0:
        row = logits + index * VOCABULARY, listed + index * SEGMENTS, peaks, highest
        floor, coldness = tl.full((), -_LIMIT, tl.float32), _coldness(temperature)
        has_top_k = (top_k > 0) & (top_k < VOCABULARY)
        if has_top_k:
            floor = _last_needed(row, top_k, floor, 0.0, VOCABULARY, COUNT)
        if top_p < 1:
            if has_top_k:
                total, _, _ = _cut(row, floor, coldness, VOCABULARY, COUNT)
            else:
                mass = tl.load(masses + place, segment < SEGMENTS, other=0.0)
                total = tl.sum(mass * tl.exp(coldness * (peaks - highest)))
            floor = _last_needed(row, top_p * total, floor, coldness, VOCABULARY, COUNT)
        if min_p > 0:
            floor = tl.maximum(floor, highest + tl.minimum(temperature * tl.log(min_p), 0.0))
    tl.store(floors + index, floor)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def _exponential(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """-log(u), for the token's number u in (0, 1)."""
    bits = _scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32))
    bits = _scramble(bits ^ (key >> 32).to(tl.uint32))
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    # Winners have u near 1, where float32 cannot tell them apart, but it holds 1 - u well.
    rest = ((0xFFFFFFFF - bits.to(tl.int64)).to(tl.float32) + 0.5) * 2.0**-32
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4))))
    return tl.where(rest < 1 / 32, series, -tl.log(u))


@triton.jit
def sample_parts(
    logits: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    maxima: tl.tensor,
    floors: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    VOCABULARY: tl.constexpr,
    SEGMENTS: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """The best token in COUNT segments of a row, and its score."""
    take_turn()
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    segment, floor = part * COUNT + tl.arange(0, COUNT), tl.load(floors + row)
    peaks = tl.load(maxima + row * SEGMENTS + segment, segment < SEGMENTS, other=-_LIMIT)
    best, offset = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.int32)
    if tl.max(peaks) >= floor:
        tokens = part * (COUNT * SEGMENT) + tl.arange(0, COUNT * SEGMENT)
        x = tl.load(logits + row * VOCABULARY + tokens, tokens < VOCABULARY, other=float("-inf"))
        score = tl.where(x >= floor, x, float("-inf"))
        temperature = tl.load(settings + row * _SETTINGS)
        if temperature > 0:  # the logarithm of speed over length, times the temperature
            score -= temperature * tl.log(_exponential(tl.load(keys + row), tokens))
        best, offset = tl.max(score, 0, return_indices=True)
    place = row * tl.num_programs(1) + part
    tl.store(scores + place, best)
    tl.store(winners + place, part * (COUNT * SEGMENT) + offset)


@triton.jit
def pick_best(
    scores: tl.tensor,
    winners: tl.tensor,
    tokens: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    first = tl.program_id(0) * PARTS
    parts = tl.arange(0, BLOCK)
    best = tl.argmax(tl.load(scores + first + parts, parts < PARTS, other=float("-inf")), 0)
    tl.store(tokens + tl.program_id(0), tl.load(winners + first + best))


@triton.jit
def remember(
    tokens: tl.tensor,
    sampler_rows: tl.tensor,
    last_tokens: tl.tensor,
    history: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    take_turn()
    token = tl.load(tokens + tl.program_id(0))
    sampler_row = tl.load(sampler_rows + tl.program_id(0))
    tl.store(last_tokens + sampler_row, token)
    seen = history + sampler_row.to(tl.int64) * VOCABULARY + token
    tl.store(seen, tl.load(seen) + 2)
