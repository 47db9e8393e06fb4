"""A Shardmesh router, through the SDK."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from shardmesh import AsyncClient, ModelInfo, SamplingParams, ShardmeshError
from shardmesh_cli.bench.endpoint import (
    FIRST_CONTACT_SECONDS,
    Counts,
    Endpoint,
    EndpointFlags,
    RequestFailed,
)
from shardmesh_cli.bench.traffic import Request


class _Router:
    def __init__(self, client: AsyncClient, info: ModelInfo, flags: EndpointFlags) -> None:
        self._client, self._flags = client, flags
        self.name, self.model = flags.grpc_address(), info.name
        self.vocab_size = None if flags.text_prompts else flags.vocab_size or info.vocab_size

    async def stream(self, request: Request) -> AsyncGenerator[Counts | None, None]:
        params = SamplingParams(
            max_tokens=request.output_len,
            temperature=self._flags.temperature,
            ignore_eos=self._flags.ignore_eos,
        )
        try:
            async with contextlib.aclosing(self._client.stream(request.prompt, params)) as chunks:
                async for chunk in chunks:
                    if chunk.token_ids:
                        yield None
                    if used := chunk.usage:
                        yield Counts(used.prompt_tokens, used.completion_tokens, used.cached_tokens)
        except ShardmeshError as error:
            raise RequestFailed(str(error)) from None


@contextlib.asynccontextmanager
async def connected(flags: EndpointFlags) -> AsyncIterator[Endpoint]:
    async with AsyncClient(
        flags.grpc_address(),
        model=flags.model_name,
        api_key=flags.api_key,
        tls=flags.ssl_ca_certs or flags.tls,
        max_retries=0,  # a refusal is a result
    ) as client:
        yield _Router(client, await client.model_info(timeout=FIRST_CONTACT_SECONDS), flags)
