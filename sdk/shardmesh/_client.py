"""The blocking client."""

import os
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Self, Unpack

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from shardmesh import _replies, _requests
from shardmesh._base_client import BaseClient, watch_health
from shardmesh._errors import translated_errors
from shardmesh._params import ChatOptions, Messages, Params, PoolingParams, Prompt, Prompts
from shardmesh._types import Chunk, Completion, Embeddings, ModelInfo, Scores
from shardmesh_protos.v1.inference_pb2 import GetModelInfoRequest, UnloadLoraAdapterRequest
from shardmesh_protos.v1.inference_pb2_grpc import InferenceStub


class Client(BaseClient):
    """A connection to a router's gRPC port. Threads may share it.

    Each `timeout` is in seconds, for the whole call. A router that dies or freezes ends a call
    without one too. Failures raise a ShardmeshError.

    `model` names a model or an adapter, here or for one call. It is needed only if several of the
    router's models could answer. `api_key` defaults to SHARDMESH_API_KEY. `tls` is True to trust
    the usual authorities, or a file of the certificates to trust. `tls_identity` is the files of a
    certificate and its key, for a router that wants one.

    A call that finds the mesh unavailable or overloaded is tried up to `max_retries` more times,
    unless a part of its answer has arrived.
    """

    def _open(self) -> None:
        self._channel: grpc.Channel = self._new_channel(grpc)
        self._stub = InferenceStub(self._channel)

    def generate(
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
        return _replies.completion(self._call(self._stub.Generate, request, timeout, model))

    def chat(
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
        return _replies.completion(self._call(self._stub.Generate, request, timeout, model))

    def stream(
        self,
        prompt: Prompt | Prompts | Messages,
        params: Params = None,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Chunk, None, None]:
        """Like `generate` or `chat`, piece by piece. Closing the generator cancels the request."""
        request = _requests.generate_request(prompt, params, options)
        with self._streaming(
            self._send(self._stub.GenerateStream, request, timeout, model)
        ) as call:
            yield from map(_replies.chunk, call)

    def embed(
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
        return _replies.embeddings(self._call(self._stub.Embed, request, timeout, model))

    def score(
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
        return _replies.scores(self._call(self._stub.Score, request, timeout, model))

    def load_lora_adapter(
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
        self._call(self._stub.LoadLoraAdapter, request, timeout, model)

    def unload_lora_adapter(self, lora_name: str, *, timeout: float | None = None) -> None:
        """Stop serving an adapter. Answers that have begun still finish."""
        request = UnloadLoraAdapterRequest(lora_name=lora_name)
        self._call(self._stub.UnloadLoraAdapter, request, timeout)

    def tokenize(
        self,
        prompt: str | Messages,
        *,
        add_special_tokens: bool | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """The token ids that a text or a conversation becomes as a prompt."""
        request = _requests.tokenize_request(prompt, add_special_tokens, options)
        return list(self._call(self._stub.Tokenize, request, timeout).token_ids)

    def detokenize(self, token_ids: Iterable[int], *, timeout: float | None = None) -> str:
        """The text of token ids, special tokens included."""
        request = _requests.detokenize_request(token_ids)
        return str(self._call(self._stub.Detokenize, request, timeout).text)

    def model_info(self, *, model: str = "", timeout: float | None = None) -> ModelInfo:
        request = GetModelInfoRequest(model=model)
        return _replies.model_info(self._call(self._stub.GetModelInfo, request, timeout))

    def wait_until_ready(self, *, timeout: float = 600) -> None:
        """Return once a request would be served. The router need not be up yet."""
        with self._streaming(watch_health(self._channel, timeout)) as watch:
            any(reply.status == HealthCheckResponse.SERVING for reply in watch)

    def close(self) -> None:
        """Cancel all calls in progress, and disconnect."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Any, request: Any, timeout: float | None, model: str = "") -> Any:
        with translated_errors(self._address):
            return self._send(method, request, timeout, model)
