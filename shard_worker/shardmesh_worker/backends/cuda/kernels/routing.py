"""A MoE's choice of experts, the sorting of its rows by expert, and the sum of their results.

A token has a row for each of its CHOSEN experts. `chosen` numbers them among this rank's experts,
and has -1 for another rank's.
"""

import triton
import triton.language as tl

from shardmesh_worker.backends.cuda.kernels.launching import take_turn

# Below every score, so that a token with NaN logits still gets real experts.
_BROKEN, _OUTSIDE_GROUPS = tl.constexpr(-1e30), tl.constexpr(-2e30)


@triton.jit
def route(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    SCORING: tl.constexpr,
    NORMALIZES: tl.constexpr,
    FIRST_MINE: tl.constexpr,
    END_MINE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CHOSEN: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_CHOSEN: tl.constexpr,
) -> None:
    """One token's experts and their weights, as `choose_experts` gives them."""
    take_turn()
    token, experts = tl.program_id(0).to(tl.int64), GROUPS * GROUP_SIZE
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    expert, exists = group * GROUP_SIZE + member, (group < GROUPS) & (member < GROUP_SIZE)
    x = tl.load(logits + token * experts + expert, exists, other=float("-inf"))
    bias = tl.load(choice_bias + expert, exists, other=0.0)
    if SCORING == "softmax":
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(x)
    ranked = tl.where(exists, tl.maximum(scores + bias, _BROKEN), float("-inf"))
    ranked = tl.where(ranked == ranked, ranked, _BROKEN)
    if CHOSEN_GROUPS < GROUPS:
        is_kept = _best_groups(ranked, CHOSEN_GROUPS, GROUP_SIZE)[:, None]
        ranked = tl.where(is_kept | ~exists, ranked, _OUTSIDE_GROUPS)

    choice = tl.arange(0, PADDED_CHOSEN)
    best, places = tl.zeros((PADDED_CHOSEN,), tl.int32), tl.full(x.shape, -1, tl.int32)
    for number in tl.static_range(CHOSEN):
        winner = tl.min(tl.where(exists & (ranked == tl.max(ranked)), expert, experts))
        is_winner = exists & (expert == winner)
        ranked = tl.where(is_winner, float("-inf"), ranked)
        best, places = tl.where(choice == number, winner, best), tl.where(is_winner, number, places)
    if NORMALIZES:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0)) + 1e-20
    scores *= tl.load(scales + expert, exists, other=0.0)
    tl.store(weights + token * CHOSEN + places, scores, places >= 0)
    own = tl.where((best >= FIRST_MINE) & (best < END_MINE), best - FIRST_MINE, -1)
    tl.store(chosen + token * CHOSEN + choice, own, choice < CHOSEN)


@triton.jit
def _best_groups(ranked: tl.tensor, COUNT: tl.constexpr, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """A group counts by its two best experts."""
    merit, first = tl.max(ranked, 1, return_indices=True)
    if GROUP_SIZE > 1:
        is_first = tl.arange(0, ranked.shape[1])[None, :] == first[:, None]
        merit += tl.max(tl.where(is_first, float("-inf"), ranked), 1)
    group = tl.arange(0, ranked.shape[0])
    is_tie = (merit[None, :] == merit[:, None]) & (group[None, :] < group[:, None])
    return tl.sum(((merit[None, :] > merit[:, None]) | is_tie).to(tl.int32), 1) < COUNT


@triton.jit(do_not_specialize=["row_count"])
def sort_rows(
    chosen: tl.tensor,
    row_count: tl.tensor,
    starts: tl.tensor,
    members: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """List one expert's rows, after those of all lower experts. Other ranks' rows come first."""
    take_turn()
    expert, offsets = tl.program_id(0) - 1, tl.arange(0, BLOCK)
    lower = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, row_count, BLOCK):
        lower += tl.load(chosen + first + offsets, first + offsets < row_count, expert) < expert
    end = tl.sum(lower)
    for first in range(0, row_count, BLOCK):
        row = first + offsets
        is_own = tl.load(chosen + row, row < row_count, other=-2) == expert
        tl.store(members + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, row, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(starts + expert + 1, end)


@triton.jit
def sum_experts(
    results: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The weighted sum of a token's rows. Those of other ranks' experts hold junk."""
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0, tl.float32)
    for choice in tl.static_range(CHOSEN):
        row = token * CHOSEN + choice
        result = tl.load(results + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
        total += tl.where(tl.load(chosen + row) >= 0, result * tl.load(weights + row), 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
