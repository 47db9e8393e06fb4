"""Where a GPU's time goes, kernel by kernel, with the scheduler and one rank in this process."""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu import shapes
from tests.support.engine import Engine, ask, engine

# Streams, prompt tokens, generated tokens and sampling.
WORKLOADS = {
    "one stream": (1, 32, 64, {}),
    "one stream with top-p": (1, 32, 64, {"temperature": 0.8, "top_p": 0.9}),
    "one stream with top-k": (1, 32, 64, {"temperature": 0.8, "top_k": 50, "top_p": 0.9}),
    "prefill": (1, 4096, 1, {}),
    "16 streams": (16, 32, 48, {}),
    "128 streams with top-p": (128, 128, 64, {"temperature": 0.8, "top_p": 0.9}),
}
_FLAGS = {"dtype": "auto", "load_format": "dummy", "kv_cache_memory": "6GiB", "max_model_len": 8192}


def print_profile(running: Engine, name: str) -> None:
    """Kernels overlap, so each counts only the time from the end of the one before it."""
    streams, prompt, output, sampling = WORKLOADS[name]
    ids = range(running.model.card.vocab_size)
    requests = [ask(random.choices(ids, k=prompt), output, **sampling) for _ in range(streams)]
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        running.generate(*requests)
    events = recording.profiler.kineto_results.events()
    on_gpu = [one for one in events if one.device_type() == torch.autograd.DeviceType.CUDA]
    on_gpu.sort(key=lambda one: one.end_ns())
    times, counts, end = Counter(), Counter(), on_gpu[0].start_ns()
    for event in on_gpu:
        times["(idle)"] += max(0, event.start_ns() - end)
        times[event.name()] += event.end_ns() - max(end, event.start_ns())
        counts[event.name()] += 1
        end = event.end_ns()
    print(f"\n{name}: {times.total() / output / 1e3:.0f} us for each token of a stream")
    for kernel, spent in times.most_common(16):
        each = f"{counts[kernel] / output:6.1f} x {spent / max(1, counts[kernel]) / 1e3:7.1f} us"
        print(f"{spent / times.total():6.1%} {each if counts[kernel] else '':19} {kernel[:70]}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.profile", description=__doc__)
    parser.add_argument("shape", choices=shapes.BY_NAME)
    config = shapes.BY_NAME[parser.parse_args().shape]
    with (
        tempfile.TemporaryDirectory() as folder,
        engine(shapes.save(config, Path(folder)), device="cuda:0", **_FLAGS) as running,
    ):
        for name in WORKLOADS:
            print_profile(running, name)


if __name__ == "__main__":
    main()
