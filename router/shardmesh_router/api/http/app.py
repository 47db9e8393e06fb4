"""The HTTP routes."""

import asyncio
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import fastapi
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from shardmesh_common.telemetry import metrics
from shardmesh_router.adapter_changes import (
    LoadAdapterBody,
    UnloadAdapterBody,
    load_adapter,
    unload_adapter,
)
from shardmesh_router.api.access import Access
from shardmesh_router.api.anthropic.bodies import CountTokensBody, MessagesBody
from shardmesh_router.api.anthropic.replies import MessageReply
from shardmesh_router.api.http import middleware
from shardmesh_router.api.http.receiving import Receiver
from shardmesh_router.api.http.reply import Reply
from shardmesh_router.api.http.schema import (
    ADAPTER_ERRORS,
    ANTHROPIC_ERRORS,
    ERROR_RESPONSES,
    add_bodies,
    taking,
)
from shardmesh_router.api.http.sending import AnswerResponse, PooledResponse, error_response
from shardmesh_router.api.openai import bodies
from shardmesh_router.api.openai.pooling import EmbeddingsBody, PoolingBody, RerankBody, ScoreBody
from shardmesh_router.api.openai.replies import ChatReply, CompletionReply
from shardmesh_router.api.responses.bodies import ResponsesBody
from shardmesh_router.api.responses.replies import ResponseReply
from shardmesh_router.engine import Engine
from shardmesh_router.errors import Invalid, RequestError
from shardmesh_router.pooling import PoolingRequest
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.request import REQUEST_ID_HEADER, Request
from shardmesh_router.telemetry.monitoring import add_monitoring
from shardmesh_router.telemetry.record import POOLING_OPERATIONS, recording_refusal
from shardmesh_router.validation import Json, validate

Body = TypeVar("Body", bodies.CompletionBody, bodies.ChatBody, ResponsesBody, MessagesBody)


def create_app(
    engine: Engine, access: Access, root_path: str, *, relays_metrics: bool
) -> fastapi.FastAPI:
    app = FastAPIOffline(
        title="Shardmesh",
        version=metrics.version(),
        description="Answers have the shapes of OpenAI's API, or of Anthropic's.",
        redoc_url=None,
        static_url=middleware.DOCS_FILES,
        responses=ERROR_RESPONSES,
        # Its own spans would make a second trace of each request, and one of each health check.
        telemetry={"exclude": lambda _: True},
    )
    app.head("/docs", include_in_schema=False)(lambda: None)  # FastAPIOffline adds only GET
    receiver = Receiver(engine, access)
    _add_generation(app, engine, receiver)
    _add_pooling(app, engine, receiver)
    _add_adapters(app, engine, receiver)
    _add_tokenizer(app, engine, receiver)
    _add_facts(app, engine)
    add_monitoring(app, engine, relays_metrics=relays_metrics)
    add_bodies(app, needs_key=bool(access.api_keys))

    @app.exception_handler(RequestError)
    async def refuse(http: fastapi.Request, error: RequestError) -> fastapi.Response:
        return error_response(error, middleware.api_of(http.scope))

    @app.exception_handler(HTTPException)
    async def refuse_route(http: fastapi.Request, error: HTTPException) -> fastapi.Response:
        refusal = Invalid(error.detail)
        if error.status_code == 404:
            refusal = Invalid(f"There is no such route. These exist: {_routes(app)}.")
        refusal.http_status = error.status_code
        content = middleware.api_of(http.scope).error(refusal)
        return JSONResponse(content, error.status_code, error.headers)

    if access.api_keys:
        app.add_middleware(middleware.requiring_key, access)
    if access.allowed_origins:  # outside that, since a browser asks without the key
        app.add_middleware(
            CORSMiddleware,
            access.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_HEADER],
        )
    if root_path:
        app.add_middleware(middleware.under_root_path, root_path)
    app.add_middleware(middleware.echoing_request_id)
    return app


