"""A model with random weights follows a constraint only if it is made to."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from shardmesh import InvalidRequestError, SamplingParams
from shardmesh import StructuredOutputsParams as Constraint
from tests.support import chats
from tests.support.mesh import ENDLESS, greedy

ASKED = {"model": "org/tiny", "messages": chats.QUESTION, "max_tokens": 2000, "seed": 0}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "naïve 🙂"]
    legs: list[Literal[2, 4]] = pydantic.Field(max_length=3)
    name: str = pydantic.Field(max_length=5)


@pytest.mark.parametrize(
    ("constraint", "fits"),
    [
        ({"json": Pet.model_json_schema()}, Pet.model_validate_json),
        ({"regex": r"\d{3}/(é|日本)+\."}, re.compile(r"[0-9]{3}/(é|日本)+\.").fullmatch),
        ({"choice": ["yes", " no", 'a"\\\n🙂', ""]}, ["yes", " no", 'a"\\\n🙂', ""].__contains__),
        ({"grammar": 'root ::= "(" root ")" | [ab]'}, re.compile(r"\(*[ab]\)*").fullmatch),
        ({"grammar": 'start: N ("+" N)?\nN: /[1-9]/'}, re.compile(r"\d(\+\d)?").fullmatch),
    ],
    ids=["json", "regex", "choice", "gbnf", "lark"],
)
def test_every_answer_meets_the_constraint(mesh, client, constraint, fits):
    params = SamplingParams(
        n=12, seed=0, max_tokens=2000, structured_outputs=Constraint(**constraint)
    )
    choices = mesh.client.chat(chats.QUESTION, params).choices
    assert all(fits(one.text) and one.finish_reason == "stop" for one in choices)
    assert len({one.text for one in choices}) > 1
    reply = client.chat.completions.create(
        **ASKED, n=12, extra_body={"structured_outputs": constraint}
    )
    assert [one.message.content for one in reply.choices] == [one.text for one in choices]


def test_openais_response_formats(mesh, client):
    pet = client.chat.completions.parse(**ASKED, response_format=Pet).choices[0].message.parsed
    assert isinstance(pet, Pet)
    closing = dict.fromkeys(mesh.client.tokenize('"}'), 8)  # or random strings go on for long
    reply = client.chat.completions.create(
        **ASKED, n=4, logit_bias=closing, response_format={"type": "json_object"}
    )
    assert all(isinstance(json.loads(one.message.content), dict) for one in reply.choices)


def test_a_constraint_that_is_complete_ends_the_answer_despite_min_tokens(mesh):
    params = SamplingParams(min_tokens=10, structured_outputs=Constraint(choice=["ab"]))
    reply = mesh.client.generate("a", params)
    assert (reply.text, reply.finish_reason) == ("ab", "stop")


CHAIN = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(9000)} | {"d9000": {}}
BAD_CONSTRAINTS = {
    "two constraints": Constraint(regex="a", choice=["a"]),
    "no choice": Constraint(choice=[]),
    "not json": Constraint(json="{"),
    "unknown type": Constraint(json={"type": "colour"}),
    "nothing fits": Constraint(json={"type": "integer", "minimum": 5, "maximum": 3}),
    "a reference to elsewhere": Constraint(json={"$ref": "http://127.0.0.1:9/schema"}),
    "cannot be enforced": Constraint(json={"type": "array", "uniqueItems": True}),
    "open bracket": Constraint(regex="(a"),
    "endless": Constraint(grammar='start: start "a"'),
    "not a grammar": Constraint(grammar="root ::= ("),
    "too long": Constraint(regex="a" * 600_000),
    "a minute to compile": Constraint(
        json={"properties": {f"p{n}": {"type": "string"} for n in range(9000)}}
    ),
    "seconds for a mask": Constraint(regex="(((a{1000}){1000}){1000}){1000}"),
    "overflows the stack": Constraint(json={"$ref": "#/$defs/d0", "$defs": CHAIN}),
}


def test_bad_constraints_fail_alone_while_a_stream_goes_on(mesh):
    def refusal(constraint):
        with pytest.raises(InvalidRequestError) as refused:
            next(mesh.client.stream("a", SamplingParams(structured_outputs=constraint)))
        return refused.value.field.partition(".")[0]

    chunks, ids = mesh.client.stream([5], ENDLESS), []
    with ThreadPoolExecutor(3) as pool:
        fields = dict(
            zip(BAD_CONSTRAINTS, pool.map(refusal, BAD_CONSTRAINTS.values()), strict=True)
        )
    assert fields == dict.fromkeys(BAD_CONSTRAINTS, "structured_outputs")
    while len(ids) < 200:
        ids += next(chunks).token_ids
    chunks.close()
    assert ids[:200] == mesh.client.generate([5], greedy(200)).token_ids
    assert (
        mesh.client.generate("a", SamplingParams(structured_outputs=Constraint(regex="b"))).text
        == "b"
    )


def test_a_grammar_that_turns_slow_later_fails_only_its_request(mesh):
    constraint = Constraint(regex="[xy]{5}(((a{1000}){1000}){1000}){1000}")
    with pytest.raises(InvalidRequestError, match="cannot go on"):
        mesh.client.generate("a", SamplingParams(structured_outputs=constraint))


def test_more_grammars_than_a_rank_keeps(mesh):
    for number in [*range(40), 0]:
        params = SamplingParams(structured_outputs=Constraint(choice=[f"no. {number}"]))
        assert mesh.client.generate("a", params).text == f"no. {number}"


def test_a_refusal_names_the_field_that_the_client_used(mesh, client):
    schema = {"name": "x", "schema": {"type": "colour"}}
    broken = [{"type": "function", "function": {"name": "f", "parameters": {"type": "colour"}}}]
    for field, more in {
        "response_format": {"response_format": {"type": "json_schema", "json_schema": schema}},
        "tools": {"tools": broken, "tool_choice": "required"},
        "tool_choice": {"tools": chats.TOOLS, "tool_choice": {"function": {"name": "other"}}},
        "ignore_eos": {"response_format": {"type": "json_object"}, "ignore_eos": True},
        "chat_template_kwargs": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        "echo": {"echo": True},
    }.items():
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(**ASKED, stream=True, extra_body=more)
        assert refusal.value.param == field


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_tool_calls_whole_and_streamed_over_both_protocols(mesh, client, choice):
    options = {"tools": chats.TOOLS, "tool_choice": choice}
    asked = ASKED | options | {"n": 4, "max_tokens": 4000}
    whole = client.chat.completions.create(**asked)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    with client.chat.completions.stream(**asked) as stream:
        *_, streamed = (event.snapshot for event in stream if event.type == "chunk")
    ours = mesh.client.chat(chats.QUESTION, SamplingParams(n=4, seed=0, max_tokens=4000), **options)

    for *theirs, mine in zip(whole.choices, streamed.choices, ours.choices, strict=True):
        calls = [(call.name, call.arguments) for call in mine.tool_calls]
        assert calls and (mine.text, mine.finish_reason) == ("", "tool_calls")
        for call in calls:
            chats.assert_valid_call(*call)
        for one in theirs:
            assert [
                (c.function.name, c.function.arguments) for c in one.message.tool_calls
            ] == calls
            assert len({call.id for call in one.message.tool_calls}) == len(calls)
            assert not one.message.content and one.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": ours.tool_calls[0].id, "content": "sunny"}
    turns = [whole.choices[0].message.model_dump(), ours.message]
    prompts = [mesh.client.tokenize([*chats.QUESTION, turn, result], **options) for turn in turns]
    body = {"messages": [*chats.QUESTION, turns[0], result], **options}
    assert prompts[0] == prompts[1] == json.loads(mesh.http("/tokenize", body)[1])["tokens"]
    assert "sunny" in mesh.client.detokenize(prompts[0])


def test_a_model_that_is_free_to_call_may_just_talk(mesh):
    reply = mesh.client.chat(chats.QUESTION, greedy(20), tools=chats.TOOLS)
    prompt = mesh.client.tokenize(chats.QUESTION, tools=chats.TOOLS)
    assert (reply.text, reply.tool_calls) == (mesh.client.generate(prompt, greedy(20)).text, [])
