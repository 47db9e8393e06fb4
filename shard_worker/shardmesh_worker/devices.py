"""Choosing a device for each rank, without importing torch or touching a GPU."""

import importlib.util
import itertools
import os
import runpy
from pathlib import Path

import pynvml

from shardmesh_common.errors import OperatorError


def choose_devices(kind: str, ranks: int | None) -> list[str]:
    gpus = 0 if kind == "cpu" else _usable_gpus()
    if kind != "cuda" and not gpus:
        return ["cpu"] * (ranks or 1)
    if (ranks or 1) > gpus:
        raise OperatorError(
            f"too-few-devices: {ranks or 1} rank(s) need as many GPUs, and torch can use {gpus}. "
            "Ask for fewer, check CUDA_VISIBLE_DEVICES and torch's build, or pass --device cpu."
        )
    return [f"cuda:{index}" for index in range(ranks or gpus)]


def _usable_gpus() -> int:
    torch = importlib.util.find_spec("torch")
    if not torch or not torch.origin:
        return 0
    if not runpy.run_path(str(Path(torch.origin).with_name("version.py"))).get("cuda"):
        return 0
    try:
        pynvml.nvmlInit()
        installed = int(pynvml.nvmlDeviceGetCount())
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 0
    return visible_gpus(installed, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible_gpus(installed: int, mask: str | None) -> int:
    """CUDA takes the mask's entries up to the first that names no device."""
    if mask is None:
        return installed

    def names_a_device(entry: str) -> bool:
        return int(entry) < installed if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))

    return len(list(itertools.takewhile(names_a_device, map(str.strip, mask.split(",")))))
