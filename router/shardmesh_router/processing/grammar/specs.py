"""Describes the grammar that a request needs, in llguidance's Lark."""

import re
from typing import NamedTuple

from shardmesh_router.errors import Invalid
from shardmesh_router.processing.chat.formats import ToolCallFormat
from shardmesh_router.processing.chat.markup import Markup
from shardmesh_router.processing.chat.messages import Function
from shardmesh_router.processing.grammar.arguments import ArgumentGrammar
from shardmesh_router.processing.grammar.json_schemas import enforceable
from shardmesh_router.processing.grammar.lark import ANY_TEXT, Rules, json_value, literal, regex
from shardmesh_router.processing.vocabulary import Vocabulary
from shardmesh_router.request import StructuredOutputs

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_LINE_BREAKS = r"/\n{1,2}/?"


class GrammarSpec(NamedTuple):
    frame: str  # the whole answer. It may refer to the body as @body.
    body_kind: str = ""  # "lark", or what still has to be converted: "regex" or "grammar"
    body: str = ""


def grammar_spec(
    constraint: StructuredOutputs | None, markup: Markup, vocabulary: Vocabulary
) -> GrammarSpec | None:
    if not constraint and not markup.constrains_calls:
        return None
    frame = _Frame(markup, Rules(vocabulary.added_within(markup.texts)))
    if markup.must_call:
        return GrammarSpec(frame.around("calls"))
    if not constraint:
        return GrammarSpec(frame.around(frame.text_or_calls()))
    answer = frame.enclosed("@body") + " | calls" * bool(markup.calls)
    return GrammarSpec(frame.around(answer), *_body(constraint))


def _body(constraint: StructuredOutputs) -> tuple[str, str]:
    if constraint.regex is not None:
        return "regex", constraint.regex
    if constraint.grammar is not None:
        return "grammar", constraint.grammar
    if constraint.choice:  # as one terminal, since rules may have only 2,000 branches
        return "lark", f"start: CHOICE\nCHOICE: {' | '.join(map(literal, constraint.choice))}"
    schema = {"type": "object"} if constraint.json_object else constraint.schema_ or {}
    return "lark", f"start: {json_value(enforceable(schema))}"


class _Frame:
    def __init__(self, markup: Markup, rules: Rules) -> None:
        self._markup = markup
        self._rules = rules

    def around(self, answer: str) -> str:
        """The grammar of the model's reasoning, which stays free, and then of `answer`."""
        markup, rules, reasoning = self._markup, self._rules, ""
        if markup.calls:
            self._add_calls(markup.calls)
        if syntax := markup.reasoning:
            reasoning = (
                f"{rules.text_through(syntax.closer)} {_LINE_BREAKS * (not markup.channels)}"
            )
            if not markup.starts_reasoning:  # GLM starts a new line first
                new_line = '"\\n"?' * (not markup.channels and syntax.opener in rules.tokens)
                reasoning = f"({new_line} {rules.exactly(syntax.opener)} {reasoning})?"
        return "\n".join([f"start: {reasoning} ({answer})", *rules.lines])

    def enclosed(self, text: str) -> str:
        markup, exactly = self._markup, self._rules.exactly
        pairs = () if markup.starts_text else markup.around_text
        options = [f"{exactly(opener)} {text} {exactly(closer)}" for opener, closer in pairs]
        return " | ".join(options if options and markup.channels else [text, *options])

    def text_or_calls(self) -> str:
        syntax = self._markup.calls
        assert syntax
        if syntax.bare == "first":
            first = re.escape((syntax.start or syntax.call)[0])
            return self.enclosed(regex(rf"\s*[^{first}{{\s](?s:.*)")) + " | calls"
        if self._markup.channels:
            return f"{self.enclosed(ANY_TEXT)} | calls"
        return f"{self.enclosed(ANY_TEXT)} | {self._rules.text_through(syntax.opener)} opened"

    def _add_calls(self, syntax: ToolCallFormat) -> None:
        rules, more = self._rules, ""
        # Neighbouring texts are joined. The lexer is greedy, and never goes back to a shorter one.
        opener, ending = rules.exactly(syntax.opener), rules.exactly(syntax.end + syntax.closer)
        if syntax.bare == "first":
            opener = f"{opener}?" if syntax.opener in rules.tokens else ""
            closer = f"{rules.exactly(syntax.closer)}?" if syntax.closer in rules.tokens else ""
            ending = f"{rules.exactly(syntax.end)} {closer}"
        calls = [self._call(syntax, function) for function in self._markup.functions]

        def call_after(text: str) -> str:
            return rules.add(" | ".join(f"{rules.exactly(text + x)} {rest}" for x, rest in calls))

        if self._markup.may_call_many and syntax.separator is not None:
            more = f"{call_after(syntax.separator)}*"
        opened = f"opened: {call_after(syntax.start)} {more} {ending}"
        rules.lines += [f"calls: {opener} opened", opened]

    def _call(self, syntax: ToolCallFormat, function: Function) -> tuple[str, str]:
        """The text that it starts with, and a rule for the rest."""
        schema = enforceable({"type": "object"} | (function.parameters or _NO_ARGUMENTS))
        if not syntax.arguments:
            arguments = self._rules.add(json_value(schema))
        elif schema["type"] == "object":
            arguments = ArgumentGrammar(self._rules, schema).of(syntax.arguments)
        else:
            raise Invalid("A tool's parameters must have the type object.", "tools")
        placeholders = {"ARGUMENTS": arguments, "NUMBER": "/[0-9]{1,4}/"}
        head, *parts = re.split("(ARGUMENTS|NUMBER)", syntax.call)
        rest = " ".join(
            placeholders.get(part) or self._rules.exactly(part.replace("NAME", function.name))
            for part in parts
        )
        return head.replace("NAME", function.name), self._rules.add(rest)
