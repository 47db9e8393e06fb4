"""The one stream that carries all of this router's requests to the scheduler."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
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


class SchedulerLink:
    def __init__(self, address: Address, token: str) -> None:
        self.readiness = pb.Readiness(reason="The router is starting. Try again shortly.")
        self.model: Model | None = None
        self._address = address
        self._token = token
        self._hello = pb.RouterHello(host=socket.gethostname(), source=source_digests([PROTOCOL]))
        self._request_ids = itertools.count()
        self._inboxes: dict[int, Mailbox[pb.RequestUpdate]] = {}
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
    def submitted(self, submission: pb.Submission) -> Iterator[Mailbox[pb.RequestUpdate]]:
        """The request runs until it ends or this block is left."""
        self.require_ready()
        request_id = submission.request_id = next(self._request_ids)
        inbox = self._inboxes[request_id] = Mailbox()
        self._outbox.put(submission)
        try:
            yield inbox
        finally:
            if self._inboxes.pop(request_id, None):
                self._outbox.put(request_id)

    def require_ready(self) -> None:
        if not self.readiness.ready:
            raise Unavailable(self.readiness.reason)

    def _close(self, reason: str) -> None:
        """End every request, and refuse new ones until the scheduler is ready again."""
        self.readiness = pb.Readiness(reason=reason)
        for inbox in self._inboxes.values():
            inbox.put(pb.RequestUpdate(unavailable=reason))
        self._inboxes.clear()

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
                if inbox := self._inboxes.get(update.request_id):
                    inbox.put(update)
                    if update.finish_reason or not update.HasField("token"):
                        del self._inboxes[update.request_id]

    async def _learn(self, card: pb.ModelCard) -> None:
        if self.model is None or self.model.card != card:
            self.model = None
            self.readiness = pb.Readiness(reason="The tokenizer is loading. Try again shortly.")
            self.model = await in_background(lambda: Model(card))
        _log.info("Connected to the scheduler at %s", self._address)

    async def _speak(
        self, call: grpc.aio.StreamStreamCall[pb.RouteRequest, pb.RouteResponse]
    ) -> None:
        while True:
            message = pb.RouteRequest()
            for item in await self._outbox.take_all():
                if isinstance(item, int):
                    message.cancelled_ids.append(item)
                else:
                    message.submissions.append(item)
            await send(call, message)
