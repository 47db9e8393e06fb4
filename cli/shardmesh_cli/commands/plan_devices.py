"""The devices for which `shardmesh plan` plans, and the replicas that they would hold."""

from dataclasses import replace
from typing import NamedTuple

from shardmesh_cli.extras import require_extra
from shardmesh_common.errors import OperatorError
from shardmesh_scheduler.layout.choice import Devices, choose
from shardmesh_scheduler.layout.described import described_hardware
from shardmesh_scheduler.layout.estimates import Problem
from shardmesh_scheduler.layout.hardware import USUAL_SPEEDS, Hardware, HostDevice, nvlinks_of
from shardmesh_scheduler.layout.shares import unequal_if_needed
from shardmesh_scheduler.memory_plan import Device, MemoryPlan
from shardmesh_scheduler.settings import parse_size


class Planned(NamedTuple):
    """Of replicas, which differ only in their devices, the one with the least room."""

    plan: MemoryPlan
    devices: Devices
    flags: str
    reason: str


def planned(problem: Problem, hardware: Hardware) -> Planned | None:
    """None if no layout could be chosen. Devices that are too few stand for more of their kind."""
    asked, choice = problem.settings, None
    if not asked.layout:
        count, each = asked.data_parallel_size * asked.group_size, asked.group_size
        placed = [hardware.devices[i % len(hardware.devices)] for i in range(count)]
        parts = dict.fromkeys(
            tuple(placed[first : first + each]) for first in range(0, count, each)
        )
        groups = {own: unequal_if_needed(problem, [one.memory for one in own]) for own in parts}
    elif choice := choose(problem, hardware):
        count = len(choice.replicas)
        groups = {r.devices: replace(r.settings, data_parallel_size=count) for r in choice.replicas}
    else:
        return None
    plans = {own: problem.plan(groups[own], [one.memory for one in own]) for own in groups}
    devices = min(plans, key=lambda own: (plans[own].fits, plans[own].tokens))
    if choice:
        return Planned(plans[devices], devices, choice.flags, choice.reason)
    flags = f"{groups[devices].layout_flags()} -dp {asked.data_parallel_size}"
    reason = "Equal shares would not fit." * (groups[devices] != asked)
    return Planned(plans[devices], devices, flags, reason)


def hardware_to_plan(
    kind: str, memory: str | None, hosts: str | None, network: str, ranks: int, *, is_auto: bool
) -> Hardware:
    """Without --host-devices, ranks beyond this host's GPUs are taken to be on hosts like it."""
    if memory is not None and hosts is not None:
        raise OperatorError("Give either --host-devices or --device-memory.")
    if memory is not None:
        hosts = str(parse_size(memory, "--device-memory"))
    if hosts is not None:
        return described_hardware(hosts, network, "cpu" if kind == "cpu" else "cuda")
    require_extra("worker")
    from shardmesh_worker.agent.devices import choose_devices
    from shardmesh_worker.agent.facts import host_facts

    is_cpu = kind == "cpu" or choose_devices("auto", None) == ["cpu"]
    if is_cpu and kind == "cuda":
        raise OperatorError("torch can use no GPU here. To plan for one, pass --device-memory.")
    facts = host_facts(None, with_gpus=not is_cpu)
    if is_cpu:
        free, ranks = facts.memory_available, 1 if is_auto else ranks
        own = Device("cpu", free, free, ranks, ranks, facts.has_cpu_kernels)
        return Hardware([HostDevice(facts.host, "cpu", own, USUAL_SPEEDS["cpu"])])
    if not all(gpu.memory for gpu in facts.gpus):
        raise OperatorError("The driver does not report the GPUs' memory. Pass --device-memory.")
    return Hardware(
        [
            HostDevice(
                *(facts.host, f"cuda:{index}", Device("cuda", gpu.memory, gpu.memory_free)),
                *(USUAL_SPEEDS["cuda"], nvlinks_of(gpu)),
            )
            for index, gpu in enumerate(facts.gpus)
        ]
    )
