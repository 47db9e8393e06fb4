"""Takes an answer apart into reasoning, text and calls. What turns out to be no call stays text."""

import re

from shardmesh_router.pieces import Piece, merge_calls
from shardmesh_router.processing.chat.formats import NAMESPACE, Channels, ReasoningFormat
from shardmesh_router.processing.chat.markup import Markup
from shardmesh_router.processing.chat.parsing.arguments import read_json
from shardmesh_router.processing.chat.parsing.calls import CallReader
from shardmesh_router.processing.chat.parsing.scanner import Give, Parsing, Scanner

_LONGEST_HEADER = 300


class MarkupParser:
    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._text = Scanner()
        self._calls = markup.calls and CallReader(self._text, markup.calls, markup)
        self._piece = Piece(0)
        self._parsing = None
        if markup.channels:
            self._parsing = self._messages(markup.channels)
        elif markup.texts:
            self._parsing = self._answer()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.count)

    @property
    def is_done(self) -> bool:
        """The answer has made the last call that it may."""
        return bool(self._calls and self._calls.is_done)

    def read(self, text: str, piece: Piece, *, last: bool) -> None:
        if not self._parsing:
            piece.text += text
            return
        self._piece = piece
        self._text.feed(text, last=last)
        next(self._parsing, None)
        if self._calls and self._calls.found:
            piece.tool_calls = merge_calls([*piece.tool_calls, *self._calls.found])
            self._calls.found.clear()

    def _add_text(self, text: str) -> None:
        self._piece.text += text

    def _add_reasoning(self, text: str) -> None:
        self._piece.reasoning += text

    def _answer(self) -> Parsing[None]:
        text, calls = self._text, self._calls
        dropped = [one for pair in self._markup.around_text for one in pair]
        if reasoning := self._markup.reasoning:
            dropped += yield from self._reasoning(reasoning)
        openers = [calls.format.opener] if calls else []
        if calls and calls.format.bare == "first":
            yield from calls.read(needs_tool=True)
        elif calls and calls.format.bare and not self._markup.constrains_calls:
            openers.append(calls.head)
        while not self.is_done:
            found = yield from text.until(openers + dropped, self._add_text, trims=bool(calls))
            if found in openers:
                yield from self._calls_or(self._add_text, needs_tool=False)
            elif found:
                yield from text.skip(found)
            else:
                text.pass_all()
                self._add_text("" if self.has_calls else text.settle())
                return

    def _reasoning(self, syntax: ReasoningFormat) -> Parsing[list[str]]:
        """Returns the closer, if that is still to come."""
        text, calls, stops = self._text, self._calls, [syntax.closer]
        if not self._markup.starts_reasoning:
            if not (yield from text.skip(syntax.opener)):
                return []
            yield from text.skip_exactly(syntax.opener[len(syntax.opener.rstrip()) :])
        # No grammar holds within the reasoning.
        if calls and calls.format.ends_reasoning and not self._markup.constrains_calls:
            stops.append(calls.format.opener)
        while (found := (yield from text.until(stops, self._add_reasoning))) in stops[1:]:
            if (yield from self._calls_or(self._add_reasoning, needs_tool=True)):
                return [syntax.closer]
        text.at += len(found)
        yield from text.take_while("\n".__eq__)
        text.settle()
        return []

    def _calls_or(self, give: Give, *, needs_tool: bool) -> Parsing[bool]:
        """The calls that follow, or else their first character as text."""
        assert self._calls
        if (yield from self._calls.read(needs_tool=needs_tool)):
            return True
        yield from self._text.after_spaces()
        yield from self._text.take()
        give(self._text.settle())
        return False

    def _messages(self, syntax: Channels) -> Parsing[None]:
        text, calls, has_header = self._text, self._calls, not self._markup.starts_text
        while not self.is_done and (yield from text.peek()):
            header = (yield from self._header(syntax)) if has_header else ""
            recipient = re.search(r"to=([\w.:-]+)", header)
            name = recipient[1].removeprefix(NAMESPACE) if recipient else ""
            give, has_header = self._add_text, True
            if calls and recipient and (NAMESPACE in recipient[1] or name in calls.schemas):
                calls.begin(name)
                yield from read_json(text, calls.add_arguments)
                calls.is_done = not text.ran_out  # the model now expects the result
                return
            if self._markup.reasoning and re.search(rf"{re.escape(syntax.channel)} *ana", header):
                give = self._add_reasoning
            end = yield from text.until([syntax.end, syntax.call], give)
            text.at += len(end)

    def _header(self, syntax: Channels) -> Parsing[str]:
        """Empty if the model has gone straight to its text."""
        text = self._text
        text.settle()
        for start in (syntax.start, syntax.channel, "to="):
            if (yield from text.sees(start)):
                while text.at < _LONGEST_HEADER and not (yield from text.skip(syntax.body)):
                    if not (yield from text.take()):
                        break
                if text.at < _LONGEST_HEADER:
                    return text.settle()
                text.at = 0
        return ""
