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
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from shardmesh_scheduler.bring_up.checks import GPU_CONNECT_SECONDS
from shardmesh_worker.progress import STALL_SECONDS, Activity
from tests.support.checkpoints import save_tied_model
from tests.support.hosts import Cluster
from tests.support.mesh import WITH_TOKEN, Mesh
from tests.support.processes import eventually
from tests.support.sabotage import Sabotage, gpu
from tests.support.site import Site, site


class Row(NamedTuple):
    name: str
    times: list[float]
    target: int | None

    @property
    def is_missed(self) -> bool:
        return self.target is not None and max(self.times) > self.target

    def __str__(self) -> str:
        figures = f"{statistics.median(self.times):.1f} | {max(self.times):.1f}"
        return f"| {self.name} | {figures} | {self.target or ''}{', **missed**' * self.is_missed} |"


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
        Case(
            "A firewall rejects", "peer-unreachable", 15, lambda: place.firewall(place.b, "reject")
        ),
        Case("Address translation", "peer-unreachable", 15, place.translation),
        Case("A narrow hop", "large-packets-lost", 15, lambda: place.narrow_hop(1372)),
        Case("A wrong collective", "collective-wrong", 30, orders={"trial": "wrong"}),
        Case("A stalled collective", "collective-stalled", 30, orders={"trial": "stall"}),
        Case("A stalled load", "phase-stalled", 30, orders={"load": "stall"}),
    ]


def moment(condition: Callable[[], object], what: str) -> float:
    eventually(condition, what)
    return time.monotonic()


def workers(mesh: Mesh, count: int, phase: str = "") -> float:
    def are_there() -> bool:
        return sum(phase in worker.phase for worker in mesh.status().workers) == count

    return moment(are_there, f"{count} workers")


def time_to_name(place: Site, cluster: Cluster, case: Case, folder: str) -> float:
    workers(cluster, 1)
    env = Sabotage(folder, **case.orders).env if case.orders else {}
    with case.stage(), place.worker_b(env):
        joined = workers(cluster, 2)
        cluster.diagnosis(case.code)
        return time.monotonic() - joined


def time_added(place: Site, cluster: Cluster) -> float:
    """An upper bound. It counts connecting, a tiny model's load, and checks that imports hide."""
    workers(cluster, 1)
    with place.worker_b():
        joined = workers(cluster, 2)
        probed = moment(lambda: cluster.group().phase not in ("comparing", "probing"), "probes")
        imported = workers(cluster, 2, "running")
        return probed - joined + moment(lambda: cluster.status().ready, "the mesh") - imported


def time_to_serve(model: Path, sabotage: Sabotage) -> tuple[float, int]:
    """Of two ranks on one host, with the number of tries that it took."""
    with Mesh() as mesh:
        mesh.start("scheduler", model, "-tp=2")
        mesh.start("worker", "--ranks=2", env=WITH_TOKEN | sabotage.env)
        joined = workers(mesh, 1)
        eventually(lambda: mesh.status().ready, "the mesh", seconds=600)
        return time.monotonic() - joined, mesh.group().epoch


def between_hosts(model: Path, runs: int, folder: str) -> Iterator[Row]:
    with site() as place, place.cluster(model, "-tp=2", "--no-reshard") as cluster:
        joined = workers(cluster, 1)
        logged = moment(lambda: "rank-missing: 1 of" in cluster.worker_a.log, "the worker's log")
        yield Row("A missing rank, until it is logged (one run)", [logged - joined], 15)
        for case in cases(place, model):
            times = [time_to_name(place, cluster, case, folder) for _ in range(runs)]
            yield Row(f"{case.name}: `{case.code}`", times, case.target)
        times = [time_added(place, cluster) for _ in range(runs)]
        yield Row("What the checks add to a healthy start, at most", times, 2)


def worked_around(model: Path, runs: int, folder: str) -> Iterator[Row]:
    gpus = [gpu("a"), gpu("b")]
    # The plain settings fail twice first. Each try gets its deadline and 10 s, as in other rows.
    stalled = Sabotage(folder, gpus=gpus, trial="stall", cure="NCCL_NVLS_ENABLE")
    name = "A stalled trial on GPUs, until it serves by the first workaround (one run)"
    yield Row(name, [time_to_serve(model, stalled)[0]], 2 * (GPU_CONNECT_SECONDS + 10))
    stalled = Sabotage(folder, gpus=gpus, capture="stall")
    name = "A stalled capture, until it serves without graphs"
    yield Row(name, [time_to_serve(model, stalled)[0] for _ in range(runs)], 30)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, report, is_missed = parser.parse_args().runs, sys.stdout, False
    if os.geteuid():
        parser.error("the hosts are network namespaces, which need root")
    print("| Seconds from the last worker's joining | Median | Worst | Target |\n|---|---|---|---|")
    # The services' logs go to the standard output.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ["XDG_CACHE_HOME"] = folder
        model = save_tied_model(Path(folder, "model"))
        for rows in (between_hosts, worked_around):
            for row in rows(model, runs, folder):
                print(row, file=report, flush=True)
                is_missed |= row.is_missed
        slow = Sabotage(folder, load="slow", deadline=round(STALL_SECONDS[Activity.LOADING]))
        seconds, tries = time_to_serve(model, slow)
    print(f"\nA load of twice its deadline served after {seconds:.0f} s, at try {tries}.")
    return is_missed or tries > 1


if __name__ == "__main__":
    sys.exit(main())
