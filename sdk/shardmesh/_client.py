"""The blocking client."""

from collections.abc import Generator
from typing import Any, Self

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from shardmesh import _wire
from shardmesh._errors import translated_errors
from shardmesh._types import Chunk, Completion, Messages, ModelInfo, Prompt, SamplingParams
from shardmesh_common.channels import CHANNEL_OPTIONS
from shardmesh_protos.v1.inference_pb2 import GetModelInfoRequest
from shardmesh_protos.v1.inference_pb2_grpc import InferenceStub


class Client:
    """A connection to a router's gRPC port. Threads may share it.

    Each `timeout` is in seconds, for the whole call. A router that dies or freezes ends a call
    without one too. Failures raise a ShardmeshError.
    """

    def __init__(self, address: str = _wire.DEFAULT_ADDRESS) -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, *, timeout: float | None = None
    ) -> Completion:
        """Continue a text or a list of token ids."""
        request = _wire.generate_request(prompt, params)
        with translated_errors(self._address):
            return _wire.completion(self._stub.Generate(request, timeout=timeout))

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
    ) -> Completion:
        """Answer a conversation: a list of {"role": ..., "content": ...}."""
        request = _wire.generate_request(messages, params, chat=True)
        with translated_errors(self._address):
            return _wire.completion(self._stub.Generate(request, timeout=timeout))

    def stream(
        self,
        prompt: Prompt | Messages,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
    ) -> Generator[Chunk, None, None]:
        """Like `generate` or `chat`, piece by piece. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(_wire.generate_request(prompt, params), timeout=timeout)
        try:
            with translated_errors(self._address):
                yield from map(_wire.chunk, call)
        finally:
            call.cancel()

    def tokenize(self, prompt: str | Messages, *, timeout: float | None = None) -> list[int]:
        """The token ids that a text or a conversation becomes as a prompt."""
        request = _wire.tokenize_request(prompt)
        with translated_errors(self._address):
            return list(self._stub.Tokenize(request, timeout=timeout).token_ids)

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        with translated_errors(self._address):
            return _wire.model_info(self._stub.GetModelInfo(GetModelInfoRequest(), timeout=timeout))

    def wait_until_ready(self, *, timeout: float = 600) -> None:
        """Return once a request would be served. The router need not be up yet."""
        health: Any = HealthStub(self._channel)  # its published types lack Watch
        watch = health.Watch(
            HealthCheckRequest(service=_wire.SERVICE), timeout=timeout, wait_for_ready=True
        )
        try:
            with translated_errors(self._address):
                any(reply.status == HealthCheckResponse.SERVING for reply in watch)
        finally:
            watch.cancel()

    def close(self) -> None:
        """Cancel all calls in progress, and disconnect."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
