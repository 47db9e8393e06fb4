"""The public gRPC service."""

import asyncio
import contextlib
import functools
import operator
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

import grpc

from shardmesh_common.errors import DIAGNOSIS_METADATA_KEY, FIELD_METADATA_KEY, RETRY_METADATA_KEY
from shardmesh_protos.v1 import inference_pb2 as pb
from shardmesh_router.adapter_changes import (
    LoadAdapterBody,
    UnloadAdapterBody,
    load_adapter,
    unload_adapter,
)
from shardmesh_router.api.access import Access
from shardmesh_router.api.grpc import pooling
from shardmesh_router.api.grpc.messages import (
    ids_of,
    parsed,
    request_of,
    set_fields,
    stream_response,
    text_input,
    whole_response,
)
from shardmesh_router.api.grpc.receiving import Receiver
from shardmesh_router.api.read_timeout import READER_SECONDS, timed_writes
from shardmesh_router.api.whole_answers import collect
from shardmesh_router.engine import Engine
from shardmesh_router.errors import RequestError, Unavailable
from shardmesh_router.pieces import Piece, rendered
from shardmesh_router.pooling import Pooled, PoolingRequest
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.processing.text_work import in_thread_if_large
from shardmesh_router.request import REQUEST_ID_HEADER, Caller, Request, client_request_id
from shardmesh_router.telemetry.record import POOLING_OPERATIONS, recording_refusal
from shardmesh_router.validation import validate

T = TypeVar("T")
SERVICE = "shardmesh.v1.Inference"
# gRPC fails a call whose metadata is over 8 kB, and the client would then see no reason at all.
_MAX_DIAGNOSIS_BYTES = 3000


