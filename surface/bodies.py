"""The keys of HTTP requests and replies, as a running router takes and writes them."""

import json
import sys
from collections import defaultdict

from surface import Names, keys
from surface.loopback import OVERLOADING_PRIORITY, ask

_TEXT = {"prompt": "1 1", "max_tokens": 2}
_CHAT = {"messages": [{"role": "user", "content": "1 1"}]}
_ALL = {"prompt_logprobs": 1, "return_token_ids": True}
_TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_GENERATIONS = [
    ("/v1/completions", _TEXT | _ALL | {"logprobs": 1}),
    ("/v1/completions", _TEXT | {"stop": "1"}),
    ("/v1/chat/completions", _CHAT | _ALL | _TOOLS | {"logprobs": True, "top_logprobs": 1}),
    ("/v1/chat/completions", _CHAT | {"max_tokens": 2}),
    ("/v1/chat/completions", _CHAT | {"stop": "1"}),
]
_THINKING = {"thinking": {"type": "adaptive"}, "max_tokens": 9}
_ADAPTED = [
    ("/v1/responses", {"input": "1 1", "tools": [{"type": "function", "name": "f"}]}),
    ("/v1/messages", _CHAT | _THINKING | {"tools": [{"name": "f", "input_schema": {}}]}),
]
_CALLS = [
    *_GENERATIONS,
    *((path, body | _STREAM) for path, body in _GENERATIONS),
    *((path, body | more) for path, body in _ADAPTED for more in ({}, {"stream": True})),
    ("/v1/messages/count_tokens", _CHAT),
    ("/tokenize", {"prompt": "1", "return_token_strs": True}),
    ("/detokenize", {"tokens": [1]}),
    *((path, None) for path in ("/v1/models", "/v1/models/model", "/health", "/version")),
]
_MISTAKES = [{"n": 0}, {"model": "other"}, {"priority": OVERLOADING_PRIORITY}]
# Clients branch on the values of these.
_WITH_VALUES = {"code", "finish_reason", "object", "role", "status", "type"}
# The OpenAPI description leaves out what is accepted and has no effect.
_TOLERATED = {
    **dict.fromkeys(["user", "service_tier", "safety_identifier", "prompt_cache_key"], "1"),
    "prompt_cache_retention": "24h",
    "include_obfuscation": False,
    "cache_control": {},
    "metadata": {},
    "store": False,
    "best_of": 1,
    "length_penalty": 1,
    "suffix": "",
    "modalities": ["text"],
    "use_beam_search": False,
    "annotations": [],
    "tool_calls": [],
    "parallel_tool_calls": False,
    "tool_choice": "none",
    "tools": [],
}


def requests(url: str) -> Names:
    description = json.loads(ask(f"{url}/openapi.json")[1])
    names = defaultdict(set)
    for path, methods in description.get("paths", {}).items():
        if body := methods.get("post", {}).get("requestBody"):
            schema = body["content"]["application/json"]["schema"]
            names[f"{path} request"].update(keys.of_schema(schema, description))
    for path, body in (("/v1/completions", _TEXT), ("/v1/chat/completions", _CHAT)):
        tried = {key: ask(url + path, body | {key: value})[0] for key, value in _TOLERATED.items()}
        names[f"{path} request"].update(key for key, status in tried.items() if status == 200)
    return names


def replies(url: str) -> Names:
    names = defaultdict(set)
    for path, body in _CALLS:
        status, text = ask(url + path, body)
        if status != 200:
            print(f"{path} answered {status}: {text}", file=sys.stderr)
        elif body and body.get("stream"):
            for event in (line[6:] for line in text.splitlines() if line.startswith("data: ")):
                found = [event] if event == "[DONE]" else _keys(event)
                names[f"{path} stream"].update(found)
        else:
            names[f"{path} reply"].update(_keys(text))
    for mistake in _MISTAKES:
        status, text = ask(f"{url}/v1/completions", _TEXT | mistake)
        names[f"error {status}"].update(_keys(text))
    return names


def _keys(text: str) -> set[str]:
    return {*keys.of_value(json.loads(text), _WITH_VALUES)}
