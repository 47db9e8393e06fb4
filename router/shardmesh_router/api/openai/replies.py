"""OpenAI's response objects. A list that can be long is an iterator, to be written in parts."""

import time
import uuid
from abc import abstractmethod
from itertools import chain, islice
from typing import Any

from shardmesh_router.api.http.reply import Reply
from shardmesh_router.api.openai.bodies import Body
from shardmesh_router.pieces import Piece, ToolCall, Usage
from shardmesh_router.processing.logprobs import Logprob, TokenLogprobs
from shardmesh_router.validation import Json


class ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, body: Body) -> None:
        self.id = f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._body = body

    def whole(self, answers: list[Piece], usage: Usage) -> Json:
        choices = [self._choice(answer, self._whole_content(answer)) for answer in answers]
        self._head["system_fingerprint"] = answers[0].fingerprint
        whole = {**self._head, "object": self.whole_object, "choices": choices, **_usage(usage)}
        return whole | self._beside_choices(answers[0])

    def chunks(self, piece: Piece) -> list[Json]:
        """The opening ones wait for the first piece, since only that fixes the fingerprint."""
        chunks = []
        if "system_fingerprint" not in self._head:
            self._head["system_fingerprint"] = piece.fingerprint
            chunks = self._opening_chunks(piece.progress._replace(completion_tokens=0))
        has_tokens = piece.logprobs or piece.prompt_logprobs or self._body.return_token_ids
        if piece.text or piece.reasoning or piece.tool_calls or piece.finish_reason or has_tokens:
            choice = self._choice(piece, self._chunk_content(piece))
            chunks.append(self._chunk([choice], piece.progress) | self._beside_choices(piece))
        if piece.usage and self._body.stream_options.include_usage:
            chunks.append(self._chunk([], piece.usage) | _usage(piece.usage))
        return chunks

    def _chunk(self, choices: list[Json], so_far: Usage) -> Json:
        options, usage = self._body.stream_options, dict[str, Any]()
        if options.include_usage:
            usage = _usage(so_far) if options.continuous_usage_stats else {"usage": None}
        return {**self._head, "object": self.chunk_object, "choices": choices, **usage}

    def _choice(self, piece: Piece, content: Json) -> Json:
        choice = {"index": piece.index, **content, "logprobs": self._logprobs(piece)}
        choice["finish_reason"] = piece.finish_reason
        if piece.finish_reason:
            choice["stop_reason"] = piece.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = iter(piece.token_ids)
        return choice

    def _about_prompt(self, piece: Piece) -> Json:
        """vLLM's additions, in its shapes."""
        found: Json = {}
        if piece.prompt_token_ids:
            found["prompt_token_ids"] = iter(piece.prompt_token_ids)
        if piece.prompt_logprobs and self._body.prompt_logprobs is not None:
            scored = map(_by_token_id, islice(piece.prompt_logprobs, 1, None))
            found["prompt_logprobs"] = chain([None], scored)
        return found

    def _opening_chunks(self, usage: Usage) -> list[Json]:
        return []

    def _beside_choices(self, piece: Piece) -> Json:
        return {}

    @abstractmethod
    def _whole_content(self, answer: Piece) -> Json: ...

    def _chunk_content(self, piece: Piece) -> Json:
        return self._whole_content(piece)

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json | None: ...


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_content(self, answer: Piece) -> Json:
        return {"text": answer.text, **self._about_prompt(answer)}

    def _logprobs(self, piece: Piece) -> Json | None:
        echoed = piece.prompt_logprobs if self._body.echo else None
        if self._body.logprobs is None or not (runs := [*filter(None, [echoed, piece.logprobs])]):
            return None
        unscored = [None] if echoed else []  # nothing predicts a prompt's first token
        values = (entry.logprob for run in runs for entry in run.chosen())
        return {
            "tokens": (entry.token for run in runs for entry in run.chosen()),
            "token_logprobs": chain(unscored, islice(values, len(unscored), None)),
            "top_logprobs": chain(
                unscored, map(_by_text, islice(chain(*runs), len(unscored), None))
            ),
            "text_offset": chain(*(run.text_offsets for run in runs)),
        }


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _opening_chunks(self, usage: Usage) -> list[Json]:
        content = {"delta": {"role": "assistant", "content": ""}}
        return [
            self._chunk([self._choice(Piece(index), content)], usage)
            for index in range(self._body.n)
        ]

    def _beside_choices(self, piece: Piece) -> Json:
        return self._about_prompt(piece)

    def _whole_content(self, answer: Piece) -> Json:
        message = {"role": "assistant", **_message_fields(answer)}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": message}

    def _chunk_content(self, piece: Piece) -> Json:
        fields = _message_fields(piece)
        return {"delta": {key: value for key, value in fields.items() if value is not None}}

    def _logprobs(self, piece: Piece) -> Json | None:
        def option(entry: Logprob) -> Json:
            return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.raw)}

        content = (
            option(entry.chosen) | {"top_logprobs": list(map(option, entry.top))}
            for entry in piece.logprobs or ()
        )
        return {"content": content} if piece.logprobs else None


def _message_fields(piece: Piece) -> Json:
    fields: Json = {"content": piece.text or (None if piece.tool_calls else "")}
    if piece.reasoning:  # clients know it by either name
        fields["reasoning"] = fields["reasoning_content"] = piece.reasoning
    if piece.tool_calls:
        fields["tool_calls"] = list(map(_call, piece.tool_calls))
    return fields


def _call(call: ToolCall) -> Json:
    if not call.id:
        return {"index": call.number, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.number, "id": call.id, "type": "function", "function": function}


def _by_text(entry: TokenLogprobs) -> dict[str, float]:
    options: dict[str, float] = {}
    for option in (*entry.top, entry.chosen):  # of two that read alike, the likelier stays
        options.setdefault(option.token, option.logprob)
    return options


def _by_token_id(entry: TokenLogprobs) -> Json:
    return {
        str(one.token_id): {"logprob": one.logprob, "rank": one.rank, "decoded_token": one.token}
        for one in (entry.chosen, *entry.top)
    }


def _usage(usage: Usage) -> Json:
    prompt, completion, cached = usage
    return {
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
    }
