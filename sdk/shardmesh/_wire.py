"""Between the SDK's types and protobuf messages."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardmesh import _types as types
from shardmesh._errors import InvalidRequestError
from shardmesh_common.addresses import GRPC_PORT, LOOPBACK
from shardmesh_protos.v1 import inference_pb2 as pb

DEFAULT_ADDRESS = f"{LOOPBACK}:{GRPC_PORT}"
SERVICE = "shardmesh.v1.Inference"

_FINISH_REASONS: dict[int, types.FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}


def generate_request(
    prompt: types.Prompt | types.Messages,
    params: types.SamplingParams | None,
    *,
    chat: bool = False,
) -> pb.GenerateRequest:
    request = pb.GenerateRequest(**_input(prompt, chat=chat))
    for name, value in vars(params or types.SamplingParams()).items():
        if name == "stop" and isinstance(value, str):
            value = [value]
        request.params.MergeFrom(_build(pb.SamplingParams, name, **{name: value}))
    return request


def tokenize_request(prompt: str | types.Messages) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(**_input(prompt, chat=not isinstance(prompt, str)))


def _input(prompt: Any, *, chat: bool) -> dict[str, Any]:
    if not chat and isinstance(prompt, str):
        return {"prompt": _build(pb.GenerateRequest, "prompt", prompt=prompt).prompt}
    items = list(prompt) if isinstance(prompt, Iterable) else None
    if items is None or any(isinstance(first, str) for first in items[:1]):
        field = "messages" if chat else "prompt"
        kinds = "a list of messages" if chat else "one text, or a list of token ids"
        raise InvalidRequestError(f"{field}: Give {kinds}.", field)
    if chat or any(isinstance(first, Mapping) for first in items[:1]):
        return {"chat": _build(pb.Chat, "messages", messages=items)}
    return {"token_ids": _build(pb.TokenIds, "token_ids", ids=items)}


def _build(message_type: Any, field: str, /, **values: object) -> Any:
    try:
        return message_type(**values)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{field}: {error}", field) from None


def completion(response: pb.GenerateResponse) -> types.Completion:
    choices = [types.Choice(**_choice(choice)) for choice in response.choices]
    return types.Completion(
        id=response.id, model=response.model, choices=choices, usage=_usage(response.usage)
    )


def chunk(response: pb.GenerateStreamResponse) -> types.Chunk:
    usage = _usage(response.usage) if response.HasField("usage") else None
    return types.Chunk(id=response.id, usage=usage, **_choice(response.choice))


def model_info(response: pb.GetModelInfoResponse) -> types.ModelInfo:
    return types.ModelInfo(
        name=response.name,
        max_model_len=response.max_model_len,
        vocab_size=response.vocab_size,
        eos_token_ids=list(response.eos_token_ids),
        has_chat_template=response.has_chat_template,
    )


def _choice(choice: pb.Choice) -> dict[str, Any]:
    logprobs = [
        types.TokenLogprobs(
            **_logprob(entry.chosen), top=[types.Logprob(**_logprob(one)) for one in entry.top]
        )
        for entry in choice.logprobs
    ]
    return {
        "index": choice.index,
        "text": choice.text,
        "token_ids": list(choice.token_ids),
        "logprobs": logprobs,
        "finish_reason": _FINISH_REASONS.get(choice.finish_reason),
    }


def _logprob(entry: pb.Logprob) -> dict[str, Any]:
    return {"token_id": entry.token_id, "token": entry.token, "logprob": entry.logprob}


def _usage(usage: pb.Usage) -> types.Usage:
    return types.Usage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        cached_tokens=usage.cached_tokens,
    )
