"""The speed that a workload would reach if only the weights' bytes and the arithmetic took time."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import Workload
from shardmesh_models.architecture import Architecture


class Machine(NamedTuple):
    bytes_per_second: float
    operations_per_second: float


def measure_machine(threads: int) -> Machine:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "ceilings"), Path(__file__).with_suffix(".c")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["cc", *flags, source, "-o", program], check=True, timeout=120)
        output = subprocess.check_output([program, str(threads)], timeout=120)
    return Machine(*map(float, output.split()))


def ceiling(workload: Workload, model: Architecture, machine: Machine) -> float:
    """Tokens a second, with one pass for all prompts and one for each later token."""
    heads = 2 * (model.query_heads + model.kv_heads) * model.head_size
    body = model.layers * model.hidden_size * (heads + 3 * model.mlp_size)
    head = model.vocab_size * model.hidden_size
    per_pair = 4 * model.layers * model.query_heads * model.head_size  # a token attends to another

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
