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
_PASSED_ON = {
    *(field.name for field in dataclasses.fields(SamplingParams)),
    *ChatOptions.__optional_keys__,
    *("model", "prompt", "messages", "max_completion_tokens", "top_logprobs", "response_format"),
}
_TEXT_FIELDS = {"model", "prompt", "stop", "cache_salt", "chat_template", "reasoning_effort"}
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


def rows_of(records: Iterable[Record], defaults: Defaults, model: str = "") -> Iterator[Row]:
    """`model` is for rows that name none. It is no part of their ids."""
    noticed: set[str] = set()
    named = {"model": model} if model else {}
    for index, record in enumerate(records, 1):
        fields = {name: value for name, value in record.fields.items() if value is not None}
        given = fields.get("custom_id", fields.get("id", index))
        custom_id = given.strip() if isinstance(given, str) else json.dumps(given)
        content = json.dumps([index, fields, list(defaults)], sort_keys=True)
        id = ID_PREFIX + hashlib.sha256(content.encode()).hexdigest()[:24]
        try:
            if record.fault:
                raise ValueError(record.fault)
            if "body" in fields and "prompt" not in fields:
                path, body = _openai_request(fields)
            else:
                _notice_unused(fields, noticed)
                path, body = _plain_request(fields, defaults)
            yield Row(id, custom_id, record.line, path, named | defaults.params | body)
        except ValueError as error:
            yield Row(id, custom_id, record.line, fault=str(error))


def _openai_request(fields: Json) -> tuple[str, Json]:
    if not isinstance(body := fields["body"], dict):
        raise ValueError("Its body must be a JSON object.")
    path = fields.get("url", _CHAT if "messages" in body else _COMPLETIONS)
    if path not in (_CHAT, _COMPLETIONS) or str(fields.get("method", "post")).lower() != "post":
        raise ValueError(f"It must be a POST to {_CHAT} or {_COMPLETIONS}.")
    return path, {key: one for key, one in body.items() if key not in ("stream", "stream_options")}


def _plain_request(fields: Json, defaults: Defaults) -> tuple[str, Json]:
    body = {name: value for name, value in fields.items() if name in _PASSED_ON}
    body |= {name: _typed(name, body[name]) for name in body.keys() - _TEXT_FIELDS}
    if ("prompt" in body) == ("messages" in body):
        raise ValueError("It must have either a prompt or messages.")
    system = fields.get("system", defaults.system)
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


def _notice_unused(fields: Json, noticed: set[str]) -> None:
    for name in sorted(fields.keys() - _PASSED_ON - {"custom_id", "id", "system"} - noticed):
        if len(noticed) < _MAX_NOTICES:
            noticed.add(name)
            _log.warning("%r is not a field of a request, and is ignored.", name[:100])
