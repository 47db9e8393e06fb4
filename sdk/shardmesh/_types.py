"""What callers give and get. No protobuf type reaches them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Messages = Sequence[Mapping[str, str]]
Prompt = str | Sequence[int]
FinishReason = Literal["stop", "length"]


@dataclass(kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. None leaves a value to the server."""

    max_tokens: int | None = None
    """The most tokens to generate. Default: 16, or for a chat whatever fits the context."""
    temperature: float | None = None
    """From 0, which always takes the likeliest token, to 2. Default: 1."""
    top_k: int | None = None
    """Keep only this many of the likeliest tokens. Default: all."""
    top_p: float | None = None
    """Keep the likeliest tokens that together have this probability. Default: 1."""
    min_p: float | None = None
    """Drop tokens less likely than this share of the likeliest one. Default: 0."""
    presence_penalty: float | None = None
    """Subtracted from the logit of each token already generated. Default: 0."""
    frequency_penalty: float | None = None
    """Subtracted from a token's logit once per time it was generated. Default: 0."""
    repetition_penalty: float | None = None
    """Above 1, discourages tokens of the prompt and the answer. Default: 1."""
    seed: int | None = None
    """Makes sampling repeatable."""
    stop: str | Sequence[str] | None = None
    """End the answer before the first of these to appear."""
    ignore_eos: bool = False
    """Go on past end-of-text tokens."""
    logprobs: int | None = None
    """Report each token's log-probability, and this many of the likeliest alternatives."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""


@dataclass(frozen=True, kw_only=True)
class Logprob:
    token_id: int
    token: str
    logprob: float


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs(Logprob):
    """A generated token under the model's own distribution, before penalties and temperature."""

    top: list[Logprob]
    """The likeliest tokens at its position, likeliest first."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One answer."""

    index: int
    text: str
    token_ids: list[int]
    """Including the token that ended the answer."""
    logprobs: list[TokenLogprobs]
    """One per token id if asked for, otherwise empty."""
    finish_reason: FinishReason | None


@dataclass(frozen=True, kw_only=True)
class Chunk(Choice):
    """What is new in a stream. Only the last chunk has `finish_reason` and `usage`."""

    id: str
    usage: Usage | None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole reply. Its properties are those of its first choice."""

    id: str
    model: str
    choices: list[Choice]
    usage: Usage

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


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    max_model_len: int
    """The most tokens that a prompt and its answer may have together."""
    vocab_size: int
    eos_token_ids: list[int]
    has_chat_template: bool
