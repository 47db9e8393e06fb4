"""The results of `LLM`, in the shapes that vLLM's have."""

from dataclasses import dataclass, field

from shardmesh._types import Choice, FinishReason, Logprob, TokenLogprobs, ToolCall

ByTokenId = dict[int, Logprob]


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """One answer."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[ByTokenId] | None
    """For each token, if asked for: first the token itself, then the likeliest others."""
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    reasoning: str
    tool_calls: list[ToolCall]


@dataclass(frozen=True, kw_only=True)
class RequestMetrics:
    """When a request was served. The times are like those of `time.time()`."""

    arrival_time: float
    first_token_time: float
    last_token_time: float
    finished_time: float
    num_generation_tokens: int

    @property
    def first_token_latency(self) -> float:
        return self.first_token_time - self.arrival_time

    @property
    def first_token_ts(self) -> float:
        """The name in newer releases of vLLM."""
        return self.first_token_time

    @property
    def last_token_ts(self) -> float:
        """The name in newer releases of vLLM."""
        return self.last_token_time


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    """A prompt and its answers."""

    request_id: str
    prompt: str | None
    """For a chat, what its template made of it. None if token ids were given."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[ByTokenId | None] | None
    """For each token of the prompt, if asked for. The first has None."""
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    metrics: RequestMetrics | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True, kw_only=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True, kw_only=True)
class EmbeddingRequestOutput:
    """An input and its embedding."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput
    finished: bool = True


@dataclass(frozen=True, kw_only=True)
class ScoringRequestOutput:
    """A pair of texts and its score."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: ScoringOutput
    finished: bool = True


def completion_output(choice: Choice) -> CompletionOutput:
    return CompletionOutput(
        index=choice.index,
        text=choice.text,
        token_ids=choice.token_ids,
        cumulative_logprob=sum(one.logprob for one in choice.logprobs) if choice.logprobs else None,
        logprobs=list(map(by_token_id, choice.logprobs)) or None,
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        reasoning=choice.reasoning,
        tool_calls=choice.tool_calls,
    )


def by_token_id(entry: TokenLogprobs) -> ByTokenId:
    chosen = Logprob(**{name: value for name, value in vars(entry).items() if name != "top"})
    return {one.token_id: one for one in (chosen, *entry.top)}
