"""A page of memory that a rank writes and its agent reads, even after the rank has died."""

import contextlib
import enum
import mmap
import os
from collections.abc import Iterator
from typing import Self

_PAGE_BYTES = 4096
_COUNTER, _ACTIVITY, _HAS_SERVED, _IS_MISTAKE = range(4)
_ERROR_OFFSET = 32


class Activity(enum.IntEnum):
    IMPORTING = 0
    IDLE = 1
    CONNECTING = 2
    LOADING = 3
    COMPUTING = 4
    WAITING_FOR_PEERS = 5
    CAPTURING = 6


# How long each activity may go without progress. A rank that waits for a stalled peer gets
# longer than the peer, so that the one at fault is named.
STALL_SECONDS = {
    Activity.IMPORTING: 300.0,
    Activity.CONNECTING: 45.0,
    Activity.LOADING: 120.0,
    Activity.COMPUTING: 60.0,
    Activity.WAITING_FOR_PEERS: 90.0,
    Activity.CAPTURING: 20.0,
}
# The libraries' own time-outs come before the agent's, because their errors say more.
RENDEZVOUS_SECONDS = 30.0
COLLECTIVE_SECONDS = 80.0


class Progress:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._page = mmap.mmap(descriptor, _PAGE_BYTES)
        self._numbers = memoryview(self._page)[:_ERROR_OFFSET].cast("Q")
        self._counted_as: Activity | None = None

    @classmethod
    def create(cls) -> Self:
        descriptor = os.memfd_create("shardmesh-progress")
        os.ftruncate(descriptor, _PAGE_BYTES)
        return cls(descriptor)

    def advance(self, activity: Activity) -> None:
        self._numbers[_ACTIVITY] = self._counted_as or activity
        self._numbers[_COUNTER] += 1

    @contextlib.contextmanager
    def counting_as(self, activity: Activity) -> Iterator[None]:
        """Hold all that the rank does meanwhile to this activity's deadline."""
        self._counted_as = activity
        self.advance(activity)
        try:
            yield
        finally:
            self._counted_as = None

    def read(self) -> tuple[int, Activity]:
        return self._numbers[_COUNTER], Activity(self._numbers[_ACTIVITY])

    def mark_serving(self) -> None:
        self._numbers[_HAS_SERVED] = True

    @property
    def has_served(self) -> bool:
        return bool(self._numbers[_HAS_SERVED])

    def record_error(self, message: str, *, is_mistake: bool) -> None:
        """`is_mistake` says that only the operator can mend it, so a new rank would fail too."""
        text = message.encode(errors="replace")[: _PAGE_BYTES - _ERROR_OFFSET]
        self._page[_ERROR_OFFSET : _ERROR_OFFSET + len(text)] = text
        self._numbers[_IS_MISTAKE] = is_mistake

    @property
    def error(self) -> str:
        return self._page[_ERROR_OFFSET:].rstrip(b"\0").decode(errors="replace")

    @property
    def is_mistake(self) -> bool:
        return bool(self._numbers[_IS_MISTAKE])
