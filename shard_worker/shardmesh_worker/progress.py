"""A page of memory that a rank writes and its agent reads, even after the rank has died."""

import contextlib
import enum
import mmap
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Self

from shardmesh_protos.v1.inference_pb2 import Diagnosis

_PAGE_BYTES = 4096
_COUNTER, _ACTIVITY, _HAS_SERVED, _IS_MISTAKE, _ERROR_BYTES, _CONNECT_SECONDS, _KEPT = range(7)
_ERROR_OFFSET = 56
_MESSAGE_BYTES = 1500


class Activity(enum.IntEnum):
    IMPORTING = 0
    IDLE = 1
    CONNECTING = 2
    LOADING = 3
    COMPUTING = 4
    WAITING_FOR_PEERS = 5
    CAPTURING = 6


# How long each activity may go without progress during bring-up.
STALL_SECONDS = {
    Activity.IMPORTING: 20.0,
    Activity.CONNECTING: 20.0,
    Activity.LOADING: 20.0,
    Activity.COMPUTING: 25.0,  # warming up compiles kernels
    Activity.WAITING_FOR_PEERS: 25.0,
    Activity.CAPTURING: 20.0,
}
# In a step, where one layer of a large model can take a CPU that long. A rank that waits for a
# stalled peer gets longer than the peer.
STEP_STALL_SECONDS = {Activity.COMPUTING: 60.0, Activity.WAITING_FOR_PEERS: 90.0}
# The libraries' own time-out comes before the agent's in a step, because their errors say more.
COLLECTIVE_SECONDS = 80.0


def library_timeout(connect_seconds: int) -> timedelta:
    """It covers connecting too, where it must not come before the agent's deadline."""
    return timedelta(seconds=max(COLLECTIVE_SECONDS, 1.5 * connect_seconds))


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

    def allow_connecting(self, seconds: int) -> None:
        self._numbers[_CONNECT_SECONDS] = seconds

    def stall_seconds(self, activity: Activity) -> float:
        """How long it may go without progress. 0 means for ever."""
        if activity == Activity.CONNECTING and (seconds := self._numbers[_CONNECT_SECONDS]):
            return seconds
        return (STEP_STALL_SECONDS if self.has_served else STALL_SECONDS).get(activity, 0)

    def mark_serving(self) -> None:
        self._numbers[_HAS_SERVED] = True

    def mark_reusable(self, kept_bytes: int) -> None:
        """Its epoch is over, and it holds only so much of its GPU."""
        self._numbers[_KEPT] = kept_bytes
        self.advance(Activity.IDLE)
        self._numbers[_HAS_SERVED] = False

    @property
    def kept_bytes(self) -> int:
        return self._numbers[_KEPT]

    @property
    def has_served(self) -> bool:
        return bool(self._numbers[_HAS_SERVED])

    def record_error(
        self, message: str, code: str = "", fix: str = "", *, is_mistake: bool
    ) -> None:
        """`is_mistake` says that only the operator can fix it, so a new rank would fail too."""
        message, fix = (
            " ".join(text.split()).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
            for text in (message, fix)
        )
        data = Diagnosis(code=code, message=message, fix=fix).SerializeToString()
        self._page[_ERROR_OFFSET : _ERROR_OFFSET + len(data)] = data
        self._numbers[_IS_MISTAKE] = is_mistake
        self._numbers[_ERROR_BYTES] = len(data)

    @property
    def error(self) -> Diagnosis | None:
        data = self._page[_ERROR_OFFSET : _ERROR_OFFSET + self._numbers[_ERROR_BYTES]]
        return Diagnosis.FromString(data) if data else None

    @property
    def is_mistake(self) -> bool:
        return bool(self._numbers[_IS_MISTAKE])
