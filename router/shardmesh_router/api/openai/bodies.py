"""The bodies of HTTP requests, and their translation into the router's request."""

from array import array
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from shardmesh_router.errors import Invalid
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.request import (
    MAX_ANSWERS,
    Alternatives,
    Params,
    Prompt,
    Request,
    StructuredOutputs,
)
from shardmesh_router.validation import Json, Strict, Whole, whole_as_int

_IDS_AT_ONCE = 2**14  # for which the GIL is held
TokenIds = Annotated[list[Whole], Field(fail_fast=True)]


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaFormat(Strict):
    """The schema is enforced whatever `strict` says."""

    ignored = Strict.ignored | {"name", "description", "strict"}
    schema_: Json = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


RequestId = Annotated[str, Field(pattern=r"^[ -~]*$", max_length=200)]


class Body(Params):
    logprobs_field: ClassVar[str] = "logprobs"
    model: str = ""
    request_id: RequestId = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    def _request(
        self, prompts: list[Prompt], prompt_field: str, limit_field: str, **changes: Any
    ) -> Request:
        wanted, grammar_field = self.response_format, "structured_outputs"
        if wanted.type != "text":
            grammar_field = "response_format"
            if self.structured_outputs:
                raise Invalid("It cannot be combined with structured_outputs.", grammar_field)
            if wanted.type == "json_object":
                constraint = StructuredOutputs(json_object=True)
            elif wanted.json_schema:
                constraint = StructuredOutputs(json=wanted.json_schema.schema_)
            else:
                raise Invalid(
                    "Its type is json_schema, but it has no json_schema field.", grammar_field
                )
            changes["structured_outputs"] = constraint
        params = self.model_copy(update=changes)
        fields = prompt_field, limit_field, grammar_field, self.logprobs_field
        return Request(self.model, prompts, params, *fields)


def _as_prompt(given: object) -> Prompt | None:
    if not isinstance(given, list):
        return given if isinstance(given, str) else None
    ids = array("i")
    for start in range(0, len(given), _IDS_AT_ONCE):
        some = given[start : start + _IDS_AT_ONCE]
        if (types := {*map(type, some)}) != {int} and float in types:
            types = {*map(type, some := list(map(whole_as_int, some)))}
        if types != {int}:
            return None
        try:
            ids.extend(some)
        except OverflowError:
            raise ValueError("A token id is out of range") from None
    return ids


def prompts_of(given: object, most: int) -> list[Any]:
    """It reads only one past the `most`."""
    if (one := _as_prompt(given)) is not None:
        return [one]
    if isinstance(given, list):
        several = list(map(_as_prompt, given[: most + 1]))
        if None not in several:
            return several
    raise ValueError("Give a text, a list of token ids, or a list of either")


class CompletionBody(Body):
    prompt: list[Any]

    @field_validator(
        "prompt", mode="plain", json_schema_input_type=str | list[int] | list[str] | list[list[int]]
    )
    @classmethod
    def _as_list(cls, prompt: object) -> object:
        return prompts_of(prompt, MAX_ANSWERS)

    def request(self) -> Request:
        return self._request(self.prompt, "prompt", "max_tokens")


class ChatBody(Body, Chat):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    logprobs_field = "top_logprobs"

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise Invalid("It needs logprobs to be true.", "top_logprobs")
        return self._request(
            [self],
            "messages",
            "max_completion_tokens" if self.max_completion_tokens else "max_tokens",
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            max_tokens=self.max_completion_tokens or self.max_tokens,
        )


class _TokenizeOptions(Strict):
    model: str = ""
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class TokenizeTextBody(_TokenizeOptions):
    prompt: str


class TokenizeChatBody(_TokenizeOptions, Chat):
    pass


class DetokenizeBody(Strict):
    model: str = ""
    tokens: TokenIds
