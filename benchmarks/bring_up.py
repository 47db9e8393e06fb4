"""How soon each staged fault is named, and what the checks add to a healthy start.

Run it as root, with iproute2 and nftables: python -m benchmarks.bring_up
It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.checkpoints import save_tied_model
from tests.support.hosts import Cluster
from tests.support.processes import eventually
from tests.support.sabotage import Sabotage
from tests.support.site import Site, site

_HEALTHY_SECONDS = 2


class Case(NamedTuple):
    name: str
    code: str
    target: int
    stage: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    orders: dict[str, str] | None = None  # for node-b's rank, with the real deadlines


def cases(place: Site, model: Path) -> list[Case]:
    return [
        Case("Other source", "version-skew", 15, place.other_source),
        Case("Other torch", "version-skew", 15, place.other_torch),
        Case("A changed weight file", "weights-differ", 15, lambda: place.other_weights(model)),
        Case("A firewall drops", "peer-unreachable", 15, lambda: place.firewall(place.b, "drop")),
        Case("It rejects", "peer-unreachable", 15, lambda: place.firewall(place.b, "reject")),
        Case("Address translation", "peer-unreachable", 15, place.translation),
        Case("A narrow hop", "large-packets-lost", 15, lambda: place.narrow_hop(1372)),
        Case("A wrong collective", "collective-wrong", 30, orders={"trial": "wrong"}),
        Case("A stalled collective", "collective-stalled", 30, orders={"trial": "stall"}),
        Case("A stalled load", "phase-stalled", 30, orders={"load": "stall"}),
    ]


def moment(condition: Callable[[], object], what: str) -> float:
    eventually(condition, what)
    return time.monotonic()


def workers(cluster: Cluster, count: int, phase: str = "") -> float:
    def are_there() -> bool:
        return sum(phase in worker.phase for worker in cluster.status().workers) == count

    return moment(are_there, f"{count} workers")


def time_to_name(place: Site, cluster: Cluster, case: Case, folder: str) -> float:
    workers(cluster, 1)
    env = Sabotage(folder, **case.orders).env if case.orders else {}
    with case.stage(), place.worker_b(env):
        joined = workers(cluster, 2)
        cluster.diagnosis(case.code)
        return time.monotonic() - joined


def time_added(place: Site, cluster: Cluster) -> float:
    """From the ranks' import of torch to serving, so also connecting and a tiny model's load."""
    workers(cluster, 1)
    with place.worker_b():
        imported = workers(cluster, 2, "running")
        return moment(lambda: cluster.status().ready, "the mesh") - imported


def measure(runs: int, folder: str) -> list[tuple[str, list[float], int]]:
    model = save_tied_model(Path(folder, "model"))
    with site() as place, place.cluster(model) as cluster:
        joined = workers(cluster, 1)
        logged = moment(lambda: "rank-missing: 1 of" in cluster.worker_a.log, "the worker's log")
        rows = [("A missing rank, until it is logged", [logged - joined], 15)]
        for case in cases(place, model):
            print(f"Staging: {case.name}", file=sys.stderr)
            times = [time_to_name(place, cluster, case, folder) for _ in range(runs)]
            rows.append((f"{case.name}: `{case.code}`", times, case.target))
        times = [time_added(place, cluster) for _ in range(runs)]
        return [*rows, ("Healthy: from torch imported to serving", times, _HEALTHY_SECONDS)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    if os.geteuid():
        parser.error("the hosts are network namespaces, which need root")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ["XDG_CACHE_HOME"] = folder
        rows = measure(runs, folder)  # the services' logs go to the standard output
    print("| Seconds from the last worker's joining | Median | Worst | Target |\n|---|---|---|---|")
    for name, times, target in rows:
        verdict = f"{target}" + ", **missed**" * (max(times) > target)
        print(f"| {name} | {statistics.median(times):.1f} | {max(times):.1f} | {verdict} |")
    return any(max(times) > target for _, times, target in rows)


if __name__ == "__main__":
    sys.exit(main())
