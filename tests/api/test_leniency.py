"""Requests as clients write them for vLLM."""

import gzip
import json

import openai
import pytest

from shardmesh import InvalidRequestError
from tests.support import chats
from tests.support.checkpoints import CONTEXT
from tests.support.mesh import greedy

ASKED = {"model": "org/tiny", "max_tokens": 12, "temperature": 0}


def post(mesh, path, body):
    status, text = mesh.http(path, body)
    return status, json.loads(text)


def test_a_replayed_message_may_have_keys_of_its_own_and_arguments_as_an_object(mesh):
    def history(arguments, **more):
        call = {"id": "1", "function": {"name": "time", "arguments": arguments, **more}, **more}
        answer = {"role": "assistant", "tool_calls": [call], **more}
        return [*chats.QUESTION, answer, {"role": "tool", "content": "noon", **more}]

    more = {"provider_specific_fields": {"refusal": None}, "reasoning_details": [{"type": "x"}]}
    expected = mesh.client.tokenize(history('{"a": "é"}'))
    assert (
        post(mesh, "/tokenize", {"messages": history({"a": "é"}, **more)})[1]["tokens"] == expected
    )
    assert mesh.client.tokenize(history({"a": "é"}, **more)) == expected
    # This one would be lost from the prompt.
    legacy = [{"role": "assistant", "function_call": {"name": "time"}}]
    assert "Use tool_calls" in post(mesh, "/tokenize", {"messages": legacy})[1]["error"]["message"]


def test_continuous_usage_and_a_request_id(mesh, client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    more = {"request_id": "mine-1", "ignore_eos": True, "return_token_ids": True}
    chunks = list(
        client.chat.completions.create(
            **ASKED, messages=chats.QUESTION, stream=True, stream_options=options, extra_body=more
        )
    )
    prompt, generated = len(mesh.client.tokenize(chats.QUESTION)), 0
    for chunk in chunks:
        generated += sum(len(choice.token_ids) for choice in chunk.choices)
        assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (prompt, generated)
    assert (generated, {chunk.id for chunk in chunks}) == (12, {"chatcmpl-mine-1"})


def test_whole_numbers_may_have_a_decimal_point(mesh):
    body = {"prompt": [5.0, 6], "max_tokens": 3.0, "seed": 1.0, "n": 1.0, "stop_token_ids": [1.0]}
    _, reply = post(mesh, "/v1/completions", body | {"ignore_eos": True})
    assert reply["usage"]["total_tokens"] == 5
    for wrong in ({"max_tokens": 3.5}, {"prompt": [5.5]}):
        assert post(mesh, "/v1/completions", body | wrong)[1]["error"]["param"] == min(wrong)


def test_bad_words_and_allowed_tokens(mesh, client):
    a, b, space = mesh.client.tokenize("q") + mesh.client.tokenize("z") + mesh.client.tokenize(" ")
    more = {"allowed_token_ids": [a, b, space], "bad_words": ["qz", "zzq"], "ignore_eos": True}
    asked = {"model": "", "prompt": "q", "max_tokens": 300, "seed": 0}
    text = client.completions.create(**asked, extra_body=more).choices[0].text
    assert {*text} == {*"qz "} and len(text) == 300 and "zq" in text
    assert "qz" not in text and "zzq" not in text
    assert mesh.client.generate("q", max_tokens=300, seed=0, **more).text == text


def test_a_prompt_can_be_cut_to_its_end(mesh):
    text = "the quick brown fox " * 70_000
    ending = mesh.client.tokenize(text[-200:])[-7:]
    for prompt in (text, [9] * 50 + ending):
        reply = mesh.client.generate(
            prompt, greedy(1, truncate_prompt_tokens=7, return_token_ids=True)
        )
        assert reply.choices[0].prompt_token_ids == ending
    fitting = greedy(CONTEXT - 7, truncate_prompt_tokens=-1, return_token_ids=True)
    chunks = mesh.client.stream([9] * 50 + ending, fitting)
    assert next(chunks).prompt_token_ids == ending
    chunks.close()


@pytest.mark.parametrize(
    ("prompt", "asked", "counted"), [(10, CONTEXT, CONTEXT), (CONTEXT, 5, 5), (CONTEXT, None, 1)]
)
def test_a_context_overflow_is_told_in_openais_words(client, prompt, asked, counted):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="", prompt=[5] * prompt, max_tokens=asked)
    assert refusal.value.code == "context_length_exceeded"
    assert (
        f"This model's maximum context length is {CONTEXT} tokens. However, you requested "
        f"{prompt + counted} tokens ({prompt} in the messages, {counted} in the completion)."
    ) in refusal.value.body["message"]


def test_refusals_say_what_to_do(mesh):
    connection = mesh.connect()
    connection.request(
        "POST", "/v1/completions", gzip.compress(b"{}"), {"Content-Encoding": "gzip"}
    )
    assert (
        "without compression. Its Content-Encoding is 'gzip'"
        in connection.getresponse().read().decode()
    )
    connection.close()
    status, reply = post(mesh, "/chat/completions", {})
    assert (
        status == 404
        and "POST /v1/chat/completions, POST /v1/responses" in reply["error"]["message"]
    )
    with pytest.raises(InvalidRequestError, match="--trust-request-chat-template"):
        mesh.client.chat(chats.QUESTION, chat_template="{{ 1 }}")
    with pytest.raises(InvalidRequestError, match="--max-logprobs of 20"):
        mesh.client.generate("a", logprobs=21)
