"""Sampled streams of unlike lengths, where a client sends a new request when its last one ends."""

import asyncio
import random
import time

from benchmarks.mesh import MeasuredMesh
from shardmesh import AsyncClient, SamplingParams

_REQUESTS = 4  # of each client
_PROMPT_TOKENS, _OUTPUT_TOKENS = (32, 512), (32, 256)


def tokens_per_second_with_arrivals(mesh: MeasuredMesh, clients: int) -> float:
    """All use top-p, and every other one also top-k."""
    return asyncio.run(_run(mesh, clients))


async def _run(mesh: MeasuredMesh, clients: int) -> float:
    async with AsyncClient(mesh.grpc) as client:
        ids = range((await client.model_info()).vocab_size)

        async def send_requests(number: int) -> int:
            lengths, total = random.Random(number), 0
            for _ in range(_REQUESTS):
                prompt = random.choices(ids, k=lengths.randint(*_PROMPT_TOKENS))
                count = lengths.randint(*_OUTPUT_TOKENS)
                params = SamplingParams(
                    max_tokens=count,
                    ignore_eos=True,
                    temperature=0.8,
                    top_p=0.9,
                    top_k=number % 2 * 50,
                )
                chunks = client.stream(prompt, params, timeout=600)
                assert sum([len(chunk.token_ids) async for chunk in chunks]) == count
                total += count
            return total

        started = time.perf_counter()
        counts = await asyncio.gather(*map(send_requests, range(clients)))
        return sum(counts) / (time.perf_counter() - started)
