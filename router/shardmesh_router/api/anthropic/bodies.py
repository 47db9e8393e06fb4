"""The bodies of requests to /v1/messages, and their translation into a chat."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from shardmesh_router.errors import Invalid
from shardmesh_router.processing.chat.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    ToolName,
    image_part,
    text_part,
)
from shardmesh_router.request import Request, SamplingOptions, StopString, StructuredOutputs
from shardmesh_router.validation import Json, JsonObject, Replayed, Strict, only, validate

# Claude Code starts its system prompt with a line that differs in each request. No prefix of the
# prompt would ever be found in the cache.
_BILLING_LINE = "x-anthropic-billing-header"


class Source(Replayed):
    type: Annotated[
        Literal["base64", "url", "text"], only("Routers keep no files. Send the data itself")
    ]
    media_type: str = "image/png"
    data: str = ""
    url: str = ""


def _as_blocks(given: object) -> object:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


class InputBlock(Replayed):
    type: Annotated[
        Literal["text", "image", "document"], only("Only text and images are supported here")
    ]
    text: str = ""
    source: Source | None = None

    def for_chat(self) -> Json:
        source = self.source
        if self.type == "text":
            return text_part(self.text)
        if self.type == "document" and source and source.type == "text":
            return text_part(source.data)
        if self.type != "image" or not source:
            raise Invalid("An image needs a source, and a document must be plain text.", "messages")
        return image_part(source.url or f"data:{source.media_type};base64,{source.data}")


InputBlocks = Annotated[
    list[InputBlock],
    Field(fail_fast=True),
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[InputBlock]),
]


class ContentBlock(InputBlock):
    type: Annotated[  # type: ignore[assignment]
        Literal[
            "text", "image", "document", "thinking", "redacted_thinking", "tool_use", "tool_result"
        ],
        only("Only text, images, thinking and the client's own tools are supported"),
    ]
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field({})
    tool_use_id: str = ""
    content: InputBlocks = Field([])
    is_error: bool = False


class Turn(Replayed):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[ContentBlock],
        Field(fail_fast=True),
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[ContentBlock]),
    ]

    def for_chat(self) -> list[Json]:
        """Results are turns of their own. Only a user may show images, so theirs follow them."""
        results, parts, calls, thoughts = [], list[Json](), [], []
        for block in self.content:
            kind: str = block.type
            if kind == "tool_use":
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "function": function})
            elif kind == "tool_result":
                given = [one.for_chat() for one in block.content]
                parts += [part for part in given if part["type"] != "text"]
                text = "\n".join(part["text"] for part in given if part["type"] == "text")
                text = f"Error: {text}" if block.is_error else text
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": text})
            elif kind.endswith("thinking"):
                thoughts.append(block.thinking)
            else:
                parts.append(block.for_chat())
        turn = {"role": self.role, "content": parts, "tool_calls": calls}
        is_needed = parts or calls or not results
        return [*results, turn | {"reasoning": "".join(thoughts)}] if is_needed else [*results]


class ClientTool(Strict):
    ignored = Strict.ignored | {"defer_loading", "eager_input_streaming", "allowed_callers"}
    type: Annotated[
        Literal["custom"], only("Only tools that have an input_schema are supported")
    ] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Json
    input_examples: list[Json] = Field([])
    strict: bool = False

    def for_chat(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        about = self.model_dump(include={"name", "description", "strict"})
        return {"function": about | {"parameters": self.input_schema | examples}}


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str = ""


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = Field(default=None, max_length=64)
    format: OutputFormat | None = None


class CountTokensBody(Strict):
    ignored = Strict.ignored | {"context_management", "inference_geo", "speed", "diagnostics"}
    model: str = ""
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: InputBlocks = Field([])
    tools: list[ClientTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: JsonObject = Field({})

    def chat(self) -> Chat:
        system = [one.for_chat() for one in self.system if not one.text.startswith(_BILLING_LINE)]
        turns = [{"role": "system", "content": system}] if system else []
        turns += [one for turn in self.messages for one in turn.for_chat()]
        variables = dict[str, Any]()
        if self.thinking.type != "disabled":
            variables = {"enable_thinking": True, "thinking": True}
        if self.thinking.budget_tokens:
            variables["thinking_budget"] = self.thinking.budget_tokens
        chat = {
            "messages": turns,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "continue_final_message": turns[-1]["role"] == "assistant",
            "reasoning_effort": self.output_config.effort if variables else "none",
            "chat_template_kwargs": variables | self.chat_template_kwargs,
        }
        return validate(Chat, chat)


class MessagesBody(CountTokensBody, SamplingOptions):
    max_tokens: int = Field(ge=1)
    stop_sequences: list[StopString] = Field([], max_length=64, fail_fast=True)
    stream: bool = False

    def request(self) -> Request:
        """Clients ask for far more tokens than they expect, so the context's end is no error."""
        more: Json = {"stop": self.stop_sequences or self.stop, "stop_at_context_end": True}
        if wanted := self.output_config.format or self.output_format:
            more["structured_outputs"] = StructuredOutputs(json=wanted.schema_)
        params = self.params(max_tokens=self.max_tokens, **more)
        field = "output_config.format" if wanted else "structured_outputs"
        return Request(self.model, [self.chat()], params, "messages", grammar_field=field)
