"""The tests' mesh, with what benchmarks measure of it."""

import asyncio
import contextlib
import itertools
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.workloads import Workload
from shardmesh import AsyncClient, SamplingParams, ShardmeshError
from tests.support.mesh import WITH_TOKEN, Mesh, greedy
from tests.support.processes import FROM_SOURCE

_START_SECONDS = 300


class MeasuredMesh(Mesh):
    seconds_to_ready: float

    def tokens_per_second(
        self, workload: Workload, models: Sequence[str] = ("",), **sampling: object
    ) -> float:
        """The clients take the `models` in turn."""
        params = replace(greedy(workload.output), **sampling)
        return asyncio.run(self._run(workload, params, models))

    def idle_share_of_a_core(self, seconds: float = 20) -> float:
        def used() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in self.serve.family())

        before = used()
        time.sleep(seconds)
        return (used() - before) / seconds

    async def _run(
        self, workload: Workload, params: SamplingParams, models: Sequence[str]
    ) -> float:
        async with AsyncClient(self.grpc) as client:

            async def stream(prompt: list[int], model: str) -> int:
                chunks = client.stream(prompt, params, model=model, timeout=600)
                return sum([len(chunk.token_ids) async for chunk in chunks])

            prompts = workload.fresh_prompts((await client.model_info()).vocab_size)
            started = time.perf_counter()
            counts = await asyncio.gather(*map(stream, prompts, itertools.cycle(models)))
            seconds = time.perf_counter() - started
        assert counts == [workload.output] * workload.clients
        return workload.counted_tokens / seconds


@contextlib.contextmanager
def measuring(
    model: str | Path,
    *flags: str,
    variables: Mapping[str, str] | None = None,
    command: Sequence[str | Path] = FROM_SOURCE,
) -> Iterator[MeasuredMesh]:
    """Unlike a test's mesh, it sees the user's variables and GPUs, and logs to the terminal."""
    env = {"CUDA_VISIBLE_DEVICES": None, **os.environ, **WITH_TOKEN, **(variables or {})}
    with MeasuredMesh() as mesh:
        started = time.perf_counter()
        mesh.serve = mesh.start("serve", model, *flags, env=env, command=command, echo=True)
        _wait_until_ready(mesh)
        mesh.seconds_to_ready = time.perf_counter() - started
        yield mesh


def _wait_until_ready(mesh: Mesh) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while mesh.serve.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ShardmeshError):
            return mesh.client.wait_until_ready(timeout=1)
    sys.exit("The mesh did not come up. Its own messages are above.")
