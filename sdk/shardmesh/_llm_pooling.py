"""Cuts any number of inputs to embed or score into requests, and runs a few at a time."""

import collections
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from shardmesh._errors import InvalidRequestError, translated_errors

_INPUTS, _CHARACTERS = 256, 2**20  # in one request
_IN_FLIGHT = 3


def responses(
    sizes: Sequence[int], models: Sequence[str], send: Callable[[slice], Any], address: str
) -> Generator[Any, None, None]:
    """In order. `send` starts a call for some inputs. Closing this cancels the rest."""
    parts, running = _parts(sizes, models), collections.deque[tuple[slice, Any]]()
    try:
        while True:
            while len(running) < _IN_FLIGHT and (part := next(parts, None)):
                running.append((part, send(part)))
            if not running:
                return
            yield _result(*running[0], address)
            running.popleft()
    finally:
        for _, call in running:
            call.cancel()


def _parts(sizes: Sequence[int], models: Sequence[str]) -> Iterator[slice]:
    first = total = 0
    for index, size in enumerate(sizes):
        is_full = index - first == _INPUTS or total + size > _CHARACTERS
        if index > first and (is_full or models[index] != models[first]):
            yield slice(first, index)
            first, total = index, 0
        total += size
    if sizes:
        yield slice(first, len(sizes))


def _result(part: slice, call: Any, address: str) -> Any:
    try:
        with translated_errors(address):
            return call.result()  # keepalives bound the wait
    except InvalidRequestError as error:
        if not (place := re.fullmatch(r"(\w+)\[(\d+)\]", error.field or "")):
            raise
        field = f"{place[1]}[{part.start + int(place[2])}]"
        raise InvalidRequestError(str(error).replace(place[0], field, 1), field) from None
