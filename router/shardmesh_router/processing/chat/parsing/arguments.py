"""Turns a call's arguments into JSON as they come, whichever way the model writes them."""

import codecs
import contextlib
import re
from collections.abc import Callable

from pydantic_core import from_json

from shardmesh_router.processing.chat.formats import PYTHON, Literals, Tags, json_text
from shardmesh_router.processing.chat.parsing.scanner import Give, Parsing, Scanner
from shardmesh_router.processing.chat.schemas import type_of

TypesOf = Callable[[str], set[str]]
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_FIRST_CHARACTERS = {
    "null": "nN",
    "boolean": "tfTF",
    "number": "-0123456789",
    "array": "[(",
    "object": "{",
}
_ESCAPE_DIGITS = {"x": 2, "u": 4, "U": 8}
_ESCAPES = dict(zip("abfnrtv0\\'\"/", "\a\b\f\n\r\t\v\0\\'\"/", strict=True)) | {"\n": ""}


def read_json(text: Scanner, give: Give) -> Parsing[None]:
    """Go to the end of a JSON value, without checking it."""
    depth, is_in_string, is_escaped = 0, False, False
    yield from text.after_spaces()
    while char := (yield from text.peek()):
        if is_in_string:
            is_in_string = is_escaped or char != '"'
            is_escaped = not is_escaped and char == "\\"
        elif char in ",]}" and not depth:
            return
        else:
            is_in_string = char == '"'
            depth += (char in "[{") - (char in "]}")
        give(char)
        text.at += 1
        if char in '"]}' and not depth and not is_in_string:
            return


def read_tags(text: Scanner, tags: Tags, types_of: TypesOf, give: Give) -> Parsing[None]:
    before_key, after_key, after_value = tags.around(is_string=True)
    closers = [after_value, after_value.lstrip()]
    padding, separator = after_key[len(after_key.rstrip()) :], ""
    give("{")
    while (yield from text.skip(before_key)):
        key = (yield from text.take_while(lambda char: char != after_key[0])).strip()
        if (yield from text.skip(after_key)):
            types = {"string"} if tags.json_pair else types_of(key)
        elif tags.json_pair and (yield from text.skip(tags.around(is_string=False)[1])):
            types = set()
        else:
            return
        yield from text.skip_exactly(padding)
        give(f"{separator}{json_text(key)}: ")
        if not (yield from _bare_value(text, closers, types, give)):
            return
        separator = ", "
    if not text.ran_out:  # a call that was cut off must not look whole
        give("}")


def _bare_value(text: Scanner, closers: list[str], types: set[str], give: Give) -> Parsing[bool]:
    """A string that ends at a closer, or the text of a value of another of the `types`."""
    start = text.at
    first = yield from text.after_spaces()
    text.at = start
    if "string" in types and not any(first in _FIRST_CHARACTERS.get(one, "") for one in types):
        give('"')
        if closer := (yield from text.until(closers, lambda part: give(_escaped(part)))):
            give('"')
    else:
        parts: list[str] = []
        if closer := (yield from text.until(closers, parts.append)):
            give(_typed("".join(parts), types))
    text.at += len(closer)
    return bool(closer)


def _typed(written: str, types: set[str]) -> str:
    """As JSON. It is a string unless it reads as another of the `types`, or as JSON if none."""
    for read in (str, _from_python) if types else (str,):
        candidate = read(written)
        with contextlib.suppress(ValueError):
            kind = type_of(from_json(candidate.encode(), allow_inf_nan=False))
            if not types or (kind in types and kind != "string"):
                return candidate.strip()
    return json_text(written)


def _from_python(written: str) -> str:
    """Templates that print a value with Jinja's default have taught their models Python."""
    text, parts = Scanner(), list[str]()
    text.feed(f"(value={written})", last=True)
    next(read_literals(text, PYTHON, lambda _: set(), parts.append), None)
    return "".join(parts).removeprefix('{"value": ').removesuffix("}")


def read_literals(text: Scanner, syntax: Literals, types_of: TypesOf, give: Give) -> Parsing[None]:
    """The scanner is at the opening bracket. Commas are put in where they belong."""
    closers, comma = ["}"], ""
    yield from text.take()
    give("{")
    while closers and (char := (yield from text.after_spaces())):
        if char in ",)]}":
            text.at += 1
            if char != ",":
                give(closers.pop())
                comma = ", "
            continue
        give(comma)
        comma, types = ", ", set[str]()
        if closers[-1] == "}":
            key = yield from _key(text, syntax)
            give(f"{json_text(key)}: ")
            types = types_of(key) if len(closers) == 1 else types
        if (char := (yield from text.after_spaces())) and char in "([{":
            text.at += 1
            give("{" if char == "{" else "[")
            closers.append("}" if char == "{" else "]")
            comma = ""
        else:
            yield from _scalar(text, syntax, types, give)


def _key(text: Scanner, syntax: Literals) -> Parsing[str]:
    parts: list[str] = []
    if quote := (yield from _opening_quote(text, syntax)):
        yield from _string(text, syntax, quote, parts.append)
    parts.append((yield from text.take_while(lambda char: char not in ":=,)]}")).strip())
    if not (yield from text.skip_exactly(":")):
        yield from text.skip_exactly("=")
    return "".join(parts)


def _scalar(text: Scanner, syntax: Literals, types: set[str], give: Give) -> Parsing[None]:
    if not (quote := (yield from _opening_quote(text, syntax))):
        word = (yield from text.take_while(lambda char: char not in ",)]}")).strip()
        if not text.ran_out:
            give(json_text(word) if types == {"string"} else _bare_word(word))
    elif not types or "string" in types:
        give('"')
        if (yield from _string(text, syntax, quote, lambda part: give(_escaped(part)))):
            give('"')
    else:  # some templates quote every value
        parts: list[str] = []
        if (yield from _string(text, syntax, quote, parts.append)):
            give(_typed("".join(parts), types))


def _bare_word(word: str) -> str:
    return _WORDS.get(word.lower()) or _typed(word, set())


def _opening_quote(text: Scanner, syntax: Literals) -> Parsing[str]:
    for quote in filter(None, (syntax.quote, '"""', "'''", '"', "'")):
        if (yield from text.skip_exactly(quote)):
            return quote
    return ""


def _string(text: Scanner, syntax: Literals, quote: str, give: Give) -> Parsing[bool]:
    """The rest of a string, and whether it was closed."""
    stops = [quote] if quote == syntax.quote else [quote, "\\"]
    pairs = codecs.getincrementaldecoder("utf-16-le")("replace")  # JSON escapes an emoji's halves

    def add(part: str, *, last: bool = False) -> None:
        give(pairs.decode(part.encode("utf-16-le", "surrogatepass"), last))

    while (found := (yield from text.until(stops, add))) == "\\":
        text.at += 1
        add((yield from _escape(text)))
    add("", last=True)
    text.at += len(found)
    return bool(found)


def _escape(text: Scanner) -> Parsing[str]:
    letter, digits = (yield from text.take()), ""
    if letter not in _ESCAPE_DIGITS:
        return _ESCAPES.get(letter, f"\\{letter}")
    while len(digits) < _ESCAPE_DIGITS[letter] and re.match(
        "[0-9a-fA-F]", (yield from text.peek())
    ):
        digits += yield from text.take()
    is_valid = len(digits) == _ESCAPE_DIGITS[letter] and int(digits, 16) <= 0x10FFFF
    return chr(int(digits, 16)) if is_valid else f"\\{letter}{digits}"


def _escaped(text: str) -> str:
    return json_text(text)[1:-1]
