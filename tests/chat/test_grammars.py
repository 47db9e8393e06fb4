"""Whatever a call's grammar allows is read back as a call that fits its schema."""

import datetime
import enum
import json
import pathlib
import random
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from shardmesh_common.grammars import load_tokenizer, start_matcher
from shardmesh_protos.v1.dispatch_pb2 import RequestUpdate
from shardmesh_protos.v1.inference_pb2 import FINISH_REASON_STOP
from shardmesh_router.errors import Invalid
from shardmesh_router.pieces import Piece
from shardmesh_router.processing.answer import Answer, EncodedPrompt
from shardmesh_router.processing.chat.formats import TOOL_CALL_PARSERS, Channels
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.processing.grammar.compiler import assembled
from shardmesh_router.processing.grammar.specs import grammar_spec
from shardmesh_router.request import Params, StructuredOutputs
from shardmesh_router.validation import validate
from tests.support import chats
from tests.support.checkpoints import byte_level_tokenizer, sentencepiece_tokenizer

_TOKEN = re.compile(
    r"<\|[^<>]*>|<[^<>]*\|>|<｜[^<>]*｜>|｜DSML｜|\[[A-Z_]+\]|</?(?:tool_call|arg_\w+)>"
)
each_format = pytest.mark.parametrize("family", chats.TEMPLATES, ids=str)
each_tokenizer = pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "spelt out"])


class Constrained:
    def __init__(self, family, has_tokens, folder):
        self.format = TOOL_CALL_PARSERS[family[0]][family[1]]
        source = chats.TEMPLATES[family]
        # Harmony's <|end|> would be the byte-level one's EOS, and ▁ is a space to the other.
        is_byte_level = family[0] != "openai" and (not has_tokens or "▁" in source)
        tokenizer = byte_level_tokenizer() if is_byte_level else sentencepiece_tokenizer()
        if family[0] == "openai":
            tokenizer.add_tokens(list(Channels()), special_tokens=True)
        else:
            source = source.replace("assistant:", f"assistant:{chats.THINKING}")
            delimiters = [*_TOKEN.findall(source), "<think>", "</think>"]
            tokenizer.add_tokens(delimiters if has_tokens else [], special_tokens=True)
        self.model = chats.model_with(source, tokenizer, folder)
        self._tokenizer = load_tokenizer(self.model.grammars.vocabulary)
        self._encode = lambda text: tokenizer.encode(f"\0{text}", add_special_tokens=False)[
            len(tokenizer.encode("\0", add_special_tokens=False)) :
        ]

    def start(self, constraint=None, **chat):
        _, markup = self.model.template(validate(Chat, {"messages": chats.QUESTION} | chat))
        grammar = assembled(*grammar_spec(constraint, markup, self.model.vocabulary))
        matcher = start_matcher(self._tokenizer, grammar)
        assert not matcher.is_error(), matcher.get_error()
        return markup, matcher

    def allows(self, text, constraint=None, **chat):
        matcher = self.start(constraint, **chat)[1]
        return matcher.consume_tokens(self._encode(text)) and matcher.is_accepting()

    def random_answer(self, seed, **chat):
        """What the router makes of a model that picks any token that the grammar allows."""
        chance, pieces, (markup, matcher) = random.Random(seed), [], self.start(**chat)
        answer = Answer(0, EncodedPrompt([0], markup=markup), Params(), self.model.vocabulary)
        # Free text heads for a delimiter that it could spell out, or it would go on for ever.
        wish = self._encode("so </think>" if markup.starts_reasoning else "")
        while not pieces or not pieces[-1].finish_reason:
            assert len(pieces) < 5000, "The grammar has no way to end."
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            token = wish.pop(0) if wish else chance.choice(allowed)
            assert token in allowed and matcher.consume_token(token), matcher.get_error()
            finish = FINISH_REASON_STOP if token in self.model.eos_token_ids else None
            if not pieces or chance.random() < 0.5:  # several tokens may arrive together
                pieces.append(Piece(0))
            update = RequestUpdate(token={"token_id": token}, finish_reason=finish)
            answer.add_update(pieces[-1], update)
        return chats.joined(pieces)


