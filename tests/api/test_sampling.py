"""The parameters that shape tokens, over both protocols and against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardmesh import InvalidRequestError, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import END_IDS, VOCABULARY
from tests.support.mesh import greedy, serving
from tests.support.oracle import TOLERANCE, assert_scored_like_transformers, logits_of, tokenizer_of

MODEL = "org/tiny"
PROMPT = "the quick brown fox"
CHAT = [{"role": "user", "content": "naïve 日本 🙂"}]


def test_each_prompt_of_a_list_gets_the_answers_that_it_would_get_alone(mesh, client):
    prompts, params = (
        [PROMPT, [5, 6], "a dog"],
        SamplingParams(n=3, seed=1, max_tokens=40, stop="e"),
    )
    alone = [mesh.client.generate(prompt, params) for prompt in prompts]
    texts = [choice.text for reply in alone for choice in reply.choices]
    assert len(set(texts)) == 9
    params.n = 1
    assert mesh.client.generate(PROMPT, params).text == texts[0]
    params.n = 3
    together = mesh.client.generate(prompts, params)
    assert [(one.index, one.text) for one in together.choices] == list(enumerate(texts))
    assert (
        together.usage.prompt_tokens == sum(len(mesh.client.tokenize(p)) for p in prompts[::2]) + 2
    )
    assert together.usage.completion_tokens == sum(len(one.token_ids) for one in together.choices)

    asked = {"model": MODEL, "prompt": prompts, "n": 3, "seed": 1, "max_tokens": 40, "stop": "e"}
    assert [choice.text for choice in client.completions.create(**asked).choices] == texts
    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage.completion_tokens == together.usage.completion_tokens
    for pieces in (
        [chunk.choices[0] for chunk in chunks],
        list(mesh.client.stream(prompts, params)),
    ):
        for whole in together.choices:
            own = [piece for piece in pieces if piece.index == whole.index]
            assert "".join(piece.text for piece in own) == whole.text
            assert [p.finish_reason for p in own] == [None] * (len(own) - 1) + [whole.finish_reason]


def test_a_chat_with_several_answers_streams_a_role_for_each(mesh, client):
    asked = {"model": MODEL, "messages": CHAT, "n": 2, "seed": 3, "max_tokens": 20}
    with client.chat.completions.stream(**asked) as stream:
        *_, final = (event.snapshot for event in stream if event.type == "chunk")
    whole = client.chat.completions.create(**asked)
    assert [(one.message.role, one.message.content) for one in final.choices] == [
        ("assistant", one.message.content) for one in whole.choices
    ]


def test_a_bias_is_added_to_the_models_logits(float32_mesh, client, tied_model):
    bias = {token: float(token % 5 - 2) for token in range(3, 300)}
    ids = float32_mesh.client.generate([5], greedy(30, logit_bias=bias)).token_ids
    rows = logits_of(tied_model, [5], ids)[:, :300].clone()
    rows[:, list(bias)] += torch.tensor(list(bias.values()))
    assert (rows.amax(1) - rows[range(30), ids]).max() <= TOLERANCE
    assert ids != float32_mesh.client.generate([5], greedy(30)).token_ids

    letter = tokenizer_of(tied_model).encode("z")[0]
    reply = client.completions.create(model=MODEL, prompt="a", logit_bias={str(letter): 100})
    assert reply.choices[0].text == "z" * 16


@pytest.mark.parametrize("shaping", [{"temperature": 0}, {}, {"top_k": 400, "top_p": 0.5}], ids=str)
def test_rows_that_pad_the_vocabulary_are_never_sampled(mesh, tied_model, shaping):
    params = SamplingParams(
        logit_bias={VOCABULARY - 1: 100}, ignore_eos=True, max_tokens=99, **shaping
    )
    ids = mesh.client.generate(PROMPT, params).token_ids
    assert max(ids) < len(tokenizer_of(tied_model)) < VOCABULARY
    assert len(set(ids)) > 5


def test_min_tokens_holds_off_every_kind_of_stop(mesh, tied_model):
    def ask(**more):
        return mesh.client.generate(
            PROMPT, SamplingParams(seed=0, min_tokens=20, max_tokens=30, **more)
        )

    letter = tokenizer_of(tied_model).encode("z")[0]
    reply = ask(logit_bias={END_IDS[0]: 100})
    assert (len(reply.token_ids), reply.token_ids[-1], reply.finish_reason) == (21, 2, "stop")
    (choice,) = ask(logit_bias={letter: 100}, stop_token_ids=[letter]).choices
    assert (choice.token_ids.index(letter), choice.stop_reason) == (20, letter)
    (choice,) = ask(logit_bias={letter: 100}, stop="zz").choices
    assert (choice.text, choice.stop_reason) == ("z" * 18, "zz")
    assert len(ask(stop_token_ids=range(VOCABULARY)).token_ids) == 1  # nothing else is left


def test_a_stop_token_or_string_is_kept_on_request(mesh, client, tied_model):
    letter = tokenizer_of(tied_model).encode("z")[0]
    for stop, kept in (({"stop_token_ids": [letter]}, "z"), ({"stop": "zz"}, "zz")):
        for keep in (False, True):
            more = stop | {"include_stop_str_in_output": keep, "ignore_eos": True}
            (choice,) = client.completions.create(
                model=MODEL, prompt="a", logit_bias={letter: 100}, extra_body=more
            ).choices
            assert (choice.text, choice.finish_reason) == (kept if keep else "", "stop")


def test_a_cached_prompt_of_several_steps_is_scored_in_full(float32_mesh, tied_model):
    prompt = [(7 * n) % 300 for n in range(700)]
    float32_mesh.client.generate(prompt, greedy(1))
    reply = float32_mesh.client.generate(prompt, greedy(0, prompt_logprobs=2))
    assert (reply.token_ids, reply.finish_reason, reply.usage.completion_tokens) == (
        [],
        "length",
        0,
    )
    assert {len(entry.top) for entry in reply.choices[0].prompt_logprobs} == {2}
    assert_scored_like_transformers(tied_model, prompt, reply.choices[0].prompt_logprobs)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_as_evaluation_tools_use_it(mesh, client, max_tokens):
    (expected,) = mesh.client.generate(
        PROMPT, greedy(max_tokens, logprobs=1, prompt_logprobs=1)
    ).choices
    values = [None, *(one.logprob for one in expected.prompt_logprobs + expected.logprobs)]
    asked = {
        "model": MODEL,
        "echo": True,
        "logprobs": 1,
        "temperature": 0,
        "max_tokens": max_tokens,
    }
    reply = client.completions.create(prompt=[PROMPT, mesh.client.tokenize(PROMPT)], **asked)
    for choice in reply.choices:
        found = choice.logprobs
        assert (choice.text, found.token_logprobs) == (PROMPT + expected.text, values)
        assert found.top_logprobs[0] is None
        echoed = len(values) - max_tokens
        for token, offset in list(zip(found.tokens, found.text_offset, strict=True))[:echoed]:
            assert choice.text[offset:].startswith(token)
    chunks = client.completions.create(prompt=PROMPT, stream=True, **asked)
    assert [x for chunk in chunks for x in chunk.choices[0].logprobs.token_logprobs] == values
    assert (
        client.completions.create(prompt=[5], **asked).choices[0].logprobs.token_logprobs[0] is None
    )


def test_prompt_logprobs_and_token_ids_in_vllms_shapes(mesh, client):
    more = {"prompt_logprobs": 0, "return_token_ids": True}
    reply = client.chat.completions.create(
        model=MODEL, messages=CHAT, max_tokens=2, extra_body=more
    )
    assert reply.prompt_token_ids == mesh.client.tokenize(CHAT)
    assert len(reply.choices[0].token_ids) == reply.usage.completion_tokens
    assert reply.prompt_logprobs[0] is None
    assert [int(*entry) for entry in reply.prompt_logprobs[1:]] == reply.prompt_token_ids[1:]


def test_only_requests_with_the_same_salt_share_a_prefix(mesh):
    def cached(salt):
        return mesh.client.generate([9] * 40, greedy(1, cache_salt=salt)).usage.cached_tokens

    assert list(map(cached, ["a", "b", None, "a", None])) == [0, 0, 0, 32, 32]


def test_a_small_pool_changes_no_answer_and_takes_no_prompt_that_it_cannot_hold(mesh, tied_model):
    regex = StructuredOutputsParams(regex="([a-f]{3}[0-9] ){25}")
    shared = {
        "max_tokens": 110,
        "prompt_logprobs": 1,
        "min_tokens": 50,
        "structured_outputs": regex,
    }
    requests = [([n + 3] * 30, SamplingParams(seed=n, priority=-n, **shared)) for n in range(4)]
    flags = "-tp=2", "--kv-cache-memory=60KiB", "--max-num-batched-tokens=11"
    with serving(tied_model, *flags) as small, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda request: small.client.generate(*request), requests))
        assert small.group().preemptions
        room = small.client.model_info().max_model_len
        assert len(small.client.generate([5] * room, greedy(0, echo=True)).text) == room
        with pytest.raises(InvalidRequestError, match=f"context length is {room}"):
            small.client.generate([5] * room, greedy(1))
    assert [one.choices for one in replies] == [mesh.client.generate(*r).choices for r in requests]
