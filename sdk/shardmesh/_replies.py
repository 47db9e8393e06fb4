"""From protobuf messages to the SDK's types."""

from typing import Any

from shardmesh import _types as types
from shardmesh_common.finish_reasons import FINISH_REASONS
from shardmesh_protos.v1 import inference_pb2 as pb

_FINISH_NAMES = {value: name for name, value in FINISH_REASONS.items()}


def completion(response: pb.GenerateResponse) -> types.Completion:
    choices = [types.Choice(**_choice(choice)) for choice in response.choices]
    return types.Completion(
        id=response.id,
        model=response.model,
        choices=choices,
        usage=_usage(response.usage),
        system_fingerprint=response.system_fingerprint,
    )


def chunk(response: pb.GenerateStreamResponse) -> types.Chunk:
    usage = _usage(response.usage) if response.HasField("usage") else None
    return types.Chunk(
        id=response.id,
        usage=usage,
        system_fingerprint=response.system_fingerprint,
        **_choice(response.choice),
    )


def model_info(response: pb.GetModelInfoResponse) -> types.ModelInfo:
    return types.ModelInfo(
        name=response.name,
        max_model_len=response.max_model_len,
        vocab_size=response.vocab_size,
        eos_token_ids=list(response.eos_token_ids),
        has_chat_template=response.has_chat_template,
        task=response.task or "generate",
        adapters=list(response.adapters),
    )


def embeddings(response: pb.EmbedResponse) -> types.Embeddings:
    values = [one.values[:] for one in response.embeddings]
    return types.Embeddings(embeddings=values, **_pooled(response, response.embeddings))


def scores(response: pb.ScoreResponse) -> types.Scores:
    values = [one.score for one in response.scores]
    return types.Scores(scores=values, **_pooled(response, response.scores))


def _pooled(response: pb.EmbedResponse | pb.ScoreResponse, items: Any) -> dict[str, Any]:
    return {
        "id": response.id,
        "model": response.model,
        "prompt_token_ids": [one.prompt_token_ids[:] for one in items],
        "usage": _usage(response.usage),
        "system_fingerprint": response.system_fingerprint,
    }


def _choice(choice: pb.Choice) -> dict[str, Any]:
    stop = choice.WhichOneof("stop_reason")
    return {
        "index": choice.index,
        "text": choice.text,
        "token_ids": list(choice.token_ids),
        "logprobs": list(map(_token_logprobs, choice.logprobs)),
        "finish_reason": _FINISH_NAMES.get(choice.finish_reason),
        "stop_reason": getattr(choice, stop) if stop else None,
        "reasoning": choice.reasoning,
        "tool_calls": [
            types.ToolCall(index=one.index, id=one.id, name=one.name, arguments=one.arguments)
            for one in choice.tool_calls
        ],
        "prompt_logprobs": list(map(_token_logprobs, choice.prompt_logprobs)),
        "prompt_token_ids": list(choice.prompt_token_ids),
    }


def _token_logprobs(entry: pb.TokenLogprobs) -> types.TokenLogprobs:
    top = [types.Logprob(**_logprob(one)) for one in entry.top]
    return types.TokenLogprobs(**_logprob(entry.chosen), top=top)


def _logprob(entry: pb.Logprob) -> dict[str, Any]:
    return {name: getattr(entry, name) for name in ("token_id", "token", "logprob", "raw", "rank")}


def _usage(usage: pb.Usage) -> types.Usage:
    return types.Usage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        cached_tokens=usage.cached_tokens,
    )
