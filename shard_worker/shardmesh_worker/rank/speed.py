"""Measures a device for `--layout auto`, with the matmul that would serve."""

import time
from collections.abc import Callable
from typing import Any

import torch

from shardmesh_protos.v1.membership_pb2 import DeviceSpeed, RankSettings
from shardmesh_worker.backends.choice import choose_backend
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.weights.matrix import Dense, Weights

_INPUTS = 4096
# Outputs for a matrix that no cache holds, and rows at which arithmetic is the limit.
_SHAPES = {"cpu": (2**14, 64), "cuda": (2**15, 2048)}
_SECONDS = 0.4  # several periods of a cgroup's quota


def measure_speed(
    backend_name: str, device: torch.device, threads: int, progress: Progress
) -> DeviceSpeed:
    progress.advance(Activity.COMPUTING)
    outputs, rows = _SHAPES[device.type]
    backend: Any = ReferenceBackend(device, torch.float16)  # cuBLAS, with nothing to compile
    if device.type == "cpu":
        settings = RankSettings(backend="reference" if backend_name == "reference" else "auto")
        backend = choose_backend(settings, device, torch.bfloat16, threads, bool)
    weights = torch.rand(1, _INPUTS, dtype=torch.bfloat16).expand(outputs, -1)
    linear = backend.linear(Weights(Dense(weights)))

    def rate(count: int) -> float:
        x = backend.from_tensor(torch.rand(count, _INPUTS))
        return _calls_per_second(lambda: float(linear(x)[0, 0]), progress)

    values = outputs * _INPUTS
    return DeviceSpeed(bytes_per_second=2 * values * rate(1), flops=2 * rows * values * rate(rows))


def _calls_per_second(call: Callable[[], object], progress: Progress) -> float:
    """The mean and not the best, since a device that is shared or throttled is slow at times."""
    call()
    started, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _SECONDS:
        progress.advance(Activity.COMPUTING)
        call()
        calls += 1
    return calls / seconds
