"""Cuts the work of a pipeline into steps that keep all its stages busy."""

import math
from collections.abc import Collection, Iterable

from shardmesh_scheduler.core.plan import Limits
from shardmesh_scheduler.core.sequence import Sequence

# Later stages idle while a first piece of the prompts gets to them, so it should be small. But a
# piece below this share of the budget would not pay for its pass over the weights.
_PIECES_PER_STAGE, _LEAST_PIECE = 4, 1 / 4


def next_microbatch(
    running: Collection[Sequence], waiting: Iterable[Sequence], limits: Limits, steps_in_flight: int
) -> tuple[Iterable[Sequence], int]:
    """The sequences that the next step may take further, and its budget of tokens.

    The first stage cannot go on with a sequence before the last has sampled. So decoding is cut
    into as many equal steps as there are stages.
    """
    stages, budget = limits.stages, limits.step_tokens
    if stages == 1 or not limits.chunks_prompts:
        return running, budget
    ready = [one for one in running if one.planned < len(one.tokens)]
    decoding = [one for one in ready if one.unplanned == 1][: math.ceil(len(running) / stages)]
    prefilling = [one for one in ready if one.unplanned > 1]
    pending, pieces = sum(one.unplanned for one in prefilling), stages * _PIECES_PER_STAGE
    for sequence in waiting if len(running) < limits.sequences else ():
        if (pending := pending + len(sequence.tokens)) >= pieces * budget:
            break
    if not pending and steps_in_flight >= stages:
        return [], 0  # a further step of decoding would only read the weights once more
    tokens = len(decoding) + math.ceil(max(_LEAST_PIECE * budget, pending / pieces))
    return decoding + prefilling, min(tokens, budget)
