"""The one stream that carries all of this router's requests to one scheduler."""

from __future__ import annotations

import asyncio
import itertools
import logging
import socket
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, NamedTuple

import grpc

from shardmesh_common import lifeline
from shardmesh_common.errors import DiagnosedError, OperatorError, sentence
from shardmesh_common.finish_reasons import is_last
from shardmesh_common.network.addresses import Address
from shardmesh_common.network.credentials import token_metadata
from shardmesh_common.network.dialling import (
    ROUTER_HELLO_KEY,
    STOPPED,
    send,
    stay_connected,
    stopped,
    unreachable,
)
from shardmesh_common.source import PROTOCOL, source_digests
from shardmesh_common.tasks import Mailbox, race
from shardmesh_common.telemetry.history import log_event
from shardmesh_protos.v1 import dispatch_pb2 as pb
from shardmesh_protos.v1.dispatch_pb2_grpc import DispatchStub
from shardmesh_protos.v1.inference_pb2 import Diagnosis
from shardmesh_protos.v1.status_pb2 import GetStatusResponse
from shardmesh_router.errors import Invalid, Unavailable
from shardmesh_router.processing.model import Model
from shardmesh_router.routing.cell_reports import CellReports

_log = logging.getLogger(__name__)
# A burst of large requests is cut into messages, far below what the scheduler would refuse.
_MESSAGE_BYTES = 32 * 2**20
_RETRY_SECONDS = 2
_FAULT_SECONDS = 20  # one that no retry has met again for so long is over
_RELOAD_SECONDS = 60  # loading a tokenizer pauses other streams, so a bad one is not tried often
ADAPTER_SECONDS = 300  # to download and read one
_RECEIPT = pb.RouteRequest(is_receipt=True)

Update = pb.RequestUpdate | int  # an integer is a plain token
Listener = Callable[[Update], None]


