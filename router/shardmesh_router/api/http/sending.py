"""Sends an answer over HTTP, and stops generating the moment that the client leaves."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from shardmesh_common.tasks import race
from shardmesh_router.api.http.event_stream import EventStream
from shardmesh_router.api.http.json_writer import as_json, fragments, in_parts
from shardmesh_router.api.http.reply import Reply
from shardmesh_router.api.whole_answers import collect
from shardmesh_router.errors import RequestError
from shardmesh_router.pieces import Piece, is_large
from shardmesh_router.pooling import Pooled
from shardmesh_router.validation import Json

Pieces = AsyncGenerator[Piece, None]
_MANY_VALUES = 2**12
_JSON_HEADERS = [(b"content-type", b"application/json")]


def error_response(error: RequestError, api: type[Reply] = Reply) -> Response:
    headers = {"Retry-After": str(error.retry_seconds)} if error.retry_seconds else None
    return JSONResponse(api.error(error), error.http_status, headers)


class AnswerResponse(Response):
    def __init__(
        self, start: Callable[[Callable[[], None]], Pieces], reply: Reply, *, stream: bool
    ) -> None:
        """`start` takes what to call once the request is queued."""
        super().__init__()
        self._start = start
        self._reply = reply
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = EventStream(send)
        try:
            async with contextlib.aclosing(self._start(events.is_queued.set)) as pieces:
                if self._stream:
                    await race(
                        self._send_events(pieces, events),
                        events.keep_alive(),
                        _disconnection(receive),
                    )
                else:
                    await race(self._send_whole(pieces, send), _disconnection(receive))
        except RequestError as error:
            if events.has_started:
                last = self._as_events(self._reply.failure(error))
                await events.write(last + self._reply.ending, more=False)
            else:
                await error_response(error, type(self._reply))(scope, receive, send)

    async def _send_whole(self, pieces: Pieces, send: Send) -> None:
        answers, usage = await collect(pieces)
        await _send_json(self._reply.whole(answers, usage), send, in_pieces=is_large(answers))

    async def _send_events(self, pieces: Pieces, events: EventStream) -> None:
        async for piece in pieces:
            chunks = self._reply.chunks(piece)
            async with events.writing:
                if is_large([piece]):
                    async for part in in_parts(self._event_fragments(chunks)):
                        await events.write(part)
                elif chunks:
                    await events.write(self._as_events(chunks))
        await events.writing.acquire()  # for good, since nothing may follow the end
        await events.write(self._reply.ending, more=False)

    def _as_events(self, events: list[Json]) -> bytes:
        return "".join([f"{self._start_of(one)}{as_json(one)}\n\n" for one in events]).encode()

    def _event_fragments(self, events: list[Json]) -> Iterator[str]:
        for event in events:
            yield self._start_of(event)
            yield from fragments(event)
            yield "\n\n"

    def _start_of(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: " if self._reply.names_events else "data: "


class PooledResponse(Response):
    def __init__(
        self, pool: Callable[[], Awaitable[Pooled]], reply: Callable[[Pooled], Json]
    ) -> None:
        super().__init__()
        self._pool, self._reply = pool, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            result = await self._pool()
            await _send_json(self._reply(result), send, in_pieces=result.values.size > _MANY_VALUES)

        try:
            await race(answer(), _disconnection(receive))
        except RequestError as error:
            await error_response(error)(scope, receive, send)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _send_json(whole: Json, send: Send, *, in_pieces: bool) -> None:
    start = {"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS}
    if not in_pieces:
        response = Response(as_json(whole), media_type="application/json")
        await send(start | {"headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body})
        return
    await send(start)
    async for part in in_parts(fragments(whole)):
        await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body"})
