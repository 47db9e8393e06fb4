"""Reads the JSON schema of a tool's arguments, for formats that have no types of their own."""

from typing import Any
from urllib.parse import unquote

from shardmesh_router.validation import Json

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}
_BRANCHES = "anyOf", "oneOf", "allOf"


def type_of(value: object) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def listed_values(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def referent(reference: object, root: Json) -> Any:
    """What a `$ref` points to, or None."""
    if not isinstance(reference, str) or not f"{reference}/".startswith("#/"):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(step) if isinstance(found, dict) else None
    return found


def argument_types(root: Json | None, key: str) -> set[str]:
    """Empty if the schema does not say. An integer counts as a number."""
    root, schemas, types = root or {}, list[Any](), set[str]()
    for one in _with_branches([root], root):
        properties = one.get("properties")
        is_listed = isinstance(properties, dict) and key in properties
        schemas.append(one["properties"][key] if is_listed else one.get("additionalProperties"))
    for one in _with_branches(schemas, root):
        if (values := listed_values(one)) is not None:
            types.update(map(type_of, values))
        elif named := one.get("type"):
            types.update(map(str, named if isinstance(named, list) else [named]))
    return {"number" if name == "integer" else name for name in types}


def _with_branches(schemas: list[Any], root: Json) -> list[Json]:
    found: dict[int, Json] = {}
    while schemas:
        if isinstance(one := schemas.pop(), dict) and id(one) not in found:
            found[id(one)] = one
            schemas.append(referent(one.get("$ref"), root))
            for keyword in _BRANCHES:
                schemas += one[keyword] if isinstance(one.get(keyword), list) else []
    return list(found.values())
