"""Joins pieces as they come, for a request that is not streamed."""

import dataclasses
import io
from array import array
from collections.abc import AsyncGenerator

from shardmesh_router.errors import Invalid
from shardmesh_router.pieces import Piece, ToolCall, Usage

MAX_TOKENS = 2**24
MAX_LOGPROBS = 2**22


class WholeAnswer:
    def __init__(self, first: Piece) -> None:
        self._whole = dataclasses.replace(first, token_ids=array("I"), logprobs=None, usage=None)
        self._text, self._reasoning = bytearray(), bytearray()
        self._calls: dict[int, tuple[ToolCall, io.StringIO]] = {}

    def add(self, piece: Piece) -> None:
        whole = self._whole
        self._text += piece.text.encode()
        self._reasoning += piece.reasoning.encode()
        for call in piece.tool_calls:
            self._calls.setdefault(call.number, (call, io.StringIO()))[1].write(call.arguments)
        whole.token_ids.extend(piece.token_ids)
        if whole.logprobs and piece.logprobs:
            whole.logprobs.extend(piece.logprobs)
        whole.logprobs = whole.logprobs or piece.logprobs
        whole.finish_reason, whole.stop_reason = piece.finish_reason, piece.stop_reason
        whole.progress, whole.reasoning_tokens = piece.progress, piece.reasoning_tokens
        whole.token_seconds = piece.token_seconds

    def joined(self) -> Piece:
        return dataclasses.replace(
            self._whole,
            text=self._text.decode(),
            reasoning=self._reasoning.decode(),
            tool_calls=[
                call._replace(arguments=text.getvalue()) for call, text in self._calls.values()
            ],
        )


async def collect(stream: AsyncGenerator[Piece, None]) -> tuple[list[Piece], Usage]:
    answers: dict[int, WholeAnswer] = {}
    tokens = logprobs = 0
    async for piece in stream:
        tokens += len(piece.token_ids)
        logprobs += piece.logprobs.size if piece.logprobs else 0
        if tokens > MAX_TOKENS or logprobs > MAX_LOGPROBS:
            limit = (
                f"A reply that is not streamed is limited to {MAX_TOKENS} tokens and "
                f"{MAX_LOGPROBS} log-probabilities, top ones included. Stream it, or ask for less."
            )
            await stream.athrow(Invalid(limit, "stream"))  # so that its record has the reason
        if piece.index not in answers:
            answers[piece.index] = WholeAnswer(piece)
        answers[piece.index].add(piece)
    assert piece.usage
    return [answers[index].joined() for index in sorted(answers)], piece.usage
