"""Random faults under load, on two hosts with tiny models and shortened deadlines.

Run it as root, with iproute2 and nftables: python -m benchmarks.soak
It exits with 1 if a request is lost or altered.
"""

import argparse
import asyncio
import contextlib
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.soak.clients import Clients
from benchmarks.soak.faults import Cell, Scenario
from shardmesh import AsyncClient
from tests.support.families import save_family
from tests.support.processes import environment, eventually
from tests.support.sabotage import HURRIED, Sabotage
from tests.support.site import site
from tests.support.warm_start import ForkServer

_SCENARIOS = [
    Scenario("llama", "-tp 2", (1, 1)),
    Scenario("gemma3_text", "-pp 2", (1, 1)),
    Scenario("deepseek_v3", "-tp 3 -ep", (2, 1)),
    Scenario("qwen3_5_moe_text", "-tp 2 -pp 2", (2, 2)),
    Scenario("nemotron_h", "-tp 2 -dp 2", (3, 1)),
]
_OVERLAPPING_SHARE = 0.2  # of faults, which come while the mesh still recovers from the last


def do_harm(cell: Cell, clients: Clients, count: int, seed: int, counts: Counter[str]) -> None:
    chance, faults = random.Random(seed), cell.faults()

    def go_on() -> None:
        before = clients.chunks
        eventually(lambda: clients.chunks > before + 12, f"the streams after: {name}")

    for _ in range(count):
        name = chance.choice([*faults])
        faults[name](chance, go_on)
        counts[f"faults: {name}"] += 1
        if chance.random() < _OVERLAPPING_SHARE:
            time.sleep(chance.uniform(0, 0.5))
            name = "a rank is killed"
            faults[name](chance, go_on)
            counts["further kills of a rank during a recovery"] += 1
        time.sleep(0.1)
        go_on()
        cell.wait_until_whole()
        go_on()


async def soak(scenario: Scenario, count: int, seed: int, counts: Counter[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, site() as place:
        model = save_family(Path(folder, "model"), scenario.family)
        cell = Cell(place, str(model), scenario, Sabotage(folder, constants=HURRIED).env)
        with cell.mesh as mesh:
            mesh.wait_until_ready()
            async with AsyncClient(mesh.grpc, max_retries=0) as client:
                clients = Clients(mesh, client, counts)
                async with clients.running():
                    await asyncio.to_thread(do_harm, cell, clients, count, seed, counts)
            resumed = re.findall(
                r"^shardmesh_recoveries_total.* (\S+)$", mesh.http("/metrics")[1], re.M
            )
            counts["answers resumed after a fault"] += round(sum(map(float, resumed)))


def run(scenario: Scenario, count: int, seed: int, log_file: Path) -> Counter[str]:
    counts, started = Counter[str](), time.monotonic()
    with (
        contextlib.closing(ForkServer(environment())) as server,
        server.in_use(),  # or most of the time would go into starting services
        log_file.open("a") as log,
        contextlib.redirect_stdout(log),
    ):
        asyncio.run(soak(scenario, count, seed, counts))
    seconds = time.monotonic() - started
    print(f"{scenario.family}, {scenario.flags}: {count} faults in {seconds:.0f} s", flush=True)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=3, help="The cells that run at once.")
    parser.add_argument("--log", type=Path, default=Path("/dev/null"), help="For the services.")
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs) as pool:
        runs = [
            pool.submit(run, scenario, len(share), options.seed + number, options.log)
            for number, scenario in enumerate(_SCENARIOS)
            for share in [range(number, options.faults, len(_SCENARIOS))]
        ]
        counts = sum((one.result() for one in runs), Counter[str]())
    harmed = counts["requests lost"] + counts["requests altered"]
    print(*(f"{name}: {count}" for name, count in sorted(counts.items())), sep="\n")
    print(f"requests lost or altered: {harmed}")
    return int(harmed > 0)


if __name__ == "__main__":
    sys.exit(main())
