"""Load without faults, which would hide a leak by replacing its process. Then 1,000 streams.

python -m benchmarks.soak.memory exits with 1 if a process grows by 5%, or an answer is wrong.
"""

import argparse
import asyncio
import contextlib
import io
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.report import table
from benchmarks.soak.clients import Clients
from shardmesh import AsyncClient
from tests.support.checkpoints import save_tied_model
from tests.support.mesh import Mesh, greedy, serving

_STREAMS, _SAMPLES = 1000, 50
_MOST_GROWTH = 0.05


def processes(mesh: Mesh) -> dict[str, psutil.Process]:
    ranks = {rank.pid: f"rank {rank.rank}" for rank in mesh.group().ranks}
    kinds = "serve", "router", "scheduler", "worker", "--standby"
    return {
        ranks.get(one.pid) or next(words, f"grammar compiler {one.pid}"): one
        for one in mesh.serve.family()
        for words in [(word.strip("-") for word in one.cmdline() if word in kinds)]
    }


async def open_streams(client: AsyncClient) -> tuple[int, float]:
    """How many were whole and right, and the seconds that all took."""
    params, started = greedy(8), time.monotonic()

    async def stream(number: int) -> list[int]:
        chunks = client.stream([100 + number % 10], params, timeout=300)
        return [token async for chunk in chunks for token in chunk.token_ids]

    found = await asyncio.gather(*map(stream, range(_STREAMS)))
    seconds, alone = time.monotonic() - started, [await stream(number) for number in range(10)]
    return sum(ids == alone[number % 10] for number, ids in enumerate(found)), seconds


async def measure(mesh: Mesh, seconds: float) -> tuple[list[str], bool]:
    counts, samples = Counter[str](), []
    async with AsyncClient(mesh.grpc, max_retries=0) as client:
        async with Clients(mesh, client, counts).running():
            await asyncio.sleep(seconds / 5)  # caches fill
            watched = processes(mesh)
            for _ in range(_SAMPLES):
                await asyncio.sleep(0.8 * seconds / _SAMPLES)
                samples.append({n: (p.memory_info().rss, p.num_fds()) for n, p in watched.items()})
        right, took = await open_streams(client)
    rows, growths = [], []
    for name in watched:
        (first, first_files), (last, last_files) = (
            map(statistics.median, zip(*(one[name] for one in part), strict=True))
            for part in (samples[:5], samples[-5:])
        )
        growths.append(last / first - 1)
        rows.append(
            [name, f"{first / 1e6:.0f}", f"{growths[-1]:+.1%}", f"{last_files - first_files:+}"]
        )
    lines = [table(["Process", "Resident MB", "Growth", "Open files"], rows)]
    lines += [f"{name}: {count}" for name, count in sorted(counts.items())]
    lines.append(f"{right} of {_STREAMS} streams at once were right, in {took:.0f} s")
    harmed = counts["requests lost"] + counts["requests altered"]
    return lines, not harmed and max(growths) < _MOST_GROWTH and right == _STREAMS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak.memory", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    seconds = 60 * parser.parse_args().minutes
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),  # the services' logs
        # A tiny model makes the most steps and requests, and so the most of any leak.
        serving(save_tied_model(Path(folder)), "-tp=2", "--kv-cache-memory=4MiB") as mesh,
    ):
        lines, has_passed = asyncio.run(measure(mesh, seconds))
    print("\n".join(lines))
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
