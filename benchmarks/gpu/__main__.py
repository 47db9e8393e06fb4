"""Checks the GPU path, then measures its speed. Exits with 1 on a failure or a missed target.

This process needs only the standard library. Each stage is a child that has the checkout's path.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gpu.checkout import ROOT, environment

_SECONDS = 8 * 60
_STOP_SECONDS = 20
# They run side by side, the longest first. Speed comes afterwards, with the GPU to itself.
_CHECKS = {
    "the whole mesh": "test_mesh.py",
    "graphs against eager": "test_graphs.py",
    "two ranks": "test_two_ranks.py",
    "parity with transformers": "test_parity.py",
    "families": "test_families.py",
    "attention kernels": "test_attention.py",
    "sampling kernels": "test_sampling.py",
    "row kernels": "test_rows.py",
}
_PROBE = """
import sys, torch, transformers, triton, grpc, pytest, shardmesh_cli.main
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("torch finds no GPU")
"""


class _Stages:
    def __init__(self, env: dict[str, str], logs: Path) -> None:
        self._env = env
        self._logs = logs
        self._deadline = time.monotonic() + _SECONDS - _STOP_SECONDS

    def run(self, name: str, *arguments: str) -> dict[str, Any]:
        started, log = time.monotonic(), self._logs / f"{name.replace(' ', '-')}.log"
        with log.open("w") as output:
            child = subprocess.Popen(
                [sys.executable, *arguments], cwd=ROOT, env=self._env, stdout=output, stderr=output
            )
        try:
            outcome = "FAILED" if child.wait(max(0, self._deadline - started)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
            child.send_signal(signal.SIGINT)  # so that it stops the services that it started
            try:
                child.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
        if outcome != "passed":
            print(f"--- The end of {log}:\n{log.read_text(errors='replace')[-6000:]}")
        seconds = round(time.monotonic() - started)
        print(f"{name}: {outcome} in {seconds} s", flush=True)
        return {"stage": name, "outcome": outcome, "seconds": seconds}

    def check(self, name: str) -> dict[str, Any]:
        options = ["-p", "pytest_timeout", "-p", "no:cacheprovider", "-rA", "--tb=short"]
        return self.run(name, "-m", "pytest", *options, f"tests/gpu/{_CHECKS[name]}")


def _print_speed(speed: dict[str, Any]) -> None:
    print(f"\n{speed['machine']}\n\n| Figure | Measured | Target |\n|---|---|---|")
    for figure in speed["figures"]:
        target = f"{figure['target']}" if figure["target"] else ""
        missed = " (MISSED)" if figure["missed"] else ""
        print(f"| {figure['name']} | {figure['value']:.5g} | {target}{missed} |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu runs tiny sizes under Triton's interpreter",
    )
    parser.add_argument("--only", choices=["checks", "speed"])
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build" / "gpu-check", help="for report.json and logs"
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()

    report: dict[str, Any] = {"stages": [], "speed": None}
    with tempfile.TemporaryDirectory() as scratch:
        env = environment(Path(scratch))
        if options.device == "cpu":
            env |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
        stages = _Stages(env, options.out)
        if stages.run("imports", "-c", _PROBE, options.device)["outcome"] != "passed":
            sys.exit(
                "This needs a GPU, torch built for CUDA, Triton and transformers. Install the rest "
                "with `make .venv/dev`, or bring the wheels that `make gpu-wheels` gathers."
            )
        if options.only != "speed":
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                report["stages"] += pool.map(stages.check, _CHECKS)
        if options.only != "checks":
            figures = Path(scratch, "speed.json")
            report["stages"].append(stages.run("speed", "-m", "benchmarks.gpu.speed", str(figures)))
            if figures.exists():
                report["speed"] = json.loads(figures.read_text())
                _print_speed(report["speed"])

    report["seconds"] = round(time.monotonic() - started)
    (options.out / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    print(f"\nDone in {report['seconds']} s. The report and the logs are in {options.out}.")
    missed = report["speed"] and any(figure["missed"] for figure in report["speed"]["figures"])
    return int(bool(missed) or any(stage["outcome"] != "passed" for stage in report["stages"]))


if __name__ == "__main__":
    sys.exit(main())
