"""The public gRPC service."""

import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import Any

from shardmesh_common.errors import FIELD_METADATA_KEY
from shardmesh_common.finish_reasons import FINISH_REASONS
from shardmesh_protos.v1 import inference_pb2 as pb
from shardmesh_protos.v1.inference_pb2_grpc import InferenceServicer
from shardmesh_router.answer import Logprob, Piece
from shardmesh_router.engine import Engine
from shardmesh_router.errors import Invalid, RequestError
from shardmesh_router.request import MAX_MESSAGES, Chat, Params, Request, validate


class InferenceService(InferenceServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with _reporting_errors(context):
            id, model = uuid.uuid4().hex, self._engine.model(request.model).card.name
            whole = await self._engine.complete(_request(request), id, _headers(context))
        return pb.GenerateResponse(
            id=id, model=model, choices=[_choice(whole)], usage=_usage(whole)
        )

    async def GenerateStream(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: Any
    ) -> None:
        async with _reporting_errors(context):
            id, model = uuid.uuid4().hex, self._engine.model(request.model).card.name
            stream = self._engine.stream(_request(request), id, _headers(context))
            async with contextlib.aclosing(stream):
                async for piece in stream:
                    await context.write(
                        pb.GenerateStreamResponse(
                            id=id, model=model, choice=_choice(piece), usage=_usage(piece)
                        )
                    )

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with _reporting_errors(context):
            model = self._engine.model(request.model)
            token_ids = await self._engine.tokenize(model, *_text_input(request))
        return pb.TokenizeResponse(token_ids=token_ids)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Any
    ) -> pb.GetModelInfoResponse:
        async with _reporting_errors(context):
            model = self._engine.model(request.model)
        return pb.GetModelInfoResponse(
            name=model.card.name,
            max_model_len=self._engine.max_model_len,
            vocab_size=model.card.vocab_size,
            eos_token_ids=model.eos_token_ids,
            has_chat_template=model.has_chat_template,
        )


@contextlib.asynccontextmanager
async def _reporting_errors(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        metadata = ((FIELD_METADATA_KEY, error.field),) if error.field else ()
        await context.abort(error.grpc_status, str(error), metadata)


def _headers(context: Any) -> dict[str, str]:
    return {key: value for key, value in context.invocation_metadata() if isinstance(value, str)}


def _text_input(request: pb.GenerateRequest | pb.TokenizeRequest) -> tuple[str | Chat, str]:
    if request.HasField("prompt"):
        return request.prompt, "prompt"
    if not request.HasField("chat"):
        raise Invalid("The request has no input. Give a prompt or a chat.", "prompt")
    turns = request.chat.messages[: MAX_MESSAGES + 1]
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    return validate(Chat, {"messages": messages}), "messages"


def _request(request: pb.GenerateRequest) -> Request:
    given = {field.name: value for field, value in request.params.ListFields()}
    params = validate(Params, given | {"stop": list(request.params.stop)})
    if request.HasField("token_ids"):
        return Request(request.model, list(request.token_ids.ids), params, "token_ids")
    prompt, field = _text_input(request)
    return Request(request.model, prompt, params, field)


def _choice(piece: Piece) -> pb.Choice:
    return pb.Choice(
        text=piece.text,
        token_ids=piece.token_ids,
        logprobs=[
            pb.TokenLogprobs(chosen=_logprob(entry.chosen), top=map(_logprob, entry.top))
            for entry in piece.logprobs
        ],
        finish_reason=FINISH_REASONS[piece.finish_reason],
    )


def _logprob(entry: Logprob) -> pb.Logprob:
    return pb.Logprob(token_id=entry.token_id, token=entry.token, logprob=entry.logprob)


def _usage(piece: Piece) -> pb.Usage | None:
    return pb.Usage(**piece.usage._asdict()) if piece.usage else None
