"""How many draft tokens each sequence gets, where the host has each token at once.

Every rank of a stage proposes the same ones, since all this depends on token ids alone.
"""

from collections.abc import Callable

from shardmesh_worker.runner.sequence import Drafting, Sequence
from shardmesh_worker.speculation.mtp import MtpDrafts

# Up to about here a pass waits for the weights, so that further rows cost little.
CHEAP_ROWS = 12
_LONGEST_PAUSE = 32

Drafts = Callable[[list[Sequence], list[int]], list[list[int]]]  # up to so many tokens for each


class Proposer:
    def __init__(self, drafts: Drafts, most: int, state_slots: range) -> None:
        """A recurrent model rolls back rejected drafts from `state_slots`."""
        self.state_slots = state_slots
        self.observe = drafts.observe if isinstance(drafts, MtpDrafts) else None
        self._drafts = drafts
        self._most = most

    def propose(self, sequences: list[Sequence], rows: int) -> list[list[int]]:
        """`rows` are those that the pass has anyway."""
        spare, counts = max(0, CHEAP_ROWS - rows), []
        for index, sequence in enumerate(sequences):
            state, share = sequence.drafting, -(-spare // (len(sequences) - index))
            count = min(state.width, self._most, share, sequence.room - 1)
            counts.append(0 if state.pause else count)
            state.pause = max(0, state.pause - 1)
            spare -= counts[-1]
        return self._drafts(sequences, counts)

    def record(self, sequence: Sequence, proposed: int, accepted: int) -> None:
        adapt(sequence.drafting, self._most, proposed, accepted)
        sequence.drafting.computed = min(sequence.drafting.computed, sequence.computed)


def adapt(state: Drafting, most: int, proposed: int, accepted: int) -> None:
    """Propose more while the acceptance rate is high, and ever more rarely while it is zero."""
    state.width = min(most, 2 * state.width) if accepted == proposed else max(2, accepted + 1)
    state.misses = 0 if accepted else min(state.misses + 1, _LONGEST_PAUSE.bit_length())
    state.pause = 2**state.misses // 2 if state.misses > 1 else 0