class Version(NamedTuple):
    """An answer moves only between cells that serve the same version."""

    name: str
    fingerprint: str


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
        self.adapters: dict[str, pb.AdapterEntry] = {}  # likewise, by name
        self._adapter_digests: set[str] = set()
        self._stub: Any = None  # once it has told its adapters, and while it is connected
        self.version = Version("", "")
        self.fault: Diagnosis | None = None  # why it is set aside
        self.is_retired = False  # its scheduler was told to stop, and none has taken its place
        self.address = address
        self._stopped_at = 0.0
        self._is_finished = False
        self._has_served = False
        self._refused: tuple[pb.ModelCard, Exception, float] | None = None
        self._token = token
        self._model_of = model_of
        self._on_change = on_change
        self._request_ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        # An integer cancels.
        self._outbox: Mailbox[pb.Submission | pb.RouteRequest | int] = Mailbox()

    @property
    def is_connected(self) -> bool:
        return self.reports is not None

    @property
    def is_open(self) -> bool:
        """It takes new requests."""
        return self.readiness.ready and not self.readiness.is_draining

    @property
    def is_finishing(self) -> bool:
        """It drains, and still computes answers that have nowhere else to go."""
        return self.readiness.ready and self.readiness.is_draining and not self._is_finished

    @property
    def retired_at(self) -> float:
        return time.monotonic() if self.is_connected else self._stopped_at

    @property
    def load(self) -> float:
        """This router's answers there, for each group."""
        return len(self._listeners) / max(1, self.readiness.groups)

    @property
    def changes_adapters(self) -> bool:
        return bool(self._stub and self.model and self.model.card.changes_adapters)

    def has_adapter(self, digest: str) -> bool:
        return not digest or digest in self._adapter_digests

    async def change_adapter(self, entry: pb.AdapterEntry) -> pb.AdapterEntry:
        request = pb.ChangeAdapterRequest(entry=entry)
        lost = f"The scheduler at {self.address} went away. Try again."
        if not self._stub:
            raise Unavailable(lost)
        metadata = token_metadata(self._token)
        call = self._stub.ChangeAdapter(request, metadata=metadata, timeout=ADAPTER_SECONDS)
        try:
            await call.code()  # a call that gRPC cancels with its channel must not cancel this task
            response: pb.ChangeAdapterResponse | None = None if call.cancelled() else await call
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise Invalid("It cannot be loaded.", "lora_path", error.details() or "") from None
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                lost = f"The adapter was not read within {ADAPTER_SECONDS} s. Try again."
            response = None
        finally:
            call.cancel()
        if not response:
            raise Unavailable(lost)
        return response.entry

    async def run(self) -> None:
        """Whatever is wrong with this cell, it is set aside and tried again."""
        expiry = None
        while True:
            try:
                await stay_connected(self.address, self._run_stream)
            except Exception as error:
                if lifeline.has_parent() and not self._has_served:
                    raise  # `serve` has no other cell, and its operator waits for a message
                self._mark_unusable(error)
            if expiry:
                expiry.cancel()
            expiry = asyncio.get_running_loop().call_later(_FAULT_SECONDS, self._clear_fault)
            await asyncio.sleep(_RETRY_SECONDS)

    async def status(self) -> GetStatusResponse:
        return await self.reports.status() if self.reports else GetStatusResponse()

    def finish(self) -> None:
        """Tell a draining scheduler that this router needs it no more."""
        if not self._is_finished:
            self._is_finished = True
            self._outbox.put(pb.RouteRequest(is_finished=True))

    def ask_back(self, count: int) -> None:
        self._outbox.put(pb.RouteRequest(wanted_back=count))

    def submit(self, submission: pb.Submission, listener: Listener) -> Callable[[], None]:
        """Return what cancels it."""
        request_id = submission.request_id = next(self._request_ids)
        self._listeners[request_id] = listener
        self._outbox.put(submission)

        def cancel() -> None:
            if self._listeners.pop(request_id, None):
                self._outbox.put(request_id)

        return cancel

    async def _run_stream(self, channel: grpc.aio.Channel) -> None:
        hello = pb.RouterHello(host=socket.gethostname(), source=source_digests([PROTOCOL]))
        metadata = *token_metadata(self._token), (ROUTER_HELLO_KEY, hello.SerializeToString())
        call = (stub := DispatchStub(channel)).Route(metadata=metadata)
        self._outbox, self.reports = Mailbox(), CellReports(channel, self._token)
        self._is_finished = False
        try:
            await race(self._read(call, stub), self._write(call))
        except grpc.aio.AioRpcError as error:
            self.is_retired |= error.details() == STOPPED
            raise
        finally:
            self._close()

    def _close(self) -> None:
        self.reports, self._stub, self._stopped_at = None, None, time.monotonic()
        self._set_closed()
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(pb.RequestUpdate(interruption=pb.Interruption(reason=self.readiness.reason)))

    def _set_closed(self) -> None:
        reason = (stopped if self.is_retired else unreachable)(self.address)
        reason = sentence(self.fault) if self.fault else reason
        self._set(pb.Readiness(reason=reason, diagnosis=self.fault))

    def _set(self, readiness: pb.Readiness) -> None:
        self.readiness = readiness
        self.version = Version(self.model.card.name if self.model else "", readiness.fingerprint)
        self.is_retired |= readiness.is_draining
        self._has_served |= readiness.ready
        self._on_change()

    def _mark_unusable(self, error: Exception) -> None:
        fault = Diagnosis(
            code="cell-unusable", hosts=[self.address.host], fix="The router keeps trying it."
        )
        cause = str(error) if isinstance(error, OperatorError) else repr(error)
        if isinstance(error, DiagnosedError):
            fault.code, cause, fault.fix = error.code, error.message, error.fix
        fault.message = f"The cell at {self.address} is set aside: {cause[:1000]}"
        if fault != self.fault:
            log_event(_log, logging.WARNING, sentence(fault))
        self.fault = fault
        self._set_closed()

    def _clear_fault(self) -> None:
        if self.fault:
            self.fault = None
            if not self.is_connected:
                self._set_closed()

    async def _load(self, card: pb.ModelCard) -> None:
        if self._refused and self._refused[0] == card and time.monotonic() < self._refused[2]:
            raise self._refused[1].with_traceback(None)
        self._set(pb.Readiness(reason="The tokenizer is loading. Try again shortly."))
        try:
            self.model = await self._model_of(card)
        except Exception as error:
            self.model, self._refused = None, (card, error, time.monotonic() + _RELOAD_SECONDS)
            raise
        self.fault, self._refused, self.is_retired = None, None, False
        if vocabulary := self.model.grammars.vocabulary:
            self._outbox.put(pb.RouteRequest(grammar_vocabulary=vocabulary))
        log_event(_log, logging.INFO, f"Connected to the scheduler at {self.address}")

    async def _read(self, messages: AsyncIterable[pb.RouteResponse], stub: Any) -> None:
        async for message in messages:
            if message.HasField("model"):
                await self._load(message.model)
            if message.HasField("readiness"):
                self.adapters = {entry.name: entry for entry in message.readiness.adapters}
                self._stub, self._adapter_digests = stub, {*message.readiness.adapter_digests}
                self._set(message.readiness)
            tokens, passed = zip(message.request_ids, message.token_ids, strict=True), 0
            for update in message.updates:
                self._deliver_tokens(itertools.islice(tokens, update.tokens_before - passed))
                passed = update.tokens_before
                if listener := self._listeners.get(update.request_id):
                    if is_last(update):
                        del self._listeners[update.request_id]
                    listener(update)
            self._deliver_tokens(tokens)
            if message.wants_receipt:
                self._outbox.put(_RECEIPT)  # its writer runs after the streams that were just woken

    def _deliver_tokens(self, tokens: Iterable[tuple[int, int]]) -> None:
        for request_id, token_id in tokens:
            if listener := self._listeners.get(request_id):
                listener(token_id)

    async def _write(
        self, call: grpc.aio.StreamStreamCall[pb.RouteRequest, pb.RouteResponse]
    ) -> None:
        while True:
            message, size = pb.RouteRequest(), 0
            for item in await self._outbox.take_all():
                if isinstance(item, pb.RouteRequest):
                    message.MergeFrom(item)
                    continue
                if isinstance(item, int):
                    message.cancelled_ids.append(item)
                    continue
                if size > _MESSAGE_BYTES:
                    await send(call, message)
                    message, size = pb.RouteRequest(), 0
                message.submissions.append(item)
                size += item.ByteSize()
            await send(call, message)
