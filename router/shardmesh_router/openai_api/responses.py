"""Sends an answer over HTTP, and stops generating the moment that the client leaves."""

import contextlib
import json
import logging
from collections.abc import AsyncGenerator, Awaitable

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from shardmesh_common.tasks import race
from shardmesh_router.errors import RequestError
from shardmesh_router.openai_api.replies import Reply, error_object
from shardmesh_router.pieces import Piece, collect, rendered
from shardmesh_router.reader_patience import READER_SECONDS, Writes, patient_writes
from shardmesh_router.validation import Json

_log = logging.getLogger(__name__)
_as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def error_response(error: RequestError) -> Response:
    headers = {"Retry-After": str(error.retry_seconds)} if error.retry_seconds else None
    return JSONResponse(_described(error), error.http_status, headers)


def _described(error: RequestError) -> Json:
    return error_object(str(error), error.kind, error.field, error.code)


def _as_events(events: list[Json]) -> bytes:
    return "".join([f"data: {_as_json(one)}\n\n" for one in events]).encode()


class AnswerResponse(Response):
    def __init__(self, pieces: AsyncGenerator[Piece, None], reply: Reply, *, stream: bool) -> None:
        super().__init__()
        self._pieces = pieces
        self._reply = reply
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnection() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with contextlib.aclosing(self._pieces):
            try:
                await race(self._answer(scope, receive, send), disconnection())
            except TimeoutError:
                _log.warning("A stream was not read for %d s, and is cut off.", READER_SECONDS)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._stream:
                # The status waits for the first piece, so that a refusal is never inside a 200.
                first = await anext(self._pieces)
                async with patient_writes() as writes:
                    await self._send_events(first, send, writes)
                return
            answers, usage = await collect(self._pieces)
            response: Response = await rendered(
                answers, lambda: JSONResponse(self._reply.whole(answers, usage))
            )
        except RequestError as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _send_events(self, first: Piece, send: Send, writes: Writes) -> None:
        def send_events(events: bytes, *, more: bool = True) -> Awaitable[None]:
            return writes.wait_for(
                send({"type": "http.response.body", "body": events, "more_body": more})
            )

        def events_of(piece: Piece) -> Awaitable[bytes]:
            return rendered([piece], lambda: _as_events(self._reply.chunks(piece)))

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await send_events(_as_events(self._reply.opening_chunks()) + await events_of(first))
        try:
            async for piece in self._pieces:
                await send_events(await events_of(piece))
        except RequestError as error:
            await send_events(_as_events([_described(error)]))
        await send_events(b"data: [DONE]\n\n", more=False)
