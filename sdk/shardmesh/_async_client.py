"""The asyncio client."""

import functools
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from shardmesh import _replies, _requests
from shardmesh._base_client import BaseClient, watch_health
from shardmesh._errors import translated_errors
from shardmesh._params import ChatOptions, Messages, Params, PoolingParams, Prompt, Prompts
from shardmesh._types import Chunk, Completion, Embeddings, ModelInfo, Scores
from shardmesh_protos.v1.inference_pb2 import GetModelInfoRequest, UnloadLoraAdapterRequest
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
        model: str = "",
        timeout: float | None = None,
        **keywords: Any,
    ) -> Completion:
        """Continue a text, a list of token ids, or each of a list of those."""
        request = _requests.generate_request(prompt, params, keywords)
        return _replies.completion(await self._call(self._stub.Generate, request, timeout, model))

    async def chat(
        self,
        messages: Messages,
        params: Params = None,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """Answer a conversation: a list of messages in OpenAI's shape."""
        request = _requests.generate_request(messages, params, options, chat=True)
        return _replies.completion(await self._call(self._stub.Generate, request, timeout, model))

    async def stream(
        self,
        prompt: Prompt | Prompts | Messages,
        params: Params = None,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Chunk, None]:
        """Like `generate` or `chat`, piece by piece. Closing the generator cancels the request."""
        request = _requests.generate_request(prompt, params, options)
        with self._streaming(
            self._send(self._stub.GenerateStream, request, timeout, model)
        ) as call:
            async for response in call:
                yield _replies.chunk(response)

    async def embed(
        self,
        input: Prompt | Prompts,
        params: PoolingParams | None = None,
        *,
        model: str = "",
        timeout: float | None = None,
        **keywords: Any,
    ) -> Embeddings:
        """Embed a text, a list of token ids, or each of a list of those."""
        request = _requests.embed_request(input, params, keywords)
        return _replies.embeddings(await self._call(self._stub.Embed, request, timeout, model))

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        params: PoolingParams | None = None,
        *,
        model: str = "",
        timeout: float | None = None,
        **keywords: Any,
    ) -> Scores:
        """Score each document against one query, or against its own."""
        request = _requests.score_request(queries, documents, params, keywords)
        return _replies.scores(await self._call(self._stub.Score, request, timeout, model))

    async def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        *,
        load_inplace: bool = False,
        model: str = "",
        timeout: float | None = None,
    ) -> None:
        """Serve the adapter in a folder of the scheduler's host, or on the hub, as `lora_name`."""
        request = _requests.load_adapter_request(lora_name, lora_path, load_inplace)
        await self._call(self._stub.LoadLoraAdapter, request, timeout, model)

    async def unload_lora_adapter(self, lora_name: str, *, timeout: float | None = None) -> None:
        """Stop serving an adapter. Answers that have begun still finish."""
        request = UnloadLoraAdapterRequest(lora_name=lora_name)
        await self._call(self._stub.UnloadLoraAdapter, request, timeout)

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

    async def model_info(self, *, model: str = "", timeout: float | None = None) -> ModelInfo:
        request = GetModelInfoRequest(model=model)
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

    async def _call(self, method: Any, request: Any, timeout: float | None, model: str = "") -> Any:
        with translated_errors(self._address):
            return await self._send(method, request, timeout, model)
