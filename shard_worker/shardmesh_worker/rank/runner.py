"""Runs the scheduler's steps one at a time, on a back end that computes while the host waits."""

from array import array
from typing import Generic

import numpy as np
import torch

from shardmesh_protos.v1.membership_pb2 import Step, StepResult
from shardmesh_protos.v1.tokens_pb2 import SampledToken
from shardmesh_worker.backends.interface import HostBackend, PagedAttention, Rows, Span
from shardmesh_worker.rank.collectives import Group
from shardmesh_worker.rank.decoder import Decoder
from shardmesh_worker.rank.grammars import Grammars
from shardmesh_worker.rank.prompt_scores import PromptScores
from shardmesh_worker.rank.sampler import sample
from shardmesh_worker.rank.sequence import Sequence

# Logits are the largest activations by far, so only this many rows of them exist at a time.
_LOGIT_ROWS = 24


class Runner(Generic[Rows]):
    def __init__(
        self,
        decoder: Decoder[Rows],
        attention: PagedAttention[Rows],
        backend: HostBackend[Rows],
        group: Group,
    ) -> None:
        self.grammars = Grammars()
        self._decoder: Decoder[Rows] = decoder
        self._attention: PagedAttention[Rows] = attention
        self._backend: HostBackend[Rows] = backend
        self._group = group
        self._sequences: dict[int, Sequence] = {}

    def run(self, step: Step) -> StepResult:
        for sequence_id in step.released_ids:
            del self._sequences[sequence_id]
        for admission in step.admissions:
            sequence = Sequence(admission, self._group.rank, self.grammars)
            self._sequences[admission.sequence_id] = sequence

        token_ids = array("q")
        spans, last_rows, sampling = [], [], []
        scores, scored_rows = PromptScores(), list[int]()
        for chunk in step.chunks:
            sequence = self._sequences[chunk.sequence_id]
            sequence.blocks.extend(chunk.new_blocks)
            end = chunk.start + chunk.count
            scored_rows += range(len(token_ids), len(token_ids) + scores.add(chunk, sequence))
            token_ids += sequence.tokens[chunk.start : end]
            spans.append(Span(chunk.start, chunk.count, sequence.blocks))
            if end == len(sequence.tokens):
                last_rows.append(len(token_ids) - 1)
                sampling.append(sequence)
                if sequence.guide:
                    sequence.guide.start_mask()

        result = StepResult(epoch=step.epoch, number=step.number)
        if spans:
            self._attention.begin_step(spans)
            wanted = scored_rows + last_rows
            states = self._decoder.forward(np.asarray(token_ids), self._attention, wanted)
            scores.compute(
                lambda rows: self._decoder.logits(states[rows]), _LOGIT_ROWS, self._group.rank
            )
            scores.report(result)
            last_states = states[len(scored_rows) :]
            for first in range(0, len(sampling), _LOGIT_ROWS):
                rows = slice(first, first + _LOGIT_ROWS)
                result.tokens.extend(self._extend(sampling[rows], last_states[rows]))
        return result

    def _extend(self, sequences: list[Sequence], states: Rows) -> list[SampledToken]:
        """Append each sequence's next token. Only rank 0 samples, so that ranks cannot disagree."""
        logits = self._decoder.logits(states).float()
        tokens = sample(self._backend, logits, sequences) if self._group.rank == 0 else []
        token_ids = [token.token_id for token in tokens] or [0] * len(sequences)
        if self._group.size > 1:
            offered = torch.tensor(token_ids, device=logits.device)
            token_ids = self._group.all_gather(offered)[0].tolist()
        for sequence, token_id in zip(sequences, token_ids, strict=True):
            sequence.tokens.append(token_id)
        return tokens
