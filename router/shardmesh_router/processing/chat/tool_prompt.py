"""How tools are described: to a template, or in the router's own words."""

import json
from collections.abc import Sequence
from typing import Any

from shardmesh_router.processing.chat.formats import ToolCallFormat, json_text
from shardmesh_router.processing.chat.messages import Function
from shardmesh_router.validation import Json

_BLANK = "..."


def described(function: Function, *, completed: bool = False) -> Json:
    """`completed` fills in keywords that a schema may lack, but some templates count on."""
    parameters = function.parameters or {"type": "object", "properties": {}}
    if completed:
        parameters = {"properties": {}, "required": []} | _completed(parameters)
    about = {"name": function.name, "description": function.description, "parameters": parameters}
    return {"type": "function", "function": about}


def _completed(schema: Any) -> Json:
    full: Json = {"description": ""} | (schema if isinstance(schema, dict) else {})
    if isinstance(types := full.get("type"), list):
        full["type"] = next((one for one in types if one != "null"), "string")
    if isinstance(properties := full.get("properties"), dict):
        full["properties"] = {key: _completed(one) for key, one in properties.items()}
    for kind, keyword in (("object", "additionalProperties"), ("array", "items")):
        if full.get("type") == kind:
            full[keyword] = _completed(full.get(keyword))
    if not isinstance(full.get("default", ""), str):
        full["default"] = json.dumps(full["default"])
    return full


def tool_prompt(functions: Sequence[Function], syntax: ToolCallFormat) -> str:
    """For a template that would drop the tools without a word."""
    listed = [json_text(described(one)["function"]) for one in functions]
    # With real names, since a small model copies placeholders.
    names = (functions[0].parameters or {}).get("properties")
    blanks = dict.fromkeys(names if isinstance(names, dict) else (), _BLANK)
    example = syntax.write([(functions[0].name, blanks)]).replace(f'"{_BLANK}"', _BLANK)
    lines = ["You have these functions:", *listed, "To call one, reply like this:", example]
    # Without this, a small model answers each result with the same call.
    return "\n".join([*lines, "When you have its result, answer the user in plain words."])
