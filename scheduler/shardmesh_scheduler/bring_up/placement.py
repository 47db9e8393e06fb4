"""Which seats form a group."""

from collections import Counter
from collections.abc import Sequence

from shardmesh_scheduler.bring_up.fault import Fault
from shardmesh_scheduler.members import Seat


def place(seats: Sequence[Seat], size: int, known: Sequence[Fault]) -> list[list[Seat]]:
    """Groups of as few hosts as can be, first those that would meet no known fault.

    The rest are grouped all the same, since only trying shows that a fault has been mended.
    """
    groups, left = [], list(seats)
    for avoided in (known, ()):
        while group := _pick(left, size, avoided):
            groups.append(group)
            left = [seat for seat in left if seat not in group]
    return groups


def _pick(seats: list[Seat], size: int, avoided: Sequence[Fault]) -> list[Seat]:
    on_host = Counter((seat.host, seat.kind) for seat in seats)
    of_agent = Counter(seat.agent for seat in seats)  # its ranks can always share memory
    ordered = sorted(seats, key=lambda s: (-on_host[s.host, s.kind], s.host, -of_agent[s.agent]))
    for start, first in enumerate(ordered):  # the first may be the one that gets on with nobody
        group: list[Seat] = []
        for seat in ordered[start:]:
            if seat.kind == first.kind and not any(f.would_meet([*group, seat]) for f in avoided):
                group.append(seat)
            if len(group) == size:
                return group
    return []
