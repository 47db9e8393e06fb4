"""The proposers of a GPU. They never wait for it, and CUDA graphs can hold their work."""

# ruff: noqa: B027 (a proposer needs only some of the hooks)

import abc
from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from shardmesh_worker.backends.interface import Choice, Penalties
from shardmesh_worker.backends.staging import StepLimits, start_upload
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.model.kv_cache import SequenceSpan
from shardmesh_worker.runner.batch import Batch
from shardmesh_worker.runner.executor import EagerExecutor
from shardmesh_worker.runner.sequence import Sequence
from shardmesh_worker.speculation.ngram import NGRAMS


class PassInputs(NamedTuple):
    """On the device, for each sequence of a speculative pass."""

    sampler_rows: Tensor
    last_tokens: Tensor
    positions: Tensor  # of those
    shifts: Tensor  # how far that is past the position in the host's spans
    keys: Tensor  # [token of the pass, sequence], for the noise


class DeviceProposer(abc.ABC):
    """`propose` and `review` run in graphs. Each follows its own staging."""

    reads_states = False

    def warm_up(self) -> None:
        """Take as much memory as any step will."""

    def enter(self, sequences: list[Sequence]) -> None:
        """Before the first of some speculative passes. The host knows all their tokens."""

    def stage_proposal(self, spans: list[SequenceSpan], choices: list[Choice]) -> None:
        """`spans` and `choices` are the served model's, with any padding."""

    @abc.abstractmethod
    def propose(self, inputs: PassInputs, width: int) -> Tensor:
        """[sequence, draft token]"""

    def stage_review(self, spans: list[SequenceSpan]) -> None:
        """After the proposal has been queued."""

    def review(self, inputs: PassInputs, tokens: Tensor, states: Tensor, accepted: Tensor) -> None:
        """`tokens` has what each row of the pass has sampled, also after a rejected draft."""

    def observe(self, sequences: list[Sequence], batch: Batch, states: Tensor) -> None:
        """After a pass without drafts, if it `reads_states`."""


class DeviceNgrams(DeviceProposer):
    """The drafts of `ngram_drafts`. Without a match, they are the start of the text."""

    def __init__(
        self, sequences: int, limits: StepLimits, width: int, device: torch.device
    ) -> None:
        self._margin, self._length = max(NGRAMS) - 1, limits.length
        shape = sequences, self._margin + limits.length + width + 1
        self._texts = torch.zeros(shape, dtype=torch.int64, device=device)
        self._texts[:, : self._margin] = -1  # so that no match reaches before the text
        self._places = torch.arange(limits.length + width + 1, device=device)

    def enter(self, sequences: list[Sequence]) -> None:
        for text, sequence in zip(self._texts[:, self._margin :], sequences, strict=False):
            tokens = torch.frombuffer(sequence.tokens[:], dtype=torch.int64)
            text[: len(tokens)] = start_upload(tokens, text.device)

    def propose(self, inputs: PassInputs, width: int) -> Tensor:
        end, places = inputs.positions[:, None], self._places[: self._length]
        texts = self._texts[: len(end)]
        is_match, levels = places < end, torch.zeros_like(end)
        for back in range(max(NGRAMS)):
            earlier = texts[:, self._margin - back :]
            is_match = is_match & (earlier[:, : self._length] == earlier.gather(1, end))
            if back + 1 in NGRAMS:
                levels = levels + is_match
        found = (levels * (self._length + 1) + places * (levels > 0)).argmax(1, keepdim=True)
        following = found + 1 + self._places[:width] % (end - found).clamp_(min=1)
        return texts[:, self._margin :].gather(1, following)

    def review(self, inputs: PassInputs, tokens: Tensor, states: Tensor, accepted: Tensor) -> None:
        places = inputs.positions[:, None] + self._places[1 : tokens.shape[1] + 1]
        self._texts[: len(tokens), self._margin :].scatter_(1, places, tokens)


