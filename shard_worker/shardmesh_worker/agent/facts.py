"""Gathers what the scheduler compares between hosts, and what a bug report needs."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import resource
import shutil
import socket
from pathlib import Path

import grpc

from shardmesh_common.source import source_digests
from shardmesh_common.wording import size
from shardmesh_protos.v1.hosts_pb2 import HostFacts
from shardmesh_worker.agent import network
from shardmesh_worker.agent.devices import CPU_BUILD_WARNING, torch_versions
from shardmesh_worker.agent.variables import relevant_variables
from shardmesh_worker.gpus import survey_gpus
from shardmesh_worker.resources import available_memory, read_setting, usable_cores

_CPU_FEATURES = re.compile(r"avx.*|amx.*|fma|f16c|asimd.*|sve2?|bf16|i8mm")
_ENOUGH_SHARED_MEMORY = 2**29
_LIMITS = {
    "open_files": resource.RLIMIT_NOFILE,
    "locked_memory": resource.RLIMIT_MEMLOCK,
    "processes": resource.RLIMIT_NPROC,
    "address_space": resource.RLIMIT_AS,
}


def host_facts(named_interface: str | None, *, with_gpus: bool) -> HostFacts:
    driver, gpus = survey_gpus() if with_gpus else ("", [])
    interfaces = network.interfaces()
    first_port, last_port = network.port_range()
    cpu = _first_processor()
    features = (cpu.get("flags") or cpu.get("Features", "")).split()
    return HostFacts(
        host=socket.gethostname().encode(errors="replace").decode(),
        network_id=network.network_id(interfaces),
        source=source_digests(),
        versions=_versions() | ({"driver": driver} if driver else {}),
        cpu=cpu.get("model name", platform.machine()),
        cpu_features=sorted(filter(_CPU_FEATURES.fullmatch, features)),
        cores=usable_cores(),
        memory_available=available_memory(),
        shared_memory=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0,
        limits={name: _limit(kind) for name, kind in _LIMITS.items()},
        variables=relevant_variables(os.environ),
        interfaces=interfaces,
        named_interface=named_interface or "",
        first_port=first_port,
        last_port=last_port,
        gpus=gpus,
        rdma_devices=sorted(path.name for path in Path("/sys/class/infiniband").glob("*")),
        has_cpu_kernels=importlib.util.find_spec("shardmesh_worker._kernels") is not None,
    )


def count_as_free(facts: HostFacts, device: str, kept_bytes: int, pid: int) -> None:
    """What a device slot has kept is there for its next rank, and its own process is no rival."""
    if device == "cpu":
        facts.memory_available += kept_bytes
    elif (index := int(device.partition(":")[2])) < len(facts.gpus):
        gpu = facts.gpus[index]
        gpu.memory_free = min(gpu.memory, gpu.memory_free + kept_bytes)
        for own in [holder for holder in gpu.holders if holder.pid == pid]:
            gpu.holders.remove(own)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "linux": platform.release()}
    for package in ("shardmesh", "transformers", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions | {"grpc": grpc.__version__} | torch_versions()


def _first_processor() -> dict[str, str]:
    lines = read_setting(Path("/proc/cpuinfo")).partition("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}


def _limit(kind: int) -> str:
    soft, _ = resource.getrlimit(kind)
    return "unlimited" if soft == resource.RLIM_INFINITY else str(soft)


def host_warnings(facts: HostFacts) -> list[str]:
    """What slows a mesh or may trouble it, and is no reason to refuse it."""
    warnings = []
    if facts.gpus and facts.shared_memory < _ENOUGH_SHARED_MEMORY:
        warnings.append(
            f"/dev/shm has only {size(facts.shared_memory)} free. Recent NCCL can do without it; "
            "if the trial fails, give the container more with --shm-size=1g."
        )
    if facts.gpus and facts.rdma_devices and facts.limits["locked_memory"] != "unlimited":
        warnings.append(
            "Locked memory is limited, which can keep NCCL from using RDMA. "
            "Run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1."
        )
    if facts.gpus and "cuda" not in facts.versions:
        warnings.append(CPU_BUILD_WARNING)
    return warnings
