"""A rank's first contact with its GPU and with NCCL."""

import ctypes
import os

import torch

from shardmesh_common.errors import DiagnosedError


def claim(device: torch.device) -> None:
    """Open the CUDA context before any collective, so that a refusal is not blamed on NCCL."""
    try:
        torch.cuda.set_device(device)
        torch.zeros(1, device=device).cpu()
    except RuntimeError as error:
        words = str(error).partition("\n")[0].rstrip(".")
        if "busy or unavailable" in words or "out of memory" in words:
            fix = "Stop the process that holds it, or choose another with CUDA_VISIBLE_DEVICES."
            raise DiagnosedError("device-busy", f"it cannot open its GPU ({words}).", fix) from None
        if "invalid device ordinal" in words or "No CUDA GPUs" in words:
            fix = "Compare CUDA_VISIBLE_DEVICES with the output of: nvidia-smi -L"
            raise DiagnosedError("too-few-devices", f"its GPU is missing ({words}).", fix) from None
        raise


def nccl_version() -> str:
    """Of the library that is loaded, which need not be the one that torch was built with."""
    code = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code))
    except (OSError, AttributeError):  # it is linked into torch, or missing
        if not torch.distributed.is_nccl_available():
            return ""
        return ".".join(map(str, torch.cuda.nccl.version()[:3]))
    return f"{code.value // 10_000}.{code.value // 100 % 100}.{code.value % 100}"
