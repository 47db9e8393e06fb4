"""The one request model behind gRPC and HTTP. inference.proto documents the fields."""

import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self, Union

from pydantic import Field, field_validator, model_validator

from shardmesh_router.errors import Invalid
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.validation import JsonObject, Strict, Whole

ARRIVAL_SECONDS = 60  # for a request's body or message
MAX_REQUEST_BYTES = 8 * 2**20
MAX_IMAGE_REQUEST_BYTES = 32 * 2**20  # where the model takes images
MAX_ANSWERS = 1024
MAX_BIASES = 2**14
MAX_CHOICES = 2**17  # a grammar has no room for more
DEFAULT_MAX_TOKENS = 16
REQUEST_ID_HEADER = "x-request-id"
_MAX_ID_CHARS = 200

StopString = Annotated[str, Field(min_length=1, max_length=256)]
Alternatives = Annotated[int, Field(ge=0)]  # the model has the limit


class StructuredOutputs(Strict):
    schema_: JsonObject | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(
        default=None, min_length=1, max_length=MAX_CHOICES, fail_fast=True
    )
    grammar: str | None = None

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        constraints = self.schema_, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(constraint is not None for constraint in constraints) != 1:
            raise ValueError("Give exactly one of json, json_object, regex, choice and grammar")
        return self


class SamplingOptions(Strict):
    """What every API takes, beside or in place of its own names for them."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=10)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[StopString] = Field([], max_length=64, fail_fast=True)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    min_tokens: int = Field(0, ge=0)
    stop_token_ids: list[Whole] = Field([], max_length=1024, fail_fast=True)
    include_stop_str_in_output: bool = False
    logit_bias: dict[
        Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({})
    structured_outputs: StructuredOutputs | None = None
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    cache_salt: str = Field("", max_length=1024)
    add_special_tokens: bool | None = None
    bad_words: list[StopString] = Field([], max_length=1024, fail_fast=True)
    allowed_token_ids: list[Whole] = Field([], max_length=MAX_CHOICES, fail_fast=True)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    stop_at_context_end: bool = False

    @field_validator("stop", mode="before", json_schema_input_type=StopString | list[StopString])
    @classmethod
    def _allow_one_stop(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, biases: object) -> object:
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"It may have at most {MAX_BIASES} tokens")
        return biases

    def params(self, **more: Any) -> "Params":
        """Unset fields stay unset, so that the model's defaults apply."""
        names = self.model_fields_set & SamplingOptions.__pydantic_fields__.keys()
        return Params.model_construct(**{name: getattr(self, name) for name in names} | more)


class Params(SamplingOptions):
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=128)
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None
    echo: bool = False
    detokenize: bool = True
    return_token_ids: bool = False


# Token ids are an array, which takes a tenth of a list's memory and no time to collect or free.
Prompt = Union[str, "array[int]", Chat]


@dataclass(frozen=True)
class Request:
    model: str
    prompts: list[Prompt]
    params: Params
    # What the client called these, for error messages.
    prompt_field: str
    max_tokens_field: str = "max_tokens"
    grammar_field: str = "structured_outputs"
    logprobs_field: str = "logprobs"

    def __post_init__(self) -> None:
        if self.answer_count > MAX_ANSWERS:
            limit = f"The number of prompts times n is over {MAX_ANSWERS}. Send several requests."
            raise Invalid(limit, self.prompt_field)

    @property
    def answer_count(self) -> int:
        return self.params.n * len(self.prompts)


@dataclass(frozen=True)
class Caller:
    headers: Mapping[str, str]
    client: int  # stands for its API key
    request_bytes: int
    arrived: float = field(default_factory=time.monotonic)


def client_request_id(headers: Mapping[str, str]) -> str:
    """The caller's own id for its request, if that is fit for a header and a log line."""
    given = headers.get(REQUEST_ID_HEADER, "")[:_MAX_ID_CHARS].strip()
    return given if given.isascii() and given.isprintable() else ""