class _ModelProposer(DeviceProposer):
    """With the noise that the served model will get, both often draw the same token."""

    def __init__(self, executor: EagerExecutor) -> None:
        self._executor = executor

    def stage_proposal(self, spans: list[SequenceSpan], choices: list[Choice]) -> None:
        self._executor.cache.begin_step([SequenceSpan(one.start, 1, one.tables) for one in spans])
        plain = [Choice(row, one.draw, Penalties()) for row, one in enumerate(choices)]
        self._executor.sampler.begin_step(plain)

    def _draw(self, states: Tensor, keys: Tensor) -> Tensor:
        return self._executor.draw(self._executor.logits(states), keys)

    def _forward(self, inputs: object) -> Tensor:
        states: Tensor = self._executor.model.forward(
            inputs, ForwardContext(self._executor.cache), None
        )
        return states


class DeviceDraftModel(_ModelProposer):
    def warm_up(self) -> None:
        self._executor.warm_up()

    def enter(self, sequences: list[Sequence]) -> None:
        most = self._executor.limits.tokens
        for sequence in sequences:
            for start in range(sequence.drafting.computed, sequence.computed, most):
                tokens = sequence.tokens[start : min(start + most, sequence.computed)]
                batch = Batch()
                span = SequenceSpan(start, len(tokens), sequence.tables)
                batch.add_prefill(span, tokens, scored=0, samples=False)
                self._executor.forward(batch)

    def propose(self, inputs: PassInputs, width: int) -> Tensor:
        """It also reads the last draft, so that its cache is complete if all are accepted."""
        cache, tokens = self._executor.cache, [inputs.last_tokens]
        cache.shift(inputs.shifts)
        for keys in inputs.keys[:width]:
            tokens.append(self._draw(self._forward(tokens[-1]), keys))
            cache.shift(torch.ones_like(inputs.shifts))
        self._forward(tokens[-1])
        return torch.stack(tokens[1:], 1)


class DeviceMtp(_ModelProposer):
    reads_states = True

    def __init__(self, executor: EagerExecutor, served: EagerExecutor) -> None:
        super().__init__(executor)
        backend, self._served = executor.backend, served
        # By sampler row, the head's state from which the next draft comes.
        rows = served.limits.sequences + 1
        self._states = backend.from_tensor(backend.residual(rows, executor.model.hidden_size))

    def warm_up(self) -> None:
        executor = self._executor
        for batch in self._served.largest_batches():
            states = executor.backend.residual(len(batch.token_ids), executor.model.hidden_size)
            token_ids = executor.backend.indices(batch.token_ids)
            executor.forward(batch, (token_ids, executor.backend.from_tensor(states)))

    def propose(self, inputs: PassInputs, width: int) -> Tensor:
        states, tokens, shifts = self._states[inputs.sampler_rows], list[Tensor](), inputs.shifts
        for keys in inputs.keys[:width]:
            if tokens:
                self._executor.cache.shift(shifts)
                states, shifts = self._forward((tokens[-1], states)), torch.ones_like(shifts)
            tokens.append(self._draw(states, keys))
        return torch.stack(tokens, 1)

    def stage_review(self, spans: list[SequenceSpan]) -> None:
        plain = [SequenceSpan(*span[:3]) for span in spans]
        self._executor.cache.begin_step(plain, token_by_token=True)

    def review(self, inputs: PassInputs, tokens: Tensor, states: Tensor, accepted: Tensor) -> None:
        count, length = tokens.shape
        self._executor.cache.shift(inputs.shifts[:, None].expand(count, length).flatten())
        own = self._forward((tokens.flatten(), states))
        kept = torch.arange(0, count * length, length, device=own.device) + accepted
        self._states[inputs.sampler_rows] = own[kept]

    def observe(self, sequences: list[Sequence], batch: Batch, states: Tensor) -> None:
        indices, own, sampled = self._executor.backend.indices, Batch(), dict[int, int]()
        for sequence, span in zip(sequences, batch.spans, strict=True):
            following = sequence.tokens[span.start + 1 : span.start + span.length + 1]
            if span.start + span.length >= sequence.admitted_length:  # the host may not know it yet
                following[span.length - 1 :] = array("q", [0])
                sampled[len(own.token_ids) + span.length - 1] = sequence.sampler_row
            own.add_prefill(SequenceSpan(*span[:3]), following, scored=0, samples=True)
        token_ids = indices(own.token_ids)
        if sampled:
            last_tokens = self._served.sampler.last_tokens[indices([*sampled.values()])]
            token_ids[indices([*sampled])] = last_tokens
        rows = indices([sequence.sampler_row for sequence in sequences])
        self._states[rows] = self._executor.forward(own, (token_ids, states))
