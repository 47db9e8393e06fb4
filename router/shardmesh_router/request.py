"""The one request model behind gRPC and HTTP. inference.proto documents the fields."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from shardmesh_router.chat.messages import Chat
from shardmesh_router.validation import JsonObject, Strict

MAX_REQUEST_BYTES = 8 * 2**20
MAX_PICTURE_REQUEST_BYTES = 32 * 2**20  # where the model takes pictures
MAX_LOGPROBS = 20
MAX_ANSWERS = 1024
MAX_BIASES = 2**14
DEFAULT_MAX_TOKENS = 16

StopString = Annotated[str, Field(min_length=1, max_length=256)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StructuredOutputs(Strict):
    schema_: JsonObject | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = self.schema_, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(form is not None for form in forms) != 1:
            raise ValueError("Give exactly one of json, json_object, regex, choice and grammar")
        return self


class Params(Strict):
    max_tokens: int | None = Field(None, ge=0)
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
    logprobs: Alternatives | None = None
    skip_special_tokens: bool = True
    n: int = Field(1, ge=1, le=128)
    min_tokens: int = Field(0, ge=0)
    stop_token_ids: list[int] = Field([], max_length=1024, fail_fast=True)
    include_stop_str_in_output: bool = False
    logit_bias: dict[
        Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({})
    prompt_logprobs: Alternatives | None = None
    echo: bool = False
    structured_outputs: StructuredOutputs | None = None
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    cache_salt: str = Field("", max_length=1024)
    add_special_tokens: bool | None = None
    return_token_ids: bool = False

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


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Request:
    model: str
    prompts: list[Prompt]
    params: Params
    # What the client called these, for error messages.
    prompt_field: str
    max_tokens_field: str = "max_tokens"
    form_field: str = "structured_outputs"


@dataclass(frozen=True)
class Caller:
    headers: Mapping[str, str]
    client: int  # stands for its API key
    request_bytes: int
    arrived: float = field(default_factory=time.monotonic)
