"""The streams of routers."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from shardmesh_common.dialling import ROUTER_HELLO_KEY
from shardmesh_common.source import PROTOCOL, source_digests
from shardmesh_common.tasks import Mailbox, race
from shardmesh_protos.v1 import dispatch_pb2 as pb
from shardmesh_protos.v1.dispatch_pb2_grpc import DispatchServicer
from shardmesh_protos.v1.tokens_pb2 import GrammarVocabulary
from shardmesh_scheduler.bring_up import skew
from shardmesh_scheduler.bring_up.fault import Fault, for_clients
from shardmesh_scheduler.cell import Cell
from shardmesh_scheduler.request import Request

_TOKENS_PER_RECEIPT = 128


class DispatchService(DispatchServicer):
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._protocol = source_digests([PROTOCOL])

    async def Route(  # type: ignore[override]
        self, requests: AsyncIterator[pb.RouteRequest], context: Any
    ) -> None:
        given = dict(context.invocation_metadata()).get(ROUTER_HELLO_KEY)
        hello = pb.RouterHello.FromString(given) if given else None
        if hello and (fault := skew.of_router(hello.host, hello.source, self._protocol)):
            return await self._turn_away(fault, requests, context)
        router = _Router(self._cell)
        self._cell.watchers.add(router.outbox.put)
        try:
            await race(router.listen(requests), router.speak(context))
        finally:
            self._cell.watchers.remove(router.outbox.put)
            router.cancel_all()

    async def _turn_away(
        self, fault: Fault, requests: AsyncIterator[pb.RouteRequest], context: Any
    ) -> None:
        """Its clients get the diagnosis for as long as it stays."""
        self._cell.router_faults[context] = fault
        self._cell.roster.announce()
        try:
            readiness = pb.Readiness(reason=for_clients([fault]), diagnosis=fault.diagnosis)
            await context.write(pb.RouteResponse(readiness=readiness))
            await anext(requests, None)
        finally:
            del self._cell.router_faults[context]
            self._cell.roster.announce()


class _Router:
    def __init__(self, cell: Cell) -> None:
        self.outbox: Mailbox[tuple[int, pb.RequestUpdate | int] | pb.Readiness] = Mailbox()
        self._cell = cell
        self._requests: dict[int, Request] = {}
        self._receipt = asyncio.Event()

    async def listen(self, messages: AsyncIterator[pb.RouteRequest]) -> None:
        vocabulary = GrammarVocabulary()
        async for message in messages:
            if message.is_receipt:
                self._receipt.set()
            if message.HasField("grammar_vocabulary"):
                vocabulary.CopyFrom(message.grammar_vocabulary)
            for submission in message.submissions:
                request = Request(submission, self._reply, vocabulary)
                self._requests[submission.request_id] = request
                self._cell.submit(request)
            for request_id in message.cancelled_ids:
                if request_id in self._requests:
                    self._cell.cancel(self._requests.pop(request_id))
            self._cell.send_steps()

    async def speak(self, context: Any) -> None:
        cell = self._cell
        await context.write(pb.RouteResponse(model=cell.model.card, readiness=cell.readiness))
        unconfirmed = 0
        while True:
            message = response_of(news := await self.outbox.take_all())
            unconfirmed += len(news)
            message.wants_receipt = unconfirmed >= _TOKENS_PER_RECEIPT
            await context.write(message)
            if message.wants_receipt:
                await self._receipt.wait()  # keepalives end the stream of a router that is frozen
                self._receipt.clear()
                unconfirmed = 0

    def cancel_all(self) -> None:
        for request in self._requests.values():
            self._cell.cancel(request)
        self._cell.send_steps()

    def _reply(self, request_id: int, update: pb.RequestUpdate | int) -> None:
        if not isinstance(update, int) and (update.finish_reason or not update.HasField("token")):
            del self._requests[request_id]
        self.outbox.put((request_id, update))


def response_of(news: list[tuple[int, pb.RequestUpdate | int] | pb.Readiness]) -> pb.RouteResponse:
    message, request_ids, token_ids = pb.RouteResponse(), [], []
    for item in news:
        if not isinstance(item, tuple):
            message.readiness.CopyFrom(item)
        elif isinstance(update := item[1], int):
            request_ids.append(item[0])
            token_ids.append(update)
        else:
            update.tokens_before = len(token_ids)
            message.updates.append(update)
    message.request_ids.extend(request_ids)
    message.token_ids.extend(token_ids)
    return message
