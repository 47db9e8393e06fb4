"""Request in, pieces out: what both client protocols call."""

import asyncio
import dataclasses
import functools
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from typing import TypeVar

from shardmesh_protos.v1.dispatch_pb2 import RequestUpdate
from shardmesh_router.errors import Invalid, Superseded, TooLong
from shardmesh_router.pieces import Piece, Usage
from shardmesh_router.pooling import Pooled, PoolingRequest
from shardmesh_router.processing.answer import Answer
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.processing.images.sources import ImageSources
from shardmesh_router.processing.job import Job
from shardmesh_router.processing.model import Model
from shardmesh_router.processing.pooling_job import PoolingJob
from shardmesh_router.processing.text_work import in_thread, in_thread_if_large
from shardmesh_router.request import (
    MAX_IMAGE_REQUEST_BYTES,
    MAX_REQUEST_BYTES,
    Caller,
    Params,
    Prompt,
    Request,
)
from shardmesh_router.routing.admission import Admission
from shardmesh_router.routing.catalog import Served, Target
from shardmesh_router.routing.cells import Cells
from shardmesh_router.routing.request_stream import RequestStream, RoutingPolicy
from shardmesh_router.telemetry.record import POOLING_OPERATIONS, Record

T = TypeVar("T")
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
        operation = "chat" if isinstance(request.prompts[0], Chat) else "text_completion"
        with Record(operation, id, caller.headers, caller.arrived) as record:
            served = self.catalog.find(request.model, "generate")
            record.name_model(served.model.card.name, served.name)

            async def prepared(target: Target) -> Job:
                job = Job(target, request, caller)
                record.tokenizing(job.params)
                await job.prepare(self._images)
                return job

            self._check_template(request.prompts[0])
            with self.admission.admitting(request.answer_count, caller):
                for start in itertools.count(1):
                    job = await self._prepare(served, prepared)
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

    async def pool(self, request: PoolingRequest, id: str, caller: Caller) -> Pooled:
        """Cancelling it frees the work."""
        name = POOLING_OPERATIONS[request.operation]
        with Record(name, id, caller.headers, caller.arrived) as record:
            served = self.catalog.find(request.model, request.operation)
            record.name_model(served.model.card.name, served.name)

            async def prepared(target: Target) -> PoolingJob:
                job = PoolingJob(target, request, caller)
                record.tokenizing()
                await in_thread(caller, job.encode)
                return job

            with self.admission.admitting(len(request.inputs), caller):
                for _ in range(_MAX_STARTS - 1):
                    with suppress(Superseded):
                        return await self._pool(
                            await self._prepare(served, prepared), record, caller
                        )
                return await self._pool(await self._prepare(served, prepared), record, caller)

    async def _pool(self, job: PoolingJob, record: Record, caller: Caller) -> Pooled:
        with self.admission.holding(self._stream(job, record, lambda: None)) as stream:
            updates = [RequestUpdate()] * len(stream.open_answers)
            while stream.open_answers:
                for index, update in await stream.take():
                    assert not isinstance(update, int)  # an input's only update is its last
                    updates[index] = update
                    stream.end(index)
        result = await in_thread_if_large(caller, lambda: job.result(updates))
        record.complete(result.cached_tokens)
        return result

    def _check_template(self, prompt: Prompt) -> None:
        """A template is a program, and nothing bounds its time."""
        if isinstance(prompt, Chat) and prompt.chat_template and not self._trusts_templates:
            raise Invalid("It needs a router with --trust-request-chat-template.", "chat_template")

    async def _prepare(self, served: Served, prepared: Callable[[Target], Awaitable[T]]) -> T:
        *shorter, longest = self.catalog.targets(served)
        for target in shorter:
            with suppress(TooLong):
                return await prepared(target)
        return await prepared(longest)

    def _stream(
        self, job: Job | PoolingJob, record: Record, on_queued: Callable[[], None]
    ) -> RequestStream:
        target, seconds = job.target, self._recovery_seconds
        timeouts = seconds, self.catalog.start_timeout(target.version.name, seconds)
        policy = RoutingPolicy(target.version, job.least_length, *timeouts, target.adapter)
        submissions = job.submissions(record.streaming(job.prompt_tokens, target.fingerprint))
        return RequestStream(self.cells, policy, submissions, record, on_queued)


async def _next_pieces(answers: list[Answer], stream: RequestStream, job: Job) -> list[Piece]:
    """All tokens that have arrived, so that a slow reader gets fewer and larger pieces."""
    pieces: dict[int, Piece] = {}
    fingerprint = job.target.fingerprint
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