def tool(schema, **more):
    return [{"function": {"name": "f", "parameters": schema, **more}}]


@each_tokenizer
@each_format
def test_required_and_named_calls(family, has_tokens, tmp_path):
    model, counts = Constrained(family, has_tokens, tmp_path), set()
    named = {"type": "function", "function": {"name": "weather"}}
    for seed in range(18):
        choice, thinks = ["required", "required", named][seed % 3], seed % 2 == 0
        effort = "high" if thinks else "none"
        whole = model.random_answer(
            seed, tools=chats.TOOLS, tool_choice=choice, reasoning_effort=effort
        )
        assert (whole.text, whole.finish_reason) == ("", "tool_calls")
        assert family[0] == "openai" or whole.reasoning.strip() == "so" * thinks
        for call in whole.tool_calls:
            chats.assert_valid_call(call.name, call.arguments)
            assert (len(call.id) == 9) == (family[0] == "mistral")
        if choice is named:
            assert [call.name for call in whole.tool_calls] == ["weather"]
        counts.add(len(whole.tool_calls))
    assert min(counts) == 1 and (max(counts) > 1) == (family[0] != "openai")


Short = Annotated[str, pydantic.Field(max_length=3)]
Small = Annotated[int, pydantic.Field(ge=-5, le=20)]


class Colour(enum.Enum):
    RED = "red"
    ONE = "1"


class Node(pydantic.BaseModel, extra="forbid"):
    label: Short
    next: "Node | None" = None


class Order(pydantic.BaseModel, extra="forbid"):
    note: Short
    code: Annotated[str, pydantic.Field(pattern=r"^[A-C]\d/$")] | None
    count: Small = 1
    is_urgent: bool = False
    day: datetime.date
    sizes: Annotated[list[Literal["s", 2]], pydantic.Field(min_length=1, max_length=3)]
    stock: dict[Colour, Small] = {}
    pair: tuple[Small, bool] | None = None
    first: Node | None = None
    file: Annotated[
        pathlib.Path, pydantic.WithJsonSchema({"type": "string", "format": "path", "maxLength": 2})
    ]
    id: pydantic.UUID4


@each_tokenizer
@pytest.mark.parametrize(
    "name", ["hermes", "qwen3_coder", "seed_oss", "glm45", "deepseek_v4", "gemma4", "pythonic"]
)
def test_arguments_fit_a_schema_of_pydantics(name, has_tokens, tmp_path):
    model, schema, seen = (
        Constrained((name, 0), has_tokens, tmp_path),
        Order.model_json_schema(),
        set(),
    )
    for seed in range(20):
        chat = {"tool_choice": {"function": {"name": "f"}}, "reasoning_effort": "none"}
        (call,) = model.random_answer(seed, tools=tool(schema), **chat).tool_calls
        jsonschema.validate(arguments := json.loads(call.arguments), schema)
        assert name == "hermes" or Order.model_validate_json(call.arguments)
        seen |= arguments.keys()
    assert seen == Order.model_fields.keys()


@each_tokenizer
@each_format
def test_a_strict_tool_leaves_text_free_but_not_its_arguments(family, has_tokens, tmp_path):
    model = Constrained(family, has_tokens, tmp_path)
    properties = {
        "a": {"type": "string", "maxLength": 5000},
        "b": {"type": "integer"},
        "c": {"type": "object"},
    }
    tools = tool({"properties": properties, "required": ["b"]}, strict=True)
    final = "<|channel|>final<|message|>" * (family[0] == "openai")

    def allows(**arguments):
        return model.allows(model.format.write([("f", arguments)]), tools=tools)

    assert model.allows(f"{final}it rains.", tools=tools)
    assert allows(a='if a < b:\n  print("</é>")\n', b=3, c={"d": [1, "e"]})
    assert allows(b=-1)
    assert not allows(a="x") and not allows(b="x") and not allows(b=1.5)


