"""What both client protocols send back: an answer, piece by piece."""

import asyncio
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from shardmesh_router.processing.logprobs import Logprobs

T = TypeVar("T")
FinishReason = Literal["stop", "length", "tool_calls"]
_MANY_LOGPROBS = 2**10
_MANY_TOKENS = 2**16


class ToolCall(NamedTuple):
    """Only a call's first piece has its id and name."""

    number: int
    id: str = ""
    name: str = ""
    arguments: str = ""


class Usage(NamedTuple):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


@dataclass(slots=True)
class Piece:
    """What is new in one answer since its last piece."""

    index: int
    fingerprint: str = ""
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: MutableSequence[int] = field(default_factory=list)
    logprobs: Logprobs | None = None
    prompt_token_ids: Sequence[int] = ()
    prompt_logprobs: Logprobs | None = None  # from its first token on
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    progress: Usage = field(default_factory=Usage)  # of this answer so far
    reasoning_tokens: int = 0  # of those, up to the last that added reasoning
    token_seconds: tuple[float, float] = (0, 0)  # until the request's first and last, with `usage`
    usage: Usage | None = None  # of all the request's answers, in the last piece of all


def merge_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    by_number: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_number.setdefault(piece.number, []).append(piece)
    return [
        parts[0]._replace(arguments="".join(part.arguments for part in parts))
        for parts in by_number.values()
    ]


def is_large(pieces: Sequence[Piece]) -> bool:
    """Whether they take so long to write that other streams must go on meanwhile."""
    tokens = logprobs = 0
    for piece in pieces:
        tokens += len(piece.token_ids) + len(piece.prompt_token_ids)
        if piece.logprobs or piece.prompt_logprobs:
            logprobs += sum(one.size for one in (piece.logprobs, piece.prompt_logprobs) if one)
    return tokens > _MANY_TOKENS or logprobs > _MANY_LOGPROBS


async def rendered(pieces: Sequence[Piece], render: Callable[[], T]) -> T:
    return await asyncio.to_thread(render) if is_large(pieces) else render()
