"""Between the public protobuf messages and the router's own types."""

from typing import Any

from shardmesh_common.finish_reasons import FINISH_REASONS
from shardmesh_protos.v1 import inference_pb2 as pb
from shardmesh_router.chat.messages import MAX_MESSAGES, Chat
from shardmesh_router.errors import Invalid
from shardmesh_router.pieces import Logprob, Piece, TokenLogprobs, Usage
from shardmesh_router.request import MAX_ANSWERS, Params, Prompt, Request
from shardmesh_router.validation import Json, validate


def request_of(request: pb.GenerateRequest) -> Request:
    given = _set_fields(request.params)
    given |= {name: list(given[name]) for name in given.keys() & {"stop", "stop_token_ids"}}
    given["logit_bias"] = dict(request.params.logit_bias)
    if "structured_outputs" in given:
        form = given["structured_outputs"] = _set_fields(given["structured_outputs"])
        if "choice" in form:
            form["choice"] = list(form["choice"].texts)
    params = validate(Params, given)

    if request.HasField("token_ids"):
        return Request(request.model, [list(request.token_ids.ids)], params, "token_ids")
    if request.prompts.prompts:
        prompts: list[Prompt] = [
            one.text or list(one.token_ids.ids)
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
    chat, given = request.chat, _set_fields(request.chat)
    given["messages"] = list(map(_message, chat.messages[: MAX_MESSAGES + 1]))
    given["tools"] = [{"function": _set_fields(tool)} for tool in chat.tools[:MAX_MESSAGES]]
    if "required_tool" in given:
        given["tool_choice"] = {"function": {"name": given.pop("required_tool")}}
    return validate(Chat, given)


def _message(turn: pb.ChatMessage) -> Json:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.tool_calls[:MAX_MESSAGES]
    ]
    given = _set_fields(turn) | {"role": turn.role, "content": turn.content, "tool_calls": calls}
    if given.pop("parts", None):
        if turn.content or len(turn.parts) > MAX_MESSAGES:
            raise Invalid(f"Give a turn its content, or up to {MAX_MESSAGES} parts.", "messages")
        given["content"] = list(map(_part, turn.parts))
    return given


def _part(part: pb.ContentPart) -> Json:
    if (kind := part.WhichOneof("part")) in ("image", "image_url"):
        return {"type": "image_url", "image_url": {"url": getattr(part, kind)}}
    return {"type": "text", "text": part.text}


def _set_fields(message: Any) -> Json:
    return {field.name: value for field, value in message.ListFields()}


def choice_of(piece: Piece) -> pb.Choice:
    """Most pieces have only text and tokens, and even an empty field takes time to set."""
    choice = pb.Choice(index=piece.index, text=piece.text, token_ids=piece.token_ids)
    if piece.logprobs:
        choice.logprobs.extend(map(_token_logprobs, piece.logprobs))
    if piece.finish_reason:
        choice.finish_reason = FINISH_REASONS[piece.finish_reason]
    if piece.reasoning:
        choice.reasoning = piece.reasoning
    for number, id, name, arguments in piece.tool_calls:
        choice.tool_calls.add(index=number, id=id, name=name, arguments=arguments)
    if piece.prompt_token_ids or piece.prompt_logprobs:
        choice.prompt_token_ids.extend(piece.prompt_token_ids)
        choice.prompt_logprobs.extend(map(_token_logprobs, piece.prompt_logprobs[1:]))
    if isinstance(piece.stop_reason, str):
        choice.stop_string = piece.stop_reason
    elif piece.stop_reason is not None:
        choice.stop_token_id = piece.stop_reason
    return choice


def usage_of(usage: Usage | None) -> pb.Usage | None:
    return pb.Usage(**usage._asdict()) if usage else None


def _token_logprobs(entry: TokenLogprobs) -> pb.TokenLogprobs:
    return pb.TokenLogprobs(chosen=_logprob(entry.chosen), top=map(_logprob, entry.top))


def _logprob(entry: Logprob) -> pb.Logprob:
    return pb.Logprob(token=entry.token, **entry._asdict())
