"""OpenAI's response objects."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from shardmesh_router.answer import Logprob, Piece

Json = dict[str, Any]


def error_object(message: str, kind: str, field: str | None = None) -> Json:
    return {"error": {"message": message, "type": kind, "param": field, "code": None}}


class Reply(ABC):
    """The objects of one response, whole or streamed."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, *, include_usage: bool) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._include_usage = include_usage

    def whole(self, answer: Piece) -> Json:
        choices = [self._choice(answer, self._whole_content(answer))]
        return {**self._head, "object": self.whole_object, "choices": choices, **_usage(answer)}

    def opening_chunks(self) -> list[Json]:
        return []

    def chunks(self, piece: Piece) -> list[Json]:
        chunks = []
        if piece.text or piece.logprobs or piece.finish_reason:
            chunks.append(self._chunk([self._choice(piece, self._chunk_content(piece))]))
        if piece.usage and self._include_usage:
            chunks.append(self._chunk([]) | _usage(piece))
        return chunks

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._include_usage else {}
        return {**self._head, "object": self.chunk_object, "choices": choices, **usage}

    def _choice(self, piece: Piece, content: Json) -> Json:
        logprobs = self._logprobs(piece) if piece.logprobs else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    @abstractmethod
    def _whole_content(self, answer: Piece) -> Json: ...

    @abstractmethod
    def _chunk_content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_content(self, answer: Piece) -> Json:
        return {"text": answer.text}

    def _chunk_content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Json:
        tops: list[dict[str, float]] = []
        for entry in piece.logprobs:
            tops.append({})
            for option in (*entry.top, entry.chosen):  # of two that read alike, the likelier stays
                tops[-1].setdefault(option.token, option.logprob)
        return {
            "tokens": [entry.chosen.token for entry in piece.logprobs],
            "token_logprobs": [entry.chosen.logprob for entry in piece.logprobs],
            "top_logprobs": tops,
            "text_offset": [entry.text_offset for entry in piece.logprobs],
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self._chunk([self._choice(Piece(), {"delta": delta})])]

    def _whole_content(self, answer: Piece) -> Json:
        return {"message": {"role": "assistant", "content": answer.text}}

    def _chunk_content(self, piece: Piece) -> Json:
        return {"delta": {"content": piece.text}}

    def _logprobs(self, piece: Piece) -> Json:
        def option(entry: Logprob) -> Json:
            return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.raw)}

        return {
            "content": [
                option(entry.chosen) | {"top_logprobs": list(map(option, entry.top))}
                for entry in piece.logprobs
            ]
        }


def _usage(piece: Piece) -> Json:
    assert piece.usage
    prompt, completion, cached = piece.usage
    return {
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
    }
