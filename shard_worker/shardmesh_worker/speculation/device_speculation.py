"""When a GPU's passes have draft tokens, and how the host follows them one pass behind.

Every rank of a stage decides alike, since each reads the same results at the same points.
"""

from collections import deque

from shardmesh_worker.runner.outputs import Sampled, Verified
from shardmesh_worker.runner.sequence import Drafting, Sequence
from shardmesh_worker.speculation.device_verifier import DeviceVerifier
from shardmesh_worker.speculation.proposer import adapt


class DeviceSpeculation:
    """The host waits for the latest pass only when speculation starts or stops."""

    def __init__(self, verifier: DeviceVerifier, most: int) -> None:
        self.proposer = verifier.proposer
        self.verifier, self._most = verifier, most
        self._drafting = Drafting(0)  # a pass has one width, so its sequences adapt together
        self._unread: deque[Sampled | Verified] = deque()
        self._sequences: list[Sequence] = []  # of the latest pass, if it had drafts

    def try_pass(self, sequences: list[Sequence]) -> Verified | None:
        """None if this pass must go without drafts. Then every `computed` is exact."""
        self._read(but=1)
        widths = self._wanted_widths(sequences)
        is_going = sequences == self._sequences and bool(self._fitting(sequences, widths))
        if not is_going and (widths or self._sequences):
            self._read(but=0)
        if not (widths := self._fitting(sequences, widths)):
            self._sequences = []
            return None
        if not is_going:
            self.proposer.enter(sequences)
        self._sequences = sequences
        verified = self.verifier.launch(sequences, widths[-1], self._unknown_drafts)
        for sequence in sequences:
            sequence.computed += 1
        self._unread.append(verified)
        return verified

    def follow(self, sampled: Sampled) -> None:
        """The tokens of a pass without drafts."""
        self._unread.append(sampled)

    @property
    def _unknown_drafts(self) -> int:
        return sum(one.width for one in self._unread if isinstance(one, Verified))

    def _wanted_widths(self, sequences: list[Sequence]) -> list[int]:
        drafting, widths = self._drafting, self.verifier.widths(len(sequences))
        if not widths or not all(one.takes_device_drafts for one in sequences):
            return []
        if drafting.pause:
            drafting.pause -= 1
            return []
        return widths[: 1 + sum(width < drafting.width for width in widths)]

    def _fitting(self, sequences: list[Sequence], widths: list[int]) -> list[int]:
        return [
            one for one in widths if all(self._unknown_drafts + one < s.room for s in sequences)
        ]

    def _read(self, but: int) -> None:
        while len(self._unread) > but:
            result = self._unread.popleft()
            tokens = result.wait()
            for sequence, own in zip(result.sequences, tokens, strict=True):
                sequence.append(own)
                sequence.computed += len(own) - 1
                if isinstance(result, Verified):
                    sequence.drafting.computed = sequence.computed
            if isinstance(result, Verified):
                accepted = round(sum(map(len, tokens)) / len(tokens) - 1)
                adapt(self._drafting, self._most, result.width, accepted)
