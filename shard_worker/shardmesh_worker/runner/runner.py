"""Runs the scheduler's steps, on every back end."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardmesh_protos.v1.membership_pb2 import Admission, Chunks, Step, StepResult
from shardmesh_worker.backends.interface import Penalties
from shardmesh_worker.backends.staging import Marker
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.runner.batch import Batch
from shardmesh_worker.runner.encoder_peers import encoder_peers
from shardmesh_worker.runner.executor import EagerExecutor
from shardmesh_worker.runner.outputs import Sampled, StepOutputs
from shardmesh_worker.runner.pooler import Pooler
from shardmesh_worker.runner.sequence import Sequence
from shardmesh_worker.sampling.grammars import Grammars
from shardmesh_worker.speculation.device_speculation import DeviceSpeculation
from shardmesh_worker.speculation.proposer import Proposer

if TYPE_CHECKING:  # it imports transformers
    from shardmesh_worker.multimodal.inputs import ImageEncoding


@dataclass(slots=True)
class _Chunk:
    """A sequence's part of a step. It starts where the sequence's last one ended."""

    sequence: Sequence
    length: int
    samples: bool
    decodes: bool = False
    drafts: list[int] = field(default_factory=list)  # of this pass
    rollbacks: list[tuple[int, int]] = field(default_factory=list)  # see Sequence.span
    scored: range = range(0)  # the positions of the prompt's tokens that it scores


class Runner:
    def __init__(
        self,
        executor: EagerExecutor,
        stage: Stage,
        images: "ImageEncoding | None" = None,
        speculation: Proposer | DeviceSpeculation | None = None,
        pooler: Pooler | None = None,
    ) -> None:
        self.grammars = Grammars()
        self.executor = executor
        self.stage = stage
        self._images = images
        self._pooler = pooler
        self._proposer = speculation if isinstance(speculation, Proposer) else None
        self._on_device = speculation if isinstance(speculation, DeviceSpeculation) else None
        self._sequences: dict[int, Sequence] = {}
        self._decoding: dict[int, _Chunk] = {}  # by sequence id. Each step has the same one.
        self._free_rows = list(range(executor.limits.sequences))
        self._vocab_size = executor.model.vocab_size
        self._logit_rows = executor.backend.capabilities.logit_rows or executor.limits.sequences

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Queue the step. What is returned waits for its result, and any thread may call it."""
        for sequence_id in step.released_ids:
            self._free_rows.append(self._sequences.pop(sequence_id).sampler_row)
            self._decoding.pop(sequence_id, None)
        for admission in step.admissions:
            self._admit(admission)
        chunks = self._read_chunks(step.chunks)
        sampling = [chunk.sequence for chunk in chunks if chunk.samples and self.stage.samples]
        outputs = StepOutputs(step, sampling)
        for _ in range(step.passes or 1):
            if self._on_device and self._speculate(self._on_device, chunks, outputs):
                outputs.passes += 1
            elif chunks := [one for one in chunks if one.sequence.computed < one.sequence.end]:
                self._pass(chunks, outputs)
                outputs.passes += 1
        return functools.partial(outputs.result, Marker(self.executor.backend.device).place())

    def _admit(self, admission: Admission) -> None:
        row, sampler, samples = self._free_rows.pop(), self.executor.sampler, self.stage.samples
        tables = self.executor.cache.table_count
        sequence = Sequence(admission, row, tables, self.grammars if samples else None)
        self._sequences[sequence.id] = sequence
        if admission.cached_tokens and (state := self.executor.cache.state):
            state.copy(admission.state.source, sequence.state_slot)
        if samples and sequence.penalties != Penalties():
            token_ids = torch.frombuffer(sequence.tokens, dtype=torch.int64).clone()
            sampler.load_history(row, token_ids, sequence.prompt_length)
        if samples and sequence.bias:
            sampler.load_bias(row, sequence.bias)

    def _read_chunks(self, columns: Chunks) -> list[_Chunk]:
        ids, blocks = columns.sequence_ids[:], iter(columns.new_blocks)
        for sequence_id, count in zip(ids, columns.block_counts[:], strict=True):
            if count:
                self._sequences[sequence_id].add_blocks(list(itertools.islice(blocks, count)))
        known, lengths = self._decoding.get, columns.counts[:]
        chunks = [known(id) or self._chunk(id, n) for id, n in zip(ids, lengths, strict=True)]
        if columns.last_tokens and self.stage.is_first:  # only the last stage has sampled them
            indices, sampler = self.executor.backend.indices, self.executor.sampler
            sampler_rows = indices([chunk.sequence.sampler_row for chunk in chunks])
            sampler.last_tokens[sampler_rows] = indices(list(columns.last_tokens))
        return chunks

    def _chunk(self, sequence_id: int, length: int) -> _Chunk:
        sequence = self._sequences[sequence_id]
        samples = sequence.computed + length >= sequence.admitted_length
        chunk = _Chunk(sequence, length, samples, sequence.is_decoding)
        if chunk.decodes:
            self._decoding[sequence_id] = chunk
        return chunk

    def _speculate(
        self, speculation: DeviceSpeculation, chunks: list[_Chunk], outputs: StepOutputs
    ) -> bool:
        if not (sequences := [chunk.sequence for chunk in chunks if chunk.sequence.room]):
            return False
        if all(one.takes_device_drafts for one in sequences):
            self._restrict(sequences)
        if verified := speculation.try_pass(sequences):
            outputs.sampled.append(verified)
        return verified is not None

    def _pass(self, chunks: list[_Chunk], outputs: StepOutputs) -> None:
        executor, stage, hidden = self.executor, self.stage, None
        batch = self._batch(chunks)
        if not stage.is_first:
            hidden = executor.backend.residual(len(batch.token_ids), executor.model.hidden_size)
            stage.receive(torch.as_tensor(hidden))
        states = executor.forward(batch, hidden)
        if not stage.is_last:
            stage.send(torch.as_tensor(states))
            return
        if self._pooler:
            if stage.samples:
                outputs.add_pooled(self._pooler.pool([c.sequence for c in chunks], batch, states))
            return
        every_state = states
        if batch.wants_all_states:
            states = states[executor.backend.indices(batch.scored_rows + batch.sampled_rows)]
        if batch.scored_rows:
            self._score_prompts(chunks, states, outputs)
        sampling, row = [chunk for chunk in chunks if chunk.samples], len(batch.scored_rows)
        for first in range(0, len(sampling), self._logit_rows):
            some = sampling[first : first + self._logit_rows]
            count = len(some) + (sum(len(one.drafts) for one in some) if self._proposer else 0)
            self._sample(some, executor.logits(states[row : row + count]), outputs)
            row += count
        if self._proposer and self._proposer.observe:
            self._proposer.observe([chunk.sequence for chunk in chunks], batch.spans, every_state)
        if self._on_device:
            self._on_device.proposer.observe([one.sequence for one in chunks], batch, every_state)

    def _batch(self, chunks: list[_Chunk]) -> Batch:
        batch = Batch()
        if self._on_device:
            batch.wants_all_states = self._on_device.proposer.reads_states
        if self._proposer:
            batch.wants_all_states = self._proposer.observe is not None
            self._propose(self._proposer, chunks)
        sequences, device = [chunk.sequence for chunk in chunks], self.executor.backend.device
        # Those that only decode come first. They are most of a large step, so they go together.
        plain = 0 if self._proposer else ([one.decodes for one in chunks] + [False]).index(False)
        leading = sequences[:plain]
        spans = [one.next_token_span() for one in leading]
        batch.add_decodes(spans, [one.sampler_row for one in leading])
        for chunk in chunks[plain:]:
            sequence, start = chunk.sequence, chunk.sequence.computed
            span = sequence.span(chunk.length, chunk.rollbacks)
            if sequence.is_decoding:
                batch.add_decode(span, sequence.sampler_row, chunk.drafts)
            else:
                chunk.scored = sequence.scored(chunk.length)
                token_ids = sequence.tokens[start : start + chunk.length]
                batch.add_prefill(span, token_ids, len(chunk.scored), chunk.samples)
        for chunk in chunks:
            chunk.sequence.computed += chunk.length
            if chunk.sequence.grammar and chunk.samples:
                chunk.sequence.grammar.start_mask()
        if self._pooler:
            self._pooler.choose_rows(batch)
        with encoder_peers(self.stage, device, sequences, batch.spans) as peers:
            if self._images:
                batch.images = self._images.inputs(sequences, batch.spans, peers)
                batch.wants_all_states |= batch.images.needs_all_rows
        return batch

    def _propose(self, proposer: Proposer, chunks: list[_Chunk]) -> None:
        slots, rows = iter(proposer.state_slots), sum(chunk.length for chunk in chunks)
        decoding = [chunk for chunk in chunks if chunk.sequence.is_decoding]
        proposed = proposer.propose([chunk.sequence for chunk in decoding], rows)
        for chunk, drafts in zip(decoding, proposed, strict=True):
            chunk.drafts = drafts
            chunk.rollbacks = [(count + 1, next(slots)) for count in range(len(drafts))]

    def _score_prompts(self, chunks: list[_Chunk], states: Any, outputs: StepOutputs) -> None:
        """Logits are a collective, so all ranks of the stage compute them."""
        row = 0
        for chunk in chunks:
            for start in chunk.scored[:: self._logit_rows]:
                count = min(self._logit_rows, chunk.scored.stop - start)
                logits, row = self.executor.logits(states[row : row + count]), row + count
                if self.stage.samples:
                    outputs.add_scores(chunk.sequence, start, logits)

    def _sample(self, chunks: list[_Chunk], logits: Tensor, outputs: StepOutputs) -> None:
        """A draft token is accepted if it is the very token that is drawn, so no answer changes."""
        if not self.executor.backend.capabilities.is_synchronous:
            outputs.sampled.append(sampled := self._draw([one.sequence for one in chunks], logits))
            if self._on_device:
                self._on_device.follow(sampled)
            return
        firsts = itertools.accumulate((1 + len(chunk.drafts) for chunk in chunks), initial=0)
        going, place = list(zip(chunks, firsts, strict=False)), 0
        while going:
            rows = logits if len(going) == logits.shape[0] else logits[[row for _, row in going]]
            outputs.sampled.append(sampled := self._draw([one.sequence for one, _ in going], rows))
            drawn, going = going, []
            for (chunk, row), token_id in zip(drawn, sampled.tokens.values.tolist(), strict=True):
                sequence = chunk.sequence
                sequence.append([token_id])
                if chunk.drafts[place : place + 1] == [token_id] and sequence.room:
                    going.append((chunk, row + 1))
                    sequence.computed += 1
                    if sequence.grammar:
                        sequence.grammar.start_mask()
                elif self._proposer and chunk.drafts:
                    self._proposer.record(sequence, len(chunk.drafts), accepted=place)
                    if place < len(chunk.drafts) and (state := self.executor.cache.state):
                        state.copy(chunk.rollbacks[place][1], sequence.state_slot)
            place += 1

    def _restrict(self, sequences: list[Sequence]) -> list[Sequence]:
        """Returns those whose masks may change again."""
        if not self.stage.samples:
            return []
        changing, size = [one for one in sequences if not one.has_final_mask], self._vocab_size
        # A GPU's host waits only for the masks of grammars and bad words.
        self.executor.sampler.restrict({one.sampler_row: one.allowed(size) for one in changing})
        return [one for one in changing if not one.has_final_mask]

    def _draw(self, sequences: list[Sequence], logits: Tensor) -> Sampled:
        executor, changing = self.executor, self._restrict(sequences)
        sampled = Sampled(sequences, logits, reports=self.stage.samples)
        tokens = executor.sample(logits, [one.choice() for one in sequences])
        sampled.download(tokens, executor.backend.device)
        for row, sequence in enumerate(sequences if changing else ()):
            if sequence.grammar:
                sequence.grammar.unread.append(functools.partial(sampled.tokens.item, row))
            if sequence.rules.needs_tokens:
                sequence.rules.unread.append(functools.partial(sampled.tokens.item, row))
        return sampled
