"""Runs the scheduler's steps one at a time, on a back end that computes while the host waits."""

from array import array
from typing import TYPE_CHECKING, Generic

import numpy as np
import torch

from shardmesh_protos.v1.membership_pb2 import Step, StepResult
from shardmesh_protos.v1.tokens_pb2 import SampledToken
from shardmesh_worker.backends.interface import HostBackend, PagedAttention, Rows, Span
from shardmesh_worker.rank.decoder import BLIND, Decoder, Model, Sight
from shardmesh_worker.rank.grammars import Grammars
from shardmesh_worker.rank.prompt_scores import PromptScores
from shardmesh_worker.rank.sampler import sample
from shardmesh_worker.rank.sequence import Sequence
from shardmesh_worker.rank.stage import Stage

if TYPE_CHECKING:  # it imports transformers
    from shardmesh_worker.rank.sight import Eyes

# Logits are the largest activations by far, so only this many rows of them exist at a time.
_LOGIT_ROWS = 24


class Runner(Generic[Rows]):
    def __init__(
        self,
        decoder: Model[Rows],
        attention: PagedAttention[Rows],
        backend: HostBackend[Rows],
        stage: Stage,
        eyes: "Eyes | None" = None,
    ) -> None:
        self.grammars = Grammars()
        self._decoder: Model[Rows] = decoder
        self._attention: PagedAttention[Rows] = attention
        self._backend: HostBackend[Rows] = backend
        self._stage = stage
        self._eyes = eyes
        self._sequences: dict[int, Sequence] = {}

    def run(self, step: Step) -> StepResult:
        for sequence_id in step.released_ids:
            del self._sequences[sequence_id]
        for admission in step.admissions:
            sequence = Sequence(admission, self.grammars, samples=self._stage.samples)
            self._sequences[admission.sequence_id] = sequence

        token_ids = array("q")
        sequences, spans, last_rows, sampling = [], [], [], []
        scores, scored_rows = PromptScores(), list[int]()
        for chunk in step.chunks:
            sequence = self._sequences[chunk.sequence_id]
            sequence.blocks.extend(chunk.new_blocks)
            if chunk.start == len(sequence.tokens):  # a later stage has sampled it
                sequence.tokens.append(chunk.first_token)
            end = chunk.start + chunk.count
            scored_rows += range(len(token_ids), len(token_ids) + scores.add(chunk, sequence))
            token_ids += sequence.tokens[chunk.start : end]
            sequences.append(sequence)
            spans.append(Span(chunk.start, chunk.count, sequence.blocks))
            if end == len(sequence.tokens):
                last_rows.append(len(token_ids) - 1)
                sampling.append(sequence)
                if sequence.guide:
                    sequence.guide.start_mask()

        result = StepResult(epoch=step.epoch, number=step.number)
        if not spans:
            return result
        self._attention.begin_step(spans)
        sight = self._eyes.sight(zip(sequences, spans, strict=True)) if self._eyes else BLIND
        states = self._forward(token_ids, scored_rows + last_rows, sight)
        if not self._stage.is_last:
            self._stage.send(torch.as_tensor(states))
            return result
        rank = self._stage.group.rank
        scores.compute(lambda rows: self._decoder.logits(states[rows]), _LOGIT_ROWS, rank)
        scores.report(result)
        last_states = states[len(scored_rows) :]
        for first in range(0, len(sampling), _LOGIT_ROWS):
            rows = slice(first, first + _LOGIT_ROWS)
            result.tokens.extend(self._extend(sampling[rows], last_states[rows]))
        return result

    def _forward(self, token_ids: "array[int]", wanted: list[int], sight: Sight) -> Rows:
        decoder = self._decoder
        if self._stage.is_first:
            return decoder.forward(np.asarray(token_ids), self._attention, wanted, sight)
        assert isinstance(decoder, Decoder)
        rows = self._backend.residual(len(token_ids), decoder.shard.model.hidden_size)
        self._stage.receive(torch.as_tensor(rows))
        states: Rows = decoder.resume(rows, self._attention, wanted, sight)
        return states

    def _extend(self, sequences: list[Sequence], states: Rows) -> list[SampledToken]:
        """Append each sequence's next token."""
        logits = self._decoder.logits(states).float()
        tokens = sample(self._backend, logits, sequences) if self._stage.samples else []
        token_ids = [token.token_id for token in tokens] or [0] * len(sequences)
        if self._stage.group.size > 1:
            offered = torch.tensor(token_ids, device=logits.device)
            token_ids = self._stage.group.all_gather(offered)[0].tolist()
        for sequence, token_id in zip(sequences, token_ids, strict=True):
            sequence.tokens.append(token_id)
        return tokens
