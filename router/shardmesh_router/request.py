"""The one request model behind gRPC and HTTP. inference.proto documents the fields."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic_core
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    field_validator,
    model_validator,
)

from shardmesh_router.errors import Invalid

MAX_REQUEST_BYTES = 8 * 2**20
MAX_PICTURE_REQUEST_BYTES = 32 * 2**20  # where the model takes pictures
MAX_MESSAGES = 10_000
MAX_LOGPROBS = 20
MAX_ANSWERS = 1024
MAX_BIASES = 2**14
DEFAULT_MAX_TOKENS = 16
_MAX_FIELDS = 200

Schema = TypeVar("Schema", bound=BaseModel)
Json = dict[str, Any]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:-]+$", max_length=128)]


def one_of(kinds: str) -> WrapValidator:
    """For a union, whose own errors would name each of its members."""

    def check(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Give {kinds}") from None

    return WrapValidator(check)


def _parsed(value: object) -> object:
    try:
        return pydantic_core.from_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"It is not valid JSON: {error}") from None


JsonObject = Annotated[Json, BeforeValidator(_parsed, json_schema_input_type=Json | str)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Fields that cannot change the output.
    ignored: ClassVar[set[str]] = {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
        *("prompt_cache_retention", "include_obfuscation", "cache_control"),
    }
    # Unsupported fields are refused, except with a value that asks for nothing.
    neutral: ClassVar[dict[str, list[object]]] = {
        "annotations": [[]],
        "best_of": [1],
        "length_penalty": [1],
        "modalities": [["text"]],
        "parallel_tool_calls": [True, False],
        "suffix": [""],
        "tool_calls": [[]],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "use_beam_search": [False],
    }

    @model_validator(mode="before")
    @classmethod
    def _drop_unsaid(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:  # pydantic would take seconds to name every unknown one
            raise ValueError(f"An object has over {_MAX_FIELDS} fields")
        known = cls.__pydantic_fields__
        return {
            key: value
            for key, value in data.items()
            if value is not None
            and key not in cls.ignored
            and (key in known or value not in cls.neutral.get(key, ()))
        }


class Function(Strict):
    name: ToolName
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class NamedFunction(Strict):
    name: ToolName


class NamedTool(Strict):
    type: Literal["function"] = "function"
    function: NamedFunction


class CalledFunction(Strict):
    ignored = Strict.ignored | {"parsed_arguments"}
    name: str
    arguments: str = ""


class PastCall(Strict):
    ignored = Strict.ignored | {"index"}
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(Strict):
    model_config = ConfigDict(extra="ignore")
    type: Literal["text"]
    text: str


class ImageUrl(Strict):
    ignored = Strict.ignored | {"detail"}
    url: Annotated[str | bytes, WithJsonSchema({"type": "string"})]  # a file's bytes, over gRPC


class ImagePart(Strict):
    model_config = ConfigDict(extra="ignore")
    type: Literal["image_url"]
    image_url: ImageUrl | str


class Message(Strict):
    ignored = Strict.ignored | {"parsed"}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Annotated[list[TextPart | ImagePart], Field(fail_fast=True)],
        one_of("text, or text and image_url parts"),
    ] = ""
    name: str = ""
    tool_calls: list[PastCall] = Field([], max_length=1024, fail_fast=True)
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("It has no content")
        return self

    @property
    def text(self) -> str:
        if isinstance(parts := self.content, str):
            return parts
        return "\n".join(part.text for part in parts if isinstance(part, TextPart))

    @property
    def pictures(self) -> dict[int, str | bytes]:
        """By their places among the parts."""
        return {
            index: part.image_url if isinstance(part.image_url, str) else part.image_url.url
            for index, part in enumerate(self.content if isinstance(self.content, list) else ())
            if isinstance(part, ImagePart)
        }


class Chat(Strict):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=512, fail_fast=True)
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedTool,
        one_of('"auto", "none", "required", or a function with its name'),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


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
    ] = {}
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
            is_old_form = path.startswith(".guided_")
            cure = "Use structured_outputs" if is_old_form else "Leave it out"
            message = f"This field is not supported. {cure}"
        raise Invalid(f"{message}.", path.lstrip(".")[:100] or "body") from None
