"""Runs the scheduler's steps on a GPU. A step is queued at once, and its result is read later."""

from collections.abc import Callable

import torch

from shardmesh_protos.v1.membership_pb2 import Admission, Step, StepResult
from shardmesh_worker.backends.cuda.sampling import Choice
from shardmesh_worker.backends.cuda.staging import start_download, start_upload
from shardmesh_worker.backends.interface import Penalties, Span
from shardmesh_worker.rank.collectives import Group
from shardmesh_worker.rank.device_model import Decode, DeviceModel, Prefill
from shardmesh_worker.rank.logprobs import Logprobs, logprobs_of
from shardmesh_worker.rank.sequence import Sequence

# As many as a router lets a request ask for. More would work, but warming up would not count them.
_ALTERNATIVES = 20


class DeviceRunner:
    def __init__(self, model: DeviceModel, group: Group) -> None:
        self.has_peers = group.size > 1
        self._model = model
        self._rank = group.rank
        # A sequence here has only the tokens that it was admitted with. The device has the rest.
        self._seated: dict[int, tuple[int, Sequence]] = {}
        self._free_seats = list(range(model.seats))

    def warm_up(self) -> None:
        """Do all that a step can do, at its largest, and wait for it."""
        model = self._model
        model.sampler.load_history(0, torch.zeros(2, dtype=torch.int64), prompt_length=1)
        model.run_largest_steps()
        self._start_logprobs(list(range(model.seats)), _ALTERNATIVES)
        model.mark().wait()

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Queue the step. What is returned waits for its result, and any thread may call it."""
        for sequence_id in step.released_ids:
            seat, sequence = self._seated.pop(sequence_id)
            self._free_seats.append(seat)
            sequence.span.end()
        for admission in step.admissions:
            self._admit(admission)
        sampled = self._launch_chunks(step) if step.chunks else []
        if self._rank != 0:
            sampled = []

        tokens = start_download(self._model.tokens)
        asking = {row: count for row, count in sampled if count is not None}
        logprobs = self._start_logprobs(list(asking), max(asking.values())) if asking else None
        done = self._model.mark()

        def result() -> StepResult:
            done.wait()
            token_ids, answer = tokens.tolist(), StepResult(epoch=step.epoch, number=step.number)
            by_row = {row: answer.tokens.add(token_id=token_ids[row]) for row, _ in sampled}
            if logprobs:
                logprobs.report([(by_row[row], count) for row, count in asking.items()])
            return answer

        return result

    def _admit(self, admission: Admission) -> None:
        seat, sequence = self._free_seats.pop(), Sequence(admission, self._rank)
        self._seated[admission.sequence_id] = seat, sequence
        if sequence.penalties != Penalties() and self._rank == 0:
            token_ids = torch.frombuffer(sequence.tokens, dtype=torch.int64)
            self._model.sampler.load_history(seat, token_ids, sequence.prompt_length)

    def _launch_chunks(self, step: Step) -> list[tuple[int, int | None]]:
        """For each chunk that samples: its row of the model's outputs, and its `logprobs`."""
        decodes: list[Decode] = []
        prefills: list[Prefill] = []
        alternatives: dict[int, int | None] = {}  # by seat
        for chunk in step.chunks:
            seat, sequence = self._seated[chunk.sequence_id]
            sequence.blocks.extend(chunk.new_blocks)
            start, length, known = chunk.start, chunk.count, len(sequence.tokens)
            span, choice = Span(start, length, sequence.blocks), None
            if start + length >= known:
                choice = Choice(seat, sequence.draw(start + length), sequence.penalties)
                alternatives[seat] = sequence.alternatives
            if choice and start >= known:
                decodes.append(Decode(span, choice))
            else:
                prefills.append(Prefill(span, sequence.tokens[start : start + length], choice))
        self._model.launch(decodes, prefills)

        choices = [one.choice for one in decodes] + [one.choice for one in prefills if one.choice]
        rows = {choice.seat: row for row, choice in enumerate(choices)}
        return [(rows[seat], count) for seat, count in alternatives.items()]

    def _start_logprobs(self, rows: list[int], alternatives: int) -> Logprobs:
        model = self._model
        index = start_upload(torch.tensor(rows), model.device)
        on_device = logprobs_of(model.logits[index], model.tokens[index], alternatives)
        return Logprobs(*map(start_download, on_device))
