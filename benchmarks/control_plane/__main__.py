"""What router and scheduler cost at the pace of GPUs. Exits with 1 if a target is missed."""

import argparse
import contextlib
import io
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.control_plane.steps import SEQUENCES, Scene, measure
from benchmarks.control_plane.streams import Flow, PacedMesh
from benchmarks.report import table, table_of_targets
from benchmarks.results import Target
from tests.support.checkpoints import save_tied_model

_USUAL = Scene()
_SCENES = {
    "queue": Scene(queue=10 * _USUAL.queue),
    "context": Scene(context=10 * _USUAL.context),
    "cached blocks": Scene(cached_blocks=10 * _USUAL.cached_blocks),
}
_FLAT = 1.25  # larger tables miss the caches more often
# By a group's ranks, the seconds of a step: more than a router keeps up with, and a large model's.
_PACES = {1: 0.008, 8: 0.025}
_TOKENS = 512


def step_targets(runs: int) -> list[Target]:
    usual, *others = measure([_USUAL, *_SCENES.values()], 3 * runs)
    figures = [
        (f"Planning and applying a step of {SEQUENCES} sequences, ms", 1e3 * usual.planner, 1),
        ("The same with its messages, ms", 1e3 * usual.step, 1),
    ]
    for name, costs in zip(_SCENES, others, strict=True):
        most = 10 * _FLAT if name == "context" else _FLAT  # a prompt must be read
        figures.append((f"Ten times the {name}: a step's cost", costs.step / usual.step, _FLAT))
        figures.append(
            (f"Ten times the {name}: a request's cost", costs.request / usual.request, most)
        )
    print(f"A request of {_USUAL.context:,} tokens costs {1e3 * usual.request:.2f} ms.\n")
    return [Target(*figure, is_floor=False) for figure in figures]


def flows(runs: int) -> dict[tuple[int, float, str], Flow]:
    found = {}
    # The services' logs go to the standard output.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ["XDG_CACHE_HOME"] = folder
        model = save_tied_model(Path(folder, "model"))
        for ranks, pace in _PACES.items():
            with PacedMesh() as mesh:
                mesh.begin(model, ranks, pace)
                for protocol in ("HTTP", "gRPC"):
                    each = [mesh.flow(protocol, _TOKENS) for _ in range(runs)]
                    found[ranks, pace, protocol] = Flow(
                        *map(statistics.median, zip(*each, strict=True))
                    )
    return found


def _figures(flow: Flow) -> list[str]:
    speed, size, share, step = flow
    return [f"{speed:,.0f}", f"{size:.1f}", f"{share:.0%}", f"{1e3 * step:.2f}"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.control_plane", description=__doc__)
    parser.add_argument("--runs", type=int, default=3, choices=range(1, 100), metavar="N")
    runs = parser.parse_args().runs
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores, since the router gets one to itself")
    targets, found = step_targets(runs), flows(runs)
    heads = ["Ranks", "Step, ms", "Protocol", "Tokens a second", "Tokens a message"]
    heads += ["Router, share of its core", "Scheduler, ms a step"]
    rows = [
        [str(ranks), f"{1e3 * pace:.0f}", protocol, *_figures(flow)]
        for (ranks, pace, protocol), flow in found.items()
    ]
    targets += [
        Target(
            f"Tokens a second through a router on one core, {protocol}",
            flow.tokens_per_second,
            20_000,
        )
        for (ranks, _, protocol), flow in found.items()
        if ranks == 1
    ]
    print(table(heads, rows), table_of_targets(targets), sep="\n\n")
    return not all(target.is_met for target in targets)


if __name__ == "__main__":
    sys.exit(main())
