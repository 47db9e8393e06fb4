"""The longest pause that a fault puts into a stream, whose text must not change.

Run it as root, with iproute2 and nftables: python -m benchmarks.pauses
It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import functools
import io
import itertools
import operator
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import psutil

from benchmarks.bring_up import Row
from tests.support.downloads import downloaded
from tests.support.mesh import Mesh, greedy, serving
from tests.support.processes import eventually
from tests.support.site import SCHEDULER, site

_MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")]
_PROMPT = "Here is a long story about a lighthouse. " * 10
_TOKENS_BEFORE, _TOKENS = 20, 50
# Faults that follow each other sooner are a crash loop, which is slowed down on purpose.
_BETWEEN_FAULTS_SECONDS = 11
Fault = Callable[[], AbstractContextManager[object]]


def longest_pause(mesh: Mesh, groups: int, fault: Fault, wait: float = 0) -> float:
    eventually(lambda: [g.state for g in mesh.status().groups] == ["serving"] * groups, "groups")
    due = time.monotonic() + max(wait, 5)  # by then the standby process has imported torch
    expected = mesh.client.generate(_PROMPT, greedy(_TOKENS, cache_salt=str(time.time()))).token_ids
    time.sleep(max(0, due - time.monotonic()))
    ids, arrivals, has_struck = [], [], False
    with contextlib.ExitStack() as stack:
        params = greedy(_TOKENS, cache_salt=str(time.time()))
        for chunk in mesh.client.stream(_PROMPT, params, timeout=200):
            ids += chunk.token_ids
            arrivals.append(time.monotonic())
            if len(ids) >= _TOKENS_BEFORE and not has_struck:
                has_struck = True
                stack.enter_context(fault())
    if ids != expected:
        sys.exit("A stream's tokens have changed.")
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def recomputing(mesh: Mesh) -> float:
    """The part of every pause that grows with the model and the context."""
    prompt = mesh.client.tokenize(_PROMPT)
    started = time.monotonic()
    mesh.client.generate([*prompt, *prompt[:_TOKENS_BEFORE]], greedy(1, cache_salt=str(started)))
    return time.monotonic() - started


def signalling(find: Callable[[], int], number: int) -> Fault:
    return lambda: contextlib.nullcontext(psutil.Process(find()).send_signal(number))


def busy_rank(mesh: Mesh) -> int:
    return next(group for group in mesh.status().groups if group.running).ranks[-1].pid


def on_one_host(model: str, runs: int) -> Iterator[Row]:
    with serving(model, "-tp=2") as mesh:
        for name, find, number, target in [
            ("A rank is killed", lambda: busy_rank(mesh), signal.SIGKILL, 1),
            ("A rank freezes", lambda: busy_rank(mesh), signal.SIGSTOP, 5),
            ("The scheduler is killed", lambda: mesh.status().scheduler.pid, signal.SIGKILL, 3),
        ]:
            fault = signalling(find, number)
            times = [longest_pause(mesh, 1, fault, _BETWEEN_FAULTS_SECONDS) for _ in range(runs)]
            yield Row(name, times, target)
        yield Row("No fault: computing the context", [recomputing(mesh) for _ in range(runs)], None)


def with_a_replica(model: str, runs: int) -> Iterator[Row]:
    """The stream runs on a group of two hosts, and goes on in one that node-a has to itself."""
    for name, what in [
        ("A host is cut off, with a replica", "host"),
        ("Its connections to other ranks are cut, with a replica", "connections"),
    ]:
        times = []
        for _ in range(runs):
            with site() as place, place.cluster(model) as cluster, place.worker_b():
                cluster.wait_until_ready()
                cluster.on(place.a, "worker", "--scheduler", SCHEDULER, "--ranks=2")
                times.append(longest_pause(cluster, 2, functools.partial(place.cut, what)))
        yield Row(name, times, 6)


def without_a_spare(model: str, runs: int) -> Iterator[Row]:
    pauses, loads = [], []
    for _ in range(runs):
        with site() as place, place.cluster(model) as cluster, place.worker_b():
            pauses.append(longest_pause(cluster, 1, place.cut))
            loads.append(float(re.findall(r"loaded \d+ MB in (\S+) s", cluster.worker_a.log)[1]))
    yield Row("A host is lost for good, with no spare", pauses, None)
    yield Row("The same, less loading the new slice", [*map(operator.sub, pauses, loads)], 5)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pauses", description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--model", action="append", help="Default: SmolLM2 360M and 1.7B.")
    options, out, is_missed = parser.parse_args(), sys.stdout, False
    for name in options.model or _MODELS:
        model = str(downloaded(name))
        print(f"\n| {name} | Median | Worst | Target |\n|---|---|---|---|")
        with contextlib.redirect_stdout(io.StringIO()):  # the services' logs
            for part in (on_one_host, with_a_replica, without_a_spare):
                for row in part(model, options.runs):
                    print(row, file=out, flush=True)
                    is_missed |= row.is_missed
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
