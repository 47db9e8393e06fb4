"""From a conversation to the text of a prompt."""

import inspect
import json
from typing import Any

import jinja2

from shardmesh_common.errors import OperatorError
from shardmesh_protos.v1.dispatch_pb2 import ModelCard
from shardmesh_router.errors import Invalid
from shardmesh_router.processing.chat.formats import (
    HARMONY,
    HARMONY_REASONING,
    REASONING_PARSERS,
    Channels,
    ReasoningFormat,
)
from shardmesh_router.processing.chat.history import Traits, turns_of
from shardmesh_router.processing.chat.markup import Markup
from shardmesh_router.processing.chat.messages import AllowedTools, Chat, Function, NamedTool
from shardmesh_router.processing.chat.probing import Probe
from shardmesh_router.processing.chat.tool_prompt import described, tool_prompt
from shardmesh_router.validation import Json


class TemplateError(ValueError):
    pass


class Template:
    def __init__(self, tokenizer: Any, card: ModelCard, source: str | None = None) -> None:
        """`source` replaces the model's own templates."""
        sources = source or tokenizer.chat_template or ""  # a model may have one more for tools
        self.source = "\n".join(sources.values()) if isinstance(sources, dict) else sources
        self._tokenizer = tokenizer
        self._replacement = source
        # As variables these would be arguments of transformers, and one would replace the template.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "conversations"} - {"documents"}
        self._defaults: Json = json.loads(card.chat_template_kwargs or "{}")
        if taken := self._reserved.intersection(self._defaults):
            raise OperatorError(f"--default-chat-template-kwargs must not set {min(taken)}.")
        self._accepts(self._defaults)  # which reports a syntax error
        self._reasoning = _reasoning_format(card.reasoning_parser, self.source)
        probe = Probe(
            lambda turns, tools: self._render(turns, tools, self._defaults),
            Traits(takes_developer="developer" in self.source),
        )
        probe.find_roles(takes_images=card.HasField("images"))
        probe.find_calls(card.tool_call_parser, tokenizer.get_added_vocab())
        self.traits, self.doubt = probe.traits, probe.doubt if self.source else ""
        self._takes_no_effort = self._accepts({"reasoning_effort": "none"})
        self._has_channels = self.traits.calls == HARMONY or self._reasoning == HARMONY_REASONING

    def __call__(self, chat: Chat) -> tuple[str, Markup]:
        """The prompt, and what to look for in its answer."""
        self._check_options(chat)
        traits, functions = self.traits, _callable_functions(chat)
        has_own_prompt = functions and not traits.lists_tools
        instructions = tool_prompt(functions, traits.calls) if has_own_prompt else ""
        turns = turns_of(chat.messages, traits, instructions)
        listed = [tool.function for tool in chat.tools if traits.lists_tools]
        options = self._defaults | self._effort(chat.reasoning_effort) | chat.chat_template_kwargs
        options["continue_final_message"] = chat.continue_final_message
        options["add_generation_prompt"] = (
            chat.add_generation_prompt is not False and not chat.continue_final_message
        )
        for completed in (False, True) if listed else (False,):
            tools = [described(function, completed=completed) for function in listed]
            try:
                text = self._render(turns, tools or None, options)
            except Exception as error:  # a template is a program, and may raise anything
                refusal = str(error)[:500]
            else:
                return text, self._markup(chat, text, functions)
        raise Invalid("The chat template refused them:", "messages", refusal)

    def _render(self, turns: list[Json], tools: list[Json] | None, options: Json) -> str:
        options = {"add_generation_prompt": True, "chat_template": self._replacement} | options
        return str(self._tokenizer.apply_chat_template(turns, tools, tokenize=False, **options))

    def _accepts(self, variables: Json) -> bool:
        try:
            return bool(self._render([{"role": "user", "content": "Hello"}], None, variables))
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(
                f"The chat template has an error in line {error.lineno}: {error.message}"
            ) from None
        except Exception:  # there is none, or it wants another conversation
            return False

    def _check_options(self, chat: Chat) -> None:
        if not self.source:
            raise Invalid(
                "This model has no chat template. Send a plain prompt, "
                "or start the scheduler with --chat-template FILE.",
                "messages",
            )
        if chat.continue_final_message and chat.add_generation_prompt:
            raise Invalid("It conflicts with add_generation_prompt.", "continue_final_message")
        if taken := self._reserved.intersection(chat.chat_template_kwargs):
            raise Invalid(f"{min(taken)} is reserved. Leave it out.", "chat_template_kwargs")

    def _effort(self, effort: str | None) -> Json:
        """Templates have several names for the switch, and ignore those of others."""
        if not effort:
            return {}
        thinks = effort != "none"
        variables: Json = {"enable_thinking": thinks, "thinking": thinks}
        if self._has_channels:  # these models always reason
            return {"reasoning_effort": "low" if effort in ("none", "minimal") else effort}
        if thinks or self._takes_no_effort:
            variables["reasoning_effort"] = effort
        return variables if thinks else variables | {"thinking_budget": 0}

    def _markup(self, chat: Chat, prompt: str, functions: tuple[Function, ...]) -> Markup:
        reasoning, is_open = self._reasoning, False
        # Only the assistant's own turn counts: a user may write the delimiters too.
        begun = chat.messages[-1].text.strip() if chat.continue_final_message else ""
        if reasoning:
            opener, closer = reasoning.opener.rstrip(), reasoning.closer
            is_open = prompt.rstrip().endswith(opener) or (
                begun.startswith(opener) and closer not in begun
            )
            # Harmony's closer is also how every prompt ends.
            is_closed = prompt.rstrip().endswith(closer) and not self._has_channels
            if not is_open and (begun or is_closed):
                reasoning = None
        choice, enclosing = chat.tool_choice, self._reasoning
        if self._has_channels:
            enclosing = HARMONY_REASONING
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
        return Markup(
            reasoning,
            is_open,
            self.traits.calls if functions else None,
            functions,
            must_call=mode not in ("auto", "none"),
            may_call_many=chat.parallel_tool_calls and not isinstance(choice, NamedTool),
            is_restricted=0 < len(functions) < len(chat.tools),
            around_text=enclosing.around_text if enclosing else (),
            channels=Channels() if self._has_channels else None,
            starts_text=chat.continue_final_message,
        )


def _reasoning_format(parser: str, source: str) -> ReasoningFormat | None:
    if parser != "auto":
        return REASONING_PARSERS.get(parser)
    for one in REASONING_PARSERS.values():
        if (one.opener if one == HARMONY_REASONING else one.closer) in source:
            return one
    return None


def _callable_functions(chat: Chat) -> tuple[Function, ...]:
    choice, functions = chat.tool_choice, tuple(tool.function for tool in chat.tools)
    names = {function.name for function in functions}
    if len(names) < len(functions):
        raise Invalid("Two of them have the same name.", "tools")
    if choice == "none":
        return ()
    wanted = names
    if not isinstance(choice, str):
        chosen = choice.allowed_tools.tools if isinstance(choice, AllowedTools) else [choice]
        wanted = {tool.function.name for tool in chosen}
    if not wanted <= names or (choice == "required" and not names):
        raise Invalid("It asks for a call, but `tools` has no such function.", "tool_choice")
    return tuple(function for function in functions if function.name in wanted)
