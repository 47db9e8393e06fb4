"""Between the public protobuf messages and the router's own types."""

from array import array
from collections.abc import Sequence
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from shardmesh_common.finish_reasons import FINISH_REASONS
from shardmesh_protos.v1 import inference_pb2 as pb
from shardmesh_router.api.json_limits import MAX_CONTAINERS, MAX_VALUES, shared_limits
from shardmesh_router.errors import Invalid
from shardmesh_router.pieces import Piece, Usage
from shardmesh_router.processing.chat.messages import MAX_MESSAGES, Chat
from shardmesh_router.processing.logprobs import Logprob, TokenLogprobs
from shardmesh_router.request import MAX_ANSWERS, MAX_CHOICES, Params, Prompt, Request
from shardmesh_router.validation import Json, validate

Parsed = TypeVar("Parsed", bound=Message)
# Copying a repeated field holds the GIL. So one that has a limit is copied only just past it.
_MAX_COPIED = MAX_CHOICES + 1
_REPEATED = {"stop", "stop_token_ids", "bad_words", "allowed_token_ids"}


def parsed(kind: type[Parsed], data: bytes) -> Parsed:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Invalid(f"It is not a valid {kind.__name__}.", "request") from None


def ids_of(field: Sequence[int], name: str) -> "array[int]":
    if len(field) > MAX_VALUES:
        raise Invalid(f"It may have at most {MAX_VALUES} ids.", name)
    ids = array("q")
    for start in range(0, len(field), _MAX_COPIED):
        ids.extend(field[start : start + _MAX_COPIED])
    return ids


def request_of(request: pb.GenerateRequest) -> Request:
    given = set_fields(request.params)
    given |= {name: given[name][:_MAX_COPIED] for name in given.keys() & _REPEATED}
    given["logit_bias"] = dict(islice(request.params.logit_bias.items(), _MAX_COPIED))
    if "structured_outputs" in given:
        constraint = given["structured_outputs"] = set_fields(given["structured_outputs"])
        if "choice" in constraint:
            constraint["choice"] = constraint["choice"].texts[:_MAX_COPIED]
    params = validate(Params, given)

    if request.HasField("token_ids"):
        return Request(
            request.model, [ids_of(request.token_ids.ids, "token_ids")], params, "token_ids"
        )
    if request.prompts.prompts:
        prompts: list[Prompt] = [
            one.text or ids_of(one.token_ids.ids, "prompt")
            for one in request.prompts.prompts[: MAX_ANSWERS + 1]
        ]
        return Request(request.model, prompts, params, "prompt")
    prompt = text_input(request)
    field = "prompt" if isinstance(prompt, str) else "messages"
    return Request(request.model, [prompt], params, field)


def text_input(request: pb.GenerateRequest | pb.TokenizeRequest) -> str | Chat:
    if request.HasField("prompt"):
        return request.prompt
    if not request.HasField("chat"):
        raise Invalid("The request has no input. Give a prompt or a chat.", "prompt")
    chat, given = request.chat, set_fields(request.chat)
    turns = chat.messages[: MAX_MESSAGES + 1]
    if sum(len(turn.parts) + len(turn.tool_calls) for turn in turns) > MAX_CONTAINERS:
        raise Invalid(f"They may have at most {MAX_CONTAINERS} parts and tool calls.", "messages")
    given["messages"] = list(map(_message, turns))
    given["tools"] = [{"function": set_fields(tool)} for tool in chat.tools[:MAX_MESSAGES]]
    if "required_tool" in given:
        given["tool_choice"] = {"function": {"name": given.pop("required_tool")}}
    if names := given.pop("allowed_tools", None):
        tools = [{"function": {"name": name}} for name in names[:MAX_MESSAGES]]
        allowed = {"mode": given.get("tool_choice"), "tools": tools}
        given["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    with shared_limits():
        return validate(Chat, given)


def _message(turn: pb.ChatMessage) -> Json:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.tool_calls[:MAX_MESSAGES]
    ]
    given = set_fields(turn) | {"role": turn.role, "content": turn.content, "tool_calls": calls}
    if given.pop("parts", None):
        if turn.content or len(turn.parts) > MAX_MESSAGES:
            raise Invalid(
                f"A message takes either content or up to {MAX_MESSAGES} parts.", "messages"
            )
        given["content"] = list(map(_part, turn.parts))
    return given


def _part(part: pb.ContentPart) -> Json:
    if (kind := part.WhichOneof("part")) in ("image", "image_url"):
        return {"type": "image_url", "image_url": {"url": getattr(part, kind)}}
    return {"type": "text", "text": part.text}


def set_fields(message: Any) -> Json:
    return {field.name: value for field, value in message.ListFields()}


def whole_response(id: str, model: str, answers: list[Piece], usage: Usage) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        id=id, model=model, usage=_usage(usage), system_fingerprint=answers[0].fingerprint
    )
    seconds = max(answer.token_seconds for answer in answers)
    response.first_token_seconds, response.last_token_seconds = seconds
    for answer in answers:
        _write_choice(response.choices.add(), answer)
    return response


def stream_response(id: str, model: str, piece: Piece) -> pb.GenerateStreamResponse:
    response = pb.GenerateStreamResponse(
        id=id, model=model, usage=_usage(piece.usage), system_fingerprint=piece.fingerprint
    )
    _write_choice(response.choice, piece)
    return response


def _write_choice(choice: pb.Choice, piece: Piece) -> None:
    """In place, since a copy of a large one would hold the GIL."""
    choice.index, choice.text = piece.index, piece.text
    choice.token_ids.extend(piece.token_ids)
    if piece.logprobs:
        choice.logprobs.extend(map(_token_logprobs, piece.logprobs))
    if piece.finish_reason:
        choice.finish_reason = FINISH_REASONS[piece.finish_reason]
    if piece.reasoning:
        choice.reasoning = piece.reasoning
    for number, id, name, arguments in piece.tool_calls:
        choice.tool_calls.add(index=number, id=id, name=name, arguments=arguments)
    if piece.prompt_token_ids:
        choice.prompt_token_ids.extend(piece.prompt_token_ids)
    if piece.prompt_logprobs:
        choice.prompt_logprobs.extend(map(_token_logprobs, islice(piece.prompt_logprobs, 1, None)))
    if isinstance(piece.stop_reason, str):
        choice.stop_string = piece.stop_reason
    elif piece.stop_reason is not None:
        choice.stop_token_id = piece.stop_reason


def _usage(usage: Usage | None) -> pb.Usage | None:
    return pb.Usage(**usage._asdict()) if usage else None


def _token_logprobs(entry: TokenLogprobs) -> pb.TokenLogprobs:
    return pb.TokenLogprobs(chosen=_logprob(entry.chosen), top=map(_logprob, entry.top))


def _logprob(entry: Logprob) -> pb.Logprob:
    return pb.Logprob(token=entry.token, **entry._asdict())
