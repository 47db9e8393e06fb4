"""Puts a conversation into the shape that a chat template accepts."""

import hashlib
import itertools
from typing import NamedTuple

from pydantic_core import from_json

from shardmesh_router.api.json_limits import TooManyParts, count_parts, shared_limits
from shardmesh_router.errors import Invalid
from shardmesh_router.processing.chat.formats import HERMES, NAMESPACE, ToolCallFormat, json_text
from shardmesh_router.processing.chat.messages import Message, TextPart, text_part
from shardmesh_router.validation import Json


class Traits(NamedTuple):
    """What a template can render. `probing.py` finds them."""

    calls: ToolCallFormat = HERMES
    lists_tools: bool = True
    writes_calls: bool = True  # otherwise calls and results are given to it as text
    wants_text_arguments: bool = False
    takes_many_calls: bool = True
    takes_text_beside_reasoning: bool = True  # in a turn with calls
    takes_user_after_result: bool = True
    takes_system: bool = True
    takes_later_system: bool = True
    takes_developer: bool = False
    takes_repeated_roles: bool = True
    needs_parts: bool = False  # it loops over a turn's parts, and would drop a plain text


def turns_of(messages: list[Message], traits: Traits, instructions: str = "") -> list[Json]:
    """`instructions` are added to the system message."""
    try:
        with shared_limits():
            turns = [_turn(message, traits) for message in messages]
    except TooManyParts as error:
        raise Invalid(f"{error}.", "messages") from None
    if traits.writes_calls:
        _rename_calls(turns, traits.calls)
        turns = turns if traits.takes_many_calls else _one_call_each(turns)
    if instructions and turns[0]["role"] in ("system", "developer"):
        turns[0] = _joined([turns[0], {"content": instructions}])
    elif instructions:
        turns.insert(0, {"role": "system", "content": instructions})
    turns = _with_allowed_roles(turns, traits)
    for turn in turns if traits.needs_parts else ():
        turn["content"] = _parts(turn["content"])
    return turns


def _turn(message: Message, traits: Traits) -> Json:
    is_system = message.role == "developer" and not traits.takes_developer
    turn: Json = {"role": "system" if is_system else message.role, "content": message.text}
    if message.role == "tool" and not traits.writes_calls:
        return {"role": "user", "content": f"<tool_response>\n{message.text}\n</tool_response>"}
    if message.images:
        turn["content"] = [
            part.model_dump() if isinstance(part, TextPart) else {"type": "image"}
            for part in message.content
        ]
    if message.name:
        turn["name"] = message.name
    if message.tool_call_id:
        turn["tool_call_id"] = message.tool_call_id
    reasoning = message.reasoning or message.reasoning_content
    calls = [(call.function.name, _parsed(call.function.arguments)) for call in message.tool_calls]
    if calls and not traits.writes_calls:
        turn["content"] = f"{message.text}\n{traits.calls.write(calls)}".lstrip()
    elif calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _function(*parsed, traits)}
            for call, parsed in zip(message.tool_calls, calls, strict=True)
        ]
        if reasoning and message.text and not traits.takes_text_beside_reasoning:
            reasoning, turn["content"] = f"{reasoning}\n\n{message.text}", ""
    if reasoning:
        turn["reasoning_content"] = turn["thinking"] = reasoning
    return turn


def _function(name: str, arguments: Json, traits: Traits) -> Json:
    given = json_text(arguments) if traits.wants_text_arguments else arguments
    return {"name": name, "arguments": given}


def _parsed(arguments: str) -> Json:
    count_parts(arguments.encode())
    return arguments_object(arguments)


def arguments_object(arguments: str) -> Json:
    """For where only an object will do. Arguments that were cut off keep what had been written."""
    try:
        found = from_json(arguments, allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _rename_calls(turns: list[Json], syntax: ToolCallFormat) -> None:
    numbers, names = itertools.count(), dict[str, str]()

    def renamed(id: str) -> str:
        if syntax.ids == "short" and not (len(id) == 9 and id.isalnum()):
            return hashlib.sha256(id.encode()).hexdigest()[:9]
        return names.get(id, id)

    for turn in turns:
        for call in turn.get("tool_calls", ()):
            if syntax.ids == "named":
                names[call["id"]] = f"{NAMESPACE}{call['function']['name']}:{next(numbers)}"
            call["id"] = renamed(call["id"])
        if "tool_call_id" in turn:
            turn["tool_call_id"] = renamed(turn["tool_call_id"])


def _one_call_each(turns: list[Json]) -> list[Json]:
    """Each call becomes a turn, which its result follows."""
    ordered: list[Json] = []
    for is_result, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if not is_result:
            ordered += run
            continue
        calls = ordered[-1].get("tool_calls", []) if ordered else []
        places = {call["id"]: place for place, call in enumerate(calls)}
        results = sorted(run, key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        asking = _split(ordered.pop()) if calls else []
        ordered += filter(None, itertools.chain(*itertools.zip_longest(asking, results)))
    return [one for turn in ordered for one in _split(turn)]  # calls that have no results


def _split(turn: Json) -> list[Json]:
    if len(calls := turn.get("tool_calls", [])) < 2:
        return [turn]
    later = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return [turn | {"tool_calls": calls[:1]}, *later]


def _with_allowed_roles(turns: list[Json], traits: Traits) -> list[Json]:
    runs: list[list[Json]] = []
    for turn in turns:
        before = runs[-1][0]["role"] if runs else ""
        is_system = turn["role"] in ("system", "developer")
        if is_system and before in ("system", "developer") and not traits.takes_later_system:
            runs[-1].append(turn)
            continue
        if is_system and not (traits.takes_later_system if runs else traits.takes_system):
            turn = turn | {"role": "user"}
        is_plain = turn["role"] != "tool" and "tool_calls" not in turn
        repeats = before == turn["role"] and is_plain and "tool_calls" not in runs[-1][0]
        follows_result = (before, turn["role"]) == ("tool", "user")
        if (repeats and not traits.takes_repeated_roles) or (
            follows_result and not traits.takes_user_after_result
        ):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return list(map(_joined, runs))


def _joined(turns: list[Json]) -> Json:
    contents = [turn["content"] for turn in turns]
    if all(isinstance(content, str) for content in contents):
        return turns[0] | {"content": "\n\n".join(contents)}
    return turns[0] | {"content": [part for content in contents for part in _parts(content)]}


def _parts(content: str | list[Json]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content
