"""Request in, pieces out: what both client protocols call."""

import asyncio
import dataclasses
import functools
import itertools
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import nullcontext, suppress

from shardmesh_router.errors import Invalid, Superseded, TooLong
from shardmesh_router.pieces import Piece, Usage
from shardmesh_router.processing.answer import Answer
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.processing.images.sources import ImageSources
from shardmesh_router.processing.job import Job
from shardmesh_router.processing.model import Model
from shardmesh_router.processing.text_work import in_thread
from shardmesh_router.request import (
    MAX_IMAGE_REQUEST_BYTES,
    MAX_REQUEST_BYTES,
    Caller,
    Params,
    Prompt,
    Request,
)
from shardmesh_router.routing.admission import Admission
from shardmesh_router.routing.catalog import Target
from shardmesh_router.routing.cells import Cells
from shardmesh_router.routing.request_stream import RequestStream, RoutingPolicy
from shardmesh_router.telemetry.record import Record

_MAX_STARTS = 4  # of one request, each on another version of its model


class Engine:
    def __init__(
        self,
        cells: Cells,
        recovery_seconds: float,
        image_hosts: Collection[str],
        *,
        trusts_templates: bool = False,
    ) -> None:
        self.cells = cells
        self.catalog = cells.catalog
        self.admission = Admission()
        self._recovery_seconds = recovery_seconds
        self._trusts_templates = trusts_templates
        self._images = ImageSources(image_hosts)

    @property
    def max_request_bytes(self) -> int:
        models = self.catalog.models(retired=True)
        takes_images = any(model.card.images.most for model in models)
        return MAX_IMAGE_REQUEST_BYTES if takes_images else MAX_REQUEST_BYTES

    def require_ready(self) -> None:
        self.admission.require_open()
        if not self.catalog.is_ready:
            raise self.catalog.unavailable()

    async def tokenize(
        self, model: Model, prompt: str | Chat, special: bool | None, caller: Caller
    ) -> list[int]:
        context = self.catalog.max_model_len(model)
        self._check_template(prompt)
        with self.admission.admitting(1, caller):
            params = Params.model_construct(add_special_tokens=special)
            images = await self._images.load(model.images_of(prompt))
            encode = functools.partial(model.encode, prompt, context, params, images)
            return list((await in_thread(caller, encode)).token_ids)

    async def detokenize(self, model: Model, ids: Sequence[int], field: str, caller: Caller) -> str:
        if len(ids) > 2 * (context := self.catalog.max_model_len(model)):
            raise Invalid(f"The list is over twice the context of {context} tokens.", field)
        model.check_ids(ids, field)
        with self.admission.admitting(1, caller):
            return await in_thread(caller, lambda: model.decode(ids))

    async def stream(
        self,
        request: Request,
        id: str,
        caller: Caller,
        on_queued: Callable[[], None] = lambda: None,
    ) -> AsyncGenerator[Piece, None]:
        """A bad request fails before the first piece. Closing the generator frees the work.

        `on_queued` is called if a cell has accepted the request and keeps it waiting.
        """
        is_chat = isinstance(request.prompts[0], Chat)
        with Record(is_chat, id, caller.headers, caller.arrived) as record:
            record.name_model(name := self.catalog.model(request.model).card.name)
            self._check_template(request.prompts[0])
            with self.admission.admitting(request.answer_count, caller):
                for start in itertools.count(1):
                    job = await self._prepare(name, request, caller, record)
                    answers = job.answers()
                    for_images = dataclasses.replace(caller, request_bytes=job.image_bytes)
                    with (
                        suppress(Superseded) if start < _MAX_STARTS else nullcontext(),
                        self.admission.admitting(0, for_images)
                        if job.image_bytes
                        else nullcontext(),
                        self.admission.holding(self._stream(job, record, on_queued)) as stream,
                    ):
                        while stream.open_answers:
                            for piece in await _next_pieces(answers, stream, job):
                                record.sent(piece)
                                yield piece
                        return

    def _check_template(self, prompt: Prompt) -> None:
        """A template is a program, and nothing bounds its time."""
        if isinstance(prompt, Chat) and prompt.chat_template and not self._trusts_templates:
            raise Invalid("It needs a router with --trust-request-chat-template.", "chat_template")

    async def _prepare(self, name: str, request: Request, caller: Caller, record: Record) -> Job:
        async def prepared(target: Target) -> Job:
            job = Job(target, request, caller)
            record.tokenizing(job.params)
            await job.prepare(self._images)
            return job

        *shorter, longest = self.catalog.targets(name)
        for target in shorter:
            with suppress(TooLong):
                return await prepared(target)
        return await prepared(longest)

    def _stream(self, job: Job, record: Record, on_queued: Callable[[], None]) -> RequestStream:
        start_timeout = self.catalog.start_timeout(job.version.name, self._recovery_seconds)
        policy = RoutingPolicy(job.version, job.least_length, self._recovery_seconds, start_timeout)
        submissions = job.submissions(record.streaming(job.prompt_tokens, job.version.fingerprint))
        return RequestStream(self.cells, policy, submissions, record, on_queued)


async def _next_pieces(answers: list[Answer], stream: RequestStream, job: Job) -> list[Piece]:
    """All tokens that have arrived, so that a slow reader gets fewer and larger pieces."""
    pieces: dict[int, Piece] = {}
    fingerprint = job.version.fingerprint
    for index, update in await stream.take():
        if index not in stream.open_answers:
            continue
        piece = pieces.get(index) or pieces.setdefault(index, Piece(index, fingerprint))
        if isinstance(update, int):
            answers[index].add_token(piece, update)
        elif fault := update.token.grammar_fault:
            raise Invalid("Its grammar cannot go on:", job.grammar_field, f"{fault}. Simplify it.")
        elif update.prompt_scores:  # there can be a million
            await asyncio.to_thread(answers[index].add_update, piece, update)
        else:
            answers[index].add_update(piece, update)
        if piece.finish_reason:
            stream.end(index)
    ordered = [pieces[index] for index in sorted(pieces)]
    for piece in ordered:
        answers[piece.index].add_counts(piece)
    if not stream.open_answers:
        ordered[-1].usage = _usage(answers)
    return ordered


def _usage(answers: list[Answer]) -> Usage:
    return Usage(*map(sum, zip(*(one.usage for one in answers if one.usage), strict=True)))
