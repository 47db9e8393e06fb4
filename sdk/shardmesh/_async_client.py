"""The asyncio client."""

import functools
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any, Self

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from shardmesh import _wire
from shardmesh._errors import translated_errors
from shardmesh._types import Chunk, Completion, Messages, ModelInfo, Prompt, SamplingParams
from shardmesh_common.channels import CHANNEL_OPTIONS
from shardmesh_protos.v1.inference_pb2 import GetModelInfoRequest
from shardmesh_protos.v1.inference_pb2_grpc import InferenceStub

if TYPE_CHECKING:
    from shardmesh_protos.v1.inference_pb2_grpc import InferenceAsyncStub


class AsyncClient:
    """`Client` for asyncio. It belongs to the event loop that first uses it.

    Cancelling a task cancels its request.
    """

    def __init__(self, address: str = _wire.DEFAULT_ADDRESS) -> None:
        self._address = address

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS)

    @functools.cached_property
    def _stub(self) -> "InferenceAsyncStub":
        return InferenceStub(self._channel)

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, *, timeout: float | None = None
    ) -> Completion:
        """Continue a text or a list of token ids."""
        request = _wire.generate_request(prompt, params)
        with translated_errors(self._address):
            return _wire.completion(await self._stub.Generate(request, timeout=timeout))

    async def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
    ) -> Completion:
        """Answer a conversation: a list of {"role": ..., "content": ...}."""
        request = _wire.generate_request(messages, params, chat=True)
        with translated_errors(self._address):
            return _wire.completion(await self._stub.Generate(request, timeout=timeout))

    async def stream(
        self,
        prompt: Prompt | Messages,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
    ) -> AsyncGenerator[Chunk, None]:
        """Like `generate` or `chat`, piece by piece. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(_wire.generate_request(prompt, params), timeout=timeout)
        try:
            with translated_errors(self._address):
                async for response in call:
                    yield _wire.chunk(response)
        finally:
            call.cancel()

    async def tokenize(self, prompt: str | Messages, *, timeout: float | None = None) -> list[int]:
        """The token ids that a text or a conversation becomes as a prompt."""
        request = _wire.tokenize_request(prompt)
        with translated_errors(self._address):
            return list((await self._stub.Tokenize(request, timeout=timeout)).token_ids)

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        with translated_errors(self._address):
            response = await self._stub.GetModelInfo(GetModelInfoRequest(), timeout=timeout)
        return _wire.model_info(response)

    async def wait_until_ready(self, *, timeout: float = 600) -> None:
        """Return once a request would be served. The router need not be up yet."""
        stub_type: Any = HealthStub  # its published types lack Watch and asyncio channels
        watch = stub_type(self._channel).Watch(
            HealthCheckRequest(service=_wire.SERVICE), timeout=timeout, wait_for_ready=True
        )
        try:
            with translated_errors(self._address):
                async for reply in watch:
                    if reply.status == HealthCheckResponse.SERVING:
                        return
        finally:
            watch.cancel()

    async def close(self) -> None:
        """Cancel all calls in progress, and disconnect."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
