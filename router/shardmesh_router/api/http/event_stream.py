"""Server-sent events, with comments that keep a proxy from giving up on a quiet stream."""

import asyncio

from starlette.types import Send

from shardmesh_common.tasks import wait_up_to

_COMMENT_SECONDS = 5  # between two looks, so a stream is silent for at most twice as long
# Until then a request that no cell has accepted can still get an error's own status.
_STATUS_SECONDS = 10
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EventStream:
    def __init__(self, send: Send) -> None:
        self.has_started = False
        self.is_queued = asyncio.Event()
        self.writing = asyncio.Lock()  # a comment must not come between the parts of an event
        self._send = send
        self._was_quiet = True

    async def write(self, data: bytes, *, more: bool = True) -> None:
        """With `writing` held."""
        self._was_quiet = False
        if not self.has_started:
            self.has_started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def keep_alive(self) -> None:
        await wait_up_to(_STATUS_SECONDS, self.is_queued.wait())
        while True:
            async with self.writing:
                if self._was_quiet:
                    await self.write(b": waiting\n\n")
            self._was_quiet = True
            await asyncio.sleep(_COMMENT_SECONDS)
