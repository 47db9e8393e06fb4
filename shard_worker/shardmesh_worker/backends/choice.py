"""Picking the back end for a rank."""

import importlib.util
import logging
from typing import Any

import torch

from shardmesh_common.errors import OperatorError
from shardmesh_worker.backends.interface import Backend
from shardmesh_worker.backends.reference import ReferenceBackend

_log = logging.getLogger(__name__)
_REBUILD = "Install a C++ compiler and Python's headers, then install Shardmesh again."


def runs_cpu_kernels(name: str, device: torch.device) -> bool:
    wanted = device.type == "cpu" and name in ("auto", "cpu")
    return wanted and importlib.util.find_spec("shardmesh_worker._kernels") is not None


def choose_backend(
    name: str, device: torch.device, dtype: torch.dtype, threads: int
) -> Backend[Any]:
    if device.type != "cpu":
        if name == "cpu":
            raise OperatorError("--backend cpu needs workers that are started with --device cpu.")
        return ReferenceBackend(device, dtype)
    if name != "reference":
        try:
            from shardmesh_worker.backends.cpu import CpuBackend
        except ImportError:
            if name == "cpu":
                raise OperatorError(f"The CPU kernels were not built. {_REBUILD}") from None
            _log.warning(
                "The CPU kernels were not built, so the slower reference back end runs. %s",
                _REBUILD,
            )
        else:
            torch.set_num_threads(1)  # torch's idle threads would spin against the kernels'
            return CpuBackend(threads)
    torch.set_num_threads(threads)
    return ReferenceBackend(device)
