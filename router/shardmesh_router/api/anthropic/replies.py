"""The objects, events and errors of the Messages API."""

import dataclasses
import uuid

from shardmesh_router.api.anthropic.bodies import MessagesBody
from shardmesh_router.api.http.reply import Block, BlockReply
from shardmesh_router.errors import ContextOverflow, RequestError
from shardmesh_router.pieces import Piece
from shardmesh_router.processing.chat.history import arguments_object
from shardmesh_router.validation import Json

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, model: str, body: MessagesBody) -> None:
        super().__init__()
        self.id = f"msg_{uuid.uuid4().hex}"
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._max_tokens = body.max_tokens
        # A client that has not asked for thinking expects its text in the first block.
        thinking = body.thinking
        self._shows_thinking = thinking.type != "disabled" and thinking.display != "omitted"

    @classmethod
    def error(cls, error: RequestError) -> Json:
        message = str(error)
        if isinstance(error, ContextOverflow):  # agents compact their history on these words
            sizes = f"{error.prompt_tokens} tokens > {error.context - 1} maximum"
            message = f"prompt is too long: {sizes}"
        kind = _ERROR_TYPES.get(error.http_status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def chunks(self, piece: Piece) -> list[Json]:
        if piece.reasoning and not self._shows_thinking:
            piece = dataclasses.replace(piece, reasoning="")
        return super().chunks(piece)

    def _begin(self, piece: Piece) -> list[Json]:
        usage = _usage(piece) | {"output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": message | {"usage": usage}}]

    def _open(self, block: Block) -> list[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [self._about_block("start") | {"content_block": content}]

    def _delta(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return self._about_block("delta") | {"delta": {"type": kind, key: text}}

    def _close(self, block: Block, last: Piece | None = None) -> list[Json]:
        signature = {"delta": {"type": "signature_delta", "signature": self.id}}
        signing = [self._about_block("delta") | signature] if block.kind == "reasoning" else []
        return [*signing, self._about_block("stop")]

    def _end(self, last: Piece) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(last), "usage": _usage(last)}
        return [delta, {"type": "message_stop"}]

    def _result(self, last: Piece) -> Json:
        content = list(map(self._content, self._blocks))
        return {**self._head, "content": content, **self._stop(last), "usage": _usage(last)}

    def _about_block(self, event: str) -> Json:
        return {"type": f"content_block_{event}", "index": len(self._blocks) - 1}

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            call = {"id": block.call.id, "name": block.call.name}
            return {"type": "tool_use", **call, "input": arguments_object(block.text)}
        if block.kind == "reasoning":  # clients drop a block that has no signature
            return {"type": "thinking", "thinking": block.text, "signature": self.id}
        return {"type": "text", "text": block.text}

    def _stop(self, last: Piece) -> Json:
        sequence, reason = None, "end_turn"
        if last.finish_reason == "length":
            is_early = last.progress.completion_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_early else "max_tokens"
        elif last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            sequence, reason = last.stop_reason, "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(piece: Piece) -> Json:
    """The three counts of input add up to the prompt."""
    prompt, output, cached = piece.progress
    cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": prompt - cached, **cache, "output_tokens": output}
