"""Measures the GPU path's speed, then checks it. Exits with 1 on a failure or a missed target.

This process needs only the standard library. Each stage is a child that has the checkout's path.
"""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.checkout import ROOT, environment
from benchmarks.gpu.checks import CHECKS, CHECKS_ALONE, PROCESSES, pytest_arguments
from benchmarks.gpu.report import Report, describe
from benchmarks.gpu.stages import Phase, Stages

PARTS = "speed", "checks", "two-ranks"
# For each part. The interpreter is slow, and nobody pays for its time.
_MINUTES = {"cuda": 8, "cpu": 15}
_PROBE_SECONDS = 120
_PROBE = """
import sys, torch, transformers, triton, grpc, pytest, shardmesh_cli.main
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("torch finds no GPU")
"""
_NEEDS = (
    "This needs a GPU, torch built for CUDA, Triton and transformers. Install the rest with "
    "`pip install '.[server]' openai pytest pytest-timeout`, or bring the wheels that "
    "`python -m benchmarks.gpu.checkout` gathers."
)


def plan(parts: Sequence[str], report: Report, *, on_gpu: bool) -> list[Phase]:
    """Speed comes first, with the GPU to itself: no other machine can stand in for that."""

    def checks(tests: dict[str, list[str]]) -> dict[str, list[str]]:
        stages = {}
        for name, selection in tests.items():
            count = PROCESSES.get(name, 1) if on_gpu else 1
            for number in range(count):
                label = f"{name} {number + 1}" if count > 1 else name
                stages[label] = pytest_arguments(
                    *selection, f"--every={count}", f"--first={number}"
                )
        return stages

    phases = {
        "speed": Phase({"speed": ["-m", "benchmarks.gpu.speed", str(report.file)]}),
        "checks": Phase(checks(CHECKS), at_once=len(os.sched_getaffinity(0))),
        "two-ranks": Phase(checks(CHECKS_ALONE)),
    }
    return [phases[part] for part in PARTS if part in parts]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu runs tiny sizes under Triton's interpreter",
    )
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument(
        "--minutes", type=float, help=f"for all, by default {_MINUTES['cuda']} for each part"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "build" / "gpu-check",
        help="for report.json and logs.tar.gz",
    )
    options = parser.parse_args()
    if options.minutes is not None and not options.minutes > 0:
        parser.error("--minutes must be more than 0")
    return options


def _print_summary(report: Report) -> None:
    content = report.read()
    print(f"\n{content['machine'] or 'No speed was measured.'}")
    for figure in content["figures"]:
        print(describe(figure))
    for name, stage in content["stages"].items():
        print(f"{name}: {stage['outcome']}")
        if stage["outcome"] == "OUT OF TIME":
            print("  Give it more with --minutes or --only.")
    print(f"The report and the logs are in {report.file.parent}.")


def main() -> int:
    options = _options()
    deadline = time.monotonic() + 60 * (
        options.minutes or _MINUTES[options.device] * len({*options.only})
    )
    out = options.out.resolve()  # stages run in another folder
    out.mkdir(parents=True, exist_ok=True)
    report = Report(out / "report.json")
    phases = plan(options.only, report, on_gpu=options.device == "cuda")
    report.begin(["imports", *(name for phase in phases for name in phase.stages)])

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(KeyboardInterrupt):
        env = environment(Path(scratch, "wheels"))
        if options.device == "cpu":
            env |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
        (logs := Path(scratch, "logs")).mkdir()
        stages = Stages(report, out / "logs.tar.gz", logs, env)
        probe = Phase({"imports": ["-c", _PROBE, options.device]})
        stages.run([probe], min(_PROBE_SECONDS, deadline - time.monotonic()))
        if report.read()["stages"]["imports"]["outcome"] == "FAILED":
            sys.exit(_NEEDS)
        stages.run(phases, deadline - time.monotonic())
    _print_summary(report)
    return int(not report.read()["passed"])


if __name__ == "__main__":
    sys.exit(main())
