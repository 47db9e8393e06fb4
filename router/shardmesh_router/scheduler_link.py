"""The one stream that carries all of this router's requests to one scheduler."""

from __future__ import annotations

import itertools
import logging
import socket
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable

import grpc

from shardmesh_common.addresses import Address
from shardmesh_common.credentials import token_metadata
from shardmesh_common.dialling import ROUTER_HELLO_KEY, send, stay_connected, unreachable
from shardmesh_common.source import PROTOCOL, source_digests
from shardmesh_common.tasks import Mailbox, race
from shardmesh_protos.v1 import dispatch_pb2 as pb
from shardmesh_protos.v1.dispatch_pb2_grpc import DispatchStub
from shardmesh_router.cell_reports import CellReports
from shardmesh_router.model import Model

_log = logging.getLogger(__name__)
# A burst of large requests is cut into messages, far below what the scheduler would refuse.
_MESSAGE_BYTES = 32 * 2**20

Update = pb.RequestUpdate | int  # an integer is a plain token
Listener = Callable[[Update], None]


class SchedulerLink:
    def __init__(
        self,
        address: Address,
        token: str,
        model_of: Callable[[pb.ModelCard], Awaitable[Model]],
        on_change: Callable[[], None],
    ) -> None:
        self.readiness = pb.Readiness(reason=unreachable(address))
        self.reports: CellReports | None = None  # while it is connected
        self.model: Model | None = None  # the last that it served
        self.address = address
        self._token = token
        self._model_of = model_of
        self._on_change = on_change
        self._request_ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        # An integer cancels, and None is a receipt.
        self._outbox: Mailbox[pb.Submission | int | None] = Mailbox()

    @property
    def is_connected(self) -> bool:
        return self.reports is not None

    @property
    def load(self) -> float:
        """This router's answers there, for each group."""
        return len(self._listeners) / max(1, self.readiness.groups)

    async def run(self) -> None:
        hello = pb.RouterHello(host=socket.gethostname(), source=source_digests([PROTOCOL]))
        metadata = *token_metadata(self._token), (ROUTER_HELLO_KEY, hello.SerializeToString())

        async def converse(channel: grpc.aio.Channel) -> None:
            call = DispatchStub(channel).Route(metadata=metadata)
            self._outbox, self.reports = Mailbox(), CellReports(channel, self._token)
            try:
                await race(self._listen(call), self._speak(call))
            finally:
                self._close()

        await stay_connected(self.address, converse)

    def submit(self, submission: pb.Submission, listener: Listener) -> Callable[[], None]:
        """Return what cancels it."""
        request_id = submission.request_id = next(self._request_ids)
        self._listeners[request_id] = listener
        self._outbox.put(submission)

        def cancel() -> None:
            if self._listeners.pop(request_id, None):
                self._outbox.put(request_id)

        return cancel

    def _close(self) -> None:
        self.reports = None
        self._set(pb.Readiness(reason=unreachable(self.address)))
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(pb.RequestUpdate(interruption=pb.Interruption(reason=self.readiness.reason)))

    def _set(self, readiness: pb.Readiness) -> None:
        self.readiness = readiness
        self._on_change()

    async def _listen(self, messages: AsyncIterable[pb.RouteResponse]) -> None:
        async for message in messages:
            if message.HasField("model"):
                self._set(pb.Readiness(reason="The tokenizer is loading. Try again shortly."))
                self.model = await self._model_of(message.model)
                _log.info("Connected to the scheduler at %s", self.address)
            if message.HasField("readiness"):
                self._set(message.readiness)
            tokens, passed = zip(message.request_ids, message.token_ids, strict=True), 0
            for update in message.updates:
                self._pass_on(itertools.islice(tokens, update.tokens_before - passed))
                passed = update.tokens_before
                if listener := self._listeners.get(update.request_id):
                    if update.finish_reason or not update.HasField("token"):
                        del self._listeners[update.request_id]
                    listener(update)
            self._pass_on(tokens)
            if message.wants_receipt:
                self._outbox.put(None)  # its writer runs after the streams that were just woken

    def _pass_on(self, tokens: Iterable[tuple[int, int]]) -> None:
        for request_id, token_id in tokens:
            if listener := self._listeners.get(request_id):
                listener(token_id)

    async def _speak(
        self, call: grpc.aio.StreamStreamCall[pb.RouteRequest, pb.RouteResponse]
    ) -> None:
        has_sent_vocabulary = False
        while True:
            message, size = pb.RouteRequest(), 0
            for item in await self._outbox.take_all():
                if item is None:
                    message.is_receipt = True
                    continue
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
