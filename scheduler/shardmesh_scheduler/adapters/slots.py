"""The adapters on a group's ranks. A request is planned once its own has a slot there."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from shardmesh_models.checkpoints.adapters import Adapter
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_scheduler.membership.members import Rank
from shardmesh_scheduler.serving.request import Request
from shardmesh_scheduler.telemetry import metrics

_PART_BYTES = 2 * 2**20  # a rank takes a few milliseconds for so many, and then a step has its turn


@dataclass(eq=False)
class _Slot:
    number: int
    digest: str = ""
    users: set[Request] = field(default_factory=set)
    used_at: int = 0
    parts: Iterator[pb.AdapterPart] = iter(())  # noqa: RUF009
    unconfirmed: int = 0  # ranks that have yet to take the last part that was sent


class AdapterSlots:
    def __init__(self, ranks: Sequence[Rank], count: int, start: Callable[[Request], None]) -> None:
        self._ranks, self._start = ranks, start
        self._slots = [_Slot(number) for number in range(1, count + 1)]
        self._waiting: dict[str, dict[Request, Adapter]] = {}  # by digest, the oldest first
        self._clock = itertools.count(1)

    def acquire(self, request: Request, adapter: Adapter) -> None:
        self._waiting.setdefault(adapter.digest, {})[request] = adapter
        self._assign()

    def release(self, request: Request, adapter: Adapter) -> None:
        if request.adapter_slot:
            self._slots[request.adapter_slot - 1].users.remove(request)
            request.adapter_slot = 0
        else:
            del self._waiting[adapter.digest][request]
            if not self._waiting[adapter.digest]:
                del self._waiting[adapter.digest]
        self._assign()

    def confirm(self, number: int) -> None:
        slot = self._slots[number - 1]
        slot.unconfirmed -= 1
        if not slot.unconfirmed and not self._send_part(slot):
            self._grant(slot)
            self._assign()

    def _assign(self) -> None:
        """A slot that an earlier adapter waits for takes no new requests, so that none starves."""
        free = list(self._slots)
        for digest, waiting in list(self._waiting.items()):
            if slot := next((one for one in free if one.digest == digest), None):
                if not slot.unconfirmed:
                    self._grant(slot)
            elif loaded := [one for one in free if not one.unconfirmed]:
                slot = min(loaded, key=lambda one: (len(one.users), one.used_at))
                if not slot.users:
                    metrics.ADAPTER_LOADS.inc()
                    slot.digest = digest
                    slot.parts = _parts(next(iter(waiting.values())), slot.number)
                    self._send_part(slot)
                free.remove(slot)

    def _grant(self, slot: _Slot) -> None:
        slot.used_at = next(self._clock)
        for request in self._waiting.pop(slot.digest, ()):
            slot.users.add(request)
            request.adapter_slot = slot.number
            self._start(request)

    def _send_part(self, slot: _Slot) -> bool:
        if (part := next(slot.parts, None)) is None:
            return False
        slot.unconfirmed, message = len(self._ranks), pb.JoinRankResponse(adapter=part)
        for rank in self._ranks:
            rank.outbox.put(message)
        return True


def _parts(adapter: Adapter, slot: int) -> Iterator[pb.AdapterPart]:
    part, size = pb.AdapterPart(slot=slot, is_first=True), 0
    for group in adapter.groups:
        if size >= _PART_BYTES:
            yield part
            part, size = pb.AdapterPart(slot=slot), 0
        for factors in group:
            part.modules.add(**factors._asdict())
            size += len(factors.a) + len(factors.b)
    yield part
