"""The OpenAPI description. Routes read their own bodies, so FastAPI cannot work it out."""

import functools
from typing import Any

import fastapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from shardmesh_router.adapter_changes import LoadAdapterBody, UnloadAdapterBody
from shardmesh_router.api.anthropic.bodies import CountTokensBody, MessagesBody
from shardmesh_router.api.openai import bodies
from shardmesh_router.api.openai.pooling import EmbeddingsBody, RerankBody, ScoreBody
from shardmesh_router.api.responses.bodies import ResponsesBody
from shardmesh_router.validation import Json

_REFERENCE = "#/components/schemas/{model}"
_CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
# Each with an example that any model of its kind answers.
_BODIES: dict[type[BaseModel], Json] = {
    bodies.CompletionBody: {"prompt": "The capital of France is", "max_tokens": 16},
    bodies.ChatBody: {"messages": _CHAT, "max_tokens": 64},
    ResponsesBody: {"input": "Why is the sky blue?", "max_output_tokens": 64},
    MessagesBody: {"messages": _CHAT, "max_tokens": 64},
    CountTokensBody: {"messages": _CHAT},
    EmbeddingsBody: {"input": ["The sky is blue.", "Grass is green."]},
    ScoreBody: {"text_1": "Why is the sky blue?", "text_2": ["Air scatters blue light."]},
    RerankBody: {"query": "Why is the sky blue?", "documents": ["Air scatters blue light."]},
    LoadAdapterBody: {"lora_name": "sql", "lora_path": "/adapters/sql"},
    UnloadAdapterBody: {"lora_name": "sql"},
    bodies.TokenizeTextBody: {"prompt": "The capital of France is"},
    bodies.TokenizeChatBody: {"messages": _CHAT},
    bodies.DetokenizeBody: {"tokens": [100, 101, 102]},
}
_ERRORS = {
    400: "Bad input. `param` names the field.",
    401: "The API key is missing or wrong.",
    404: "This server does not serve that model.",
    422: "The request keeps crashing ranks.",
    429: "The queue is full. `Retry-After` says when to try again.",
    503: "The mesh is not serving. `code` is that of its diagnosis, if it has one.",
}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Error


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorReply, "description": text} for status, text in _ERRORS.items()
}


ADAPTER_ERRORS: dict[int | str, dict[str, Any]] = {
    status: {
        "description": text,
        "content": {
            "application/json": {"schema": {"$ref": _REFERENCE.format(model="ErrorReply")}}
        },
    }
    for status, text in (_ERRORS | {403: "The scheduler has no --allowed-lora-sources."}).items()
}


class AnthropicError(BaseModel):
    type: str
    message: str


class AnthropicErrorReply(BaseModel):
    type: str
    error: AnthropicError


ANTHROPIC_ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": AnthropicErrorReply, "description": text.partition(" `")[0]}
    for status, text in _ERRORS.items()
}


def taking(*schemas: type[BaseModel], streams: bool = False) -> Json:
    """What to add to the description of a route with one of these bodies."""
    options = [{"$ref": _REFERENCE.format(model=schema.__name__)} for schema in schemas]
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    events: Json = {"responses": {"200": {"content": {"text/event-stream": {}}}}} if streams else {}
    content = {"application/json": {"schema": schema, "example": _BODIES[schemas[0]]}}
    return {"requestBody": {"required": True, "content": content}, **events}


def add_bodies(app: fastapi.FastAPI, *, needs_key: bool) -> None:
    describe = app.openapi

    @functools.cache
    def with_bodies() -> Json:
        _, found = models_json_schema(
            [(body, "validation") for body in _BODIES], ref_template=_REFERENCE
        )
        description = describe()
        description["components"]["schemas"] |= found["$defs"]
        if needs_key:
            scheme = {"type": "http", "scheme": "bearer"}
            description["components"]["securitySchemes"] = {"APIKey": scheme}
            description["security"] = [{"APIKey": []}]
            description["paths"]["/health"]["get"]["security"] = []
        return description

    app.openapi = with_bodies  # type: ignore[method-assign]
