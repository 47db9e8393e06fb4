"""Reads a text that is still growing. Each step is a generator that pauses until more has come."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from shardmesh_router.processing.detokenizer import start_of_possible

T = TypeVar("T")
Parsing = Generator[None, None, T]
Give = Callable[[str], None]


class Scanner:
    def __init__(self) -> None:
        self.at = 0  # it can be set back, but not past the last `settle`
        self.ran_out = False  # a step has looked past the end of the answer
        self._text = ""
        self._has_ended = False

    def feed(self, text: str, *, last: bool) -> None:
        self._text += text
        self._has_ended = last

    def settle(self) -> str:
        """Forget what has been passed, and return it."""
        passed, self._text, self.at = self._text[: self.at], self._text[self.at :], 0
        return passed

    def pass_all(self) -> None:
        self.at = len(self._text)

    def peek(self) -> Parsing[str]:
        """The next character, or nothing at the end of the answer."""
        while self.at == len(self._text) and not self._has_ended:
            yield
        self.ran_out = self.at == len(self._text)
        return self._text[self.at : self.at + 1]

    def take(self) -> Parsing[str]:
        char = yield from self.peek()
        self.at += len(char)
        return char

    def take_while(self, fits: Callable[[str], bool]) -> Parsing[str]:
        start = self.at
        while (char := (yield from self.peek())) and fits(char):
            self.at += 1
        return self._text[start : self.at]

    def after_spaces(self) -> Parsing[str]:
        yield from self.take_while(str.isspace)
        return (yield from self.peek())

    def skip_exactly(self, text: str) -> Parsing[bool]:
        start = self.at
        for char in text:
            if (yield from self.take()) != char:
                self.at = start
                return False
        return True

    def skip(self, delimiter: str) -> Parsing[bool]:
        """Any white space may come before it, and in place of its own."""
        start = self.at
        for word in delimiter.split():
            yield from self.after_spaces()
            if not (yield from self.skip_exactly(word)):
                self.at = start
                return False
        return True

    def sees(self, delimiter: str) -> Parsing[bool]:
        start = self.at
        found = yield from self.skip(delimiter)
        self.at = start
        return found

    def until(self, delimiters: Sequence[str], give: Give, *, trims: bool = False) -> Parsing[str]:
        """Give out all before the first delimiter. Returns that, or nothing at the answer's end.

        With `trims` it stops before the white space that precedes either.
        """
        self.settle()
        while True:
            text = self._text
            end = len(text) if self._has_ended else start_of_possible(delimiters, text)
            hits = [(at, one) for one in delimiters if 0 <= (at := text.find(one)) <= end]
            end, found = min(hits, default=(end, ""))
            self.at = len(text[:end].rstrip()) if trims else end
            if self.at:
                give(self.settle())
            if found or self._has_ended:
                self.ran_out = not found
                return found
            yield
