"""OpenAI's request bodies, and their translation into the router's request."""

from typing import Any

from pydantic import Field, field_validator, model_validator

from shardmesh_router.errors import Invalid
from shardmesh_router.request import (
    MAX_LOGPROBS,
    MAX_MESSAGES,
    Chat,
    Messages,
    Params,
    Request,
    Strict,
)

_MAX_FIELDS = 200
# Fields that cannot change the output.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# Unsupported fields are refused, except with a value that asks for nothing.
_NEUTRAL: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "tool_calls": [[]],
    "annotations": [[]],
}


def _given(data: Any) -> Any:
    """Drop nulls, and all else that says nothing."""
    if not isinstance(data, dict):
        return data
    if len(data) > _MAX_FIELDS:  # pydantic would take seconds to name every unknown one
        raise ValueError(f"An object has over {_MAX_FIELDS} fields")
    return {
        key: value
        for key, value in data.items()
        if value is not None and key not in _IGNORED and value not in _NEUTRAL.get(key, ())
    }


def _with_plain_content(message: Any) -> Any:
    """Join content that comes as text parts. Any other kind stays, to be refused."""
    parts = message.get("content") if isinstance(message, dict) else None
    if not isinstance(parts, list):
        return message
    texts = [
        part["text"]
        for part in parts
        if isinstance(part, dict)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    ]
    return message | {"content": "\n".join(texts)} if len(texts) == len(parts) else message


class _StreamOptions(Strict):
    include_usage: bool = False

    _drop_unsaid = model_validator(mode="before")(_given)


class Body(Params):
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    _drop_unsaid = model_validator(mode="before")(_given)

    @field_validator("stop", mode="before")
    @classmethod
    def _allow_one_stop(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop


class CompletionBody(Body):
    prompt: str | list[int]

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: object) -> object:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} <= {int}):
            return prompt
        raise ValueError("Give one prompt, as a string or a list of token ids")

    def request(self) -> Request:
        return Request(self.model, self.prompt, self, "prompt")


class ChatBody(Body):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    @field_validator("messages", mode="before")
    @classmethod
    def _plain_messages(cls, messages: object) -> object:
        if not isinstance(messages, list) or len(messages) > MAX_MESSAGES:
            return messages
        return [_with_plain_content(_given(message)) for message in messages]

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise Invalid("It needs logprobs to be true.", "top_logprobs")
        params = self.model_copy(
            update={
                "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
                "max_tokens": self.max_completion_tokens or self.max_tokens,
            }
        )
        limit = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        return Request(self.model, Chat(messages=self.messages), params, "messages", limit)
