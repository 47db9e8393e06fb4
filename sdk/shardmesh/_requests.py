"""From the SDK's types to protobuf messages. What does not fit is refused by its field's name."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from shardmesh._errors import InvalidRequestError
from shardmesh._params import ChatOptions, Params, PoolingParams, StructuredOutputsParams, merged
from shardmesh_protos.v1 import inference_pb2 as pb

Request = TypeVar("Request")
# A message that another client has dumped has more, which say nothing to the model.
_MESSAGE_FIELDS = {field.name for field in pb.ChatMessage.DESCRIPTOR.fields} | {
    *("reasoning_content", "function_call", "audio")  # the last two are refused
}
_EMBEDDING_OPTIONS = {"dimensions", "prompt_name"}


def generate_request(
    prompt: Any, given: Params, keywords: Mapping[str, Any], *, chat: bool = False
) -> pb.GenerateRequest:
    params, options = merged(given, keywords)
    request = pb.GenerateRequest(**_input(prompt, options, chat=chat))
    for name, value in vars(params).items():
        if value is not None:
            with _naming(name):
                request.params.MergeFrom(pb.SamplingParams(**{name: _parameter(name, value)}))
    return request


def tokenize_request(prompt: Any, special: bool | None, options: ChatOptions) -> pb.TokenizeRequest:
    given = _input(prompt, options, chat=not isinstance(prompt, str))
    return pb.TokenizeRequest(**given, add_special_tokens=special)


def detokenize_request(token_ids: Iterable[int]) -> pb.DetokenizeRequest:
    with _naming("token_ids"):
        return pb.DetokenizeRequest(token_ids=token_ids)


def embed_request(
    inputs: Any, params: PoolingParams | None, keywords: Mapping[str, Any]
) -> pb.EmbedRequest:
    options = _pooling_options(params, keywords)
    own = {name: options.pop(name) for name in _EMBEDDING_OPTIONS if name in options}
    with _naming("input"):
        items = [inputs] if isinstance(inputs, str) else list(inputs)
        is_one = items and not isinstance(items[0], Iterable)
        request = pb.EmbedRequest(input=list(map(_listed_prompt, [items] if is_one else items)))
    return _with_fields(request, own, options)


def score_request(
    queries: Any, documents: Any, params: PoolingParams | None, keywords: Mapping[str, Any]
) -> pb.ScoreRequest:
    options = _pooling_options(params, keywords)
    if misplaced := options.keys() & _EMBEDDING_OPTIONS:
        raise TypeError(f"{min(misplaced)} is for embeddings, not for scores.")
    given = {"queries": queries, "documents": documents}
    texts = {name: [one] if isinstance(one, str) else one for name, one in given.items()}
    return _with_fields(pb.ScoreRequest(), texts, options)


def load_adapter_request(
    name: str, path: str | os.PathLike[str], load_inplace: bool
) -> pb.LoadLoraAdapterRequest:
    fields = {"lora_name": name, "lora_path": os.fspath(path), "load_inplace": load_inplace}
    return _with_fields(pb.LoadLoraAdapterRequest(), fields, {})


def _pooling_options(params: PoolingParams | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    return _set_fields(vars(dataclasses.replace(params or PoolingParams(), **keywords)))


def _with_fields(request: Request, own: Mapping[str, Any], options: Mapping[str, Any]) -> Request:
    for fields, name in ((one, name) for one in (own, options) for name in one):
        with _naming(name):
            message: Any = request if fields is own else cast(Any, request).options
            message.MergeFrom(type(message)(**{name: fields[name]}))
    return request


@contextlib.contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InvalidRequestError(f"{field}: {error} is missing.", field) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"{field}: {error}", field) from None


def _parameter(name: str, value: Any) -> Any:
    if name in ("stop", "bad_words") and isinstance(value, str):
        return [value]
    if name == "logit_bias":
        return {int(token_id): bias for token_id, bias in value.items()}
    return _structured_outputs(value) if name == "structured_outputs" else value


def _structured_outputs(constraint: StructuredOutputsParams) -> pb.StructuredOutputs:
    given = {
        name: one for name, one in vars(constraint).items() if one is not None and one is not False
    }
    if len(given) != 1 or isinstance(constraint.choice, str):
        raise ValueError(
            "Set exactly one of json, json_object, regex, choice (a list) and grammar."
        )
    if "json" in given:
        given["json"] = _as_json(given["json"])
    if "choice" in given:
        given["choice"] = pb.Texts(texts=given["choice"])
    return pb.StructuredOutputs(**given)


def _as_json(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value.model_json_schema() if isinstance(value, type) else dict(value))  # type: ignore[attr-defined]


def _input(prompt: Any, options: ChatOptions, *, chat: bool) -> dict[str, Any]:
    is_list = isinstance(prompt, Iterable) and not isinstance(prompt, str | Mapping)
    items = list(prompt) if is_list else []
    if chat or (items and isinstance(items[0], Mapping)):
        if not is_list or not all(isinstance(item, Mapping) for item in items):
            raise InvalidRequestError("messages: Give a list of messages.", "messages")
        return {"chat": _chat(items, options)}
    if unknown := options.keys() - ChatOptions.__optional_keys__:
        raise TypeError(f"{min(unknown)} is not a field of SamplingParams.")
    if options:
        raise TypeError(f"{min(options)} needs a conversation, not a prompt.")
    if items and isinstance(items[0], str | list | tuple):
        with _naming("prompt"):
            return {"prompts": pb.PromptList(prompts=list(map(_listed_prompt, items)))}
    if is_list:
        with _naming("token_ids"):
            return {"token_ids": pb.TokenIds(ids=items)}
    with _naming("prompt"):
        if not isinstance(prompt, str):
            raise TypeError("Give a text, a list of token ids, or a list of either.")
        return {"prompt": pb.GenerateRequest(prompt=prompt).prompt}


def _listed_prompt(one: Any) -> pb.Prompt:
    if isinstance(one, str):
        return pb.Prompt(text=one)
    return pb.Prompt(token_ids=pb.TokenIds(ids=one))


def _chat(messages: list[Any], options: ChatOptions) -> pb.Chat:
    if unknown := options.keys() - ChatOptions.__optional_keys__:
        raise TypeError(f"{min(unknown)} is not an option of a chat, or a field of SamplingParams.")
    with _naming("messages"):
        chat = pb.Chat(messages=list(map(_message, messages)))
    for name, value in options.items():
        if value is not None:
            with _naming(name):
                chat.MergeFrom(pb.Chat(**_option(name, value)))
    return chat


def _option(name: str, value: Any) -> dict[str, Any]:
    if name == "tools":
        functions = [_set_fields(tool["function"]) for tool in value]
        for function in functions:
            if "parameters" in function:
                function["parameters"] = _as_json(function["parameters"])
        return {name: functions}
    if name == "tool_choice" and isinstance(value, Mapping) and "allowed_tools" in value:
        allowed = value["allowed_tools"]
        names = [tool["function"]["name"] for tool in allowed["tools"]]
        return {name: allowed.get("mode", "auto") if names else "none", "allowed_tools": names}
    if name == "tool_choice" and not isinstance(value, str):
        return {"required_tool": value["function"]["name"]}
    return {name: _as_json(value) if name == "chat_template_kwargs" else value}


def _message(given: Mapping[str, Any]) -> pb.ChatMessage:
    turn = {key: one for key, one in _set_fields(given).items() if key in _MESSAGE_FIELDS}
    if "reasoning_content" in turn:
        turn["reasoning"] = turn.pop("reasoning_content")
    if isinstance(parts := turn.get("content"), list):
        if all(part["type"] == "text" for part in parts):
            turn["content"] = "\n".join(part["text"] for part in parts)
        else:
            turn["parts"] = list(map(_part, turn.pop("content")))
    turn["tool_calls"] = [
        pb.ToolCall(
            id=call.get("id"),
            name=call["function"]["name"],
            arguments=_as_json(call["function"].get("arguments") or ""),
        )
        for call in turn.get("tool_calls", ())
    ]
    return pb.ChatMessage(**turn)


def _part(part: Mapping[str, Any]) -> pb.ContentPart:
    match part["type"]:
        case "text":
            return pb.ContentPart(text=part["text"])
        case "image" if isinstance(part["image"], bytes | bytearray | memoryview):
            return pb.ContentPart(image=bytes(part["image"]))
        case "image_url":
            url = part["image_url"]
            return pb.ContentPart(image_url=url if isinstance(url, str) else url["url"])
    raise ValueError("A part must be text, an image_url, or an image with its file's bytes.")


def _set_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: one for key, one in fields.items() if one is not None}
