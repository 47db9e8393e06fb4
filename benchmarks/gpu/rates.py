"""What the device can do at best, and how busy it is."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from benchmarks.ceilings import Machine

# NVML averages over up to a second, so an earlier reading would include time before the work.
_NVML_WINDOW_SECONDS = 1


def measure_machine(device: torch.device, dtype: torch.dtype) -> Machine:
    """A copy's bytes read and written, and a square matmul of random numbers. The best of ten."""

    def seconds(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        for _ in range(10):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / 10

    side = 8192 if device.type == "cuda" else 32
    a, b = torch.randn(2, side, side, dtype=dtype, device=device)
    source, target = torch.randn(2, 16 * side, side, dtype=dtype, device=device)
    copy = min(seconds(lambda: target.copy_(source)) for _ in range(10))
    matmul = min(seconds(lambda: a @ b) for _ in range(10))
    return Machine(2 * source.nbytes / copy, 2 * side**3 / matmul)


def with_busy_share(work: Callable[[], float]) -> tuple[float, float]:
    """Its result, and the share of its time in which the GPU ran a kernel, by the driver."""
    readings = []
    with ThreadPoolExecutor(1) as pool:
        running, pause = pool.submit(work), _NVML_WINDOW_SECONDS
        while not wait([running], pause).done:
            readings.append(torch.cuda.utilization() / 100)
            pause = 0.05
    return running.result(), statistics.mean(readings)
