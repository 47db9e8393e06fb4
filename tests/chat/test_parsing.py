"""What the parser finds in an answer: reasoning, text and tool calls."""

import json
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmesh_router.pieces import Piece
from shardmesh_router.processing.chat.formats import (
    HARMONY,
    HARMONY_REASONING,
    HERMES,
    REASONING_PARSERS,
    TOOL_CALL_PARSERS,
    Channels,
)
from shardmesh_router.processing.chat.markup import Markup
from shardmesh_router.processing.chat.messages import Function
from shardmesh_router.processing.chat.parsing.markup_parser import MarkupParser
from shardmesh_scheduler.parser_names import ReasoningParser, ToolCallParser
from tests.support.chats import joined

THINK = REASONING_PARSERS["qwen3"]
(LLAMA3,), (MISTRAL, LATER_MISTRAL) = TOOL_CALL_PARSERS["llama3_json"], TOOL_CALL_PARSERS["mistral"]
QWEN, SEED, GLM, KIMI, DSML, GEMMA, PYTHONIC = (
    TOOL_CALL_PARSERS[name][0]
    for name in ("qwen3_coder", "seed_oss", "glm45", "kimi_k2", "deepseek_v4", "gemma4", "pythonic")
)
FORMATS = {one: name for name, formats in TOOL_CALL_PARSERS.items() for one in formats}
TYPED = {
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "b": {"type": "boolean"},
        "o": {"$ref": "#/$defs/o"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "e": {"enum": ["1", "2"]},
    },
    "$defs": {"o": {"type": "object"}},
}
FUNCTIONS = Function(name="f"), Function(name="g"), Function(name="t", parameters=TYPED)
F, G = '{"name": "f", "arguments": {"a": "}\\"", "b": [1]}}', '{"name": "g", "parameters": {}}'
CALLS = [("f", '{"a": "}\\"", "b": [1]}'), ("g", "{}")]


def markup_of(call_format, reasoning=None, **more):
    if call_format == HARMONY:
        reasoning, more["channels"] = HARMONY_REASONING, Channels()
    return Markup(reasoning, calls=call_format, functions=FUNCTIONS, **more)


def read(markup, parts, *, ends=True):
    parser, pieces = MarkupParser(markup), [Piece(0) for _ in parts]
    for part, piece in zip(parts, pieces, strict=True):
        parser.read(part, piece, last=ends and piece is pieces[-1])
    whole = joined(pieces)
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.tool_calls]


def read_both_ways(markup, answer):
    whole = read(markup, [answer])
    assert whole == read(markup, list(answer))
    return whole


def test_the_flags_offer_the_parsers_that_routers_have():
    assert {*typing.get_args(ToolCallParser)} == {"auto", *TOOL_CALL_PARSERS}
    assert {*typing.get_args(ReasoningParser)} == {"auto", "none", *REASONING_PARSERS}


