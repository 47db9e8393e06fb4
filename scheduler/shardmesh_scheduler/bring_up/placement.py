"""Which device slots form a group."""

from collections import Counter
from collections.abc import Sequence

from shardmesh_scheduler.bring_up.fault import Fault
from shardmesh_scheduler.membership.members import DeviceSlot


def place(slots: Sequence[DeviceSlot], size: int, known: Sequence[Fault]) -> list[list[DeviceSlot]]:
    """Groups of as few hosts as can be, first those that would meet no known fault.

    The rest are grouped all the same, since only trying shows that a fault has been fixed.
    """
    groups, left = [], list(slots)
    for avoided in (known, ()):
        while group := _pick(left, size, avoided):
            groups.append(group)
            left = [slot for slot in left if slot not in group]
    return groups


def in_rank_order(slots: Sequence[DeviceSlot]) -> list[DeviceSlot]:
    on_host = Counter((slot.host, slot.kind) for slot in slots)
    of_agent = Counter(slot.agent for slot in slots)  # its ranks can always share memory

    def order(slot: DeviceSlot) -> tuple[object, ...]:
        agent = slot.agent
        return (
            -on_host[slot.host, slot.kind],
            slot.host,
            -of_agent[agent],
            agent.hello.pid,
            slot.index,
        )

    return sorted(slots, key=order)


def _pick(slots: list[DeviceSlot], size: int, avoided: Sequence[Fault]) -> list[DeviceSlot]:
    ordered = in_rank_order(slots)
    for start, first in enumerate(ordered):  # the first may be the one that gets on with nobody
        group: list[DeviceSlot] = []
        for slot in ordered[start:]:
            if slot.kind == first.kind and not any(f.would_meet([*group, slot]) for f in avoided):
                group.append(slot)
            if len(group) == size:
                return group
    return []
