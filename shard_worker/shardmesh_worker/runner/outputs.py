"""A step's result, gathered while it is queued. Only `result` waits for a device."""

import itertools
from array import array
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from shardmesh_protos.v1.membership_pb2 import Step, StepResult
from shardmesh_protos.v1.tokens_pb2 import SampledToken
from shardmesh_worker.backends.interface import Ids
from shardmesh_worker.backends.staging import Download, Marker, start_download, start_upload
from shardmesh_worker.runner.sequence import Sequence
from shardmesh_worker.sampling.logprobs import Logprobs, logprobs_of


class Sampled:
    """A token for each of some sequences, on its way to the host."""

    def __init__(self, sequences: list[Sequence], logits: Tensor, *, reports: bool) -> None:
        """It takes the logits that it needs before the sampler changes them."""
        self.sequences = sequences
        self._faults = [one.grammar and one.grammar.fault for one in sequences]
        # By the count of alternatives, so that the order of equal ones cannot depend on the batch.
        self._asking: dict[int, list[int]] = defaultdict(list)
        for row, sequence in enumerate(sequences if reports else ()):
            if sequence.alternatives is not None:
                self._asking[sequence.alternatives].append(row)
        indices = (start_upload(torch.tensor(one), logits.device) for one in self._asking.values())
        self._logits = [(rows, logits[rows]) for rows in indices]

    def download(self, tokens: Ids, device: torch.device) -> None:
        self._logprobs = [
            logprobs_of(logits, torch.as_tensor(tokens)[rows], alternatives).downloading()
            for alternatives, (rows, logits) in zip(self._asking, self._logits, strict=True)
        ]
        self._logits.clear()
        copy = start_download(tokens) if isinstance(tokens, Tensor) else tokens.copy()
        self.tokens = Download(copy, Marker(device).place())

    def wait(self) -> list[list[int]]:
        """Each sequence's tokens."""
        self.tokens.arrival.wait()
        tokens: list[list[int]] = self.tokens.values.reshape(-1, 1).tolist()
        return tokens

    def details(self) -> dict[int, SampledToken]:
        """By row, for the tokens of which there is more to say than their ids."""
        details: dict[int, SampledToken] = defaultdict(SampledToken)
        for rows, logprobs in zip(self._asking.values(), self._logprobs, strict=True):
            logprobs.report([details[row] for row in rows])
        for row, fault in enumerate(self._faults):
            if fault:
                details[row].grammar_fault = fault
        return details


class Verified:
    """The tokens of a GPU's pass with `width` drafts a sequence, on their way to the host."""

    def __init__(
        self, sequences: list[Sequence], width: int, tokens: Tensor, accepted: Tensor
    ) -> None:
        self.sequences, self.width = sequences, width
        self._downloads = [start_download(one[: len(sequences)]) for one in (tokens, accepted)]
        self._arrival = Marker(tokens.device).place()

    def wait(self) -> list[list[int]]:
        self._arrival.wait()
        rows = zip(*(one.tolist() for one in self._downloads), strict=True)
        return [tokens[: accepted + 1] for tokens, accepted in rows]

    def details(self) -> dict[int, SampledToken]:
        return {}


class _Scores(NamedTuple):
    sequence_id: int
    start: int
    token_ids: "array[int]"
    logprobs: Logprobs


class StepOutputs:
    def __init__(self, step: Step, sampling: list[Sequence]) -> None:
        """`sampling` are the sequences whose tokens this rank reports, in the step's order."""
        self.passes = 0
        self.sampled: list[Sampled | Verified] = []
        self._scores: list[_Scores] = []
        self._pooled: Tensor | None = None
        self._epoch, self._number, self._sampling = step.epoch, step.number, sampling

    def add_scores(self, sequence: Sequence, start: int, logits: Tensor) -> None:
        """Of the prompt's tokens from `start` on."""
        token_ids = sequence.tokens[start : start + len(logits)]
        chosen = start_upload(torch.tensor(token_ids), logits.device)
        logprobs = logprobs_of(logits, chosen, sequence.prompt_alternatives).downloading()
        self._scores.append(_Scores(sequence.id, start, token_ids, logprobs))

    def add_pooled(self, results: list[Tensor]) -> None:
        self._pooled = start_download(torch.stack(results)) if results else None

    def result(self, done: Marker) -> StepResult:
        done.wait()
        result = StepResult(epoch=self._epoch, number=self._number, passes=self.passes)
        only = self.sampled[0] if len(self.sampled) == 1 else None
        if self._pooled is not None:
            result.token_ids.extend([0] * len(self._pooled))
            rows = enumerate(self._pooled.numpy())
            details = {place: SampledToken(pooled=row.tobytes()) for place, row in rows}
        elif isinstance(only, Sampled) and only.sequences == self._sampling:  # as in a large batch
            result.counts.extend([1] * len(self._sampling))
            result.token_ids.extend(only.tokens.values.tolist())
            details = only.details()
        else:
            details = self._gather_passes(result)
        for place, detail in details.items():
            detail.token_id = result.token_ids[place]
            result.details[place].CopyFrom(detail)
        for sequence_id, start, token_ids, logprobs in self._scores:
            scores = result.prompt_scores[sequence_id]
            scores.start = scores.start or start
            logprobs.report([scores.tokens.add(token_id=token) for token in token_ids])
        return result

    def _gather_passes(self, result: StepResult) -> dict[int, SampledToken]:
        """Adds each sequence's tokens, and returns the details by their places among those."""
        tokens: dict[Sequence, list[int]] = {sequence: [] for sequence in self._sampling}
        details: list[tuple[Sequence, int, SampledToken]] = []  # with its place among its own
        for sampled in self.sampled if self._sampling else ():
            for sequence, own in zip(sampled.sequences, sampled.wait(), strict=True):
                tokens[sequence] += own
            for row, detail in sampled.details().items():
                sequence = sampled.sequences[row]
                details.append((sequence, len(tokens[sequence]) - 1, detail))
        result.counts.extend([*map(len, tokens.values())])
        result.token_ids.extend([*itertools.chain.from_iterable(tokens.values())])
        firsts = dict(zip(tokens, itertools.accumulate(result.counts, initial=0), strict=False))
        return {firsts[sequence] + place: detail for sequence, place, detail in details}
