"""The HTTP routes."""

import asyncio
import codecs

import fastapi
import pydantic_core
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from shardmesh_common import metrics
from shardmesh_router.access import Access
from shardmesh_router.engine import Engine
from shardmesh_router.errors import Invalid, RequestError
from shardmesh_router.monitoring import OPEN_PATHS, add_monitoring
from shardmesh_router.openai_api import bodies
from shardmesh_router.openai_api.replies import ChatReply, CompletionReply, Reply, error_object
from shardmesh_router.openai_api.responses import AnswerResponse, error_response
from shardmesh_router.openai_api.schema import ERROR_RESPONSES, add_bodies, taking
from shardmesh_router.record import recording_refusal
from shardmesh_router.request import Caller
from shardmesh_router.validation import Json, validate

_BODY_SECONDS = 60


def create_app(engine: Engine, access: Access, *, relays_metrics: bool = False) -> fastapi.FastAPI:
    app = fastapi.FastAPI(
        title="Shardmesh",
        version=metrics.version(),
        description="Answers have the shapes of OpenAI's API.",
        redoc_url=None,
        responses=ERROR_RESPONSES,
        # Its own spans would make a second trace of each request, and one of each health check.
        telemetry={"exclude": lambda _: True},
    )
    _add_generation(app, engine, access)
    _add_tokenizer(app, engine, access)
    _add_facts(app, engine)
    add_monitoring(app, engine, relays_metrics=relays_metrics)
    add_bodies(app)

    @app.exception_handler(RequestError)
    async def refuse(_: fastapi.Request, error: RequestError) -> fastapi.Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(_: fastapi.Request, error: HTTPException) -> fastapi.Response:
        content = error_object(error.detail, Invalid.kind)
        return JSONResponse(content, error.status_code, error.headers)

    if access.api_keys:
        app.add_middleware(_requiring_key, access)
    if access.allowed_origins:  # outermost, since a browser asks without the key
        app.add_middleware(
            CORSMiddleware, access.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def _add_generation(app: fastapi.FastAPI, engine: Engine, access: Access) -> None:
    def answer(
        caller: Caller, body: bodies.CompletionBody | bodies.ChatBody, kind: type[Reply]
    ) -> fastapi.Response:
        reply = kind(engine.cells.model(body.model).card.name, body)
        pieces = engine.stream(body.request(), reply.id, caller)
        return AnswerResponse(pieces, reply, stream=body.stream)

    @app.post("/v1/completions", openapi_extra=taking(bodies.CompletionBody, streams=True))
    async def completions(http: fastapi.Request) -> fastapi.Response:
        """Continue one prompt or several."""
        with recording_refusal(False, http.headers):
            data, caller = await _receive(http, access, engine.most_request_bytes)
            body = validate(bodies.CompletionBody, data)
            return answer(caller, body, CompletionReply)

    @app.post("/v1/chat/completions", openapi_extra=taking(bodies.ChatBody, streams=True))
    async def chat_completions(http: fastapi.Request) -> fastapi.Response:
        """Answer a conversation."""
        with recording_refusal(True, http.headers):
            data, caller = await _receive(http, access, engine.most_request_bytes)
            body = validate(bodies.ChatBody, data)
            source = engine.cells.model(body.model).template.source
            if body.reasoning_effort and "reasoning_effort" not in source:
                raise Invalid("This model's chat template has no use for it.", "reasoning_effort")
            return answer(caller, body, ChatReply)


def _add_tokenizer(app: fastapi.FastAPI, engine: Engine, access: Access) -> None:
    @app.post("/tokenize", openapi_extra=taking(bodies.TokenizeTextBody, bodies.TokenizeChatBody))
    async def tokenize(http: fastapi.Request) -> fastapi.Response:
        """The token ids that a text or a conversation becomes as a prompt."""
        data, caller = await _receive(http, access, engine.most_request_bytes)
        body: bodies.TokenizeChatBody | bodies.TokenizeTextBody
        if isinstance(data, dict) and data.get("messages") is not None:
            body = validate(bodies.TokenizeChatBody, data)
        else:
            body = validate(bodies.TokenizeTextBody, data)
        vocabulary = (model := engine.cells.model(body.model)).vocabulary
        prompt = body.prompt if isinstance(body, bodies.TokenizeTextBody) else body
        tokens = await engine.tokenize(model, prompt, body.add_special_tokens, caller)
        names = (
            await asyncio.to_thread(vocabulary.names, tokens) if body.return_token_strs else None
        )
        facts = {"count": len(tokens), "max_model_len": engine.cells.max_model_len(model)}
        return JSONResponse(facts | {"tokens": tokens, "token_strs": names})

    @app.post("/detokenize", openapi_extra=taking(bodies.DetokenizeBody))
    async def detokenize(http: fastapi.Request) -> Json:
        """The text of token ids."""
        data, caller = await _receive(http, access, engine.most_request_bytes)
        body = validate(bodies.DetokenizeBody, data)
        model = engine.cells.model(body.model)
        return {"prompt": await engine.detokenize(model, body.tokens, "tokens", caller)}


def _add_facts(app: fastapi.FastAPI, engine: Engine) -> None:
    @app.get("/v1/models")
    async def models() -> Json:
        names = [served.card.name for served in engine.cells.models()] or [""]
        return {"object": "list", "data": [await model(name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        served = engine.cells.model(name)
        return {
            "id": served.card.name,
            "object": "model",
            "created": served.loaded_at,
            "owned_by": "shardmesh",
            "max_model_len": engine.cells.max_model_len(served),
        }

    @app.get("/health")
    async def health() -> Json:
        """200 while a request would be served. It needs no API key."""
        engine.require_ready()
        return {"status": "ok"}

    @app.get("/version")
    async def version() -> Json:
        return {"version": app.version}


def _requiring_key(app: ASGIApp, access: Access) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        target = app
        try:
            if scope["path"] != "/health" and scope["path"] not in OPEN_PATHS:
                access.client_of(Headers(scope=scope))
        except RequestError as error:
            target = error_response(error)
        await target(scope, receive, send)

    return guard


async def _receive(http: fastapi.Request, access: Access, most: int) -> tuple[object, Caller]:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in http.stream():
                body += part
                if len(body) > most:
                    raise Invalid(f"It is over the limit of {most >> 20} MiB.", "body")
    except (TimeoutError, ClientDisconnect):
        raise Invalid(f"It did not arrive whole within {_BODY_SECONDS} s.", "body") from None
    try:
        data = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise Invalid(f"It is not valid JSON in UTF-8: {error}.", "body") from None
    return data, Caller(http.headers, access.client_of(http.headers), len(body))
