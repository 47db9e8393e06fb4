"""The one request model behind gRPC and HTTP."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shardmesh_router.errors import Invalid

MAX_REQUEST_BYTES = 8 * 2**20
MAX_MESSAGES = 10_000
MAX_LOGPROBS = 20
DEFAULT_MAX_TOKENS = 16

Schema = TypeVar("Schema", bound=BaseModel)
StopString = Annotated[str, Field(min_length=1, max_length=256)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class Message(Strict):
    role: Literal["system", "user", "assistant"]
    content: str


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Chat(Strict):
    messages: Messages


class Params(Strict):
    """The fields of SamplingParams in inference.proto, which documents them."""

    max_tokens: int | None = Field(None, ge=1)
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
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    skip_special_tokens: bool = True


@dataclass(frozen=True)
class Request:
    model: str
    prompt: str | list[int] | Chat
    params: Params
    # What the client called these, for error messages.
    prompt_field: str
    max_tokens_field: str = "max_tokens"


def validate(schema: type[Schema], data: Any) -> Schema:
    """Check a client's data. The error names the field, and never repeats its value."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        path = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]
        )
        message = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            message = "This field is not supported. Leave it out"
        raise Invalid(f"{message}.", path.lstrip(".")[:100] or "body") from None
