"""An answer's text, token by token, in constant time for each."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Releases text as soon as it is certain: whole characters that start no stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self.length = 0  # characters decoded, held ones included
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: bytes, *, last: bool = False) -> str:
        new = self._decoder.decode(token, final=last)
        self.length += len(new)
        text = self._held + new
        # The stop string that is complete first wins, however the text is cut into tokens.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        certain = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _start_of_possible_stop(self, text: str) -> int:
        earliest = len(text)
        for stop in self._stops:
            at = text.find(stop[0], 0, earliest)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, earliest)
            if at >= 0:
                earliest = at
        return earliest
