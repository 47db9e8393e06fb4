"""The whole mesh against transformers in float32."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from shardmesh import SamplingParams
from tests.support.checkpoints import REAL_MODEL, VOCABULARY
from tests.support.mesh import greedy, serving
from tests.support.oracle import (
    TOLERANCE,
    assert_matches_transformers,
    logits_of,
    model_of,
    tokenizer_of,
)


def check_random_prompts(mesh, model):
    tokens = random.Random(0)
    prompts = [tokens.choices(range(VOCABULARY), k=length) for length in (1, 15, 16, 17, 90, 600)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = pool.map(lambda ids: mesh.client.generate(ids, greedy(24, logprobs=20)), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_matches_transformers(model, prompt, reply)


@pytest.mark.parametrize("shards", [1, 2, 3, 4])
def test_the_real_model(shards):
    tokenizer = tokenizer_of(REAL_MODEL)
    chat = [{"role": "user", "content": "Explain in a few sentences why the sky is blue."}]
    story = " ".join(f"On day {day} the crew of the ship saw nothing new." for day in range(45))
    with serving(REAL_MODEL, "-tp", shards) as mesh:
        assert [rank.backend[:5] for rank in mesh.group().ranks] == ["cpu ("] * shards
        for given, ids in [
            (chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]),
            (story, tokenizer.encode(story)),
        ]:
            ask = mesh.client.chat if given is chat else mesh.client.generate
            reply = ask(given, greedy(32, logprobs=5))
            assert_matches_transformers(REAL_MODEL, ids, reply)
            assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)


def test_tied_embeddings_on_two_shards(mesh, tied_model):
    check_random_prompts(mesh, tied_model)


def test_as_many_shards_as_query_heads(tied_model):
    with serving(tied_model, "-tp", 9) as mesh:
        check_random_prompts(mesh, tied_model)


@pytest.mark.parametrize(
    ("flags", "transport"),
    [
        ("-tp 1 --dtype float32", "none"),
        ("-tp 3", "shared-memory"),
        ("-tp 2 --backend reference", "gloo"),
    ],
)
def test_biases_rope_scaling_and_many_files(untied_model, flags, transport):
    assert len(list(untied_model.glob("*.safetensors"))) > 1
    with serving(untied_model, *flags.split()) as mesh:
        assert {rank.transport for rank in mesh.group().ranks} == {transport}
        check_random_prompts(mesh, untied_model)
        ids = mesh.client.tokenize("the café")
        assert ids == tokenizer_of(untied_model).encode("the café")
        assert ids[0] == tokenizer_of(untied_model).bos_token_id


def test_greedy_tokens_equal_those_of_generate(mesh, tied_model):
    prompt = [5, 6, 7, 8]
    expected = model_of(tied_model).generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=30
    )
    reply = mesh.client.generate(prompt, SamplingParams(temperature=0, max_tokens=30))
    assert reply.token_ids == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("repetition", "presence", "frequency"),
    [(2.0, 0, 0), (0.5, 0, 0), (1.0, 1.5, 0), (1.0, 0, 0.5), (1.3, -1, 0.4)],
)
def test_penalties(mesh, tied_model, repetition, presence, frequency):
    prompt = list(range(100, 160))
    params = greedy(
        120, repetition_penalty=repetition, presence_penalty=presence, frequency_penalty=frequency
    )
    answer = mesh.client.generate(prompt, params).token_ids
    assert answer != mesh.client.generate(prompt, greedy(120)).token_ids
    repeat = RepetitionPenaltyLogitsProcessor(repetition)
    for position, row in enumerate(logits_of(tied_model, prompt, answer)):
        counts = torch.tensor(answer[:position], dtype=torch.long).bincount(minlength=VOCABULARY)
        row = repeat(torch.tensor([prompt + answer[:position]]), row[None])[0]
        row = row - frequency * counts - presence * (counts > 0)
        assert row[: len(tokenizer_of(tied_model))].max() - row[answer[position]] <= TOLERANCE


@pytest.mark.parametrize(
    ("settings", "may_be_drawn"),
    [
        ({"top_k": 3}, lambda p: p >= p.topk(3).values[-1]),
        ({"top_p": 0.3}, lambda p: (p[None] * (p[None] > p[:, None])).sum(1) < 0.3),
        ({"min_p": 0.4}, lambda p: p >= 0.4 * p.max()),
        ({"min_p": 0.1, "temperature": 0.5}, lambda p: p**2 >= 0.1 * p.max() ** 2),
    ],
    ids=["top_k", "top_p", "min_p", "temperature"],
)
def test_filters_decide_which_tokens_are_drawn(mesh, tied_model, settings, may_be_drawn):
    prompt = [9, 10, 11]
    logits = logits_of(tied_model, prompt, [0])[0, : len(tokenizer_of(tied_model))]
    allowed = may_be_drawn(logits.softmax(0))
    drawn = {
        mesh.client.generate(prompt, SamplingParams(max_tokens=1, seed=n, **settings)).token_ids[0]
        for n in range(200)
    }
    assert len(drawn) > 1
    assert drawn == set(allowed.nonzero().flatten().tolist())
