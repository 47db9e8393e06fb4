"""Measures every speed and memory target in one run. Exits with 1 if one is missed."""

import argparse
import math
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

from benchmarks.ceilings import Meter, ceiling, metering
from benchmarks.mesh import peak_memory, serving
from benchmarks.workloads import WORKLOADS
from shardmesh_models.architecture import Architecture
from shardmesh_models.checkpoint import read_checkpoint, weight_files
from shardmesh_models.json_files import read_object
from shardmesh_models.sources import download_weights, find_small_files
from shardmesh_worker.resources import usable_cores


@dataclass(frozen=True)
class Figures:
    speeds: dict[str, list[float]]
    seconds_to_ready: float
    idle_share: float
    extra_megabytes: float  # the largest over the ranks, beyond weights and KV blocks

    def speed(self, workload: str) -> float:
        return statistics.median(self.speeds[workload])


def fetch(name: str) -> tuple[Architecture, int]:
    """Put the model on disk. Returns its shape and its bytes at 16 bits."""
    source = find_small_files(name, None)
    if source.commit:
        files = weight_files(source.folder, source.file_names)
        download_weights(name, source.commit, files, lambda _: None)
    model = Architecture.from_config(read_object(source.folder / "config.json"))
    tensors = read_checkpoint(source.folder, model).values()
    return model, 2 * sum(math.prod(tensor.shape) for tensor in tensors)


def import_seconds() -> float:
    imports = "import os, torch; from transformers import AutoTokenizer; os._exit(0)"
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", imports], check=True, timeout=300)
    return time.perf_counter() - started


def measure_mesh(
    name: str, weight_bytes: int, shards: int, threads: int, runs: int, meter: Meter
) -> Figures:
    layout = f"-tp={shards}", f"--threads-per-rank={threads // shards}"
    with serving(name, *layout, "--device=cpu", "--backend=cpu") as mesh:
        speeds: dict[str, list[float]] = {workload.name: [] for workload in WORKLOADS}
        for workload in WORKLOADS * runs:  # in turns, so that no workload meets only a noisy spell
            speeds[workload.name].append(mesh.tokens_per_second(workload))
            meter.sample()
        group = mesh.group()
        blocks = group["kv_blocks_used"] + group["kv_blocks_cached"]
        extra = max(
            peak_memory(rank["pid"]) - weight_bytes / shards - blocks * rank["kv_block_bytes"]
            for rank in group["ranks"]
        )
        return Figures(speeds, mesh.seconds_to_ready, mesh.idle_share_of_a_core(), extra / 1e6)


def report_speeds(
    one: Figures,
    two: Figures,
    peer: dict[str, float],
    ceilings: dict[str, float],
    medians: dict[str, float],
) -> None:
    print(
        "| Tokens a second | One shard (range) | Two shards | transformers "
        "| Ceiling | Median ceiling |"
    )
    print("|---|---|---|---|---|---|")
    for name, speeds in one.speeds.items():
        print(
            f"| `{name}` | {one.speed(name):.1f} ({min(speeds):.1f} to {max(speeds):.1f}) "
            f"| {two.speed(name):.1f} | {peer[name]:.1f} "
            f"| {ceilings[name]:.1f} | {medians[name]:.1f} |"
        )


def report_targets(one: Figures, two: Figures, ceilings: dict[str, float], imports: float) -> bool:
    floors = [
        (f"`{w.name}`, share of the ceiling", one.speed(w.name) / ceilings[w.name], w.target)
        for w in WORKLOADS
    ] + [
        (f"`{name}`, two shards against one", two.speed(name) / one.speed(name), 0.8)
        for name in ("single", "batch")
    ]
    caps = []
    for layout, figures in (("one shard", one), ("two shards", two)):
        caps += [
            (f"start-up against the imports, {layout}", figures.seconds_to_ready / imports, 3),
            (f"a rank's MB beyond weights and KV, {layout}", figures.extra_megabytes, 400),
            (f"percent of a core when idle, {layout}", 100 * figures.idle_share, 2),
        ]
    rows = [(name, value, f"at least {bound}", value >= bound) for name, value, bound in floors]
    rows += [(name, value, f"at most {bound}", value <= bound) for name, value, bound in caps]
    print("| Figure | Measured | Target |\n|---|---|---|")
    for name, value, target, met in rows:
        print(f"| {name} | {value:.3g} | {target}{'' if met else ' (MISSED)'} |")
    return all(met for *_, met in rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=5, help="of each workload; the median counts")
    parser.add_argument("--threads", type=int, default=max(2, usable_cores() // 2 * 2))
    options = parser.parse_args()
    name, threads = options.model, options.threads

    model, weight_bytes = fetch(name)
    imports = min(import_seconds() for _ in range(3))
    with metering(threads) as meter:
        one, two = (
            measure_mesh(name, weight_bytes, n, threads, options.runs, meter) for n in (1, 2)
        )
    # Ceilings take the best sample, so that noise cannot flatter the mesh.
    machine, typical = meter.summary(max), meter.summary(statistics.median)
    from benchmarks.peer import transformers_tokens_per_second  # torch's threads come last

    peer = transformers_tokens_per_second(name, WORKLOADS, threads)

    ceilings, medians = (
        {w.name: ceiling(w, model, rates) for w in WORKLOADS} for rates in (machine, typical)
    )
    print(
        f"\n{name}, {threads} threads. The machine gives {machine} at best, "
        f"and {typical} in the median. "
        f"Importing torch and AutoTokenizer takes {imports:.1f} s.\n"
    )
    report_speeds(one, two, peer, ceilings, medians)
    print()
    return 0 if report_targets(one, two, ceilings, imports) else 1


if __name__ == "__main__":
    sys.exit(main())
