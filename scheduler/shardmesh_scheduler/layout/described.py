"""Hosts as an operator describes them to `shardmesh plan`."""

import itertools
import re

from shardmesh_common.errors import OperatorError
from shardmesh_scheduler.layout.hardware import (
    RDMA,
    USUAL_SPEEDS,
    Hardware,
    HostDevice,
    Link,
    Speed,
    ethernet,
)
from shardmesh_scheduler.memory_plan import Device
from shardmesh_scheduler.settings import parse_size

_MOST_DEVICES = 256
_CORES = 16  # of a described CPU
_DEVICES = re.compile(r"(?:([1-9]\d{0,5}) *[x×*] *)?([^@]+?)(?: *@ *(\d{1,3}(?:\.\d+)?))?")  # noqa: RUF001
_NETWORK = re.compile(
    r"(\d{1,6}(?:\.\d+)?) *([mg])(?:bit(?:/s)?|be|bps|b/s)?(?: *, *(\d{1,4}(?:\.\d+)?) *ms)?"
)


def described_hardware(described: str, network: str, kind: str) -> Hardware:
    """Each host is like "4x24GB", "80GB@2+2x24GB" or "8x80GB+nvlink", with commas between."""
    hosts = re.sub(r"[\[\]\"']", "", described).split(",")[: _MOST_DEVICES + 1]  # or a YAML list
    names = [f"host {number}" for number in range(1, len(hosts) + 1)]
    devices: list[HostDevice] = []
    for name, text in zip(names, hosts, strict=True):
        devices += _host(name, text, kind, _MOST_DEVICES - len(devices))
    counts = {name: sum(one.host == name for one in devices) for name in names}
    devices.sort(key=lambda one: -counts[one.host])
    pairs = map(frozenset, itertools.combinations(names, 2))
    return Hardware(devices, dict.fromkeys(pairs, _network(network)))


def _host(name: str, text: str, kind: str, most: int) -> list[HostDevice]:
    parts = [part.strip().lower() for part in text.split("+")]
    found: list[tuple[Device, Speed]] = []
    for part in (part for part in parts if part != "nvlink" or len(parts) == 1):
        if not (match := _DEVICES.fullmatch(part)) or float(match[3] or 1) == 0:
            raise OperatorError(f"--host-devices must be like 4x24GB or 80GB+2x24GB, not {text!r}.")
        memory, count = parse_size(match[2], "The memory in --host-devices"), int(match[1] or 1)
        if len(found) + count > most:
            raise OperatorError(f"--host-devices may describe up to {_MOST_DEVICES} devices.")
        speed = USUAL_SPEEDS[kind].times(float(match[3] or 1) * (_CORES if kind == "cpu" else 1))
        found += [(Device(kind, memory, memory), speed)] * count
    names = [f"{kind}:{index}" for index in range(len(found))]
    nvlinks = frozenset(names if "nvlink" in parts else ())
    return [HostDevice(name, own, *one, nvlinks) for own, one in zip(names, found, strict=True)]


def _network(text: str) -> Link:
    if (words := text.strip().lower()) in ("rdma", "infiniband", "roce"):
        return RDMA
    if not (match := _NETWORK.fullmatch(words)) or float(match[1]) == 0:
        raise OperatorError(f"--network must be like 10Gbit, 1Gbit,5ms or rdma, not {text!r}.")
    bits = float(match[1]) * (1e9 if match[2] == "g" else 1e6)
    return ethernet(bits, float(match[3]) / 1e3) if match[3] else ethernet(bits)
