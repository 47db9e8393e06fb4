"""Request in, pieces out: what both client protocols call."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Collection
from contextlib import nullcontext

from shardmesh_router.answer import Answer
from shardmesh_router.cells import Cells
from shardmesh_router.chat.messages import Chat
from shardmesh_router.errors import Invalid
from shardmesh_router.intake import Intake
from shardmesh_router.job import Job
from shardmesh_router.model import Model
from shardmesh_router.pictures.sources import PictureSources
from shardmesh_router.pieces import Piece, Usage
from shardmesh_router.record import Record
from shardmesh_router.request import MAX_PICTURE_REQUEST_BYTES, MAX_REQUEST_BYTES, Caller, Request
from shardmesh_router.text_work import in_thread
from shardmesh_router.ticket import Ticket

# New requests wait this far into an outage, so that a restart fails none. Later ones get its cause.
_RESTART_SECONDS = 30


class Engine:
    def __init__(
        self, cells: Cells, recovery_seconds: float, picture_hosts: Collection[str] = ()
    ) -> None:
        self.cells = cells
        self.intake = Intake()
        self._recovery_seconds = recovery_seconds
        self._pictures = PictureSources(picture_hosts)

    @property
    def most_request_bytes(self) -> int:
        has_eyes = any(model.card.HasField("pictures") for model in self.cells.models())
        return MAX_PICTURE_REQUEST_BYTES if has_eyes else MAX_REQUEST_BYTES

    def require_ready(self) -> None:
        self.intake.require_open()
        if not self.cells.is_ready:
            raise self.cells.unavailable()

    async def tokenize(
        self, model: Model, prompt: str | Chat, special: bool | None, caller: Caller
    ) -> list[int]:
        field = "prompt" if isinstance(prompt, str) else "messages"
        context = self.cells.max_model_len(model)
        with self.intake.admitting(1, caller):
            given = (
                prompt,
                field,
                context,
                special,
                await self._pictures.load(model.pictures_of(prompt)),
            )
            return await in_thread(caller, lambda: model.encode(*given).token_ids)

    async def detokenize(self, model: Model, ids: list[int], field: str, caller: Caller) -> str:
        if len(ids) > 2 * (context := self.cells.max_model_len(model)):
            raise Invalid(f"They are over twice the context of {context}.", field)
        model.check_ids(ids, field)
        with self.intake.admitting(1, caller):
            return await in_thread(caller, lambda: model.decode(ids))

    async def stream(
        self, request: Request, id: str, caller: Caller
    ) -> AsyncGenerator[Piece, None]:
        """A bad request fails before the first piece. Closing the generator frees the work."""
        is_chat = isinstance(request.prompts[0], Chat)
        with Record(is_chat, id, caller.headers, caller.arrived) as record:
            model = self.cells.model(request.model)
            record.name_model(model.card.name)
            job = Job(model, request, self.cells.max_model_len(model), caller)
            with self.intake.admitting(job.answer_count, caller):
                record.tokenizing(job.params)
                await job.prepare(self._pictures)
                answers = job.answers()
                for_pictures = dataclasses.replace(caller, request_bytes=job.picture_bytes)
                with (
                    self.intake.admitting(0, for_pictures) if job.picture_bytes else nullcontext(),
                    self.intake.holding(self._ticket(model, job, record)) as ticket,
                ):
                    while ticket.open_answers:
                        pieces = await _next_pieces(answers, ticket, job.grammar_field)
                        if not ticket.open_answers:
                            pieces[-1].usage = _usage(answers)
                        for piece in pieces:
                            record.sent(piece)
                            yield piece

    def _ticket(self, model: Model, job: Job, record: Record) -> Ticket:
        patience = self._recovery_seconds
        at_first = max(0, min(patience, _RESTART_SECONDS) - self.cells.seconds_down(model))
        submissions = job.submissions(record.streaming(job.prompt_tokens))
        return Ticket(self.cells, model, submissions, patience, at_first, record)


async def _next_pieces(answers: list[Answer], ticket: Ticket, grammar_field: str) -> list[Piece]:
    """All tokens that have arrived, so that a slow reader gets fewer and larger pieces."""
    pieces: dict[int, Piece] = {}
    for index, update in await ticket.take():
        if index not in ticket.open_answers:
            continue
        piece = pieces.get(index) or pieces.setdefault(index, Piece(index))
        if isinstance(update, int):
            answers[index].add_token(piece, update)
        elif fault := update.token.grammar_fault:
            raise Invalid(f"Its grammar cannot go on: {fault}. Simplify it.", grammar_field)
        elif update.prompt_scores:  # there can be a million
            await asyncio.to_thread(answers[index].add_update, piece, update)
        else:
            answers[index].add_update(piece, update)
        if piece.finish_reason:
            ticket.end(index)
    return [pieces[index] for index in sorted(pieces)]


def _usage(answers: list[Answer]) -> Usage:
    return Usage(*map(sum, zip(*(one.usage for one in answers if one.usage), strict=True)))
