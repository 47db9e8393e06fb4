"""Limits, read from a made-up /proc and /sys."""

import os

import pytest

from shardmesh_worker.gpus import visible_entries
from shardmesh_worker.resources import available_memory, usable_cores

V1, V2 = {"proc/self/cgroup": "3:cpu,cpuacct:/a\n2:memory:/a"}, {"proc/self/cgroup": "0::/a/b"}
CGROUP = "sys/fs/cgroup"
SIBLINGS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"
    for cpu in range(8)
}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (SIBLINGS, 4),
        (V2 | {f"{CGROUP}/a/b/cpu.max": "max 100000"}, 8),
        (V2 | {f"{CGROUP}/a/b/cpu.max": "max 100000", f"{CGROUP}/a/cpu.max": "350000 100000"}, 3),
        (V2 | {f"{CGROUP}/cpu.max": "50000 100000"}, 1),
        (V1 | {f"{CGROUP}/cpu/cpu.cfs_quota_us": "20", f"{CGROUP}/cpu/cpu.cfs_period_us": "10"}, 2),
        (V1 | {f"{CGROUP}/cpu/cpu.cfs_quota_us": "-1", f"{CGROUP}/cpu/cpu.cfs_period_us": "10"}, 8),
    ],
)
def test_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert usable_cores(write(tmp_path, files)) == cores


def test_memory_is_the_limit_less_what_cannot_be_dropped(tmp_path):
    files = {f"{CGROUP}/a/memory.max": "5000", f"{CGROUP}/a/memory.stat": "anon 1000\nfile 3000"}
    assert available_memory(write(tmp_path, V2 | files)) == 4000


@pytest.mark.parametrize(
    ("mask", "count"),
    [(None, 4), ("", 0), ("-1", 0), ("3, 1", 2), ("0,9,1", 1), ("GPU-ab,GPU-cd", 2)],
)
def test_visible_gpus(mask, count):
    assert len(visible_entries(4, mask)) == count
