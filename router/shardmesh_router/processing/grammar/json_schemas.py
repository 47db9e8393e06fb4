"""Rewrites what Zod and pydantic put into a schema in the terms that llguidance enforces."""

from typing import Any

from shardmesh_router.processing.chat.schemas import referent
from shardmesh_router.validation import Json

_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_DATE = (
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_GROUPS = r"[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4})"
_UUID = "[0-9a-fA-F]{{8}}-[0-9a-fA-F]{{4}}-{}[0-9a-fA-F]{{3}}-{}[0-9a-fA-F]{{3}}-[0-9a-fA-F]{{12}}"
# The formats that are enforced. llguidance knows them in JSON, and these are for bare strings.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_GROUPS}{{7}}|({_GROUPS}{{0,3}})?::({_GROUPS}{{0,2}})?",
    "uuid": _UUID.format("[0-9a-fA-F]", "[0-9a-fA-F]"),
    "uri": r"[a-z][a-z0-9+.-]*:([a-zA-Z0-9._~:/?@!$&'()*+,;=#-]|%[0-9a-fA-F]{2})+",
}
# Zod's email pattern starts with look-aheads, which llguidance lacks. The format covers them.
_ZOD_EMAIL_START = r"^(?!\.)(?!.*\.\.)"
_ONE = "items", "additionalProperties", "additionalItems", "contains", "not", "propertyNames"
_LISTS = "anyOf", "oneOf", "allOf", "prefixItems", "items"
_MAPS = "properties", "patternProperties", "$defs", "definitions"


def enforceable(schema: Json) -> Json:
    rewritten = _rewritten(schema, schema)
    return rewritten if isinstance(rewritten, dict) else schema


def _rewritten(given: Any, root: Json) -> Any:
    if not isinstance(given, dict):
        return given
    if given.get("not") == {}:  # Zod's `undefined`
        return False
    schema = dict(given)
    for keyword, value in given.items():
        if keyword in _LISTS and isinstance(value, list):
            schema[keyword] = [_rewritten(one, root) for one in value]
        elif keyword in _MAPS and isinstance(value, dict):
            schema[keyword] = {key: _rewritten(one, root) for key, one in value.items()}
        elif keyword in _ONE:
            schema[keyword] = _rewritten(value, root)
    _rewrite_format(schema)
    if isinstance(names := schema.get("propertyNames"), dict):
        _rewrite_names(schema, referent(names.get("$ref"), root) or names)
    return schema


def _rewrite_format(schema: Json) -> None:
    name, pattern = schema.get("format"), schema.get("pattern")
    if name == "email" and isinstance(pattern, str):
        schema["pattern"] = pattern.replace(_ZOD_EMAIL_START, "^")
    if isinstance(name, str) and name not in FORMATS:  # it only annotates, as `int32` does
        del schema["format"]
        if name[:-1] == "uuid" and name[-1].isdigit():
            schema.setdefault("pattern", f"^{_UUID.format(name[-1], '[89ab]')}$")


def _rewrite_names(schema: Json, names: Any) -> None:
    if not isinstance(names, dict):
        return
    asked = names.keys() - {"type", "title", "description"}
    keys = names.get("enum")
    if asked == {"enum"} and isinstance(keys, list) and "properties" not in schema:
        schema["properties"] = dict.fromkeys(map(str, keys), schema.get("additionalProperties", {}))
        schema["additionalProperties"] = False
    elif asked:
        return
    del schema["propertyNames"]
