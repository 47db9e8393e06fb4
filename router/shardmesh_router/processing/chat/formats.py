"""The formats in which models write tool calls and reasoning, as data.

The parser, the grammars and the router's own tool prompt all work from these rows. A word in
capitals is a placeholder. Grammars keep to a row's white space, and the parser takes any.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple


def filled(pattern: str, **values: str) -> str:
    return re.sub("|".join(values), lambda found: values[found[0]], pattern)


class Tags(NamedTuple):
    """Each argument stands between tags. Strings are bare, and other values are JSON."""

    pair: str
    json_pair: str = ""  # if set, the tags tell other values from strings

    def around(self, *, is_string: bool) -> list[str]:
        """What stands before the key, between key and value, and after the value."""
        return re.split("KEY|VALUE", self.pair if is_string else self.json_pair or self.pair)

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            filled(self.pair, KEY=key, VALUE=value)
            if isinstance(value, str)
            else filled(self.json_pair or self.pair, KEY=key, VALUE=json_text(value))
            for key, value in arguments.items()
        )


class Literals(NamedTuple):
    """The arguments are like a programming language's, with bare keys."""

    brackets: str
    assign: str
    comma: str
    quote: str = ""  # around strings, which have no escapes. Without it, values are Python's.

    @property
    def nested(self) -> "Literals":
        """The syntax of an object among the values."""
        return self if self.quote else Literals("{}", ": ", self.comma)

    def write(self, arguments: dict[str, Any]) -> str:
        pairs = [self.key(key) + self.assign + self.value(one) for key, one in arguments.items()]
        return self.brackets[0] + self.comma.join(pairs) + self.brackets[1]

    def key(self, key: str) -> str:
        may_be_bare = self.quote or self.brackets == "()"
        return key if may_be_bare and re.fullmatch(r"[\w.$@-]+", key) else self.value(key)

    def value(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.value, value))}]"
        if isinstance(value, dict):
            return self.nested.write(value)
        if isinstance(value, str):
            return self.quote + value + self.quote if self.quote else json_text(value)
        return json_text(value) if self.quote else repr(value)


class ToolCallFormat(NamedTuple):
    """Calls are written as opener, start, call, separator, call, end, closer."""

    opener: str
    call: str  # with NAME and ARGUMENTS, and perhaps the call's NUMBER
    separator: str | None  # None if an answer has one call at most
    closer: str = ""
    start: str = ""
    end: str = ""
    arguments: Tags | Literals | None = None  # None for a JSON object
    # A call of a known tool counts without the opener: at the answer's start, or anywhere.
    bare: Literal["", "first", "anywhere"] = ""
    ends_reasoning: bool = False  # its models may start a call without closing their reasoning
    ids: Literal["any", "short", "named"] = "any"  # what the template wants of a call's id

    @property
    def is_object(self) -> bool:
        """A call is a JSON object, which has the name and the arguments among its values."""
        return self.call.rstrip().endswith("}") and '"NAME",' in self.call

    @property
    def texts(self) -> tuple[str, ...]:
        syntax = (self.opener, self.call, self.separator or "", self.closer, self.start, self.end)
        return (*syntax, *(self.arguments or ()), CALL_ID_DELIMITER * (self.ids == "short"))

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        write = self.arguments.write if self.arguments else json_text
        written = (self.separator or self.closer + self.opener).join(
            filled(self.call, NAME=name, NUMBER=str(number), ARGUMENTS=write(arguments))
            for number, (name, arguments) in enumerate(calls)
        )
        whole = self.start + written + self.end
        return whole if self.bare == "first" else self.opener + whole + self.closer


def json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _each_between(opener: str, call: str, closer: str, **more: Any) -> ToolCallFormat:
    return ToolCallFormat(opener, call, closer + opener, closer, **more)


def _json_list(opener: str, closer: str = "", **more: Any) -> ToolCallFormat:
    return ToolCallFormat(opener, _OBJECT, ", ", closer, "[", "]", **more)


def _pythonic(opener: str, closer: str, **more: Any) -> ToolCallFormat:
    return ToolCallFormat(opener, "NAMEARGUMENTS", ", ", closer, "[", "]", PYTHON, **more)


