"""The speed that a workload would reach if only the weights' bytes and the arithmetic took time."""

import contextlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import Workload
from shardmesh_models.specs.architecture import Architecture
from shardmesh_models.specs.ffns import MoeSpec


class Machine(NamedTuple):
    bytes_per_second: float
    operations_per_second: float

    def __str__(self) -> str:
        return "{:.1f} GB/s and {:.0f} GOP/s".format(*(rate / 1e9 for rate in self))


class Meter:
    """Samples the machine between runs, since on a shared one the rates change by the second."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self._samples: list[Machine] = []

    def sample(self) -> None:
        assert self._process.stdout
        for _ in range(3):
            print(file=self._process.stdin, flush=True)
            self._samples.append(Machine(*map(float, self._process.stdout.readline().split())))

    def summary(self, statistic: Callable[[Sequence[float]], float]) -> Machine:
        return Machine(*map(statistic, zip(*self._samples, strict=True)))


@contextlib.contextmanager
def metering(threads: int) -> Iterator[Meter]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "ceilings"), Path(__file__).with_suffix(".c")
        flags = ["-O3", "-march=native", "-pthread"]
        subprocess.run(["cc", *flags, source, "-o", program], check=True, timeout=120)
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [program, str(threads)], stdin=pipe, stdout=pipe, text=True
        ) as process:
            meter = Meter(process)
            meter.sample()
            yield meter


def ceiling(workload: Workload, model: Architecture, machine: Machine) -> float:
    """Tokens a second, with one pass for all prompts and one for each later token."""
    mixer, ffn = model.layers[0].mixer, model.layers[0].ffn
    heads = 2 * (mixer.query_heads + mixer.kv_heads) * mixer.head_size
    # Of a MoE, only the router and one token's experts count.
    mlps = ffn.chosen * 3 * ffn.size + ffn.number if isinstance(ffn, MoeSpec) else 3 * ffn.size
    body = len(model.layers) * model.hidden_size * (heads + mlps)
    head = model.vocab_size * model.hidden_size
    # The operations for one token that attends to another.
    per_pair = 4 * len(model.layers) * mixer.query_heads * mixer.head_size

    def seconds(positions: list[int]) -> float:
        operations = sum(2 * body + per_pair * (position + 1) for position in positions)
        operations += 2 * head * workload.clients
        reading = 2 * (body + head) / machine.bytes_per_second
        return max(reading, operations / machine.operations_per_second)

    length = workload.shared + workload.own
    total = seconds(
        [*range(workload.shared), *[*range(workload.shared, length)] * workload.clients]
    )
    total += sum(seconds([length + i] * workload.clients) for i in range(workload.output - 1))
    return workload.counted_tokens / total
