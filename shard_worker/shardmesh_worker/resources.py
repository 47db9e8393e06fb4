"""The processors and memory that this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the cgroup's quota.

    A core's second hardware thread adds nothing to kernels that fill its arithmetic units.
    """
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits: list[float] = [
        len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    ]
    for folder in _cgroup_folders(root, "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            limits.append(int(quota) / int(period))
    return max(1, math.floor(min(limits)))


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be taken without swapping, or passing the cgroup's limit."""
    amounts = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdecimal():
            # Cached files do not count: the kernel drops them when asked.
            held = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            amounts.append(int(limit) - int(held.get("anon", held.get("total_rss", 0))))
    return max(0, min(amounts))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version of the hierarchy."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controllers and controller) / level


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
