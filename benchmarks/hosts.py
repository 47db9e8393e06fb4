"""Two hosts with one core each, against one such host.

Run it as root, with iproute2: python -m benchmarks.hosts
It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.delayed_link import delayed_cable
from benchmarks.report import table, table_of_targets
from benchmarks.results import Target
from tests.support.downloads import downloaded
from tests.support.hosts import cable, hosts
from tests.support.mesh import WITH_TOKEN
from tests.support.processes import SHARDMESH, Service, eventually
from tests.support.sabotage import Sabotage

KV_BYTES = 700_000_000
_SCHEDULER = "10.77.0.1:50052"
_WORKLOADS = ("single", "prefill", "batch")


class Layout(NamedTuple):
    name: str
    hosts: int = 1
    ranks: int = 1  # of a host, which has a core for each
    split: str = "-tp=1"
    workloads: tuple[str, ...] = _WORKLOADS
    delay: float = 0  # seconds, each way
    client_host: int = -1  # it runs the router too
    host_memory: int = 0  # that workers report as free, in place of the machine's


Case = tuple[str, Layout]  # with a workload
_ONE = Layout("One host")
_SHARED = Layout("One host with two cores, `-tp 2`", 1, 2, "-tp=2", ("single",))
_TENSOR = Layout("Two hosts, `-tp 2`", 2, 1, "-tp=2")
_TENSOR_AGAIN = _TENSOR._replace(name="Two hosts, `-tp 2`, again", workloads=("single",))
_DELAYED = _TENSOR._replace(name="Two hosts, `-tp 2`, 0.2 ms each way", delay=0.2e-3)
_PIPELINE = Layout("Two hosts, `-pp 2`", 2, 1, "-pp=2", ("batch",))
# The layouts of a group stay loaded and take turns. All together would fill the memory.
_GROUPS = (_ONE, _TENSOR, _PIPELINE), (_SHARED, _TENSOR_AGAIN, _DELAYED)
_TARGETS = [
    ("prefill", _TENSOR, _ONE, 1.6),
    ("batch", _TENSOR, _ONE, 1.6),
    ("single", _TENSOR_AGAIN, _SHARED, 0.9),
    ("batch", _PIPELINE, _ONE, 1.6),
]


@contextlib.contextmanager
def serving(model: str, layout: Layout) -> Iterator[Callable[..., float]]:
    """The first host also runs the scheduler."""
    with hosts("node-a", "node-b") as both, contextlib.ExitStack() as exits:
        ends, delays = [(one, "eth0", f"10.77.0.{n}/24") for n, one in enumerate(both, 1)], []
        if layout.delay:
            delays = exits.enter_context(delayed_cable(layout.delay, *ends))
        else:
            cable(*ends)
        used, cores = both[: layout.hosts], list(map(str, sorted(os.sched_getaffinity(0))))
        commands = [
            host.command("taskset", "--cpu-list", ",".join(cores[n : n + layout.ranks]), SHARDMESH)
            for n, host in enumerate(used)
        ]

        env = WITH_TOKEN | {"HF_HUB_OFFLINE": "1"}
        if layout.host_memory:
            folder = exits.enter_context(tempfile.TemporaryDirectory())
            env |= Sabotage(folder, host_memory=layout.host_memory).env

        def start(host: int, *arguments: str) -> Service:
            return exits.enter_context(Service(*arguments, env=env, command=commands[host]))

        def tokens_per_second(workload: str, *flags: str) -> float:
            flags = f"--workload={workload}", "--backend=grpc", "--num-warmups=0", "--json", *flags
            result = json.loads(
                subprocess.check_output(
                    [*commands[layout.client_host], "bench", *flags], timeout=900
                )
            )
            assert not result["failed"], result["failures"]
            return result["input_throughput" if workload == "prefill" else "output_throughput"]

        # Several meshes are loaded, so their caches must be small.
        scheduler = start(
            0,
            "scheduler",
            model,
            *layout.split.split(),
            f"--listen={_SCHEDULER}",
            f"--kv-cache-memory={KV_BYTES}",
        )
        start(layout.client_host, "router", f"--scheduler={_SCHEDULER}", "--no-log-requests")
        for host in range(layout.hosts):
            start(host, "worker", f"--scheduler={_SCHEDULER}", f"--ranks={layout.ranks}")
        front = used[layout.client_host]
        eventually(lambda: front.get("127.0.0.1", 8000, "/health")[0] == 200, "the mesh")
        if chosen := re.search("The layout is .*", scheduler.log):
            print(chosen[0], file=sys.stderr)
        tokens_per_second("single", "--random-output-len=4")  # warm-up
        yield tokens_per_second
        if delays:
            print(
                f"The median delay was {1e3 * statistics.median(delays):.2f} ms.", file=sys.stderr
            )


def take_turns(
    model: str, layouts: Sequence[Layout], runs: int, *flags: str
) -> dict[Case, list[float]]:
    speeds = {(w, one): [] for w in _WORKLOADS for one in layouts if w in one.workloads}
    # The services' logs go to the standard output.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as meshes:
        measure = {one: meshes.enter_context(serving(model, one)) for one in layouts}
        for _ in range(runs):
            for (workload, layout), own in speeds.items():
                own.append(measure[layout](workload, *flags))
                print(f"{workload}: {layout.name}: {own[-1]:.1f}", file=sys.stderr)
    return speeds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--runs", type=int, default=3, choices=range(1, 100), metavar="N")
    options = parser.parse_args()
    if os.geteuid() or len(os.sched_getaffinity(0)) < 2:
        parser.error("the hosts are network namespaces, which need root, and a core each")
    folder = downloaded(options.model)  # the hosts reach no hub
    runs: dict[Case, list[float]] = {}
    for group in _GROUPS:
        runs |= take_turns(str(folder), group, options.runs)
    medians = {key: statistics.median(speeds) for key, speeds in runs.items()}
    cells = {key: f"{medians[key]:.1f} ({min(s):.1f} to {max(s):.1f})" for key, s in runs.items()}
    layouts = itertools.chain(*_GROUPS)
    rows = [[one.name, *(cells.get((w, one), "") for w in _WORKLOADS)] for one in layouts]
    targets = [
        Target(
            f"`{w}`: {one.name}, against: {other.name}", medians[w, one] / medians[w, other], floor
        )
        for w, one, other, floor in _TARGETS
    ]
    print(table(["Tokens a second", *_WORKLOADS], rows), table_of_targets(targets), sep="\n\n")
    return not all(target.is_met for target in targets)


if __name__ == "__main__":
    sys.exit(main())
