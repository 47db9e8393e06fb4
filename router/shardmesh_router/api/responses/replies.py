"""The objects and events of the Responses API."""

import itertools
import time
import uuid
from typing import Any

from shardmesh_router.api.http.reply import Block, BlockReply
from shardmesh_router.api.responses.bodies import ResponsesBody
from shardmesh_router.errors import RequestError
from shardmesh_router.pieces import Piece
from shardmesh_router.validation import Json

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
_ECHOED |= {"text", "tool_choice", "tools", "truncation"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseReply(BlockReply):
    def __init__(self, model: str, body: ResponsesBody) -> None:
        super().__init__()
        self._unique = uuid.uuid4().hex
        self.id = f"resp_{body.request_id or self._unique}"
        self._numbers = itertools.count()
        self._items: list[Json] = []  # those that are done
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True),
            **{
                name: getattr(body, name)
                for name in body.model_fields_set & {"temperature", "top_p"}
            },
            "store": False,
            "background": False,
            "previous_response_id": None,
        }

    @classmethod
    def error(cls, error: RequestError) -> Json:
        if error.field and error.field.startswith("messages"):
            error.rename_field("input")
        return super().error(error)

    def failure(self, error: RequestError) -> list[Json]:
        """The `error` key is what makes OpenAI's clients raise."""
        about = self.error(error)["error"]
        is_ours = error.http_status >= 500
        code = "rate_limit_exceeded" if error.retry_seconds else "invalid_prompt"
        reason = {"code": "server_error" if is_ours else code, "message": about["message"]}
        fields = {key: about[key] for key in ("code", "message", "param")}
        return [
            self._event("response.failed", response=self._response("failed") | {"error": reason}),
            self._event("error", **fields, error=about),
        ]

    def _begin(self, piece: Piece) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(f"response.{x}", response=response) for x in ("created", "in_progress")]

    def _open(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        events = [self._event("response.output_item.added", output_index=self._index, item=item)]
        if block.kind != "call":
            item["content"] = []
            events.append(self._about_item(block, "content_part.added", part=_part(block)))
        return events

    def _delta(self, block: Block, text: str) -> Json:
        return self._about_item(block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def _close(self, block: Block, last: Piece | None = None) -> list[Json]:
        is_cut = last and last.finish_reason == "length"
        item = self._item(block, "incomplete" if is_cut else "completed")
        if block.kind == "call":
            fields = {"name": block.call.name, "arguments": block.text}
            events = [self._about_item(block, f"{_EVENTS[block.kind]}.done", **fields)]
        else:
            events = [
                self._about_item(block, f"{_EVENTS[block.kind]}.done", text=block.text),
                self._about_item(block, "content_part.done", part=_part(block)),
            ]
        events.append(self._event("response.output_item.done", output_index=self._index, item=item))
        self._items.append(item)
        return events

    def _end(self, last: Piece) -> list[Json]:
        response = self._result(last)
        return [self._event(f"response.{response['status']}", response=response)]

    def _result(self, last: Piece) -> Json:
        prompt, output, cached = last.progress
        is_cut = last.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "system_fingerprint": last.fingerprint,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": last.reasoning_tokens},
                "total_tokens": prompt + output,
            },
        }

    @property
    def _index(self) -> int:
        return len(self._items)

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(["error", "incomplete_details", "usage"])
        return {**self._head, "status": status, "output": list(self._items), **unknown}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._unique}{self._index}"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _about_item(self, block: Block, kind: str, **fields: Any) -> Json:
        fields |= {"item_id": self._item_id(block), "output_index": self._index}
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(f"response.{kind}", **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
