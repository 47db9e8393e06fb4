"""Parses a client's JSON, unless it has so many parts that parsing would pause other streams."""

import contextlib
import contextvars
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pydantic_core

MAX_CONTAINERS = 2**16
MAX_STRINGS = 2**19
MAX_VALUES = 1_500_000  # 8 MiB of real token ids have fewer
_used = contextvars.ContextVar[Counter[str]]("used")


class TooManyParts(ValueError):
    pass


@contextlib.contextmanager
def shared_limits() -> Iterator[None]:
    """All that is parsed within counts together, as a body does with the JSON in its strings."""
    token = _used.set(Counter())
    try:
        yield
    finally:
        _used.reset(token)


def parse_json(data: bytes) -> Any:
    """Raises ValueError."""
    count_parts(data)
    return pydantic_core.from_json(data)


def count_parts(data: bytes) -> None:
    used = _used.get(Counter())
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    used["strings"] += unescaped.count(b'"') // 2
    if used["strings"] > MAX_STRINGS:
        raise TooManyParts(f"A request may have at most {MAX_STRINGS} keys and strings")
    structure = b"".join(unescaped.split(b'"')[::2])
    used["containers"] += structure.count(b"{") + structure.count(b"[")
    if used["containers"] > MAX_CONTAINERS:
        raise TooManyParts(f"A request may have at most {MAX_CONTAINERS} objects and lists")
    used["values"] += structure.count(b",")
    if used["values"] > MAX_VALUES:
        raise TooManyParts(f"A request may have at most {MAX_VALUES} values")
