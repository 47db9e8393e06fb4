"""Clients over gRPC and HTTP, which compare each answer with that of an undisturbed run."""

import asyncio
import contextlib
import json
import random
import sys
from collections import Counter
from collections.abc import AsyncIterator

from shardmesh import AsyncClient, SamplingParams, ShardmeshError, StructuredOutputsParams
from tests.support.mesh import Mesh

_GRPC_CLIENTS, _HTTP_CLIENTS = 4, 2
_CANCELLED_SHARE = 0.1
_TOKENS = 120
_STYLES = [
    {"temperature": 0, "ignore_eos": True},
    {"top_p": 0.9, "presence_penalty": 0.5, "repetition_penalty": 1.1, "ignore_eos": True},
    {"n": 2, "ignore_eos": True},
    {"structured_outputs": StructuredOutputsParams(regex="[a-z ,]{100}[.]")},
]
_REQUESTS = [
    (f"Tell me of the number {n}. " * (1 + n % 5), {"seed": n, "max_tokens": _TOKENS, **style})
    for n, style in enumerate(_STYLES * 3)
]
_OVER_HTTP = [n for n, (_, one) in enumerate(_REQUESTS) if "structured_outputs" not in one]


class Clients:
    def __init__(self, mesh: Mesh, client: AsyncClient, counts: Counter[str]) -> None:
        self.chunks = 0
        self._mesh, self._client, self._counts = mesh, client, counts
        self._chance = random.Random(0)
        self._is_done = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Every request that has begun is seen to its end."""
        self._expected = {
            (read, number): await read(number, sys.maxsize)
            for read, numbers in self._kinds().items()
            for number in numbers
        }
        reads = [self._over_grpc] * _GRPC_CLIENTS + [self._over_http] * _HTTP_CLIENTS
        tasks = [asyncio.create_task(self._ask(read)) for read in reads]
        try:
            yield
        finally:
            self._is_done = True
            await asyncio.gather(*tasks)

    def _kinds(self):
        return {self._over_grpc: range(len(_REQUESTS)), self._over_http: _OVER_HTTP}

    async def _ask(self, read) -> None:
        while not self._is_done:
            number = self._chance.choice(self._kinds()[read])
            cancels = self._chance.random() < _CANCELLED_SHARE
            try:
                found = await read(number, self._chance.randint(1, 5) if cancels else sys.maxsize)
            except (ShardmeshError, OSError) as error:
                self._counts["requests lost"] += 1
                print(f"Lost: {error}", file=sys.stderr)
                await asyncio.sleep(1)
                continue
            pairs = zip(found, self._expected[read, number], strict=True)
            is_altered = any(a != (b[: len(a)] if cancels else b) for a, b in pairs)
            self._counts["requests altered"] += is_altered
            self._counts["requests cancelled" if cancels else "requests finished"] += 1

    async def _over_grpc(self, number: int, chunks_wanted: int) -> list[list[int]]:
        prompt, settings = _REQUESTS[number]
        found: list[list[int]] = [[] for _ in range(settings.get("n", 1))]
        stream = self._client.stream(prompt, SamplingParams(**settings), timeout=300)
        async with contextlib.aclosing(stream) as chunks:
            async for chunk in chunks:
                found[chunk.index] += chunk.token_ids
                self.chunks += 1
                if not (chunks_wanted := chunks_wanted - 1):
                    break
        return found

    async def _over_http(self, number: int, chunks_wanted: int) -> list[str]:
        return await asyncio.to_thread(self._read_events, number, chunks_wanted)

    def _read_events(self, number: int, chunks_wanted: int) -> list[str]:
        prompt, settings = _REQUESTS[number]
        found = [""] * settings.get("n", 1)
        with contextlib.closing(self._mesh.connect()) as connection:
            body = json.dumps({"prompt": prompt, "stream": True, **settings})
            connection.request("POST", "/v1/completions", body)
            with connection.getresponse() as response:
                for line in response:
                    if line.startswith(b"data: [DONE]") or not chunks_wanted:
                        return found
                    if line.startswith(b"data: {"):
                        if "error" in (event := json.loads(line[6:])):
                            raise OSError(event["error"]["message"])
                        found[event["choices"][0]["index"]] += event["choices"][0]["text"]
                        chunks_wanted -= 1
                raise OSError(f"The response, with status {response.status}, ended early.")
