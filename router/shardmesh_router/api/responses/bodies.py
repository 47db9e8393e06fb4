"""The body of a request to /v1/responses, and its translation into a chat."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from shardmesh_router.api.openai.bodies import RequestId
from shardmesh_router.errors import Invalid
from shardmesh_router.processing.chat.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    Chat,
    Function,
    ToolName,
    image_part,
    text_part,
)
from shardmesh_router.request import Request, SamplingOptions, StructuredOutputs
from shardmesh_router.validation import (
    Json,
    JsonObject,
    Replayed,
    Strict,
    one_of,
    only,
    refusing,
    validate,
)

_STATELESS = "Routers keep no conversations. Send all earlier items in `input` instead"
_NO_LOGPROBS = "Use /v1/chat/completions for log-probabilities"


class Part(Replayed):
    type: Annotated[
        Literal[
            "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text",
            "input_image",
        ],
        only("Only text and images are supported"),
    ]  # fmt: skip
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    file_id: Annotated[None, refusing("Routers keep no files. Send a data URL in image_url")] = None

    def for_chat(self) -> Json:
        is_image = self.type == "input_image"
        return image_part(self.image_url) if is_image else text_part(self.text or self.refusal)


def _as_parts(given: object) -> object:
    return [{"type": "input_text", "text": given}] if isinstance(given, str) else given


Parts = Annotated[
    list[Part],
    Field(fail_fast=True),
    BeforeValidator(_as_parts, json_schema_input_type=str | list[Part]),
]


class Item(Replayed):
    type: Annotated[
        Literal["message", "reasoning", "function_call", "function_call_output"],
        only("Routers keep no items, and take only messages, reasoning and function calls"),
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field([])
    summary: Parts = Field([])
    call_id: str = ""
    name: str = ""
    arguments: Arguments = ""
    output: Parts = Field([])


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class FunctionTool(Function):
    ignored = Function.ignored | {"defer_loading", "allowed_callers", "output_schema"}
    type: Literal["function"] = "function"


def _only_functions(tool: object) -> object:
    if isinstance(tool, dict) and tool.get("type", "function") != "function":
        raise ValueError("Only function tools are supported. Turn the others off in the client")
    return tool


class ChosenFunction(Strict):
    type: Literal["function"]
    name: ToolName

    def for_chat(self) -> Json:
        return {"function": {"name": self.name}}


class ChosenFunctions(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenFunction] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)

    def for_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is enforced whatever it says
    schema_: Json | None = Field(default=None, alias="schema")


class TextOptions(Strict):
    ignored = Strict.ignored | {"verbosity"}
    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Strict):
    """The reasoning comes back whole, so there is no summary to ask for."""

    ignored = Strict.ignored | {"summary", "generate_summary", "context"}
    effort: str | None = Field(default=None, max_length=64)


def _without_logprobs(wanted: object) -> object:
    if isinstance(wanted, list) and "message.output_text.logprobs" in wanted:
        raise ValueError(_NO_LOGPROBS)
    return wanted


class ResponsesBody(SamplingOptions):
    ignored = Strict.ignored - {"metadata"} | {
        "stream_options",
        "max_tool_calls",
        "client_metadata",
    }
    model: str = ""
    request_id: RequestId = ""
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
    ]
    instructions: str | None = None
    tools: list[Annotated[FunctionTool, BeforeValidator(_only_functions)]] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | ChosenFunction | ChosenFunctions,
        one_of('"auto", "none", "required", a function with its name, or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(default=None, ge=1)
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    stream: bool = False
    metadata: Json = Field({})
    chat_template_kwargs: JsonObject = Field({})
    include: Annotated[list[Any], BeforeValidator(_without_logprobs)] = Field([])
    truncation: Annotated[
        Literal["disabled"], only("Only `disabled` is supported. Drop old items in the client")
    ] = "disabled"
    previous_response_id: Annotated[None, refusing(_STATELESS)] = None
    conversation: Annotated[None, refusing(_STATELESS)] = None
    prompt: Annotated[None, refusing("Routers keep no prompts. Use `instructions`")] = None
    background: Annotated[None, refusing("Routers keep no responses. Use `stream`")] = None
    top_logprobs: Annotated[None, refusing(_NO_LOGPROBS)] = None

    def request(self) -> Request:
        choice, wanted, more = self.tool_choice, self.text.format, dict[str, Any]()
        chat = {
            "messages": self._messages(),
            "tools": [{"function": tool} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self.chat_template_kwargs,
            "reasoning_effort": self.reasoning.effort,
        }
        if wanted.type != "text":
            if self.structured_outputs:
                raise Invalid("It cannot be combined with structured_outputs.", "text.format")
            if wanted.type == "json_schema" and wanted.schema_ is None:
                raise Invalid("Its type is json_schema, but it has no schema.", "text.format")
            schema = wanted.schema_ if wanted.type == "json_schema" else {"type": "object"}
            more["structured_outputs"] = StructuredOutputs(json=schema)
        params = self.params(max_tokens=self.max_output_tokens, **more)
        fields = "input", "max_output_tokens", "text.format" if more else "structured_outputs"
        return Request(self.model, [validate(Chat, chat)], params, *fields)

    def _messages(self) -> list[Json]:
        """An answer's items are one turn. Only a user may show images, so a result's follow it."""
        turns: list[Json] = []
        images: list[Json] = []
        if self.instructions:
            turns.append({"role": "system", "content": self.instructions})
        for index, item in enumerate(self.input):
            if images and item.type != "function_call_output":
                turns.append({"role": "user", "content": images})
                images = []
            if item.type == "function_call_output":
                parts = [part.for_chat() for part in item.output]
                images += [part for part in parts if part["type"] != "text"]
                texts = [part for part in parts if part["type"] == "text"]
                turns.append({"role": "tool", "tool_call_id": item.call_id, "content": texts})
            elif item.type != "message" or item.role == "assistant":
                _add_to_answer(turns, item)
            elif item.role:
                turns.append({"role": item.role, "content": [x.for_chat() for x in item.content]})
            else:
                raise Invalid("A message needs a role.", f"input[{index}].role")
        return [*turns, {"role": "user", "content": images}] if images else turns


def _add_to_answer(turns: list[Json], item: Item) -> None:
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": [], "tool_calls": []})
    turn = turns[-1]
    if item.type == "function_call":
        function = {"name": item.name, "arguments": item.arguments}
        turn["tool_calls"].append({"id": item.call_id, "function": function})
    elif item.type == "reasoning":
        text = "\n".join(part.text for part in item.content or item.summary)
        turn["reasoning"] = turn.get("reasoning", "") + text
    else:
        turn["content"] += [part.for_chat() for part in item.content]
