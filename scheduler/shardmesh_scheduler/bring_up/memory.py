"""Holds the memory plan against a group's real devices, before anything is downloaded or loaded."""

from collections.abc import Sequence
from dataclasses import replace

from shardmesh_scheduler.bring_up import devices
from shardmesh_scheduler.bring_up.crew import Crew
from shardmesh_scheduler.bring_up.fault import Fault
from shardmesh_scheduler.members import Seat
from shardmesh_scheduler.memory_plan import Device, MemoryPlan


def devices_of(crew: Crew) -> list[Device] | None:
    """None where NVML will not say how much memory a GPU has."""
    found = []
    for seat in crew.seats:
        facts = seat.agent.facts
        if seat.kind == "cuda":
            found.append(Device("cuda", seat.gpu.memory, seat.gpu.memory_free))
        else:
            free, sharers = facts.memory_available, crew.roster.cpu_sharers(seat.agent)
            ranks = sum(other.agent is seat.agent for other in crew.seats)
            found.append(Device("cpu", free, free, ranks, sharers, facts.has_cpu_kernels))
    return found if all(device.total for device in found) else None


def shortfalls(plan: MemoryPlan, seats: Sequence[Seat]) -> list[Fault]:
    plan = replace(plan, is_lower_bound=True)
    unshared = replace(plan, devices=[replace(one, free=one.total) for one in plan.devices])
    crowded = []
    for number, (seat, rank, alone) in enumerate(
        zip(seats, plan.ranks, unshared.ranks, strict=True)
    ):
        if not alone.fits:
            cause, fix = unshared.shortfall(alone)
            message = f"Rank {number} on {seat.host} {cause}"
            return [Fault("out-of-memory", [seat], message, fix, is_final=True)]
        if not rank.fits:
            crowded.append(devices.crowded(seat, plan.needs(rank)))
    return crowded
