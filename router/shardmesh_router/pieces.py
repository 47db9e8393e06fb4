"""What both client protocols send back. A whole answer is its pieces joined."""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
FinishReason = Literal["stop", "length", "tool_calls"]
_MANY_LOGPROBS = 256


class Logprob(NamedTuple):
    token_id: int
    raw: bytes
    logprob: float
    rank: int

    @property
    def token(self) -> str:
        return self.raw.decode(errors="replace")


class TokenLogprobs(NamedTuple):
    chosen: Logprob
    top: list[Logprob]
    text_offset: int  # characters of the text before this token


class ToolCall(NamedTuple):
    """Only a call's first piece has its id and name."""

    number: int
    id: str = ""
    name: str = ""
    arguments: str = ""


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(slots=True)
class Piece:
    """What is new in one answer since its last piece."""

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # from its first token on
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    usage: Usage | None = None  # of all the request's answers, in the last piece of all


def merge_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    by_number: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_number.setdefault(piece.number, []).append(piece)
    return [
        parts[0]._replace(arguments="".join(part.arguments for part in parts))
        for parts in by_number.values()
    ]


def join_by_answer(pieces: Iterable[Piece]) -> list[Piece]:
    by_index: dict[int, list[Piece]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [_join(by_index[index]) for index in sorted(by_index)]


async def collect(stream: AsyncIterable[Piece]) -> tuple[list[Piece], Usage]:
    pieces = [piece async for piece in stream]
    assert pieces[-1].usage
    return join_by_answer(pieces), pieces[-1].usage


async def rendered(pieces: list[Piece], render: Callable[[], T]) -> T:
    """Many log-probabilities take so long to write that other streams must go on meanwhile."""
    count = 0
    for piece in pieces:
        count += len(piece.logprobs) + len(piece.prompt_logprobs)
    return await asyncio.to_thread(render) if count > _MANY_LOGPROBS else render()


def _join(pieces: list[Piece]) -> Piece:
    first, last = pieces[0], pieces[-1]
    if first is last:
        return first
    return Piece(
        first.index,
        "".join(piece.text for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        merge_calls(call for piece in pieces for call in piece.tool_calls),
        [token_id for piece in pieces for token_id in piece.token_ids],
        [logprobs for piece in pieces for logprobs in piece.logprobs],
        first.prompt_token_ids,
        first.prompt_logprobs,
        last.finish_reason,
        last.stop_reason,
    )
