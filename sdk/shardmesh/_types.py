"""What callers get. No protobuf type reaches them."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class Logprob:
    token_id: int
    token: str
    logprob: float
    raw: bytes = b""
    """The token's true bytes. `token` has U+FFFD for a part of a character."""
    rank: int = 0
    """1 for the likeliest token."""

    @property
    def decoded_token(self) -> str:
        """vLLM's name for `token`."""
        return self.token


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs(Logprob):
    """A token under the model's own distribution, before penalties and temperature."""

    top: list[Logprob]
    """The likeliest tokens at its position, likeliest first."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """In a stream, only a call's first piece has `id` and `name`, and `arguments` add up."""

    index: int
    id: str
    name: str
    arguments: str
    """A JSON object, as text."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One answer."""

    index: int
    """The prompt's place in its list times `n`, plus 0 to n - 1."""
    text: str
    token_ids: list[int]
    """Including the token that ended the answer."""
    logprobs: list[TokenLogprobs]
    """One per token id if asked for, otherwise empty."""
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None
    """The request's stop string or stop token that ended the answer, if one did."""
    reasoning: str = ""
    """What a chat model marked as its reasoning. It is not part of `text`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    """If asked for, one for each token of the prompt but the first."""
    prompt_token_ids: list[int] = field(default_factory=list)
    """Empty unless `return_token_ids` is set."""

    @property
    def message(self) -> dict[str, Any]:
        """A whole answer as the assistant's turn, to append to its conversation."""
        turn: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            turn["reasoning"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(entry)
        return turn


@dataclass(frozen=True, kw_only=True)
class Chunk(Choice):
    """What is new in one answer. Its last has `finish_reason`, and the stream's last `usage`."""

    id: str
    usage: Usage | None
    system_fingerprint: str = ""
    """As in Completion. It is the same in every chunk of a stream."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole reply. Its properties are those of its first choice."""

    id: str
    model: str
    choices: list[Choice]
    usage: Usage
    system_fingerprint: str = ""
    """Stands for the weights, config, quantization, tokenizer and template that answered."""

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def logprobs(self) -> list[TokenLogprobs]:
        return self.choices[0].logprobs

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.choices[0].message


@dataclass(frozen=True, kw_only=True)
class _Pooled:
    id: str
    model: str
    prompt_token_ids: list[list[int]]
    """For each input, as the model read it."""
    usage: Usage
    system_fingerprint: str


@dataclass(frozen=True, kw_only=True)
class Embeddings(_Pooled):
    embeddings: list[list[float]]
    """One for each input, in order."""


@dataclass(frozen=True, kw_only=True)
class Scores(_Pooled):
    scores: list[float]
    """One for each document, in order. Higher is more relevant."""

    @property
    def ranking(self) -> list[int]:
        """The documents' indices, the most relevant first."""
        return sorted(range(len(self.scores)), key=lambda index: -self.scores[index])


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    max_model_len: int
    """The most tokens that a prompt and its answer may have together."""
    vocab_size: int
    eos_token_ids: list[int]
    has_chat_template: bool
    task: str = "generate"
    """Or "embed", or "score"."""
    adapters: list[str] = field(default_factory=list)
    """The names of the LoRA adapters that are served on it."""


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Why a mesh is not serving."""

    code: str
    """The kind of fault, such as "rank-missing"."""
    hosts: list[str]
    message: str
    fix: str