def _routes(app: fastapi.FastAPI) -> str:
    paths = app.openapi()["paths"]
    return ", ".join(f"{method.upper()} {path}" for path in paths for method in paths[path])


def _add_generation(app: fastapi.FastAPI, engine: Engine, receiver: Receiver) -> None:
    async def answer(
        http: fastapi.Request, schema: type[Body], reply_to: Callable[[str, Body], Reply]
    ) -> fastapi.Response:
        def read(data: Any) -> tuple[Body, Request]:
            return (body := validate(schema, data)), body.request()

        operation = "text_completion" if schema is bodies.CompletionBody else "chat"
        with recording_refusal(operation, http.headers):
            (body, request), caller = await receiver.receive(http, read)
            reply = reply_to(engine.catalog.find(body.model, "generate").name, body)
            start = partial(engine.stream, request, reply.id, caller)
            return AnswerResponse(start, reply, stream=body.stream)

    @app.post("/v1/completions", openapi_extra=taking(bodies.CompletionBody, streams=True))
    async def completions(http: fastapi.Request) -> fastapi.Response:
        """Continue one prompt or several."""
        return await answer(http, bodies.CompletionBody, CompletionReply)

    @app.post("/v1/chat/completions", openapi_extra=taking(bodies.ChatBody, streams=True))
    async def chat_completions(http: fastapi.Request) -> fastapi.Response:
        """Answer a conversation."""
        return await answer(http, bodies.ChatBody, ChatReply)

    @app.post("/v1/responses", openapi_extra=taking(ResponsesBody, streams=True))
    async def responses(http: fastapi.Request) -> fastapi.Response:
        """Answer a conversation, as OpenAI's Responses API does. Nothing is stored."""
        return await answer(http, ResponsesBody, ResponseReply)

    anthropic = partial(app.post, responses=ANTHROPIC_ERRORS)

    @anthropic("/v1/messages", openapi_extra=taking(MessagesBody, streams=True))
    async def messages(http: fastapi.Request) -> fastapi.Response:
        """Answer a conversation, as Anthropic's Messages API does."""
        return await answer(http, MessagesBody, MessageReply)

    @anthropic("/v1/messages/count_tokens", openapi_extra=taking(CountTokensBody))
    async def count_tokens(http: fastapi.Request) -> Json:
        """The size of the prompt that a conversation becomes."""

        def read(data: Any) -> tuple[str, Chat]:
            return (body := validate(CountTokensBody, data)).model, body.chat()

        (name, chat), caller = await receiver.receive(http, read)
        model = engine.catalog.find(name, "generate").model
        tokens = await engine.tokenize(model, chat, None, caller)
        return {"input_tokens": len(tokens)}


def _add_pooling(app: fastapi.FastAPI, engine: Engine, receiver: Receiver) -> None:
    async def answer(http: fastapi.Request, schema: type[PoolingBody]) -> fastapi.Response:
        def read(data: Any) -> tuple[PoolingBody, PoolingRequest]:
            return (body := validate(schema, data)), body.request()

        operation = POOLING_OPERATIONS["embed" if schema is EmbeddingsBody else "score"]
        with recording_refusal(operation, http.headers):
            (body, request), caller = await receiver.receive(http, read)
        id = f"{schema.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        return PooledResponse(partial(engine.pool, request, id, caller), partial(body.reply, id))

    @app.post("/v1/embeddings", openapi_extra=taking(EmbeddingsBody))
    async def embeddings(http: fastapi.Request) -> fastapi.Response:
        """Embed one text or several."""
        return await answer(http, EmbeddingsBody)

    @app.post("/score", openapi_extra=taking(ScoreBody))
    @app.post("/v1/score", openapi_extra=taking(ScoreBody))
    async def score(http: fastapi.Request) -> fastapi.Response:
        """Score pairs of texts."""
        return await answer(http, ScoreBody)

    @app.post("/rerank", openapi_extra=taking(RerankBody))
    @app.post("/v2/rerank", openapi_extra=taking(RerankBody))
    @app.post("/v1/rerank", openapi_extra=taking(RerankBody))
    async def rerank(http: fastapi.Request) -> fastapi.Response:
        """Order documents by their relevance to a query."""
        return await answer(http, RerankBody)


