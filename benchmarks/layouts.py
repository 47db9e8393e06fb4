"""`--layout auto` against layouts set by hand, on two hosts of which one has half the speed.

Run it as root, with iproute2: python -m benchmarks.layouts
It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.hosts import KV_BYTES, Layout, take_turns
from benchmarks.report import table, table_of_targets
from benchmarks.results import Target
from tests.support.downloads import downloaded

_LINKS = {"A fast link": 0, "A slow link, of 1 ms each way": 1e-3}
_WORKLOADS = ("single", "batch")
_PERIOD_SECONDS = 0.0005


def _take_half_of(core: int, parent: int) -> None:
    """In slices so short that the core seems slower. A quota would stop it for whole layers."""
    os.sched_setaffinity(0, {core})
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    while os.getppid() == parent:
        time.sleep(_PERIOD_SECONDS - time.monotonic() % _PERIOD_SECONDS)
        while time.monotonic() % _PERIOD_SECONDS < _PERIOD_SECONDS / 2:
            pass


@contextlib.contextmanager
def halved(core: int) -> Iterator[None]:
    process = multiprocessing.Process(target=_take_half_of, args=(core, os.getpid()))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def compare(folder: Path, link: str, runs: int) -> tuple[str, list[Target]]:
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    fast = round(0.7 * layers)  # the slow host also has the head
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))

    def layout(flags: str) -> Layout:
        return Layout(f"`{flags}`", 2, 1, flags, _WORKLOADS, _LINKS[link], client_host=0)

    equal = [layout("-tp 2"), layout("-pp 2")]
    unequal = "-tp 2 --tensor-shares 2,1", f"-pp 2 --pipeline-layers {fast},{layers - fast}"
    split = [*equal, *map(layout, unequal)]
    every = [*split, layout("-dp 2"), Layout("The fast host alone", workloads=_WORKLOADS)]
    auto = layout("--layout auto")
    tight = auto._replace(
        name=f"{auto.name}, if no host holds the model", host_memory=KV_BYTES + weights * 9 // 10
    )
    measured = take_turns(str(folder), [*every, auto, tight], runs, "--random-output-len=48")
    speeds = {
        one: [*medians, statistics.geometric_mean(medians)]
        for one in (*every, auto, tight)
        for medians in [[statistics.median(measured[w, one]) for w in _WORKLOADS]]
    }
    rows = [[one.name, *(f"{speed:.1f}" for speed in own)] for one, own in speeds.items()]
    targets = [
        Target(
            f"{link}: {chosen.name}, against {which}",
            speeds[chosen][-1] / max(speeds[one][-1] for one in others),
            floor,
        )
        for chosen, possible in ((auto, every), (tight, split))
        for which, others, floor in (("the best", possible, 0.9), ("equal shares", equal, 1))
    ]
    return table([link, *_WORKLOADS, "Their geometric mean"], rows), targets


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--runs", type=int, default=3, choices=range(1, 100), metavar="N")
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if os.geteuid() or len(cores) < 2:
        parser.error("the hosts are network namespaces, which need root, and a core each")
    folder, targets = downloaded(options.model), []
    with halved(cores[1]):
        for link in _LINKS:
            figures, own = compare(folder, link, options.runs)
            print(figures, end="\n\n", flush=True)
            targets += own
    print(table_of_targets(targets))
    return not all(target.is_met for target in targets)


if __name__ == "__main__":
    sys.exit(main())
