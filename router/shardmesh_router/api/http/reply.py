"""What an API has to say about one request, whole or streamed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal, NamedTuple

from shardmesh_router.errors import RequestError
from shardmesh_router.pieces import Piece, ToolCall, Usage
from shardmesh_router.validation import Json


class Reply(ABC):
    """The defaults are those of OpenAI's completions."""

    id: str
    names_events = False  # by their `type`
    ending = b"data: [DONE]\n\n"

    @classmethod
    def error(cls, error: RequestError) -> Json:
        about = {"type": error.kind, "param": error.field, "code": error.code or None}
        return {"error": {"message": str(error), **about}}

    def failure(self, error: RequestError) -> list[Json]:
        """The last events of a stream that has begun."""
        return [self.error(error)]

    @abstractmethod
    def whole(self, answers: list[Piece], usage: Usage) -> Json: ...

    @abstractmethod
    def chunks(self, piece: Piece) -> list[Json]: ...


class Block(NamedTuple):
    """A run of an answer that is all reasoning, all text, or one call's arguments."""

    kind: Literal["reasoning", "text", "call"]
    parts: list[str]
    call: ToolCall = ToolCall(0)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(Reply):
    """For the APIs that open a block, add to it, and close it before the next."""

    names_events = True
    ending = b""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._has_begun = False

    def whole(self, answers: list[Piece], usage: Usage) -> Json:
        self.chunks(answers[0])
        return self._result(answers[0])

    def chunks(self, piece: Piece) -> list[Json]:
        events = [] if self._has_begun else self._begin(piece)
        self._has_begun = True
        for new, text in self._runs(piece):
            last = self._blocks[-1] if self._blocks else None
            if not last or last.kind != new.kind or new.call.id:
                events += self._close(last) if last else []
                self._blocks.append(new)
                events += self._open(new)
            if text:
                self._blocks[-1].parts.append(text)
                events.append(self._delta(self._blocks[-1], text))
        if piece.finish_reason:
            events += self._close(self._blocks[-1], piece) if self._blocks else []
            events += self._end(piece)
        return events

    def _runs(self, piece: Piece) -> Iterator[tuple[Block, str]]:
        calls = [(Block("call", [], call), call.arguments) for call in piece.tool_calls]
        going_on = 1 if calls and not calls[0][0].call.id else 0  # that call comes first
        yield from calls[:going_on]
        if piece.reasoning:
            yield Block("reasoning", []), piece.reasoning
        if piece.text:
            yield Block("text", []), piece.text
        yield from calls[going_on:]

    @abstractmethod
    def _begin(self, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _close(self, block: Block, last: Piece | None = None) -> list[Json]: ...

    @abstractmethod
    def _end(self, last: Piece) -> list[Json]: ...

    @abstractmethod
    def _result(self, last: Piece) -> Json: ...
