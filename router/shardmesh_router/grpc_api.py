"""The public gRPC service."""

import contextlib
import functools
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import grpc

from shardmesh_common.errors import DIAGNOSIS_METADATA_KEY, FIELD_METADATA_KEY, RETRY_METADATA_KEY
from shardmesh_protos.v1 import inference_pb2 as pb
from shardmesh_protos.v1.inference_pb2_grpc import InferenceServicer
from shardmesh_router.access import Access
from shardmesh_router.engine import Engine
from shardmesh_router.errors import RequestError, Unavailable
from shardmesh_router.grpc_messages import choice_of, request_of, text_input, usage_of
from shardmesh_router.pieces import Piece, collect, rendered
from shardmesh_router.reader_patience import READER_SECONDS, patient_writes
from shardmesh_router.record import recording_refusal
from shardmesh_router.request import Caller

# gRPC fails a call whose metadata is over 8 kB, and the client would then see no reason at all.
_MOST_DIAGNOSIS_BYTES = 3000


class InferenceService(InferenceServicer):
    def __init__(self, engine: Engine, access: Access) -> None:
        self._engine = engine
        self._access = access

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with self._answering(request, context) as caller:
            id, model, stream = self._begin(request, caller)
            async with contextlib.aclosing(stream):
                answers, usage = await collect(stream)
        choices = await rendered(answers, lambda: list(map(choice_of, answers)))
        return pb.GenerateResponse(id=id, model=model, choices=choices, usage=usage_of(usage))

    async def GenerateStream(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: Any
    ) -> None:
        async with self._answering(request, context) as caller:
            id, model, stream = self._begin(request, caller)
            try:
                async with contextlib.aclosing(stream), patient_writes() as writes:
                    async for piece in stream:
                        choice = await rendered([piece], functools.partial(choice_of, piece))
                        response = pb.GenerateStreamResponse(
                            id=id, model=model, choice=choice, usage=usage_of(piece.usage)
                        )
                        await writes.wait_for(context.write(response))
            except TimeoutError:
                raise Unavailable(f"It was not read for {READER_SECONDS} s.") from None

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with self._answering(request, context) as caller:
            special = request.add_special_tokens if request.HasField("add_special_tokens") else None
            model = self._engine.cells.model(request.model)
            token_ids = await self._engine.tokenize(model, text_input(request), special, caller)
        return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Any
    ) -> pb.DetokenizeResponse:
        async with self._answering(request, context) as caller:
            model, token_ids = self._engine.cells.model(request.model), list(request.token_ids)
            text = await self._engine.detokenize(model, token_ids, "token_ids", caller)
        return pb.DetokenizeResponse(text=text)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Any
    ) -> pb.GetModelInfoResponse:
        async with self._answering(request, context):
            model = self._engine.cells.model(request.model)
        return pb.GetModelInfoResponse(
            name=model.card.name,
            max_model_len=self._engine.cells.max_model_len(model),
            vocab_size=model.card.vocab_size,
            eos_token_ids=model.eos_token_ids,
            has_chat_template=bool(model.template.source),
        )

    def _begin(
        self, request: pb.GenerateRequest, caller: Caller
    ) -> tuple[str, str, AsyncGenerator[Piece, None]]:
        """The answer's id, the model's name, and the pieces."""
        with recording_refusal(request.HasField("chat"), caller.headers):
            id, model = uuid.uuid4().hex, self._engine.cells.model(request.model).card.name
            return id, model, self._engine.stream(request_of(request), id, caller)

    @contextlib.asynccontextmanager
    async def _answering(self, request: Any, context: Any) -> AsyncIterator[Caller]:
        """Check the caller's key, and report errors to it."""
        headers = {k: value for k, value in context.invocation_metadata() if isinstance(value, str)}
        if (size := request.ByteSize()) > (most := self._engine.most_request_bytes):
            words = f"Received message larger than max ({size} vs. {most})"  # as gRPC would say
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, words)
        try:
            yield Caller(headers, self._access.client_of(headers), size)
        except RequestError as error:
            metadata: list[tuple[str, str | bytes]] = []
            if error.field:
                metadata.append((FIELD_METADATA_KEY, error.field))
            if error.retry_seconds:
                metadata.append((RETRY_METADATA_KEY, str(1000 * error.retry_seconds)))
            if error.diagnosis and error.diagnosis.ByteSize() <= _MOST_DIAGNOSIS_BYTES:
                metadata.append((DIAGNOSIS_METADATA_KEY, error.diagnosis.SerializeToString()))
            await context.abort(error.grpc_status, str(error), tuple(metadata))