def _function_tags(tag: str, pad: str, **more: Any) -> ToolCallFormat:
    tags = Tags(f"\n<parameter=KEY>{pad}VALUE{pad}</parameter>")
    call = "<function=NAME>ARGUMENTS\n</function>"
    separator = f"\n</{tag}>\n<{tag}>\n"
    return ToolCallFormat(f"<{tag}>", call, separator, f"</{tag}>", "\n", "\n", tags, **more)


def _glm(gap: str) -> ToolCallFormat:
    tags = Tags(f"{gap}<arg_key>KEY</arg_key>{gap}<arg_value>VALUE</arg_value>")
    separator = f"{gap}</tool_call>{gap}<tool_call>"
    return ToolCallFormat("<tool_call>", "NAMEARGUMENTS", separator, "</tool_call>", "", gap, tags)


def _invocations(prefix: str, outer: str, tags: Tags) -> ToolCallFormat:
    call = f'<{prefix}invoke name="NAME">ARGUMENTS\n</{prefix}invoke>'
    return ToolCallFormat(f"<{outer}>", call, "\n", f"</{outer}>", "\n", "\n", tags)


def _deepseek(call: str, separator: str) -> ToolCallFormat:
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return ToolCallFormat("<｜tool▁calls▁begin｜>", call, separator, "<｜tool▁calls▁end｜>")


def _dsml(outer: str, prefix: str = "｜DSML｜") -> ToolCallFormat:
    pair = f'\n<{prefix}parameter name="KEY" string="true">VALUE</{prefix}parameter>'
    return _invocations(prefix, prefix + outer, Tags(pair, pair.replace("true", "false")))


def _gemma(opener: str, closer: str, quote: str) -> ToolCallFormat:
    literals = Literals("{}", ":", ",", quote)
    return _each_between(opener, "call:NAMEARGUMENTS", closer, arguments=literals)


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
PYTHON = Literals("()", "=", ", ")
CALL_ID_DELIMITER = "[CALL_ID]"
NAMESPACE = "functions."

HERMES = ToolCallFormat(
    "<tool_call>", _OBJECT, "\n</tool_call>\n<tool_call>\n", "</tool_call>", "\n", "\n"
)
HARMONY = ToolCallFormat(
    "<|channel|>commentary", " to=functions.NAME <|constrain|>json<|message|>ARGUMENTS", None
)
_LLAMA3 = ToolCallFormat(
    "<|python_tag|>", '{"name": "NAME", "parameters": ARGUMENTS}', "; ", bare="first"
)
_QWEN_XML = _function_tags("tool_call", "\n", bare="anywhere", ends_reasoning=True)
_GLM = _glm("\n"), _glm("")
_COMMAND = ToolCallFormat(
    "<|START_ACTION|>",
    '{"tool_call_id": "NUMBER", "tool_name": "NAME", "parameters": ARGUMENTS}',
    *(",\n    ", "<|END_ACTION|>", "[\n    ", "\n]"),
)
_COMMAND_R = ToolCallFormat(
    "Action:",
    '{\n        "tool_name": "NAME",\n        "parameters": ARGUMENTS\n    }',
    *(",\n    ", "```", "\n```json\n[\n    ", "\n]"),
)
_LLAMA_PYTHONIC = _pythonic("<|python_start|>", "<|python_end|>", bare="first")
_LISTED = _json_list("<tool_calls>", "</tool_calls>")

