"""Measures what LoRA adapters cost the `batch` workload. Exits with 1 if the target is missed.

PEFT writes eight adapters of rank 16, for every attention and MLP matrix. A mesh with them and a
mesh without take turns, in alternating order, and the median of the ratios within a turn counts.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.mesh import measuring
from benchmarks.workloads import WORKLOADS
from tests.support.adapters import modules_flag, save_adapter
from tests.support.downloads import downloaded

_TARGET = 0.85
_PLAIN, _ADAPTED = "A mesh without adapters", "16 clients over 8 adapters"
_SETTINGS = {"r": 16, "target_modules": "all-linear", "spread": 0.01, "merges": False}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapters", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=11, choices=range(2, 100), metavar="RUNS")
    parser.add_argument("--other", type=Path, help="another installation's `shardmesh` to compare")
    options = parser.parse_args()
    batch, base = next(one for one in WORKLOADS if one.name == "batch"), downloaded(options.model)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        adapters = {
            f"a{n}": save_adapter(base, folder / f"a{n}", seed=n, **_SETTINGS) for n in range(8)
        }
        flags = options.model, "--no-log-requests"
        adapted = stack.enter_context(measuring(*flags, f"--lora-modules={modules_flag(adapters)}"))
        rows = {
            _PLAIN: (stack.enter_context(measuring(*flags)), [""]),
            _ADAPTED: (adapted, [*adapters]),
            "The base model beside those adapters": (adapted, [""]),
        }
        if options.other:
            other = stack.enter_context(measuring(*flags, command=[options.other]))
            rows["The other installation, without adapters"] = other, [""]
        _, *turns = (  # the first touches memory, and sends the adapters to the ranks
            {
                name: mesh.tokens_per_second(batch, models)
                for name, (mesh, models) in [*rows.items()][:: -1 if turn % 2 else 1]
            }
            for turn in range(1 + options.runs)
        )

    print(f"\n{options.model}\n\n| | Tokens a second | Share (quartiles) |\n|---|---|---|")
    shares = {}
    for name in rows:
        ratios = [turn[name] / turn[_PLAIN] for turn in turns]
        low, shares[name], high = statistics.quantiles(ratios, method="inclusive")
        speed = statistics.median(turn[name] for turn in turns)
        print(f"| {name} | {speed:.1f} | {shares[name]:.1%} ({low:.1%} to {high:.1%}) |")
    print(f"\nThe target of {_TARGET:.0%} is {'met' if shares[_ADAPTED] >= _TARGET else 'MISSED'}.")
    return 0 if shares[_ADAPTED] >= _TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
