"""The grammar of a call's arguments, for formats that do not write them as a JSON object."""

import json
import re
from collections.abc import Callable
from typing import Any

from shardmesh_router.errors import Invalid
from shardmesh_router.processing.chat.formats import Literals, Tags
from shardmesh_router.processing.chat.schemas import listed_values, referent
from shardmesh_router.processing.grammar.json_schemas import FORMATS
from shardmesh_router.processing.grammar.lark import (
    ANY_TEXT,
    Rules,
    check_size,
    json_value,
    literal,
    regex,
)
from shardmesh_router.validation import Json

_ANY_TYPE = ["string", "number", "boolean", "null", "array", "object"]
_WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\[nrt\\'"])*'/"""
_ANY_KEY = "/[a-zA-Z0-9_]+/"
_BRANCHES = {"anyOf", "oneOf", "allOf", "$ref"}
_SIMPLE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
}
_KEYWORDS = {
    *(keyword for keywords in _SIMPLE.values() for keyword in keywords),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"),
    *("dependentSchemas", "dependencies", "unevaluatedProperties", "prefixItems", "contains"),
    *("uniqueItems", "additionalItems", "unevaluatedItems", "not", "if", "enum", "const"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", *_BRANCHES),
}
_MAX_DEPTH = 64
_MAX_SCHEMAS = 2**13
_REFERENCE = re.compile(r'"\$ref": ("(?:[^"\\]|\\.)*")')
_OF_A_ROOT = {"$defs", "definitions", "$id", "$schema"}


class ArgumentGrammar:
    """It allows only values that fit the schema, though not every one that does."""

    def __init__(self, rules: Rules, schema: Json) -> None:
        self._rules = rules
        self._root = schema
        self._named: dict[int, str] = {}  # by the id of a schema, which may refer to itself
        self._kept: list[Any] = []  # so that no id is used twice
        self._depth = 0
        self._seen = 0

    def of(self, syntax: Tags | Literals) -> str:
        options = []
        for schema in self._alternatives(self._root):
            if odd := schema.keys() & _KEYWORDS - _SIMPLE["object"]:
                raise _unsupported(min(odd))
            if isinstance(syntax, Tags):
                options.append(self._pairs(schema, "", lambda *pair: self._tagged(syntax, *pair)))
            else:
                options.append(self._object(syntax, schema))
        return self._either(options)

    def _alternatives(self, schema: Any, depth: int = 0) -> list[Json]:
        """Schemas of one type each, without references or branches unless they must be merged."""
        self._seen += 1
        if depth > _MAX_DEPTH or self._seen > _MAX_SCHEMAS:
            raise Invalid("Its schema is too large or refers to itself. Simplify it.", "tools")
        if not isinstance(schema, dict):
            return [] if schema is False else self._alternatives({}, depth)
        if branches := schema.keys() & _BRANCHES:
            keyword, rest = min(branches), {k: v for k, v in schema.items() if k != min(branches)}
            parts = (
                [referent(schema[keyword], self._root)] if keyword == "$ref" else schema[keyword]
            )
            if not isinstance(parts, list) or None in parts:
                raise _unsupported(keyword)
            parts = [part if isinstance(part, dict) else {} for part in parts if part is not False]
            overlaps = any(part.keys() & rest.keys() & _KEYWORDS for part in parts)
            if overlaps or (keyword == "allOf" and len(parts) > 1):
                return [schema]
            return [one for part in parts for one in self._alternatives(rest | part, depth + 1)]
        if "const" in schema or "enum" in schema:
            return [schema]
        types = schema.get("type", _ANY_TYPE)
        return [schema | {"type": one} for one in (types if isinstance(types, list) else [types])]

    def _pairs(self, schema: Json, comma: str, pair: Callable[[str | None, Any], str]) -> str:
        """The properties in their order. `pair` takes a key, or None for any, and a schema."""
        required, others = schema.get("required", []), schema.get("additionalProperties", {})
        properties = schema.get("properties", {})
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise _unsupported("properties")
        required = dict.fromkeys(map(str, required))
        properties = properties | {key: others for key in required if key not in properties}
        comma = literal(comma) if comma else ""
        if not properties and others is not False:
            one = self._rules.add(pair(None, others))
            return f"({one} ({comma} {one})*)?"
        first = rest = ""  # what may follow, before any pair and after one
        for key in reversed(properties):
            if properties[key] is False and key not in required:
                continue
            one = self._rules.add(pair(key, properties[key]))
            if key in required:
                first, rest = f"{one} {rest}", f"{comma} {one} {rest}"
            else:
                first = self._rules.add(f"{one} {rest} | {first or literal('')}")
                rest = f"({comma} {one})? {rest}"
            rest = self._rules.add(rest)
        return first or literal("")

    def _tagged(self, tags: Tags, name: str | None, schema: Any) -> str:
        rules, options, key = self._rules, [], _ANY_KEY if name is None else literal(name)
        for one in self._alternatives(schema):
            for is_string, value in self._bare_values(one):
                before_key, after_key, closer = tags.around(is_string=is_string)
                if is_string:
                    rest = rules.text_through(closer if value else closer.lstrip(), value)
                else:  # Qwen's templates print `True`, so its models do
                    words = (
                        []
                        if tags.json_pair or listed_values(one)
                        else _WORDS.get(str(one.get("type")))
                    )
                    value = " | ".join([value, *(literal(repr(word)) for word in words or ())])
                    rest = f"({value}) {rules.exactly(closer)}"
                options.append(
                    f"{rules.exactly(before_key)} {key} {rules.exactly(after_key)} {rest}"
                )
        return self._either(options)

    def _bare_values(self, schema: Json) -> list[tuple[bool, str]]:
        """Whether each is a string, and its grammar, which is empty for any string."""
        if (values := listed_values(schema)) is None:
            is_string = schema.get("type") == "string"
            return [(is_string, _string(schema) if is_string else self._json(schema))]
        strings = [literal(one) for one in values if isinstance(one, str)]
        others = [one for one in values if not isinstance(one, str)]
        return [(True, " | ".join(strings))] * bool(strings) + [
            (False, self._json({"enum": others}))
        ] * bool(others)

    def _object(self, syntax: Literals, schema: Json) -> str:
        if syntax.quote and isinstance(properties := schema.get("properties"), dict):
            schema = schema | {"properties": dict(sorted(properties.items()))}  # as Gemma learnt

        def pair(key: str | None, value: Any) -> str:
            name = _ANY_KEY if syntax.key("a") == "a" else f'/"{_ANY_KEY[1:-1]}"/'
            name = name if key is None else self._rules.exactly(syntax.key(key))
            return f"{name} {literal(syntax.assign)} {self._literal(syntax, value)}"

        opening, closing = map(literal, syntax.brackets)
        return f"{opening} ({self._pairs(schema, syntax.comma, pair)}) {closing}"

    def _literal(self, syntax: Literals, schema: Any) -> str:
        target = referent(schema["$ref"], self._root) if _is_reference(schema) else None
        schema = target or schema or (schema if schema is False else True)
        if id(schema) not in self._named:
            if self._depth > _MAX_DEPTH:
                raise Invalid("Its schema is nested too deeply. Simplify it.", "tools")
            name = self._named[id(schema)] = self._rules.name()
            self._kept.append(schema)
            self._depth += 1
            options = [self._one_literal(syntax, one) for one in self._alternatives(schema)]
            self._depth -= 1
            self._rules.lines.append(f"{name}: {self._either(options)}")
        return self._named[id(schema)]

    def _one_literal(self, syntax: Literals, schema: Json) -> str:
        rules, kind = self._rules, str(schema.get("type"))
        values = listed_values(schema) or _WORDS.get(kind)
        if values:
            return self._either([rules.exactly(syntax.value(one)) for one in values])
        is_simple = kind in _SIMPLE and schema.keys() & _KEYWORDS <= _SIMPLE[kind]
        if kind == "string" and not syntax.quote and not schema.keys() & _KEYWORDS:
            return f"{self._json(schema)} | {_SINGLE_QUOTED}"
        if not is_simple or (kind == "string" and not syntax.quote):  # the parser reads JSON too
            return self._json(schema)
        if kind == "string":
            text = rules.text_through(syntax.quote, _string(schema))
            return f"{rules.exactly(syntax.quote)} {text}"
        if kind == "object":
            return self._object(syntax.nested, schema)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if isinstance(items := schema.get("items"), list) or not _are_counts(least, most or 0):
            return self._json(schema)
        item = self._literal(syntax, items)
        more = f"({literal(syntax.comma)} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        inside = "" if most == 0 else f"({item} {'' if most == 1 else more}){'?' * (not least)}"
        return f'"[" {inside} "]"'

    def _json(self, schema: Json) -> str:
        """A part of a schema, with all that it refers to."""
        numbers: dict[str, int] = {}
        parts: list[Any] = [schema]

        def renamed(found: re.Match[str]) -> str:
            if found[1] not in numbers:
                if (target := referent(json.loads(found[1]), self._root)) is None:
                    raise _unsupported("$ref")
                numbers[found[1]] = len(parts)
                parts.append(target)
            return f'"$ref": "#/$defs/{numbers[found[1]]}"'

        texts, size = [], 0
        for part in parts:  # which grows meanwhile
            if isinstance(part, dict):
                part = {key: one for key, one in part.items() if key not in _OF_A_ROOT}
            texts.append(_REFERENCE.sub(renamed, json.dumps(part)))
            check_size(size := size + len(texts[-1]))
        whole, *others = map(json.loads, texts)
        definitions = {"$defs": dict(enumerate(others, 1))} if others else {}
        return self._rules.add(json_value(whole | definitions))

    def _either(self, options: list[str]) -> str:
        if not options:
            raise Invalid("No value fits a part of its schema.", "tools")
        return self._rules.add(" | ".join(options))


def _is_reference(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.keys() & _KEYWORDS == {"$ref"}


def _are_counts(*values: object) -> bool:
    return all(type(value) is int and value >= 0 for value in values)


def _string(schema: Json) -> str:
    """A terminal for a string without quotes or escapes. Empty if any will do."""
    if odd := schema.keys() & {"not", "if", *_BRANCHES}:
        raise _unsupported(min(odd))
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if not _are_counts(least, most or 0):
        raise _unsupported("minLength or maxLength")
    conditions = [f"/(?s:.{{{least},{most}}})/"] if least or most != "" else []
    if (name := str(schema.get("format"))) in FORMATS:
        conditions.append(regex(FORMATS[name]))
    if pattern := str(schema.get("pattern", "")):  # it may match anywhere, unless it is anchored
        is_end_anchored = pattern.endswith("$") and not pattern.endswith("\\$")
        inner = pattern.removeprefix("^")[: -1 if is_end_anchored else None]
        before, after = ANY_TEXT * (pattern[0] != "^"), ANY_TEXT * (not is_end_anchored)
        conditions.append(f"({before} {regex(f'(?:{inner})')} {after})")
    return " & ".join(conditions)


def _unsupported(keyword: str) -> Invalid:
    return Invalid(f"Its `{keyword}` cannot be enforced in this model's format of calls.", "tools")