# By vLLM's names. Of a name's formats, the one is used that the chat template writes.
TOOL_CALL_PARSERS: dict[str, tuple[ToolCallFormat, ...]] = {
    **dict.fromkeys(["hermes", "qwen3_json", "granite4"], (HERMES,)),
    **dict.fromkeys(["llama3_json", "llama4_json"], (_LLAMA3,)),
    **dict.fromkeys(["qwen3_coder", "qwen3_xml", "step3p5"], (_QWEN_XML,)),
    **dict.fromkeys(["glm45", "glm47", "ling3", "poolside_v1"], _GLM),
    **dict.fromkeys(["cohere_command3", "cohere_command4"], (_COMMAND, _COMMAND_R)),
    **dict.fromkeys(["pythonic", "llama4_pythonic"], (_LLAMA_PYTHONIC,)),
    **dict.fromkeys(["hunyuan_a13b", "jamba"], (_LISTED,)),
    "mistral": (
        _json_list("[TOOL_CALLS]", ids="short"),
        ToolCallFormat("[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", "[TOOL_CALLS]", ids="short"),
    ),
    "openai": (HARMONY,),
    "deepseek_v3": (_deepseek("function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```", "\n"),),
    "deepseek_v31": (_deepseek("NAME<｜tool▁sep｜>ARGUMENTS", ""),),
    "deepseek_v32": (_dsml("function_calls"),),
    "deepseek_v4": (_dsml("tool_calls"),),
    "deepseek_v41": (_dsml("calls", "｜DSML｜ "),),
    "kimi_k2": (
        ToolCallFormat(
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>functions.NAME:NUMBER"
            "<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
            *("", "<|tool_calls_section_end|>"),
            ends_reasoning=True,
            ids="named",
        ),
    ),
    "gemma4": (_gemma("<|tool_call>", "<tool_call|>", '<|"|>'),),
    "functiongemma": (_gemma("<start_function_call>", "<end_function_call>", "<escape>"),),
    "seed_oss": (_function_tags("seed:tool_call", ""),),
    "minimax": (ToolCallFormat("<tool_calls>", _OBJECT, "\n", "</tool_calls>", "\n", "\n"),),
    "minimax_m2": (
        _invocations("", "minimax:tool_call", Tags('\n<parameter name="KEY">VALUE</parameter>')),
    ),
    "lfm2": (_pythonic("<|tool_call_start|>", "<|tool_call_end|>"),),
    "olmo3": (
        ToolCallFormat(
            "<function_calls>", "NAMEARGUMENTS", "\n", "</function_calls>", arguments=PYTHON
        ),
    ),
    "granite": (_json_list("<|tool_call|>"),),
    "phi4_mini_json": (_json_list("functools"),),
    "nemotron_json": (_json_list("<TOOLCALL>", "</TOOLCALL>"),),
    "xlam": (_json_list("[TOOL_CALLS]", bare="first"),),
    "apertus": (
        ToolCallFormat(
            "<|tools_prefix|>", '{"NAME": ARGUMENTS}', ", ", "<|tools_suffix|>", "[", "]"
        ),
    ),
    "internlm": (_each_between("<|action_start|><|plugin|>", f"\n{_OBJECT}", "<|action_end|>"),),
}


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str
    around_text: tuple[tuple[str, str], ...] = ()  # pairs that may enclose the text after it


class Channels(NamedTuple):
    """Harmony's answer is a row of messages, each of which says in its header what it is."""

    start: str = "<|start|>"
    channel: str = "<|channel|>"
    constrain: str = "<|constrain|>"
    body: str = "<|message|>"
    end: str = "<|end|>"
    call: str = "<|call|>"


HARMONY_REASONING = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    (("<|channel|>final<|message|>", ""),),
)
_THINK = ReasoningFormat("<think>", "</think>")
_COMMAND_THINKING = ReasoningFormat(
    "<|START_THINKING|>",
    "<|END_THINKING|>",
    (("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>")),
)

# `auto` takes the first whose delimiters the template has. Some have `<think>` beside their own.
REASONING_PARSERS = {
    "openai_gptoss": HARMONY_REASONING,
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "minimax_m3": ReasoningFormat("<mm:think>", "</mm:think>"),
    **dict.fromkeys(["cohere_command3", "cohere_command4"], _COMMAND_THINKING),
    **dict.fromkeys(["deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41"], _THINK),
    **dict.fromkeys(["qwen3", "glm45", "glm47", "kimi_k2", "minimax_m2", "nemotron_v3"], _THINK),
    **dict.fromkeys(["olmo3", "step3", "step3p5", "mimo", "ling3", "poolside_v1"], _THINK),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "minimax_m2_append_think": _THINK,
}
