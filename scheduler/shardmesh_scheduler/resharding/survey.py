"""Measures the devices and links that have joined, and hands them to the choice of a layout."""

import itertools
from collections.abc import Sequence

from shardmesh_common.tasks import race, together
from shardmesh_protos.v1.membership_pb2 import MeasureSpeed
from shardmesh_scheduler.bring_up import memory
from shardmesh_scheduler.bring_up.placement import in_rank_order
from shardmesh_scheduler.layout.hardware import (
    USUAL_SPEEDS,
    Hardware,
    HostDevice,
    Speed,
    ethernet,
    evened,
    nvlinks_of,
)
from shardmesh_scheduler.membership.members import DeviceSlot
from shardmesh_scheduler.membership.roster import Roster

_UNPROBED = ethernet(10e9)


async def measure_speeds(slots: Sequence[DeviceSlot], roster: Roster, backend: str) -> None:
    """All at once, as they would serve. Agents hold the deadlines.

    A rank that fails gets a usual speed, so that it joins a group, whose bring-up says why.
    """

    async def measure(slot: DeviceSlot) -> None:
        rank, sharers = slot.rank, len(roster.cpu_sharers(slot.agent))
        rank.tell(measure_speed=MeasureSpeed(cpu_sharers=sharers, backend=backend))
        done = roster.changed.until(lambda: rank.speed or rank.troubled_at)
        await race(done, slot.agent.gone.wait())
        found = rank.speed and Speed(rank.speed.bytes_per_second, rank.speed.flops)
        slot.speed = found or _usual_speed(slot, roster)

    await together(*map(measure, slots))


def hardware_of(
    slots: Sequence[DeviceSlot], roster: Roster
) -> tuple[Hardware, dict[HostDevice, DeviceSlot]]:
    """A GPU of unknown size is left out."""
    known, devices = [], []
    for slot in in_rank_order(slots):
        if found := memory.devices_of([slot], roster, idle=True, beside=slots):
            speed = slot.speed or _usual_speed(slot, roster)
            devices.append(
                HostDevice(slot.host, slot.device, found[0], speed, nvlinks_of(slot.gpu))
            )
            known.append(slot)
    links = {}
    for one, other in itertools.combinations(dict.fromkeys(slot.agent for slot in known), 2):
        if link := one.links.get(other.facts.network_id, _UNPROBED):
            links[frozenset((one.host, other.host))] = link
    devices = evened(devices)
    return Hardware(devices, links), dict(zip(devices, known, strict=True))


def _usual_speed(slot: DeviceSlot, roster: Roster) -> Speed:
    if slot.kind == "cuda":
        return USUAL_SPEEDS["cuda"]
    sharers = max(1, len(roster.cpu_sharers(slot.agent)))
    return USUAL_SPEEDS["cpu"].times(max(1, slot.agent.facts.cores // sharers))