class InferenceService:
    """Each call reads its request as a stream of one message, which is the same on the wire.

    Otherwise gRPC would wait for it without end, whoever sent it, and parse it in the event loop.
    """

    def __init__(self, engine: Engine, access: Access) -> None:
        self._engine = engine
        self._access = access
        self._receiver = Receiver()

    def add_to(self, server: grpc.aio.Server) -> None:
        whole = grpc.stream_unary_rpc_method_handler
        streamed = grpc.stream_stream_rpc_method_handler
        serialize = operator.methodcaller("SerializeToString")
        calls: dict[str, Any] = {
            "Generate": whole(self._generate, None, serialize),
            "GenerateStream": streamed(self._generate_stream, None, serialize),
            "Tokenize": whole(self._tokenize, None, serialize),
            "Detokenize": whole(self._detokenize, None, serialize),
            "GetModelInfo": whole(self._get_model_info, None, serialize),
            "Embed": whole(self._embed, None, serialize),
            "Score": whole(self._score, None, serialize),
            "LoadLoraAdapter": whole(self._load_adapter, None, serialize),
            "UnloadLoraAdapter": whole(self._unload_adapter, None, serialize),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, calls)])

    async def _generate(self, _: object, context: Any) -> pb.GenerateResponse:
        async with self._answering(context) as (data, caller):
            id, model, stream = await self._begin(data, caller)
            async with contextlib.aclosing(stream):
                answers, usage = await collect(stream)
        return await rendered(answers, lambda: whole_response(id, model, answers, usage))

    async def _generate_stream(self, _: object, context: Any) -> None:
        async with self._answering(context) as (data, caller):
            id, model, stream = await self._begin(data, caller)
            try:
                async with contextlib.aclosing(stream), timed_writes() as writes:
                    async for piece in stream:
                        render = functools.partial(stream_response, id, model, piece)
                        response = await rendered([piece], render)
                        await writes.wait_for(context.write(response))
            except TimeoutError:
                raise Unavailable(f"The client read nothing for {READER_SECONDS} s.") from None

    async def _tokenize(self, _: object, context: Any) -> pb.TokenizeResponse:
        def read() -> tuple[str, str | Chat, bool | None]:
            request = parsed(pb.TokenizeRequest, data)
            special = request.add_special_tokens if request.HasField("add_special_tokens") else None
            return request.model, text_input(request), special

        async with self._answering(context) as (data, caller):
            name, prompt, special = await in_thread_if_large(caller, read)
            model = self._engine.catalog.model(name)
            token_ids = await self._engine.tokenize(model, prompt, special, caller)
        return pb.TokenizeResponse(token_ids=token_ids)

    async def _detokenize(self, _: object, context: Any) -> pb.DetokenizeResponse:
        def read() -> tuple[str, Sequence[int]]:
            request = parsed(pb.DetokenizeRequest, data)
            return request.model, ids_of(request.token_ids, "token_ids")

        async with self._answering(context) as (data, caller):
            name, token_ids = await in_thread_if_large(caller, read)
            model = self._engine.catalog.model(name)
            text = await self._engine.detokenize(model, token_ids, "token_ids", caller)
        return pb.DetokenizeResponse(text=text)

    async def _get_model_info(self, _: object, context: Any) -> pb.GetModelInfoResponse:
        async with self._answering(context) as (data, _):
            served = self._engine.catalog.find(parsed(pb.GetModelInfoRequest, data).model)
        model, base = served.model, served.model.card.name
        return pb.GetModelInfoResponse(
            name=served.name,
            task=model.task,
            adapters=[name for name in self._engine.catalog.adapters.of(base) if name != base],
            max_model_len=self._engine.catalog.max_model_len(model),
            vocab_size=model.card.vocab_size,
            eos_token_ids=model.eos_token_ids,
            has_chat_template=bool(model.template.source),
        )

    async def _embed(self, _: object, context: Any) -> pb.EmbedResponse:
        return await self._pool(context, "embed", pooling.embed_request, pooling.embed_response)

    async def _score(self, _: object, context: Any) -> pb.ScoreResponse:
        return await self._pool(context, "score", pooling.score_request, pooling.score_response)

    async def _pool(
        self,
        context: Any,
        operation: str,
        read: Callable[[bytes], PoolingRequest],
        write: Callable[[str, Pooled], T],
    ) -> T:
        async with self._answering(context) as (data, caller):
            with recording_refusal(POOLING_OPERATIONS[operation], caller.headers):
                request = await in_thread_if_large(caller, lambda: read(data))
            result = await self._engine.pool(request, id := uuid.uuid4().hex, caller)
        return await asyncio.to_thread(write, id, result)

    async def _load_adapter(self, _: object, context: Any) -> pb.LoadLoraAdapterResponse:
        async with self._answering(context) as (data, caller):
            asked = validate(LoadAdapterBody, set_fields(parsed(pb.LoadLoraAdapterRequest, data)))
            with self._engine.admission.admitting(1, caller):
                await load_adapter(self._engine.cells, asked)
        return pb.LoadLoraAdapterResponse()

    async def _unload_adapter(self, _: object, context: Any) -> pb.UnloadLoraAdapterResponse:
        async with self._answering(context) as (data, caller):
            given = set_fields(parsed(pb.UnloadLoraAdapterRequest, data))
            with self._engine.admission.admitting(1, caller):
                await unload_adapter(self._engine.cells, validate(UnloadAdapterBody, given))
        return pb.UnloadLoraAdapterResponse()

    async def _begin(
        self, data: bytes, caller: Caller
    ) -> tuple[str, str, AsyncGenerator[Piece, None]]:
        """The answer's id, the model's name, and the pieces."""

        def read() -> Request:
            given = parsed(pb.GenerateRequest, data)
            with recording_refusal(_operation(given.HasField("chat")), caller.headers):
                return request_of(given)

        request = await in_thread_if_large(caller, read)
        with recording_refusal(_operation(isinstance(request.prompts[0], Chat)), caller.headers):
            id, model = uuid.uuid4().hex, self._engine.catalog.find(request.model, "generate").name
        return id, model, self._engine.stream(request, id, caller)

    @contextlib.asynccontextmanager
    async def _answering(self, context: Any) -> AsyncIterator[tuple[bytes, Caller]]:
        """Check the caller's key, read its request, and report errors to it."""
        headers = {k: value for k, value in context.invocation_metadata() if isinstance(value, str)}
        metadata: list[tuple[str, str | bytes]] = []
        if given_id := client_request_id(headers):
            metadata.append((REQUEST_ID_HEADER, given_id))
            context.set_trailing_metadata(tuple(metadata))
        try:
            client = self._access.client_of(headers)
            data = await self._receiver.receive(context, client)
            if (size := len(data)) > (most := self._engine.max_request_bytes):
                words = f"Received message larger than max ({size} vs. {most})"  # as gRPC would say
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, words)
            yield data, Caller(headers, client, size)
        except RequestError as error:
            if error.field:
                metadata.append((FIELD_METADATA_KEY, error.field))
            if error.retry_seconds:
                metadata.append((RETRY_METADATA_KEY, str(1000 * error.retry_seconds)))
            if error.diagnosis and error.diagnosis.ByteSize() <= _MAX_DIAGNOSIS_BYTES:
                metadata.append((DIAGNOSIS_METADATA_KEY, error.diagnosis.SerializeToString()))
            await context.abort(error.grpc_status, str(error), tuple(metadata))


def _operation(is_chat: bool) -> str:
    return "chat" if is_chat else "text_completion"
