"""Choosing a device for each rank, without importing torch or touching a GPU."""

import importlib.util
import runpy
from pathlib import Path

from shardmesh_common.errors import DiagnosedError
from shardmesh_worker.gpus import survey_gpus


def choose_devices(kind: str, ranks: int | None) -> list[str]:
    gpus = len(survey_gpus()[1]) if kind != "cpu" and "cuda" in torch_versions() else 0
    if kind != "cuda" and not gpus:
        return ["cpu"] * (ranks or 1)
    if (ranks or 1) > gpus:
        raise DiagnosedError(
            "too-few-devices",
            f"{ranks or 1} rank(s) need as many GPUs, and torch can use {gpus}.",
            "Ask for fewer, check CUDA_VISIBLE_DEVICES and torch's build, or pass --device cpu.",
        )
    return [f"cuda:{index}" for index in range(ranks or gpus)]


def torch_versions() -> dict[str, str]:
    """That of torch, and that of CUDA if it was built for it."""
    torch = importlib.util.find_spec("torch")
    if not torch or not torch.origin:
        return {}
    try:
        found = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    except OSError:  # an install is under way
        return {}
    versions = {"torch": found.get("__version__"), "cuda": found.get("cuda")}
    return {name: str(version) for name, version in versions.items() if version}
