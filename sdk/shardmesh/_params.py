"""What callers give."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int]
Prompts = Sequence[Prompt]


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """A constraint on the answer. Set exactly one field."""

    json: str | Mapping[str, Any] | type | None = None
    """A JSON schema, its text, or a pydantic model."""
    json_object: bool = False
    """Any JSON object."""
    regex: str | None = None
    """A regular expression for the whole answer."""
    choice: Sequence[str] | None = None
    """One of these texts."""
    grammar: str | None = None
    """A grammar in Lark or GBNF."""


@dataclass(kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. None leaves a value to the server.

    The model's generation config replaces the defaults of temperature, top_k, top_p, min_p and
    repetition_penalty.
    """

    max_tokens: int | None = None
    """The most tokens to generate. Default: 16, or for a chat whatever fits the context."""
    temperature: float | None = None
    """From 0, which is greedy, to 2. Default: 1."""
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
    """Keep generating after an end-of-text token."""
    logprobs: int | None = None
    """Report each token's log-probability, and this many of the likeliest alternatives."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    n: int = 1
    """Answers for each prompt."""
    min_tokens: int = 0
    """Nothing but max_tokens ends the answer before it has this many tokens."""
    stop_token_ids: Sequence[int] | None = None
    """Further tokens that end the answer."""
    include_stop_str_in_output: bool = False
    """Keep the stop string, or the stop token's text, at the end of the answer."""
    logit_bias: Mapping[int, float] | None = None
    """Added to the logits of these token ids, each from -100 to 100."""
    prompt_logprobs: int | None = None
    """Like `logprobs`, for the prompt's tokens. `max_tokens` may then be 0."""
    echo: bool = False
    """Start the text with the prompt."""
    structured_outputs: StructuredOutputsParams | None = None
    """Constrain the answer to a JSON schema, a regex, a choice or a grammar."""
    priority: int = 0
    """Lower numbers start sooner and are preempted later."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prefixes."""
    add_special_tokens: bool | None = None
    """Let the tokenizer add tokens such as the beginning of text. Default: except for chats."""
    return_token_ids: bool = False
    """Report the prompt's token ids."""
    bad_words: Sequence[str] | None = None
    """The tokens of these words are never generated in a row."""
    allowed_token_ids: Sequence[int] | None = None
    """Only these tokens are generated."""
    truncate_prompt_tokens: int | None = None
    """Keep only this many of the prompt's last tokens. -1 keeps as many as fit."""
    stop_at_context_end: bool | None = None
    """A `max_tokens` that does not fit the context is no error. Default: only for `LLM`."""
    detokenize: bool = True
    """If false, the text stays empty."""


Params = SamplingParams | Mapping[str, Any] | None


def merged(params: Params, keywords: Mapping[str, Any]) -> tuple[SamplingParams, Any]:
    """The parameters with those among the `keywords`, and the other keywords."""
    if not isinstance(params, SamplingParams | Mapping | None):
        raise TypeError("The parameters must be a SamplingParams, or a dict of its fields.")
    names = {field.name for field in fields(SamplingParams)}
    given = vars(params) if isinstance(params, SamplingParams) else dict(params or {})
    given = given | {name: value for name, value in keywords.items() if name in names}
    if unknown := given.keys() - names:
        raise TypeError(f"{min(unknown)} is not a field of SamplingParams.")
    if isinstance(constraint := given.get("structured_outputs"), Mapping):
        given["structured_outputs"] = StructuredOutputsParams(**constraint)
    return SamplingParams(**given), {k: v for k, v in keywords.items() if k not in names}


@dataclass(kw_only=True)
class PoolingParams:
    """How to embed or score. None leaves a value to the model."""

    dimensions: int | None = None
    """Keep only this many of an embedding's first values."""
    prompt_name: str | None = None
    """Put this one of the model's prompts before each text to embed, such as "query"."""
    truncate_prompt_tokens: int | None = None
    """Cut each input to this many tokens, or with -1 to the model's limit. Default: refuse it."""
    use_activation: bool | None = None
    """Give embeddings the length 1, and put scores through a sigmoid."""
    add_special_tokens: bool | None = None
    """Let the tokenizer add tokens such as [CLS]. Default: true."""
    priority: int | None = None
    """Lower numbers start sooner."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prefixes."""


@dataclass(frozen=True)
class LoRARequest:
    """An adapter for a call of `LLM`, which loads it at its first use."""

    lora_name: str
    lora_int_id: int = 0
    """Tells adapters of the same name apart."""
    lora_path: str | os.PathLike[str] = ""
    """A folder or a hub name. Without one, `lora_name` is one of `lora_modules`."""
    load_inplace: bool = False
    """Read it again, because its files have changed."""


class TokensPrompt(TypedDict):
    """A prompt for `LLM` that is already tokenized."""

    prompt_token_ids: Sequence[int]


class TextPrompt(TypedDict):
    prompt: str


class ChatOptions(TypedDict, total=False):
    """Keyword arguments of the methods that take a conversation."""

    tools: Sequence[Mapping[str, Any]] | None
    """In OpenAI's shape: {"type": "function", "function": {"name": ..., "parameters": ...}}."""
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    """Or {"type": "function", "function": {"name": ...}}, to enforce one call of that tool."""
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    """Further variables for the chat template, such as enable_thinking."""
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    chat_template: str | None
    """Replaces the model's. A router needs --trust-request-chat-template, but `LLM` does not."""
    reasoning_effort: str | None
    """Is passed to the template. "none" turns reasoning off."""
