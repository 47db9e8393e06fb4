"""The one stream that carries all of this router's requests to the scheduler."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator

import grpc

from shardmesh_common.addresses import Address
from shardmesh_common.credentials import token_metadata
from shardmesh_common.dialling import ROUTER_HELLO_KEY, send, stay_connected, unreachable
from shardmesh_common.source import PROTOCOL, source_digests
from shardmesh_common.tasks import Mailbox, in_background, race
from shardmesh_protos.v1 import dispatch_pb2 as pb
from shardmesh_protos.v1.dispatch_pb2_grpc import DispatchStub
from shardmesh_router.errors import Unavailable
from shardmesh_router.model import Model, auto_tokenizer

_log = logging.getLogger(__name__)
# A burst of large requests is cut into messages, far below what the scheduler would refuse.
_MESSAGE_BYTES = 32 * 2**20


class Ticket:
    """A request's answers on their way. Each update comes with its answer's index."""

    def __init__(self, ids: range, cancel: Callable[[int], None]) -> None:
        self.inbox: Mailbox[tuple[int, pb.RequestUpdate]] = Mailbox()
        self.open_answers = set(range(len(ids)))
        self._ids = ids
        self._cancel = cancel

    def put(self, request_id: int, update: pb.RequestUpdate) -> None:
        self.inbox.put((request_id - self._ids.start, update))

    def end(self, index: int) -> None:
        self.open_answers.remove(index)
        self._cancel(self._ids[index])


class SchedulerLink:
    def __init__(self, address: Address, token: str) -> None:
        self.readiness = pb.Readiness(reason="The router is starting. Try again shortly.")
        self.model: Model | None = None
        self._address = address
        self._token = token
        self._hello = pb.RouterHello(host=socket.gethostname(), source=source_digests([PROTOCOL]))
        self._next_id = 0
        self._tickets: dict[int, Ticket] = {}
        self._outbox: Mailbox[pb.Submission | int] = Mailbox()  # an integer cancels

    async def run(self, on_readiness: Callable[[bool], Awaitable[None]]) -> None:
        async def converse(channel: grpc.aio.Channel) -> None:
            hello = ROUTER_HELLO_KEY, self._hello.SerializeToString()
            call = DispatchStub(channel).Route(metadata=(*token_metadata(self._token), hello))
            self._outbox = Mailbox()
            try:
                await race(self._listen(call, on_readiness), self._speak(call))
            except asyncio.CancelledError:
                self._close("The router is shutting down. Try again on another, or later.")
                raise
            finally:
                self._close(unreachable(self._address))
                await on_readiness(False)

        await in_background(auto_tokenizer)
        self._close(unreachable(self._address))
        await stay_connected(self._address, converse)

    @contextlib.contextmanager
    def submitted(self, submissions: list[pb.Submission]) -> Iterator[Ticket]:
        """Each runs until it ends or this block is left."""
        self.require_ready()
        ids = range(self._next_id, self._next_id + len(submissions))
        self._next_id, ticket = ids.stop, Ticket(ids, self._cancel)
        for request_id, submission in zip(ids, submissions, strict=True):
            submission.request_id, self._tickets[request_id] = request_id, ticket
            self._outbox.put(submission)
        try:
            yield ticket
        finally:
            for request_id in ids:
                self._cancel(request_id)

    def require_ready(self) -> None:
        if not self.readiness.ready:
            raise self.unavailable()

    def unavailable(self, reason: str = "") -> Unavailable:
        error = Unavailable(reason or self.readiness.reason)
        if self.readiness.HasField("diagnosis"):
            error.diagnosis, error.code = self.readiness.diagnosis, self.readiness.diagnosis.code
        return error

    def _cancel(self, request_id: int) -> None:
        if self._tickets.pop(request_id, None):
            self._outbox.put(request_id)

    def _close(self, reason: str) -> None:
        """End every request, and refuse new ones until the scheduler is ready again."""
        self.readiness = pb.Readiness(reason=reason)
        for request_id, ticket in self._tickets.items():
            ticket.put(request_id, pb.RequestUpdate(unavailable=reason))
        self._tickets.clear()

    async def _listen(
        self,
        messages: AsyncIterable[pb.RouteResponse],
        on_readiness: Callable[[bool], Awaitable[None]],
    ) -> None:
        async for message in messages:
            if message.HasField("model"):
                await self._learn(message.model)
            if message.HasField("readiness"):
                self.readiness = message.readiness
                await on_readiness(self.readiness.ready)
            for update in message.updates:
                if ticket := self._tickets.get(update.request_id):
                    ticket.put(update.request_id, update)
                    if update.finish_reason or not update.HasField("token"):
                        del self._tickets[update.request_id]

    async def _learn(self, card: pb.ModelCard) -> None:
        if self.model is None or self.model.card != card:
            self.model = None
            self.readiness = pb.Readiness(reason="The tokenizer is loading. Try again shortly.")
            self.model = await in_background(lambda: Model(card))
        _log.info("Connected to the scheduler at %s", self._address)

    async def _speak(
        self, call: grpc.aio.StreamStreamCall[pb.RouteRequest, pb.RouteResponse]
    ) -> None:
        has_sent_vocabulary = False
        while True:
            message, size = pb.RouteRequest(), 0
            for item in await self._outbox.take_all():
                if isinstance(item, int):
                    message.cancelled_ids.append(item)
                    continue
                if size > _MESSAGE_BYTES:
                    await send(call, message)
                    message, size = pb.RouteRequest(), 0
                if item.grammar and not has_sent_vocabulary and self.model:
                    message.grammar_vocabulary.CopyFrom(self.model.grammars.vocabulary())
                    has_sent_vocabulary = True
                message.submissions.append(item)
                size += item.ByteSize()
            await send(call, message)
