"""The asyncio client."""

import functools
from collections.abc import AsyncGenerator, Iterable
from typing import TYPE_CHECKING, Any, Self, Unpack

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from shardmesh import _replies, _requests
from shardmesh._base_client import BaseClient, watch_health
from shardmesh._errors import translated_errors
from shardmesh._params import ChatOptions, Messages, Params, Prompt, Prompts
from shardmesh._types import Chunk, Completion, ModelInfo
from shardmesh_protos.v1.inference_pb2 import GetModelInfoRequest
from shardmesh_protos.v1.inference_pb2_grpc import InferenceStub

if TYPE_CHECKING:
    from shardmesh_protos.v1.inference_pb2_grpc import InferenceAsyncStub


class AsyncClient(BaseClient):
    """`Client` for asyncio. It belongs to the event loop that first uses it.

    Cancelling a task cancels its request.
    """

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        channel: grpc.aio.Channel = self._new_channel(grpc.aio)
        return channel

    @functools.cached_property
    def _stub(self) -> "InferenceAsyncStub":
        return InferenceStub(self._channel)

    async def generate(
        self,
        prompt: Prompt | Prompts,
        params: Params = None,
        *,
        timeout: float | None = None,
        **keywords: Any,
    ) -> Completion:
        """Continue a text, a list of token ids, or each of a list of those."""
        request = _requests.generate_request(prompt, params, keywords)
        return _replies.completion(await self._call(self._stub.Generate, request, timeout))

    async def chat(
        self,
        messages: Messages,
        params: Params = None,
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """Answer a conversation: a list of messages in OpenAI's shape."""
        request = _requests.generate_request(messages, params, options, chat=True)
        return _replies.completion(await self._call(self._stub.Generate, request, timeout))

    async def stream(
        self,
        prompt: Prompt | Prompts | Messages,
        params: Params = None,
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Chunk, None]:
        """Like `generate` or `chat`, piece by piece. Closing the generator cancels the request."""
        request = _requests.generate_request(prompt, params, options)
        with self._streaming(self._send(self._stub.GenerateStream, request, timeout)) as call:
            async for response in call:
                yield _replies.chunk(response)

    async def tokenize(
        self,
        prompt: str | Messages,
        *,
        add_special_tokens: bool | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """The token ids that a text or a conversation becomes as a prompt."""
        request = _requests.tokenize_request(prompt, add_special_tokens, options)
        return list((await self._call(self._stub.Tokenize, request, timeout)).token_ids)

    async def detokenize(self, token_ids: Iterable[int], *, timeout: float | None = None) -> str:
        """The text of token ids, special tokens included."""
        request = _requests.detokenize_request(token_ids)
        return str((await self._call(self._stub.Detokenize, request, timeout)).text)

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        request = GetModelInfoRequest()
        return _replies.model_info(await self._call(self._stub.GetModelInfo, request, timeout))

    async def wait_until_ready(self, *, timeout: float = 600) -> None:
        """Return once a request would be served. The router need not be up yet."""
        with self._streaming(watch_health(self._channel, timeout)) as watch:
            async for reply in watch:
                if reply.status == HealthCheckResponse.SERVING:
                    return

    async def close(self) -> None:
        """Cancel all calls in progress, and disconnect."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: Any, request: Any, timeout: float | None) -> Any:
        with translated_errors(self._address):
            return await self._send(method, request, timeout)
