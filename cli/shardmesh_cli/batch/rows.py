"""From a file's records to HTTP requests."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardmesh import SamplingParams
from shardmesh._params import ChatOptions
from shardmesh_cli.batch.records import Record

_log = logging.getLogger(__name__)
ID_PREFIX = "batch_req_"
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_EMBEDDINGS, _RERANK, _SCORE = "/v1/embeddings", "/v1/rerank", "/v1/score"
_POOLING_PATHS = (_EMBEDDINGS, _RERANK, _SCORE, "/rerank", "/v2/rerank", "/score")
_POOLING_OPTIONS = {"model", "truncate_prompt_tokens", "use_activation", "priority", "cache_salt"}
# By the field that marks a plain row as one for the route: the route, and its other fields.
_POOLING_ROWS = {
    "input": (_EMBEDDINGS, {"dimensions", "encoding_format", "prompt_name"}),
    "query": (_RERANK, {"documents", "top_n"}),
    "text_1": (_SCORE, {"text_2"}),
    "queries": (_SCORE, {"documents"}),
}
_PASSED_ON = {
    *(field.name for field in dataclasses.fields(SamplingParams)),
    *ChatOptions.__optional_keys__,
    *("model", "prompt", "messages", "max_completion_tokens", "top_logprobs", "response_format"),
}
_TEXT_FIELDS = {
    *("model", "prompt", "stop", "cache_salt", "chat_template", "reasoning_effort"),
    *("input", "encoding_format", "prompt_name", "query", "queries", "text_1", "text_2"),
}
_MAX_NOTICES = 20

Json = dict[str, Any]


class Defaults(NamedTuple):
    chat: bool
    system: str | None
    params: Json


class Row(NamedTuple):
    # A digest of the row's index and content, by which a later run knows its result. Results that
    # users have stored hold it, so it must never change.
    id: str
    custom_id: str
    line: int
    path: str = ""
    body: Json | None = None
    fault: str = ""
    kept: Json | None = None  # its earlier result, which stands


def rows_of(
    records: Iterable[Record], defaults: Defaults, model: str = "", *, embeds: bool = False
) -> Iterator[Row]:
    """`model` is for rows that name none. It is no part of their ids."""
    noticed: set[str] = set()
    named = {"model": model} if model else {}
    for index, record in enumerate(records, 1):
        fields = {name: value for name, value in record.fields.items() if value is not None}
        if embeds and "prompt" in fields:
            fields["input"] = fields.pop("prompt")
        given = fields.get("custom_id", fields.get("id", index))
        custom_id = given.strip() if isinstance(given, str) else json.dumps(given)
        content = json.dumps([index, fields, list(defaults)], sort_keys=True)
        id = ID_PREFIX + hashlib.sha256(content.encode()).hexdigest()[:24]
        try:
            if record.fault:
                raise ValueError(record.fault)
            if "body" in fields and "prompt" not in fields:
                path, body = _openai_request(fields)
            elif marker := _pooling_marker(fields):
                path, others = _POOLING_ROWS[marker]
                body = _passed_on(fields, {marker, *others, *_POOLING_OPTIONS}, noticed)
            else:
                body = _passed_on(fields, _PASSED_ON, noticed)
                path, body = _plain_request(body, fields.get("system", defaults.system), defaults)
            params = {} if path in _POOLING_PATHS else defaults.params
            yield Row(id, custom_id, record.line, path, named | params | body)
        except ValueError as error:
            yield Row(id, custom_id, record.line, fault=str(error))


def _openai_request(fields: Json) -> tuple[str, Json]:
    if not isinstance(body := fields["body"], dict):
        raise ValueError("Its body must be a JSON object.")
    marker = _pooling_marker(body)
    usual = _POOLING_ROWS[marker][0] if marker else _CHAT if "messages" in body else _COMPLETIONS
    path, is_post = fields.get("url", usual), str(fields.get("method", "post")).lower() == "post"
    if path not in (_CHAT, _COMPLETIONS, *_POOLING_PATHS) or not is_post:
        paths = f"{_CHAT} or {_COMPLETIONS}, or to {_EMBEDDINGS}, {_RERANK} or {_SCORE}"
        raise ValueError(f"It must be a POST to {paths}.")
    return path, {key: one for key, one in body.items() if key not in ("stream", "stream_options")}


def _pooling_marker(fields: Json) -> str | None:
    if "prompt" in fields or "messages" in fields:
        return None
    return next((name for name in _POOLING_ROWS if name in fields), None)


def _passed_on(fields: Json, known: set[str], noticed: set[str]) -> Json:
    for name in sorted(fields.keys() - known - {"custom_id", "id", "system"} - noticed):
        if len(noticed) < _MAX_NOTICES:
            noticed.add(name)
            _log.warning("%r is not a field of a request, and is ignored.", name[:100])
    body = {name: value for name, value in fields.items() if name in known}
    return body | {name: _typed(name, body[name]) for name in body.keys() - _TEXT_FIELDS}


def _plain_request(body: Json, system: object, defaults: Defaults) -> tuple[str, Json]:
    if ("prompt" in body) == ("messages" in body):
        raise ValueError("It must have either a prompt or messages.")
    if "prompt" in body and (defaults.chat or system):
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    if system and isinstance(turns := body["messages"], list):
        has_one = any(isinstance(turn, dict) and turn.get("role") == "system" for turn in turns)
        body["messages"] = turns if has_one else [{"role": "system", "content": system}, *turns]
    return _CHAT if "messages" in body else _COMPLETIONS, body


def _typed(name: str, value: object) -> object:
    """A number as a spreadsheet or a data frame writes it, or else JSON."""
    if not isinstance(value, str | float):
        return value
    plain = str(value).strip()
    # Only a fraction may have a comma: in a count, 1,000 and 1.000 could each mean two things.
    is_fraction = name in ("temperature", "top_p", "min_p") or name.endswith("_penalty")
    try:
        if is_fraction:
            return float(plain.replace(",", "."))
        if plain.lstrip("+-").removesuffix(".0").isdecimal():
            return int(plain.removesuffix(".0"))
        return json.loads(plain.lower() if plain.isalpha() else plain)
    except (ValueError, RecursionError):
        return plain  # the router knows what the field takes, and says so
