"""Measures the mesh on one device, and adds each figure at once to the report that is named."""

import contextlib
import gc
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import transformers
import triton
from transformers import AutoModelForCausalLM, PretrainedConfig

from benchmarks.ceilings import ceiling
from benchmarks.gpu import shapes
from benchmarks.gpu.arrivals import tokens_per_second_with_arrivals
from benchmarks.gpu.rates import measure_machine, with_busy_share
from benchmarks.gpu.report import Report
from benchmarks.mesh import MeasuredMesh, measuring
from benchmarks.peer import generate_tokens_per_second
from benchmarks.workloads import Workload
from shardmesh_models.specs.architecture import Architecture

_SINGLE = Workload("one stream", clients=1, shared=0, own=32, output=128)
_PREFILL = Workload("prefill", clients=1, shared=0, own=4096, output=1)
_SOME = Workload("16 streams", clients=16, shared=0, own=128, output=128)
_CROWD = Workload("128 streams", clients=128, shared=0, own=128, output=256)
_PEER_TARGET, _BUSY_TARGET = 3, 0.95
# The free memory that each needs. 8B's includes transformers' cache for the crowd.
_LARGE_MODEL_BYTES, _MOE_BYTES = 30e9, 75e9
_RUNS, _CROWD_RUNS = 5, 3


class _Measurement:
    def __init__(self, report: Report) -> None:
        self.on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda" if self.on_gpu else "cpu")
        has_bfloat16 = self.on_gpu and torch.cuda.get_device_capability() >= (8, 0)
        self.dtype = torch.bfloat16 if has_bfloat16 else torch.float16
        self.gpu_name = torch.cuda.get_device_name() if self.on_gpu else "Triton's interpreter"
        self.machine = measure_machine(self.device, self.dtype)
        torch.cuda.empty_cache()
        self._report = report
        versions = ", ".join(
            f"{one.__name__} {one.__version__}" for one in (torch, triton, transformers)
        )
        report.set_machine(f"{self.gpu_name}, {self.dtype}, {versions}. It gives {self.machine}.")

    def record(self, name: str, value: float, target: float | None = None) -> None:
        # The targets are set for that GPU.
        self._report.add_figure(name, value, target if "H100" in self.gpu_name else None)

    def sized(self, workload: Workload) -> Workload:
        if self.on_gpu:
            return workload
        return replace(
            workload, clients=min(workload.clients, 2), own=2, output=min(workload.output, 2)
        )

    @contextlib.contextmanager
    def serving(self, label: str, config: PretrainedConfig, *flags: str) -> Iterator[MeasuredMesh]:
        flags += () if self.on_gpu else ("--backend=cuda", "--max-num-batched-tokens=2")
        with (
            tempfile.TemporaryDirectory() as folder,
            measuring(shapes.save(config, Path(folder)), "--load-format=dummy", *flags) as mesh,
        ):
            assert mesh.group().ranks[0].backend.startswith("cuda")
            self.record(f"{label}, seconds to start", mesh.seconds_to_ready)
            yield mesh

    def speed(
        self, label: str, mesh: MeasuredMesh, workload: Workload, **sampling: object
    ) -> float:
        runs = range((_CROWD_RUNS if workload.clients > 1 else _RUNS) if self.on_gpu else 1)
        speed = statistics.median(
            mesh.tokens_per_second(self.sized(workload), **sampling) for _ in runs
        )
        self.record(f"{label}, {workload.name}, tokens a second", speed)
        return speed

    def share_of_ceiling(
        self,
        label: str,
        config: PretrainedConfig,
        mesh: MeasuredMesh,
        workload: Workload,
        target: float,
    ) -> float:
        """Returns the speed."""
        speed, model = self.speed(label, mesh, workload), Architecture.from_config(config.to_dict())
        share = speed / ceiling(self.sized(workload), model, self.machine)
        bound = "matrix rate" if workload.output == 1 else "copy bandwidth"
        self.record(f"{label}, {workload.name}, share of the {bound}", share, target)
        return speed

    def one_stream(self, label: str, target: float, *others: Workload) -> None:
        config = shapes.BY_NAME[label]
        with self.serving(label, config) as mesh:
            self.share_of_ceiling(label, config, mesh, _SINGLE, target)
            for workload in others:
                self.speed(label, mesh, workload)

    def large_model(self, label: str, config: PretrainedConfig) -> float:
        """Returns the speed of one stream."""
        free_before = torch.cuda.mem_get_info()[0] if self.on_gpu else 0
        with self.serving(label, config) as mesh:
            single = self.share_of_ceiling(label, config, mesh, _SINGLE, target=0.80)
            self.share_of_ceiling(label, config, mesh, _PREFILL, target=0.70)
            ours = self.speed(label, mesh, _CROWD)
            if self.on_gpu:
                self.speed(label, mesh, _SOME)
                self._arrivals(f"{label}, {_CROWD.clients} sampled streams with arrivals", mesh)
                free, total = torch.cuda.mem_get_info()
                self.record(f"{label}, share of the memory taken", (free_before - free) / total)

        with self.device:
            peer = AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()
        theirs = max(generate_tokens_per_second(peer, self.sized(_CROWD)) for _ in range(2))
        self.record(f"{label}, {_CROWD.name}, transformers' tokens a second", theirs)
        self.record(f"{label}, {_CROWD.name}, times transformers", ours / theirs, _PEER_TARGET)
        return single

    def quantized(self, label: str, unquantized_speed: float, target: float) -> None:
        with self.serving(label, shapes.BY_NAME[label]) as mesh:
            gain = self.speed(label, mesh, _SINGLE) / unquantized_speed
            self.record(f"{label}, {_SINGLE.name}, times 16 bits", gain, target)
            for workload in (_PREFILL, _SOME):
                self.speed(label, mesh, workload)

    def speculation(self, label: str, plain_speed: float) -> None:
        """Random weights say nothing of the acceptance rate, so these are its two extremes."""
        extremes = {"all": {"logit_bias": {9: 100}}, "no": {"temperature": 2}}
        config, flag = shapes.BY_NAME[label], "--speculative-method=ngram"
        with self.serving(f"{label} with n-grams", config, flag) as mesh:
            for share, sampling in extremes.items():
                name = f"{label}, {share} n-grams accepted"
                gain = self.speed(name, mesh, _SINGLE, **sampling) / plain_speed
                self.record(f"{name}, {_SINGLE.name}, times plain decoding", gain)

    def _arrivals(self, name: str, mesh: MeasuredMesh) -> None:
        speed, busy = with_busy_share(lambda: tokens_per_second_with_arrivals(mesh, _CROWD.clients))
        self.record(f"{name}, tokens a second", speed)
        self.record(f"{name}, share of time busy", busy, _BUSY_TARGET)


def _free_bytes() -> int:
    """After giving back what the peer took."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def main(report: Report) -> None:
    run = _Measurement(report)
    if not run.on_gpu:
        run.large_model("Tiny", shapes.TINY)
        return
    run.one_stream("1B", 0.60, _CROWD)
    if _free_bytes() >= _LARGE_MODEL_BYTES:
        single = run.large_model("8B", shapes.LLAMA_8B)
        has_room_for_moe = _free_bytes() >= _MOE_BYTES
        run.speculation("8B", single)
        run.quantized("8B-FP8", single, target=1.5)
        run.quantized("8B-4bit", single, target=2)
        if has_room_for_moe:
            run.one_stream("30B-A3B", 0.50, _PREFILL, _SOME)


if __name__ == "__main__":
    main(Report(Path(sys.argv[1])))
