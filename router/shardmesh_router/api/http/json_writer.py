"""JSON for replies. A large one is written in parts, since one call would hold the GIL."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Iterable, Iterator

as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode
_ITEMS_AT_ONCE = 64
_PART_CHARS = 2**18


class Large:
    """Items that are made and written one at a time."""

    def __init__(self, items: Iterable[object]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[object]:
        return iter(self._items)


def fragments(value: object) -> Iterator[str]:
    """The same text as `as_json` gives. Only an iterator's items are taken to be small."""
    if isinstance(value, dict):
        yield "{"
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' * bool(number)}{as_json(key)}:"
            yield from fragments(item)
        yield "}"
    elif isinstance(value, Large):
        yield "["
        yield from ("," * bool(number) + as_json(item) for number, item in enumerate(value))
        yield "]"
    elif isinstance(value, list):
        yield "["
        for number, item in enumerate(value):
            yield "," * bool(number)
            yield from fragments(item)
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        batches = iter(lambda: list(itertools.islice(value, _ITEMS_AT_ONCE)), [])
        for number, batch in enumerate(batches):
            yield "," * bool(number) + as_json(batch)[1:-1]
        yield "]"
    else:
        yield as_json(value)


async def in_parts(texts: Iterable[str]) -> AsyncIterator[bytes]:
    """Each part is made in a thread, once the one before has been taken."""
    rest = iter(texts)

    def next_part() -> bytes:
        part = bytearray()
        for text in rest:
            part += text.encode()
            if len(part) >= _PART_CHARS:
                break
        return bytes(part)

    while part := await asyncio.to_thread(next_part):
        yield part
