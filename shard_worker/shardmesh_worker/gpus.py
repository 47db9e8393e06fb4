"""What NVML knows of the GPUs. It opens no CUDA context, and any of its calls may be refused."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pynvml

from shardmesh_common.errors import DiagnosedError
from shardmesh_common.tasks import within
from shardmesh_protos.v1.hosts_pb2 import Gpu, GpuHolder
from shardmesh_worker.resources import read_setting

_Answer = TypeVar("_Answer")
_NVML_SECONDS = 20
_KERNEL_MODULE_VERSION = Path("/proc/driver/nvidia/version")
_COMPUTE_MODES = {1: "exclusive", 2: "prohibited", 3: "exclusive"}
_PCI_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel fixes this number


def survey_gpus() -> tuple[str, list[Gpu]]:
    """The driver's version, and the GPUs that CUDA would show this process."""
    return _in_time(_survey)


def require_whole_driver() -> None:
    """An update replaces the driver's libraries at once, and its kernel module only at a reboot.

    In between, NVML finds no GPU, as on a host that has none.
    """
    if _in_time(_libraries_differ):
        loaded = re.search(r"\d+\.\d+[.\d]*", read_setting(_KERNEL_MODULE_VERSION))
        raise DiagnosedError(
            "gpu-unsupported",
            f"the kernel runs the NVIDIA driver {loaded[0] if loaded else 'of unknown version'}, "
            "and the driver's libraries have another version.",
            "Reboot the host, which loads the updated driver. To use no GPU, pass --device cpu.",
        )


def _libraries_differ() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return bool(error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    _ask(pynvml.nvmlShutdown)
    return False


def _in_time(question: Callable[[], _Answer]) -> _Answer:
    try:
        return within(_NVML_SECONDS, question)
    except TimeoutError:
        raise DiagnosedError(
            "device-busy",
            f"the GPU driver gave no answer in {_NVML_SECONDS} s.",
            "Look for its errors with: sudo dmesg | grep -i -e NVRM -e Xid",
        ) from None


def visible_entries(installed: int, mask: str | None) -> list[str]:
    """CUDA takes the mask's entries up to the first that names no device."""
    if mask is None:
        return [str(index) for index in range(installed)]
    entries = []
    for entry in map(str.strip, mask.split(",")):
        is_index = entry.isdecimal() and int(entry) < installed
        if not is_index and not entry.startswith(("GPU-", "MIG-")):
            break
        entries.append(entry)
    return entries


def _survey() -> tuple[str, list[Gpu]]:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return "", []
    try:
        count = _ask(pynvml.nvmlDeviceGetCount) or 0
        gpus = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        handles = [_handle_of(entry, gpus) for entry in visible_entries(count, mask)]
        driver = _text(_ask(pynvml.nvmlSystemGetDriverVersion))
        return driver, [Gpu() if one is None else _describe(one, handles) for one in handles]
    finally:
        _ask(pynvml.nvmlShutdown)


def _ask(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def _handle_of(entry: str, gpus: list[Any]) -> Any:
    """CUDA takes the start of a UUID, and of a GPU in MIG mode it shows the first slice."""
    if entry.isdecimal():
        gpu = gpus[int(entry)]
        return next(_slices(gpu), gpu)
    for gpu in (gpu for gpu in gpus if gpu is not None):
        for handle in (gpu, *_slices(gpu)):
            if _text(_ask(pynvml.nvmlDeviceGetUUID, handle)).startswith(entry):
                return next(_slices(gpu), gpu) if handle is gpu else handle
    return None


def _slices(gpu: Any) -> Iterator[Any]:
    if gpu is not None and (_ask(pynvml.nvmlDeviceGetMigMode, gpu) or [0])[0]:
        for index in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0):
            if (found := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, index)) is not None:
                yield found


def _describe(handle: Any, visible: list[Any]) -> Gpu:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    place = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
    holders = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return Gpu(
        uuid=_text(_ask(pynvml.nvmlDeviceGetUUID, handle)),
        name=_text(_ask(pynvml.nvmlDeviceGetName, handle)),
        bus_id=_text(place.busId) if place else "",
        memory=memory.total - memory.reserved if memory else 0,  # no process can have that part
        memory_free=memory.free if memory else 0,
        compute_mode=_COMPUTE_MODES.get(_ask(pynvml.nvmlDeviceGetComputeMode, handle), "default"),
        holders=[
            GpuHolder(pid=one.pid, name=_program(one.pid), memory=one.usedGpuMemory or 0)
            for one in holders
        ],
        links=[_link(handle, other) for other in visible],
    )


def _program(pid: int) -> str:
    """In a container the driver's number may be that of no process, or of another."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        is_host = os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE
        if is_host or b"/dev/nvidia" in Path(f"/proc/{pid}/maps").read_bytes():
            return psutil.Process(pid).name().encode(errors="replace").decode()
    return ""


def _link(handle: Any, other: Any) -> str:
    if other is handle:
        return "X"
    if other is None:
        return "?"
    nvlink = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    if _ask(pynvml.nvmlDeviceGetP2PStatus, handle, other, nvlink) == pynvml.NVML_P2P_STATUS_OK:
        return "NV"
    return _PCI_PATHS.get(_ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, handle, other), "?")
