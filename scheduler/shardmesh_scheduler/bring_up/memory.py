"""Checks the memory plan against a group's real devices, before any download or load."""

from collections.abc import Sequence
from dataclasses import replace

from shardmesh_scheduler.bring_up import devices
from shardmesh_scheduler.bring_up.fault import Fault
from shardmesh_scheduler.membership.members import DeviceSlot
from shardmesh_scheduler.membership.roster import Roster
from shardmesh_scheduler.memory_plan import Device, MemoryPlan


def devices_of(
    slots: Sequence[DeviceSlot],
    roster: Roster,
    *,
    idle: bool = False,
    beside: Sequence[DeviceSlot] = (),
) -> list[Device] | None:
    """None where NVML will not say how much memory a GPU has.

    With `idle`, the memory is what they would have if their present ranks had ended.
    """
    found = []
    for slot in slots:
        facts = slot.agent.facts
        if slot.kind == "cuda":
            found.append(
                Device("cuda", slot.gpu.memory, slot.room if idle else slot.gpu.memory_free)
            )
            continue
        sharers = max(1, len(roster.cpu_sharers(slot.agent)))
        ranks = sum(other.agent is slot.agent for other in beside or slots)
        free = slot.room * ranks if idle else facts.memory_available
        found.append(Device("cpu", free, free, ranks, sharers, facts.has_cpu_kernels))
    return found if all(device.total for device in found) else None


def shortfalls(plan: MemoryPlan, slots: Sequence[DeviceSlot]) -> list[Fault]:
    plan = replace(plan, is_lower_bound=True)
    unshared = replace(plan, devices=[replace(one, free=one.total) for one in plan.devices])
    crowded = []
    for number, (slot, rank, alone) in enumerate(
        zip(slots, plan.ranks, unshared.ranks, strict=True)
    ):
        if not alone.fits:
            cause, fix = unshared.shortfall(alone)
            message = f"Rank {number} on {slot.host} {cause}"
            return [Fault("out-of-memory", [slot], message, fix, is_final=True)]
        if not rank.fits:
            crowded.append(devices.crowded(slot, plan.needs(rank)))
    return crowded
