"""Reads tool calls. A call starts once its name is known, and its arguments follow as they come."""

import functools
import json
import re
import secrets
import string

from shardmesh_router.pieces import ToolCall
from shardmesh_router.processing.chat.formats import (
    CALL_ID_DELIMITER,
    NAMESPACE,
    Literals,
    Tags,
    ToolCallFormat,
)
from shardmesh_router.processing.chat.markup import Markup
from shardmesh_router.processing.chat.parsing.arguments import read_json, read_literals, read_tags
from shardmesh_router.processing.chat.parsing.scanner import Give, Parsing, Scanner
from shardmesh_router.processing.chat.schemas import argument_types


class CallReader:
    def __init__(self, text: Scanner, call_format: ToolCallFormat, markup: Markup) -> None:
        self.count = 0
        self.is_done = False  # the answer has made the one call that it may
        self.found: list[ToolCall] = []
        self.schemas = {function.name: function.parameters for function in markup.functions}
        self.format = call_format
        head, self._neck, self._tail = re.split("NAME|ARGUMENTS", call_format.call)
        self.head = head.removesuffix(NAMESPACE)
        self._text = text
        self._many = markup.may_call_many

    def read(self, *, needs_tool: bool) -> Parsing[bool]:
        """The calls that start here. If there are none, the scanner stays where it was.

        With `needs_tool`, or without the opener, only a tool's name tells a call from other text.
        """
        text, syntax, start, count = self._text, self.format, self._text.at, self.count
        is_delimited = (yield from text.skip(syntax.opener)) and syntax.bare != "first"
        needs_tool = needs_tool or not is_delimited
        # Mistral's models mix their two formats up.
        is_list = syntax.ids == "short" and (yield from text.after_spaces()) in ("[", "{")
        yield from text.skip(syntax.start.replace("[", "") if syntax.is_object else "")
        if syntax.is_object or is_list:
            yield from self._objects(needs_tool)
        elif (yield from text.skip(syntax.start)):
            yield from self._named_calls(needs_tool)
        text.at = start if self.count == count else 0
        return self.count > count

    def begin(self, name: str) -> None:
        if self.format.ids == "short":
            id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        else:
            id = f"call_{secrets.token_hex(12)}"
        self.found.append(ToolCall(self.count, id, name))
        self.count += 1

    def add_arguments(self, text: str) -> None:
        self.found.append(ToolCall(self.count - 1, arguments=text))

    def _named_calls(self, needs_tool: bool) -> Parsing[None]:
        text, syntax, count = self._text, self.format, self.count
        while (yield from self._named_call(needs_tool)):
            yield from self._drop(self._tail)
            if self.is_done or not (yield from text.skip(syntax.separator or "")):
                break
        if self.count > count and not self.is_done:
            text.at = 0
            yield from self._drop(syntax.end)
            yield from self._drop(syntax.closer)

    def _named_call(self, needs_tool: bool) -> Parsing[bool]:
        text, syntax = self._text, self.format.arguments
        name = yield from self._name()
        if not name or (needs_tool and name not in self.schemas):
            return False
        has_neck = yield from text.skip(self._neck.removeprefix(":NUMBER"))
        if not isinstance(syntax, Tags):
            starts = (yield from text.after_spaces()) == (syntax.brackets[0] if syntax else "{")
        elif self._neck:
            starts = has_neck
        else:
            first_tag = syntax.around(is_string=True)[0]
            starts = (yield from text.sees(first_tag)) or (yield from text.sees(self.format.closer))
        if not starts:
            return False
        self.begin(name)
        types_of = functools.cache(functools.partial(argument_types, self.schemas.get(name)))
        if isinstance(syntax, Tags):
            yield from read_tags(text, syntax, types_of, self.add_arguments)
        elif isinstance(syntax, Literals):
            yield from read_literals(text, syntax, types_of, self.add_arguments)
        else:
            yield from read_json(text, self.add_arguments)
        self._end()
        return True

    def _name(self) -> Parsing[str]:
        text = self._text
        if not (yield from text.skip(self.head)):
            return ""
        yield from text.after_spaces()
        name = yield from text.take_while(lambda char: char.isalnum() or char in "_.:-")
        if self.format.ids == "named":
            name = re.sub(r":\d+$", "", name).removeprefix(NAMESPACE)
        elif self.format.ids == "short" and (yield from text.skip(CALL_ID_DELIMITER)):
            yield from text.take_while(str.isalnum)
        return name

    def _objects(self, needs_tool: bool) -> Parsing[None]:
        """Any of these formats may have brackets, commas or semicolons."""
        text = self._text
        yield from text.skip("[")
        while (yield from self._object_call(needs_tool)) and not self.is_done:
            for delimiter in (",", ";", "]", self.format.closer):
                if (yield from text.skip(delimiter)):
                    text.settle()
            if not (yield from text.sees("{")):
                return

    def _object_call(self, needs_tool: bool) -> Parsing[bool]:
        text, name, early, has_arguments = self._text, "", list[str](), False
        separator = "{"
        while (yield from text.skip(separator)):
            separator, key = ",", (yield from self._string())
            if not (yield from text.skip(":")):
                break
            if key in ("name", "tool_name") and not name:
                name = yield from self._string()
                if not name or (needs_tool and name not in self.schemas):
                    return False
                self.begin(name)
                self.add_arguments("".join(early))
            elif key in ("arguments", "parameters") and not has_arguments:
                give = self.add_arguments if name else early.append
                has_arguments = yield from self._json_arguments(give)
            else:
                yield from read_json(text, lambda _: None)
        if not name:
            return False
        if (yield from text.skip("}")) and not has_arguments:
            self.add_arguments("{}")
        self._end()
        return True

    def _json_arguments(self, give: Give) -> Parsing[bool]:
        first = yield from self._text.after_spaces()
        if first == '"':  # some models write them as OpenAI's API does
            give(text := (yield from self._string()))
            return bool(text)
        yield from read_json(self._text, give if first == "{" else lambda _: None)
        return first == "{"

    def _string(self) -> Parsing[str]:
        """Empty if what follows is no valid one."""
        chars: list[str] = []
        if (yield from self._text.after_spaces()) == '"':
            yield from read_json(self._text, chars.append)
        try:
            return str(json.loads("".join(chars), strict=False)).encode().decode()
        except ValueError:  # also half a surrogate pair, which no protocol could send
            return ""

    def _drop(self, delimiter: str) -> Parsing[None]:
        if not self.is_done:
            yield from self._text.skip(delimiter)
            self._text.settle()

    def _end(self) -> None:
        self.is_done = not self._many and not self._text.ran_out
        if self._text.ran_out:  # what is left began a delimiter
            self._text.pass_all()
        self._text.settle()
