"""The processors and memory that this process may really use."""

import math
import os
import re
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the cgroup's quota."""
    cores = physical_cores(os.sched_getaffinity(0), root)
    return max(1, math.floor(min([cores, *_cpu_quotas(root)])))


def rank_threads(asked: int | None, sharers: int) -> int:
    return asked or max(1, usable_cores() // sharers)


def physical_cores(cpus: Iterable[int], root: Path = _ROOT) -> int:
    """A core's second hardware thread adds nothing to kernels that fill its arithmetic units."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({read_setting(root / topology.format(cpu)) or cpu for cpu in cpus})


def cpu_domain() -> str:
    """Containers on one machine share its processors, unless each has a quota of its own."""
    return socket.gethostname() if any(_cpu_quotas(_ROOT)) else boot_id()


def boot_id() -> str:
    return read_setting(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def _cpu_quotas(root: Path) -> Iterator[float]:
    for folder in _cgroup_folders(root, "cpu"):
        quota, _, period = read_setting(folder / "cpu.max").partition(" ")
        quota = quota or read_setting(folder / "cpu.cfs_quota_us")
        period = period or read_setting(folder / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            yield int(quota) / int(period)


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be taken without swapping, or passing the cgroup's limit."""
    amounts = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        limit = read_setting(folder / "memory.max") or read_setting(
            folder / "memory.limit_in_bytes"
        )
        if limit.isdecimal():
            # Cached files do not count: the kernel drops them when asked.
            held = dict(line.split() for line in read_setting(folder / "memory.stat").splitlines())
            names = ("anon", "shmem") if "anon" in held else ("total_rss", "total_shmem")
            amounts.append(int(limit) - sum(int(held.get(name, 0)) for name in names))
    return max(0, min(amounts))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version of the hierarchy."""
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controllers and controller) / level


def read_setting(file: Path) -> str:
    """Empty if the file cannot be read."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def out_of_memory_kills() -> int:
    """How many processes this host's kernel has killed for memory, in any cgroup."""
    found = re.search(r"^oom_kill (\d+)", read_setting(Path("/proc/vmstat")), re.MULTILINE)
    return int(found[1]) if found else 0
