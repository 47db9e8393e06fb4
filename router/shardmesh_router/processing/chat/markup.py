"""What a chat's answer may hold beside plain text."""

from typing import NamedTuple

from shardmesh_router.processing.chat.formats import Channels, ReasoningFormat, ToolCallFormat
from shardmesh_router.processing.chat.messages import Function


class Markup(NamedTuple):
    reasoning: ReasoningFormat | None = None
    starts_reasoning: bool = False  # the prompt has opened it
    calls: ToolCallFormat | None = None
    functions: tuple[Function, ...] = ()
    must_call: bool = False
    may_call_many: bool = True
    is_restricted: bool = False  # the prompt shows more tools than may be called
    around_text: tuple[tuple[str, str], ...] = ()
    channels: Channels | None = None
    starts_text: bool = False  # the prompt has begun the text

    @property
    def constrains_calls(self) -> bool:
        is_strict = any(function.strict for function in self.functions)
        return self.must_call or self.is_restricted or is_strict

    @property
    def texts(self) -> tuple[str, ...]:
        """The tokens in these must reach the parser even if they are special."""
        return (
            *(self.reasoning[:2] if self.reasoning else ()),
            *(delimiter for pair in self.around_text for delimiter in pair),
            *(self.calls.texts if self.calls else ()),
            *(self.channels or ()),
        )
