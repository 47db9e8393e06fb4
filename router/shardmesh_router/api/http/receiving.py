"""Reads requests' bodies, within limits on the size of each and of all together."""

import asyncio
import codecs
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import fastapi
from starlette.requests import ClientDisconnect

from shardmesh_common.shares import has_room
from shardmesh_router.api.access import Access
from shardmesh_router.api.json_limits import TooManyParts, parse_json, shared_limits
from shardmesh_router.engine import Engine
from shardmesh_router.errors import Invalid, Overloaded
from shardmesh_router.processing.text_work import LARGE_BYTES, in_thread_if_large
from shardmesh_router.request import ARRIVAL_SECONDS, Caller

T = TypeVar("T")
_TOTAL_BYTES = 256 * 2**20
_MORE_FOR_SMALL_BYTES = 64 * 2**20  # so that large bodies cannot keep ordinary requests out


class Receiver:
    def __init__(self, engine: Engine, access: Access) -> None:
        self._engine = engine
        self._access = access
        self._held: Counter[int] = Counter()  # bytes of bodies that are not parsed yet, by client

    async def receive(self, http: fastapi.Request, check: Callable[[Any], T]) -> tuple[T, Caller]:
        """`check` gets the parsed body."""
        client, body = self._access.client_of(http.headers), bytearray()
        try:
            await self._read(http, client, body)
            caller = Caller(http.headers, client, len(body))
            encoding = http.headers.get("content-encoding", "")
            return await in_thread_if_large(caller, lambda: _checked(body, encoding, check)), caller
        finally:
            self._held[client] -= len(body)
            body.clear()  # an error's traceback would keep it

    async def _read(self, http: fastapi.Request, client: int, body: bytearray) -> None:
        most = self._engine.max_request_bytes
        try:
            async with asyncio.timeout(ARRIVAL_SECONDS):
                async for part in http.stream():
                    if (size := len(body) + len(part)) > most:
                        raise Invalid(f"It is over the limit of {most >> 20} MiB.", "body")
                    limit = _TOTAL_BYTES + (size <= LARGE_BYTES) * _MORE_FOR_SMALL_BYTES
                    if part and not has_room(self._held, client, len(part), limit):
                        raise Overloaded(
                            f"The router is receiving {_TOTAL_BYTES >> 20} MiB of other requests. "
                            "Try again later."
                        )
                    self._held[client] += len(part)
                    body += part
        except (TimeoutError, ClientDisconnect):
            raise Invalid(f"It did not arrive whole within {ARRIVAL_SECONDS} s.", "body") from None


def _checked(body: bytearray, encoding: str, check: Callable[[Any], T]) -> T:
    with shared_limits():
        try:
            data = parse_json(bytes(body).removeprefix(codecs.BOM_UTF8))
        except TooManyParts as error:
            raise Invalid(f"{error}.", "body") from None
        except ValueError as error:
            if encoding not in ("", "identity"):
                named = f"Its Content-Encoding is {encoding[:40]!r}."
                raise Invalid("Send it without compression.", "body", named) from None
            raise Invalid(f"It is not valid JSON in UTF-8: {error}.", "body") from None
        return check(data)