def test_a_string_that_is_too_short_cannot_be_closed(tmp_path):
    model = Constrained(("qwen3_coder", 0), False, tmp_path)
    tools = tool({"properties": {"a": {"type": "string", "minLength": 5, "maxLength": 2083}}})
    for text, fits in [("abcde", True), ("ab", False), ("ab\n</parameter>", False)]:
        call = model.format.write([("f", {"a": text})])
        assert model.allows(call, tools=tools, tool_choice="required") == fits


def test_a_bare_boolean_may_be_pythons(tmp_path):
    model = Constrained(("qwen3_coder", 0), False, tmp_path)
    tools = tool({"properties": {"a": {"type": ["boolean", "null"]}}})
    for word in ("True", "false", "None", "yes"):
        call = model.format.write([("f", {"a": word})])
        assert model.allows(call, tools=tools, tool_choice="required") == (word != "yes")


def test_python_strings_take_either_quote(tmp_path):
    model, tools = Constrained(("pythonic", 0), False, tmp_path), tool({"required": ["a"]})
    for call in ('[f(a="it\'s")]', r"[f(a='it\'s')]", "[f(a=[True, None])]"):
        assert model.allows(call, tools=tools, tool_choice="required")


def test_allowed_tools_are_the_only_ones_that_can_be_called(tmp_path):
    model = Constrained(("hermes", 0), False, tmp_path)
    for mode in ("auto", "required"):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "time"}}]}
        chat = {
            "tools": chats.TOOLS,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        }
        assert model.allows(model.format.write([("time", {})] * 2), **chat)
        assert not model.allows(model.format.write([("weather", {"city": "日本"})]), **chat)
        assert model.allows("Noon.", **chat) == (mode == "auto")


def test_structured_output_is_harmonys_final_message(tmp_path):
    model, choice = Constrained(("openai", 0), True, tmp_path), StructuredOutputs(choice=["yes"])
    analysis = "<|channel|>analysis<|message|>so<|end|><|start|>assistant"
    assert model.allows(f"{analysis}<|channel|>final<|message|>yes", choice)
    assert not model.allows(f"{analysis}<|channel|>final<|message|>no", choice)
    assert not model.allows("yes", choice)


ZOD = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "count": {"type": "integer", "format": "int32", "minimum": -(2**53 - 1)},
        "format": {"type": "string", "format": "path"},
        "mail": {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@x\.y$"},
        "note": {"anyOf": [{"not": {}}, {"type": "string"}]},
        "tags": {
            "type": "object",
            "propertyNames": {"type": "string"},
            "additionalProperties": {"type": "number"},
        },
    },
    "additionalProperties": False,
}


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "pythonic"])
def test_a_schema_of_zods_is_enforced(name, tmp_path):
    model = Constrained((name, 0), False, tmp_path)
    good = {"count": 1, "format": "/a b", "mail": "a.b@x.y", "note": "n", "tags": {"k": 1.5}}
    for change in ({}, {"mail": "a..b@x.y"}, {"tags": {"k": "v"}}):
        call = model.format.write([("f", good | change)])
        assert model.allows(call, tools=tool(ZOD), tool_choice="required") == (not change)
        assert model.allows(json.dumps(good | change), StructuredOutputs(json=ZOD)) == (not change)


MANY_COPIES = {
    f"p{number}": {"type": "array", "prefixItems": [{"$ref": "#/$defs/a"}]} for number in range(999)
}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"minProperties": 1}, "`minProperties` cannot be enforced"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "refers to itself"),
        ({"properties": {"a": {"$ref": "http://127.0.0.1:9/"}}}, r"`\$ref` cannot"),
        ({"properties": {"a": False}, "required": ["a"]}, "No value fits"),
        (
            {"properties": MANY_COPIES, "$defs": {"a": {"description": "a" * 99_999}}},
            "is over the limit",
        ),
        ({"properties": []}, "`properties` cannot"),
    ],
)
def test_what_a_format_cannot_enforce_is_refused(schema, words, tmp_path):
    for name in ("qwen3_coder", "gemma4"):
        with pytest.raises(Invalid, match=words):
            Constrained((name, 0), False, tmp_path).start(
                tools=tool(schema), tool_choice="required"
            )
