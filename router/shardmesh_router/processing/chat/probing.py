"""Learns what a chat template can do, by rendering sample conversations with it."""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any

from shardmesh_router.pieces import Piece
from shardmesh_router.processing.chat.formats import (
    HARMONY,
    HERMES,
    TOOL_CALL_PARSERS,
    Channels,
    ToolCallFormat,
)
from shardmesh_router.processing.chat.history import Traits, turns_of
from shardmesh_router.processing.chat.markup import Markup
from shardmesh_router.processing.chat.messages import Function, Message
from shardmesh_router.processing.chat.parsing.markup_parser import MarkupParser
from shardmesh_router.processing.chat.tool_prompt import described
from shardmesh_router.validation import Json

Render = Callable[[list[Json], list[Json] | None], str]

_FUNCTION = Function(
    name="sample_tool",
    description="Looks up a forecast.",
    parameters={
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "description": "How far ahead."},
        },
        "required": ["city"],
    },
)
_CITIES = "Ulaanbaatar", "Antananarivo"
_ARGUMENTS = [{"city": city, "days": 3} for city in _CITIES]
_FORMATS = list(dict.fromkeys(one for named in TOOL_CALL_PARSERS.values() for one in named))


def _said(role: str, text: str, **more: Any) -> Message:
    return Message.model_validate({"role": role, "content": text, **more})


_QUESTION = _said("user", "sample question")
_ANSWER = _said("assistant", "sample answer")
_RULES = _said("system", "sample rules")
_FOLLOW_UP = _said("user", "sample follow-up")


def _calling(count: int, text: str = "", reasoning: str = "") -> list[Message]:
    calls = [
        {"id": f"samplecl{number}", "function": {"name": _FUNCTION.name, "arguments": arguments}}
        for number, arguments in enumerate(_ARGUMENTS[:count])
    ]
    results = [_said("tool", "sample result", tool_call_id=call["id"]) for call in calls]
    return [_QUESTION, _said("assistant", text, tool_calls=calls, reasoning=reasoning), *results]


class Probe:
    def __init__(self, render: Render, traits: Traits) -> None:
        self.traits = traits
        self.doubt = ""  # why tool calls may work badly
        self._render = render

    def find_roles(self, *, takes_images: bool) -> None:
        self._set(needs_parts=takes_images and not self._shows([_QUESTION]))
        if not self._shows([_QUESTION]):  # it wants another kind of conversation
            return
        takes_system = self._shows([_RULES, _QUESTION])
        later = [_RULES, _said("system", "sample notes"), _QUESTION, _ANSWER]
        self._set(
            takes_system=takes_system,
            takes_later_system=self._shows([*later, _said("system", "sample news"), _FOLLOW_UP]),
            takes_repeated_roles=takes_system and self._shows([_QUESTION, _FOLLOW_UP]),
        )
        if not self._shows([_RULES, _said("developer", "sample notes"), _QUESTION]):
            self._set(takes_developer=False)

    def find_calls(self, parser: str, added_tokens: Collection[str]) -> None:
        candidates = _FORMATS if parser == "auto" else TOOL_CALL_PARSERS[parser]
        prompt = self._text([_QUESTION], with_tool=True)
        lists_tools = _FUNCTION.name in prompt
        if found := self._surviving(candidates, prompt):
            self._set(calls=found, lists_tools=lists_tools)
            self.doubt = "" if lists_tools else "does not list the tools"
            self._find_histories()
            return
        writes_calls = _CITIES[0] in self._text(_calling(1), with_tool=True)
        if parser != "auto":  # the operator may know better
            self._set(calls=candidates[0], lists_tools=lists_tools, writes_calls=writes_calls)
            self.doubt = f"writes no call that the {parser} parser reads"
            return
        self._set(calls=HERMES, lists_tools=False, writes_calls=False)
        self.doubt = "writes no tool call that the router can read"
        if not writes_calls:
            self._guess_calls(prompt if lists_tools else "", added_tokens)

    def _surviving(self, formats: Sequence[ToolCallFormat], prompt: str) -> ToolCallFormat | None:
        """The format in which the template's own sample call is read back."""
        for as_text in (False, True):
            self._set(wants_text_arguments=as_text)
            turns = {}
            for syntax in formats:
                if syntax.ids not in turns:  # only its ids change what the template is given
                    self._set(calls=syntax)
                    turns[syntax.ids] = _after(prompt, self._text(_calling(1), with_tool=True))
            if survivors := [one for one in formats if _reads_sample(one, turns[one.ids])]:
                return max(survivors, key=lambda one: _likeness(one, turns[one.ids]))
        self._set(wants_text_arguments=False)
        return None

    def _guess_calls(self, prompt: str, added_tokens: Collection[str]) -> None:
        """The prompt may still tell the model how to call, or there may be a token for it."""
        told = [one for one in _FORMATS if not one.bare and one.opener[0] in "<["]
        if taught := next((one for one in told if one.opener in prompt), None):
            self._set(calls=taught, lists_tools=True)
        else:
            self._set(calls=next((one for one in told if one.opener in added_tokens), HERMES))

    def _find_histories(self) -> None:
        self._set(
            takes_many_calls=_CITIES[1] in self._text(_calling(2), with_tool=True),
            takes_text_beside_reasoning=bool(self._text(_calling(1, "a", "b"), with_tool=True)),
            takes_user_after_result=bool(self._text([*_calling(1), _FOLLOW_UP], with_tool=True)),
        )

    def _set(self, **changes: Any) -> None:
        self.traits = self.traits._replace(**changes)

    def _shows(self, messages: list[Message]) -> bool:
        text = self._text(messages)
        return all(message.text in text for message in messages)

    def _text(self, messages: list[Message], *, with_tool: bool = False) -> str:
        """Empty if the template refuses them."""
        tools = [described(_FUNCTION)] if with_tool else None
        try:
            return self._render(turns_of(messages, self.traits), tools)
        except Exception:  # a template is a program, and may raise anything
            return ""


def _after(prompt: str, conversation: str) -> str:
    """The assistant's turn. Instructions before it may hold an example of a call."""
    prompt, conversation = (text.rpartition(_QUESTION.text)[2] for text in (prompt, conversation))
    return conversation.removeprefix(prompt).partition("sample result")[0]


def _reads_sample(syntax: ToolCallFormat, turn: str) -> bool:
    is_harmony, piece = syntax == HARMONY, Piece(0)
    markup = Markup(
        calls=syntax, functions=(_FUNCTION,), channels=Channels() if is_harmony else None
    )
    MarkupParser(markup).read(turn, piece, last=True)
    try:
        calls = [(call.name, json.loads(call.arguments)) for call in piece.tool_calls[:1]]
    except ValueError:
        return False
    return calls == [(_FUNCTION.name, _ARGUMENTS[0])]


def _likeness(syntax: ToolCallFormat, turn: str) -> tuple[bool, bool, bool]:
    """The parser is lenient, so several formats can survive. Grammars need the very one."""
    written = syntax.write([(_FUNCTION.name, _ARGUMENTS[0])])
    start = "".join(written.partition(_FUNCTION.name)[0].split())
    return written in turn, start in "".join(turn.split()), syntax.opener in turn
