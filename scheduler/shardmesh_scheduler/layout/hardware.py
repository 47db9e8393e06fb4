"""Devices and links as the choice of a layout sees them, whether measured or described."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardmesh_protos.v1.hosts_pb2 import Gpu, HostFacts, Interface, ProbeResult
from shardmesh_scheduler.memory_plan import Device

# Devices within this of each other count as equal, so that noise gives none an odd share.
_ALIKE = 0.85
# Past 1 Gbit/s, a probe from Python may measure only itself, so the interface's speed is believed.
_PROBE_LIMIT = 130e6
_SOCKET_SECONDS = 15e-6


class Speed(NamedTuple):
    bytes_per_second: float
    flops: float

    @property
    def overall(self) -> float:
        return float((self.bytes_per_second * self.flops) ** 0.5)

    def times(self, factor: float) -> "Speed":
        return Speed(factor * self.bytes_per_second, factor * self.flops)


class Link(NamedTuple):
    name: str
    latency: float  # in seconds, one way
    bytes_per_second: float


# Round figures for what has not been measured. Only their ratios matter.
USUAL_SPEEDS = {"cuda": Speed(1e12, 1.5e14), "cpu": Speed(1e10, 2e11)}  # a GPU, and a core
SHARED_MEMORY = Link("shared memory", 2e-6, 5e9)
PCIE = Link("PCIe", 8e-6, 8e9)
NVLINK = Link("NVLink", 2e-6, 150e9)
RDMA = Link("RDMA", 6e-6, 20e9)


def ethernet(bits_per_second: float, round_trip: float = 60e-6) -> Link:
    name = f"{bits_per_second / 1e9:.3g} Gbit/s at {1e3 * round_trip:.2f} ms a round trip"
    return Link(name, _SOCKET_SECONDS + round_trip / 2, bits_per_second / 8)


def measured_link(
    hosts: Sequence[HostFacts], interfaces: Sequence[Interface], probes: Sequence[ProbeResult]
) -> Link:
    """Between two hosts, from the interfaces that were chosen and the probes in both directions."""
    has_rdma = all(
        one.gpus and one.rdma_devices and one.variables.get("NCCL_IB_DISABLE", "0") == "0"
        for one in hosts
    )
    if has_rdma:
        return RDMA
    rate = min(one.bytes_per_second for one in probes)
    if rate > _PROBE_LIMIT:
        rate = max(rate, min(one.megabits or 10_000 for one in interfaces) * 1e6 / 8)
    trip = min(one.wire_seconds or one.round_trip_seconds for one in probes)
    return ethernet(8 * rate, trip)


@dataclass(frozen=True, eq=False)
class HostDevice:
    host: str
    name: str  # such as "cuda:1"
    memory: Device
    speed: Speed
    nvlinks: frozenset[str] = frozenset()  # the names of those on its host that NVLink reaches

    @property
    def kind(self) -> str:
        return self.memory.kind


@dataclass(frozen=True)
class Hardware:
    devices: Sequence[HostDevice]  # in the order that their ranks would have
    links: Mapping[frozenset[str], Link] = field(default_factory=dict)  # of hosts that connect

    def link(self, one: HostDevice, other: HostDevice) -> Link | None:
        if one.host != other.host:
            return self.links.get(frozenset((one.host, other.host)))
        if one.kind == "cpu":
            return SHARED_MEMORY
        return NVLINK if other.name in one.nvlinks else PCIE

    def slowest_link(self, devices: Sequence[HostDevice]) -> Link:
        """Among several devices that all reach each other."""
        links = {self.link(*pair) for pair in itertools.combinations(devices, 2)}
        found = sorted(filter(None, links), key=lambda link: link.bytes_per_second)
        return found[0]._replace(latency=max(link.latency for link in found))


def nvlinks_of(gpu: Gpu) -> frozenset[str]:
    return frozenset(f"cuda:{index}" for index, link in enumerate(gpu.links) if link == "NV")


def evened(devices: Sequence[HostDevice]) -> list[HostDevice]:
    """Those of nearly one speed get the same."""
    speeds, leader = {}, None
    for one in sorted(devices, key=lambda one: (one.kind, -one.speed.overall)):
        if not (leader and leader.kind == one.kind) or (
            one.speed.overall < _ALIKE * leader.speed.overall
        ):
            leader = one
        speeds[one] = leader.speed
    return [replace(one, speed=speeds[one]) for one in devices]
