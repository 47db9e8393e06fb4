"""The host's time for a GPU's steps of 256 streams. It needs no GPU, since launches do nothing.

Exits with 1 if a target is missed.
"""

import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

import torch
from triton.runtime.jit import KernelInterface

from benchmarks.gpu import shapes
from shardmesh_protos.v1.membership_pb2 import Step
from shardmesh_worker.rank.preparation import Preparation
from shardmesh_worker.runner.graphs import Graphs
from shardmesh_worker.runner.runner import Runner
from tests.support.engine import ask, engine

_STREAMS, _RUNS = 256, 3
_TARGET_MS = {"decode": 0.7, "mixed": 1.5}
_FLAGS = {"backend": "cuda", "load_format": "dummy", "max_num_batched_tokens": 1024}
_FLAGS |= {"max_model_len": 2048, "kv_cache_memory": "200MiB", "enable_prefix_caching": False}


def measure(folder: Path, **sampling: float) -> dict[str, float]:
    """The median milliseconds to launch a pass and to gather its result, by its kind.

    The steps are recorded and then run again, so that the scheduler's thread is out of the way.
    """
    with (
        mock.patch.object(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None),
        mock.patch.object(Graphs, "replay", lambda *_: None),
        mock.patch.object(Preparation, "_check_kernels", lambda *_: []),
        engine(folder, **_FLAGS) as running,
    ):
        runner, counts = (
            running.runners[0],
            [200 + 3 * (n % _STREAMS) for n in range(_STREAMS + 64)],
        )
        with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
            running.generate(*(ask([1] * 200, count, **sampling) for count in counts))
        steps = [call.args[0] for call in launch.call_args_list]
        runs = [_median_ms(runner, steps) for _ in range(_RUNS)]
    return {kind: min(run[kind] for run in runs) for kind in _TARGET_MS}


@torch.inference_mode()
def _median_ms(runner: Runner, steps: list[Step]) -> dict[str, float]:
    seconds = defaultdict(list)
    for step in steps:
        started = time.perf_counter()
        passes = runner.launch(step)().passes
        if len(step.chunks.counts) >= _STREAMS - 8 and passes == 1:
            kind = "decode" if max(step.chunks.counts) == 1 else "mixed"
            seconds[kind].append(time.perf_counter() - started)
    return {kind: 1e3 * statistics.median(some) for kind, some in seconds.items()}


def main() -> int:
    is_missed = False
    with tempfile.TemporaryDirectory() as folder:
        shapes.save(shapes.TINY, Path(folder))
        for style, sampling in {"greedy": {}, "sampled": {"temperature": 1, "top_p": 0.9}}.items():
            for kind, ms in measure(Path(folder), **sampling).items():
                print(f"{style}, {kind} step: {ms:.2f} ms (target {_TARGET_MS[kind]})")
                is_missed |= ms > _TARGET_MS[kind]
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