def qwen(name, **values):
    pairs = "".join(f"<parameter={key}>\n{one}\n</parameter>\n" for key, one in values.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


def kimi(name):
    call = f"<|tool_call_begin|>{name}<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
    return f"<|tool_calls_section_begin|>{call}<|tool_calls_section_end|>"


@pytest.mark.parametrize(
    ("call_format", "answer", "text", "calls"),
    [
        (
            HERMES,
            f"Sure.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
            "Sure.",
            CALLS,
        ),
        (HERMES, f"<tool_call>{G}</tool_call> Done. ", " Done.", CALLS[1:]),
        (HERMES, f"<tool_call>{F}", "", CALLS[:1]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "h"}', "", [("h", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", CALLS[1:]),
        (HERMES, '<tool_call>{"name": "g", "arguments": null}', "", CALLS[1:]),
        (HERMES, '<tool_call>{"name": "g", "arguments": "{\\"a\\": 1}"}', "", [("g", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "g", "arguments": {"a', "", [("g", '{"a')]),
        (HERMES, "a <tool_call> is a tag <tool_ ", None, []),
        (HERMES, '<tool_call>{"name": "\\ud800"}', None, []),
        (HERMES, F, None, []),
        (LLAMA3, f" {F}; {G}", "", CALLS),
        (LLAMA3, f'<|python_tag|>{{"type": "function", {G[1:]}', "", CALLS[1:]),
        (LLAMA3, '{"name": "Ada", "parameters": {}}', None, []),
        (LLAMA3, f"Like {F}", None, []),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", "", CALLS),
        (MISTRAL, "[TOOL] [TOOL_CALLS] none", None, []),
        (LATER_MISTRAL, f"Hi[TOOL_CALLS]f[ARGS]{CALLS[0][1]}[TOOL_CALLS]g{{}}", "Hi", CALLS),
        (LATER_MISTRAL, "[TOOL_CALLS]g[CALL_ID]abc123456[ARGS]{}", "", CALLS[1:]),
        (LATER_MISTRAL, f"[TOOL_CALLS][{F}, {G}]", "", CALLS),
        (QWEN, f"So.\n\n{qwen('g')}\n{qwen('h')} Done", "So. Done", [CALLS[1], ("h", "{}")]),
        (QWEN, "So <function=g>\n</function>\n</tool_call>", "So", CALLS[1:]),
        (QWEN, "In <function=h> and <tool_call> tags", None, []),
        (QWEN, qwen("t", s="cut off")[:-38], "", [("t", '{"s": "cut off')]),
        (QWEN, qwen("t", n=1, b=True)[:-50], "", [("t", '{"n": 1')]),
        (GLM, "<tool_call>g</tool_call>", "", CALLS[1:]),
        (GLM, "a <tool_call> is a tag", None, []),
        (KIMI, kimi("functions.g:0") + kimi("a:b:12"), "", [CALLS[1], ("a:b", "{}")]),
        (PYTHONIC, "[g(), g()]", "", CALLS[1:] * 2),
        (PYTHONIC, "[print(1)] or [1]", None, []),
    ],
)
def test_calls_are_found_and_all_else_stays_text(call_format, answer, text, calls):
    expected = "", answer if text is None else text, calls
    assert read_both_ways(markup_of(call_format), answer) == expected


_DSML_PAIR = '<｜DSML｜parameter name="{}" string="{}">{}</｜DSML｜parameter>'


@pytest.mark.parametrize(
    ("call_format", "answer", "arguments"),
    [
        (QWEN, qwen("t", s=7, n=7, b=True, e=1), {"s": "7", "n": 7, "b": True, "e": "1"}),
        (QWEN, qwen("t", s='\n  <a href="\\">\n'), {"s": '\n  <a href="\\">\n'}),
        (QWEN, qwen("t", s="", maybe="null", o="{}"), {"s": "", "maybe": None, "o": {}}),
        (QWEN, qwen("t", maybe="nullify", n="many"), {"maybe": "nullify", "n": "many"}),
        (QWEN, qwen("f", a="[1]", b="None", c="NaN"), {"a": [1], "b": "None", "c": "NaN"}),
        (
            SEED,
            "<seed:tool_call>\n<function=t>\n<parameter=o>{'a': (True, None, 'it\\'s')}</parameter>"
            "\n</function>\n</seed:tool_call>",
            {"o": {"a": [True, None, "it's"]}},
        ),
        (
            DSML,
            f'<｜DSML｜tool_calls><｜DSML｜invoke name="f">{_DSML_PAIR.format("a", "true", 1)}'
            f"{_DSML_PAIR.format('b', 'false', 1)}</｜DSML｜invoke></｜DSML｜tool_calls>",
            {"a": "1", "b": 1},
        ),
        (
            GEMMA,
            '<|tool_call>call:f{a:<|"|>\\n, "}<|"|>,b:{c d:[1.5,None,<|"|><|"|>]}}<tool_call|>',
            {"a": '\\n, "}', "b": {"c d": [1.5, None, ""]}},
        ),
        (
            PYTHONIC,
            r"""[f(a='\n\x41\d', b="\ud83d\ude42", c={"k": [False,],}, d='''a'b''', e=-1e3)]""",
            {"a": "\nA\\d", "b": "🙂", "c": {"k": [False]}, "d": "a'b", "e": -1e3},
        ),
        (PYTHONIC, '[t(s=12, n="3"b="True")]', {"s": "12", "n": 3, "b": True}),
    ],
)
def test_arguments_become_json_with_the_types_of_the_schema(call_format, answer, arguments):
    _, text, ((_, found),) = read_both_ways(markup_of(call_format), answer)
    assert (text, repr(json.loads(found))) == ("", repr(arguments))


TEXTS = st.text(" \n\\\"'{}[](),:=<>/aé🙂", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=5,
)
OBJECTS = st.dictionaries(st.sampled_from("xyz"), VALUES)
ARGUMENTS = st.fixed_dictionaries({}, optional={"s": TEXTS, "n": st.integers(), "o": OBJECTS})


@given(st.sampled_from(list(FORMATS)), st.lists(ARGUMENTS, min_size=1, max_size=3))
def test_every_format_reads_what_it_writes(call_format, calls):
    calls = [("t", one) for one in calls[: 1 if call_format.separator is None else None]]
    _, text, found = read_both_ways(markup_of(call_format), call_format.write(calls))
    assert (text, [(name, json.loads(one)) for name, one in found]) == ("", calls)


@pytest.mark.parametrize("call_format", FORMATS, ids=FORMATS.values())
def test_arguments_are_passed_on_as_they_come(call_format):
    answer = call_format.write([("t", {"s": "so far, and more"})]).partition(", and")[0]
    assert read(markup_of(call_format), [answer], ends=False)[2] == [("t", '{"s": "so far')]


@pytest.mark.parametrize("call_format", FORMATS, ids=FORMATS.values())
def test_an_answer_that_may_make_one_call_is_done_after_it(call_format):
    parser, piece = MarkupParser(markup_of(call_format, may_call_many=False)), Piece(0)
    for char in call_format.write([("t", {"n": 1}), ("g", {})]):
        if not parser.is_done:
            parser.read(char, piece, last=False)
    assert parser.is_done
    assert (piece.text, [call[2:] for call in piece.tool_calls]) == ("", [("t", '{"n": 1}')])


@pytest.mark.parametrize(
    ("parser", "is_open", "answer", "reasoning", "text"),
    [
        ("qwen3", False, "\n<think>a </thin</think>\n\nb </think>", "a </thin", "b </think>"),
        ("qwen3", True, "a</think>b", "a", "b"),
        ("qwen3", True, "cut </thi", "cut </thi", ""),
        ("qwen3", False, " <thin", "", " <thin"),
        ("qwen3", False, "a <think>b</think>", "", "a <think>b</think>"),
        ("seed_oss", False, "<seed:think>a</seed:think>b", "a", "b"),
        ("gemma4", False, "<|channel>thought\na\n<channel|>b", "a\n", "b"),
        ("cohere_command3", True, "a<|END_THINKING|><|START_RESPONSE|>b<|END_RESPONSE|>", "a", "b"),
    ],
)
def test_reasoning_is_split_off(parser, is_open, answer, reasoning, text):
    syntax = REASONING_PARSERS[parser]
    markup = Markup(syntax, is_open, around_text=syntax.around_text)
    assert read_both_ways(markup, answer) == (reasoning, text, [])


def test_some_models_call_without_closing_their_reasoning():
    markup = markup_of(QWEN, THINK, starts_reasoning=True)
    assert read_both_ways(markup, f"a{qwen('g')}</think>") == ("a", "", CALLS[1:])
    assert read_both_ways(markup, f"a{qwen('h')}</think>b") == (f"a{qwen('h')}", "b", [])
    # A grammar does not hold there, so the call could break its schema.
    assert read(markup._replace(must_call=True), [qwen("g")]) == (qwen("g"), "", [])


ANALYSIS = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>b", ("a", "b", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (
            f"{ANALYSIS}<|channel|>commentary to=functions.g <|constrain|>json<|message|>{{}}",
            ("a", "", CALLS[1:]),
        ),
        (
            "<|channel|>commentary<|message|>b<|end|><|start|>assistant to=functions.g"
            "<|channel|>commentary json<|message|>{}<|call|>",
            ("", "b", CALLS[1:]),
        ),
        ("<|channel|>analysis to=python<|message|>1 + 1<|call|>", ("1 + 1", "", [])),
        (f"{ANALYSIS}<|channel|>fin", ("a", "", [])),
        ("no header", ("", "no header", [])),
    ],
)
def test_harmonys_channels(answer, expected):
    assert read_both_ways(markup_of(HARMONY), answer) == expected


@st.composite
def garbled_answers(draw):
    call_format = draw(st.sampled_from(list(FORMATS)))
    whole = call_format.write([("t", {"s": "a", "o": {"x": [1]}}), ("g", {})])
    slices = st.builds(
        lambda a, b: whole[a : a + b], st.integers(0, len(whole)), st.integers(0, 90)
    )
    bits = st.sampled_from([call_format.opener, *THINK[:2], *Channels(), *'{}[](),;"\\ \nf<'])
    return call_format, whole[: draw(st.integers(0, 99))] + "".join(draw(st.lists(slices | bits)))


@given(garbled_answers(), st.lists(st.integers(0, 300)).map(sorted))
def test_the_result_does_not_depend_on_where_tokens_cut_the_text(garbled, cuts):
    call_format, answer = garbled
    markup = markup_of(call_format, THINK)
    parts = [answer[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    reasoning, text, calls = read(markup, parts)
    assert (reasoning, text, calls) == read(markup, [answer])
    if not calls and "<think>" not in answer and call_format != HARMONY:
        assert text == answer
