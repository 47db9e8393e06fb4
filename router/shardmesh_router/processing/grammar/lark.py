"""Writes rules in llguidance's Lark."""

import json
import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from shardmesh_router.errors import Invalid
from shardmesh_router.validation import Json

# Room to indent. With no bound, a small model can write white space until its tokens run out.
_JSON_STYLE = {"whitespace_pattern": r"[ \t]{1,2}|\r?\n[ \t]{0,40}"}
_MAX_CHARS = 2**19
ANY_TEXT = "/(?s:.*)/"
# llguidance sees at once that nothing is outside this. With ANY_TEXT it searches, and gives up.
_ANY_BYTES = '(~("a" & "b"))'


def check_size(characters: int, field: str = "tools") -> None:
    if characters > _MAX_CHARS:
        raise Invalid(f"Its grammar is over the limit of {_MAX_CHARS} characters.", field)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def json_value(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


class Rules:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the added tokens that delimiters are made of."""
        self.lines: list[str] = []
        self.tokens = tokens
        self._count = self._size = 0
        longest_first = sorted(tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def name(self, kind: str = "r") -> str:
        """A new one. In capitals, it names a terminal."""
        self._count += 1
        return f"{kind}{self._count}"

    def add(self, body: str, kind: str = "r", option: str = "") -> str:
        self._size += len(body)
        check_size(self._size)
        self.lines.append(f"{(name := self.name(kind))}{option}: {body}")
        return name

    def exactly(self, text: str) -> str:
        """A delimiter that is a token must be that token, as in the model's training."""
        return " ".join(
            f"<[{self.tokens[part]}]>" if part in self.tokens else literal(part)
            for part in self._token.split(text)
            if part
        )

    def text_through(self, delimiter: str, body: str = "") -> str:
        """Any text, or a terminal's, that ends at the first delimiter."""
        spelt, *rest = self._token.split(delimiter, 1)
        if not body and not rest:
            return self.add(f"{ANY_TEXT} {literal(delimiter)}", option="[lazy]")
        if body:
            body = f"(({body}) & ~({ANY_TEXT} {literal(delimiter.strip())} {_ANY_BYTES}))"
        # One terminal, since the lexer is greedy and would take the delimiter's start for text.
        text = self.add(f"{body or ANY_TEXT} {literal(spelt) if spelt else ''}", "T")
        return f"{text} {self.exactly(''.join(rest))}"