def _add_adapters(app: fastapi.FastAPI, engine: Engine, receiver: Receiver) -> None:
    route = partial(app.post, responses=ADAPTER_ERRORS, response_class=PlainTextResponse)

    @route("/v1/load_lora_adapter", openapi_extra=taking(LoadAdapterBody))
    async def load_lora_adapter(http: fastapi.Request) -> str:
        """Serve an adapter. The scheduler needs --allowed-lora-sources."""
        body, caller = await receiver.receive(http, partial(validate, LoadAdapterBody))
        with engine.admission.admitting(1, caller):
            await load_adapter(engine.cells, body)
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    @route("/v1/unload_lora_adapter", openapi_extra=taking(UnloadAdapterBody))
    async def unload_lora_adapter(http: fastapi.Request) -> str:
        """Stop serving an adapter. Answers that have begun still finish."""
        body, caller = await receiver.receive(http, partial(validate, UnloadAdapterBody))
        with engine.admission.admitting(1, caller):
            await unload_adapter(engine.cells, body)
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."


def _tokenize_body(data: Any) -> bodies.TokenizeChatBody | bodies.TokenizeTextBody:
    if isinstance(data, dict) and data.get("messages") is not None:
        return validate(bodies.TokenizeChatBody, data)
    return validate(bodies.TokenizeTextBody, data)


def _add_tokenizer(app: fastapi.FastAPI, engine: Engine, receiver: Receiver) -> None:
    @app.post("/tokenize", openapi_extra=taking(bodies.TokenizeTextBody, bodies.TokenizeChatBody))
    async def tokenize(http: fastapi.Request) -> fastapi.Response:
        """The token ids that a text or a conversation becomes as a prompt."""
        body, caller = await receiver.receive(http, _tokenize_body)
        vocabulary = (model := engine.catalog.model(body.model)).vocabulary
        prompt = body.prompt if isinstance(body, bodies.TokenizeTextBody) else body
        tokens = await engine.tokenize(model, prompt, body.add_special_tokens, caller)
        names = (
            await asyncio.to_thread(vocabulary.names, tokens) if body.return_token_strs else None
        )
        facts = {"count": len(tokens), "max_model_len": engine.catalog.max_model_len(model)}
        return JSONResponse(facts | {"tokens": tokens, "token_strs": names})

    @app.post("/detokenize", openapi_extra=taking(bodies.DetokenizeBody))
    async def detokenize(http: fastapi.Request) -> Json:
        """The text of token ids."""
        body, caller = await receiver.receive(http, partial(validate, bodies.DetokenizeBody))
        model = engine.catalog.model(body.model)
        return {"prompt": await engine.detokenize(model, body.tokens, "tokens", caller)}


def _add_facts(app: fastapi.FastAPI, engine: Engine) -> None:
    @app.get("/v1/models")
    async def models() -> Json:
        cards = [served.card for served in engine.catalog.models()]
        names = [name for card in cards for name in (card.name, *card.aliases)] or [""]
        names += [name for card in cards for name in engine.catalog.adapters.of(card.name)]
        return {"object": "list", "data": [await model(name) for name in dict.fromkeys(names)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        served = engine.catalog.find(name)
        base = served.model.card.name
        return {
            "id": name or served.name,
            "object": "model",
            "created": served.model.loaded_at,
            "owned_by": "shardmesh",
            "parent": base if served.name != base else None,
            "task": served.model.task,
            "max_model_len": engine.catalog.max_model_len(served.model),
            "system_fingerprints": engine.catalog.fingerprints(base, served.adapter),
        }

    @app.get("/health")
    async def health() -> Json:
        """200 while a request would be served. It needs no API key."""
        engine.require_ready()
        return {"status": "ok"}

    @app.get("/version")
    async def version() -> Json:
        return {"version": app.version}
