"""A conversation and its tools, as clients give them."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from shardmesh_router.processing.chat.formats import json_text
from shardmesh_router.validation import Json, JsonObject, Replayed, Strict, one_of, refusing

MAX_MESSAGES = 10_000
MAX_TOOLS = 512

ToolName = Annotated[str, Field(pattern=r"^[\w.:-]+$", max_length=128)]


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


class AllowedList(Strict):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedList


def _as_text(arguments: object) -> object:
    return json_text(arguments) if isinstance(arguments, dict) else arguments


Arguments = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | Json)]


class CalledFunction(Replayed):
    name: str
    arguments: Arguments = ""


class PastCall(Replayed):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(Replayed):
    type: Literal["text"]
    text: str


class ImageUrl(Strict):
    ignored = Strict.ignored | {"detail"}
    url: Annotated[str | bytes, WithJsonSchema({"type": "string"})]  # a file's bytes, over gRPC


class ImagePart(Replayed):
    type: Literal["image_url"]
    image_url: ImageUrl | str


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": url}


def _without_videos(content: object) -> object:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") in ("video", "video_url", "input_video"):
            raise ValueError("Videos are not supported. Send some of the frames as images")
    return content


class Message(Replayed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Annotated[list[TextPart | ImagePart], Field(fail_fast=True)],
        one_of("text, or text and image_url parts"),
        BeforeValidator(_without_videos),
    ] = ""
    name: str = ""
    tool_calls: list[PastCall] = Field([], max_length=1024, fail_fast=True)
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    function_call: Annotated[None, refusing("Use tool_calls")] = None
    audio: Annotated[None, refusing("Audio is not supported")] = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("It has no content")
        if isinstance(self.content, list) and not self.images:
            self.content = self.text  # parts take a hundred times the memory
        return self

    @property
    def text(self) -> str:
        if isinstance(parts := self.content, str):
            return parts
        return "\n".join(part.text for part in parts if isinstance(part, TextPart))

    @property
    def images(self) -> dict[int, str | bytes]:
        """By their places among the parts."""
        return {
            index: part.image_url if isinstance(part.image_url, str) else part.image_url.url
            for index, part in enumerate(self.content if isinstance(self.content, list) else ())
            if isinstance(part, ImagePart)
        }


class Chat(Strict):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedTool | AllowedTools,
        one_of('"auto", "none", "required", a function with its name, or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template: str = Field("", max_length=2**18)
    reasoning_effort: str | None = Field(None, max_length=64)
