"""The HTTP routes."""

import asyncio
import codecs

import fastapi
import pydantic_core
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from shardmesh_router.engine import Engine
from shardmesh_router.errors import Invalid, RequestError
from shardmesh_router.openai_api.bodies import ChatBody, CompletionBody
from shardmesh_router.openai_api.replies import (
    ChatReply,
    CompletionReply,
    Json,
    Reply,
    error_object,
)
from shardmesh_router.openai_api.responses import AnswerResponse, error_response
from shardmesh_router.request import MAX_REQUEST_BYTES, validate

_BODY_SECONDS = 60


def create_app(engine: Engine) -> fastapi.FastAPI:
    # FastAPI's own spans would make a second trace of each request, and one of each health check.
    app = fastapi.FastAPI(openapi_url=None, telemetry={"exclude": lambda _: True})

    async def answer(
        http: fastapi.Request, schema: type[CompletionBody | ChatBody], reply_type: type[Reply]
    ) -> fastapi.Response:
        body = validate(schema, await _read_json(http))
        name = engine.model(body.model).card.name
        reply = reply_type(name, include_usage=body.stream_options.include_usage)
        pieces = engine.stream(body.request(), reply.id, http.headers)
        return AnswerResponse(pieces, reply, stream=body.stream)

    def describe_model(name: str = "") -> Json:
        model = engine.model(name)
        return {
            "id": model.card.name,
            "object": "model",
            "created": model.loaded_at,
            "owned_by": "shardmesh",
            "max_model_len": engine.max_model_len,
        }

    @app.post("/v1/completions")
    async def completions(http: fastapi.Request) -> fastapi.Response:
        return await answer(http, CompletionBody, CompletionReply)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: fastapi.Request) -> fastapi.Response:
        return await answer(http, ChatBody, ChatReply)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [describe_model()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return describe_model(name)

    @app.get("/health")
    async def health() -> Json:
        engine.link.require_ready()
        return {"status": "ok"}

    @app.exception_handler(RequestError)
    async def refuse(_: fastapi.Request, error: RequestError) -> fastapi.Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(_: fastapi.Request, error: HTTPException) -> fastapi.Response:
        content = error_object(error.detail, Invalid.kind)
        return JSONResponse(content, error.status_code, error.headers)

    return app


async def _read_json(http: fastapi.Request) -> object:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in http.stream():
                body += part
                if len(body) > MAX_REQUEST_BYTES:
                    raise Invalid(f"It is over the limit of {MAX_REQUEST_BYTES >> 20} MiB.", "body")
    except (TimeoutError, ClientDisconnect):
        raise Invalid(f"It did not arrive whole within {_BODY_SECONDS} s.", "body") from None
    try:
        return pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise Invalid(f"It is not valid JSON in UTF-8: {error}.", "body") from None
