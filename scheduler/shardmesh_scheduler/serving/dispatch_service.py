"""The streams of routers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import grpc

from shardmesh_common.finish_reasons import is_last
from shardmesh_common.network.dialling import ROUTER_HELLO_KEY, STOPPED
from shardmesh_common.source import PROTOCOL, source_digests
from shardmesh_common.tasks import Mailbox, Signal, race, wait_up_to
from shardmesh_common.telemetry.history import log_event
from shardmesh_models.errors import ModelError
from shardmesh_protos.v1 import dispatch_pb2 as pb
from shardmesh_protos.v1.dispatch_pb2_grpc import DispatchServicer
from shardmesh_scheduler.bring_up import skew
from shardmesh_scheduler.bring_up.fault import Fault, for_clients
from shardmesh_scheduler.cell import Cell
from shardmesh_scheduler.serving.request import Request

_log = logging.getLogger(__name__)
_TOKENS_PER_RECEIPT = 128
# Most requests have a token sooner, and need no message to say that they are queued.
_CONFIRM_SECONDS = 0.5
# Reading so many takes some milliseconds, after which results and other routers get their turn.
_TOKENS_AT_ONCE = 2**18
_MAX_ERROR_CHARS = 1500  # it travels as metadata


class DispatchService(DispatchServicer):
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._protocol = source_digests([PROTOCOL])
        self._unfinished: set[_Router] = set()  # those that a drain waits for
        self._finished = Signal()

    async def drain(self, seconds: float) -> None:
        """Routers move their answers to an equal cell, or let them end here, and then say so."""
        news = f"Draining for up to {seconds:g} s. Another signal stops now."
        log_event(_log, logging.INFO, news)
        self._cell.begin_drain(seconds)
        await wait_up_to(seconds, self._finished.until(lambda: not self._unfinished))
        if left := sum(len(group.requests) for group in self._cell.groups):
            _log.warning(
                "%d answer(s) have not ended, and wait for a cell with this fingerprint. "
                "A longer --drain-timeout would let them finish.",
                left,
            )

    async def Route(  # type: ignore[override]
        self, requests: AsyncIterator[pb.RouteRequest], context: Any
    ) -> None:
        given = dict(context.invocation_metadata()).get(ROUTER_HELLO_KEY)
        hello = pb.RouterHello.FromString(given) if given else None
        if hello and (fault := skew.of_router(hello.host, hello.source, self._protocol)):
            await self._turn_away(fault, requests, context)
            return
        router, stopping = _Router(self._cell, self._finish), self._cell.roster.stopping
        self._cell.watchers.add(router.outbox.put)
        if hello:
            self._unfinished.add(router)
        try:
            await race(router.listen(requests), router.speak(context), stopping.wait())
        finally:
            self._cell.watchers.remove(router.outbox.put)
            router.cancel_all()
            self._finish(router)
        if stopping.is_set():
            await context.abort(grpc.StatusCode.UNAVAILABLE, STOPPED)

    async def ChangeAdapter(
        self, request: pb.ChangeAdapterRequest, context: Any
    ) -> pb.ChangeAdapterResponse:
        try:
            return pb.ChangeAdapterResponse(entry=await self._cell.change_adapter(request.entry))
        except ModelError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:_MAX_ERROR_CHARS])
            raise

    def _finish(self, router: "_Router") -> None:
        self._unfinished.discard(router)
        self._finished.fire()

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
    def __init__(self, cell: Cell, on_finish: Callable[["_Router"], None]) -> None:
        self.outbox: Mailbox[tuple[int, pb.RequestUpdate | int] | pb.Readiness] = Mailbox()
        self._cell = cell
        self._on_finish = on_finish
        self._requests: dict[int, Request] = {}
        self._receipt = asyncio.Event()

    async def listen(self, messages: AsyncIterator[pb.RouteRequest]) -> None:
        async for message in messages:
            if message.is_receipt:
                self._receipt.set()
            if message.HasField("grammar_vocabulary"):
                self._cell.use_vocabulary(message.grammar_vocabulary)
            if message.submissions:
                await self._submit(message.submissions)
            for request_id in message.cancelled_ids:
                if request_id in self._requests:
                    self._cell.cancel(self._requests.pop(request_id))
            if message.wanted_back:
                self._cell.give_back({*self._requests.values()}, message.wanted_back)
            self._cell.send_steps()
            if message.is_finished:
                self._on_finish(self)

    async def _submit(self, submissions: Iterable[pb.Submission]) -> None:
        ids, previous, tokens = [], None, 0
        for submission in submissions:
            adapter = self._cell.adapters.contents.get(submission.adapter)
            request = Request(submission, self._reply, adapter)
            if submission.adapter and not adapter:  # its router has not heard yet
                request.hand_back(pb.Interruption(reason="Its adapter has been unloaded."))
                continue
            self._requests[submission.request_id] = request
            if previous:
                request.sequence.share_hashes(previous.sequence)
            self._cell.submit(previous := request)
            ids.append(submission.request_id)
            if (tokens := tokens + len(request.sequence.tokens)) > _TOKENS_AT_ONCE:
                tokens = 0
                await asyncio.sleep(0.001)
        asyncio.get_running_loop().call_later(_CONFIRM_SECONDS, self._confirm, ids)

    def _confirm(self, ids: list[int]) -> None:
        for request in filter(None, map(self._requests.get, ids)):
            request.confirm_waiting()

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
        self._requests.clear()
        self._cell.send_steps()

    def _reply(self, request_id: int, update: pb.RequestUpdate | int) -> None:
        if not isinstance(update, int) and is_last(update):
            self._requests.pop(request_id, None)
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
