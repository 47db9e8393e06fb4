"""The HTTP API, through the official client."""

import json

import openai
import pytest

from tests.support.checkpoints import CONTEXT, END_IDS
from tests.support.mesh import greedy
from tests.support.oracle import tokenizer_of

MODEL = "org/tiny"
PROMPT = "the quick brown fox"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "naïve 日本 🙂"}]
GREEDY = {"model": MODEL, "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def client(shared_mesh):
    return shared_mesh.openai()


def test_models_and_health(mesh, client):
    (model,) = client.models.list().data
    assert (model.id, model.max_model_len) == (MODEL, mesh.client.model_info().max_model_len)
    assert model.max_model_len <= CONTEXT
    assert client.models.retrieve(MODEL) == model
    assert mesh.http("/health")[0] == 200
    with pytest.raises(openai.NotFoundError, match=MODEL):
        client.completions.create(model="other", prompt=PROMPT)


def test_a_completion_whole_and_streamed(mesh, client, tied_model):
    tokenizer = tokenizer_of(tied_model)
    ids = tokenizer.encode(PROMPT)
    text = tokenizer.decode(mesh.client.generate(ids, greedy(200)).token_ids, True)

    for prompt in (PROMPT, [PROMPT], ids, [ids]):
        whole = client.completions.create(prompt=prompt, max_tokens=200, **GREEDY)
        openai.types.Completion.model_validate(whole.to_dict())
        assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text, "length")
        assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (len(ids), len(ids) + 200)

    *chunks, last = client.completions.create(
        prompt=PROMPT, max_tokens=200, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 200)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_a_chat_whole_and_streamed(mesh, client, tied_model):
    ids = tokenizer_of(tied_model).apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    text = mesh.client.generate(ids, greedy(40)).text

    whole = client.chat.completions.create(messages=CHAT, max_completion_tokens=40, **GREEDY)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert whole.choices[0].message.content == text
    assert whole.usage.prompt_tokens == len(ids)
    assert whole.usage.prompt_tokens_details.cached_tokens == (len(ids) - 1) // 16 * 16

    with client.chat.completions.stream(messages=CHAT, max_tokens=40, **GREEDY) as stream:
        *_, final = (event.snapshot for event in stream if event.type == "chunk")
    assert final.choices[0].message.role == "assistant"
    assert (final.choices[0].message.content, final.choices[0].finish_reason) == (text, "length")


def test_text_parts_and_a_returned_message_are_accepted(client):
    def ask(messages):
        return client.chat.completions.create(messages=messages, max_tokens=9, **GREEDY).choices[0]

    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    first = ask([{"role": "user", "content": parts}])
    assert first == ask([{"role": "user", "content": "one\ntwo"}])
    plain = {"role": "assistant", "content": first.message.content}
    assert ask([*CHAT, first.message.model_dump(), CHAT[1]]) == ask([*CHAT, plain, CHAT[1]])


def test_logprobs_in_both_shapes(mesh, client):
    expected = mesh.client.generate(PROMPT, greedy(8, logprobs=3)).logprobs
    choice = client.completions.create(prompt=PROMPT, max_tokens=8, logprobs=3, **GREEDY).choices[0]
    assert choice.logprobs.token_logprobs == [entry.logprob for entry in expected]
    assert choice.logprobs.tokens == [entry.token for entry in expected]
    assert [max(top.values()) for top in choice.logprobs.top_logprobs] == [
        entry.top[0].logprob for entry in expected
    ]

    expected = mesh.client.chat(CHAT, greedy(30, logprobs=3, skip_special_tokens=False))
    chunks = client.chat.completions.create(
        messages=CHAT, max_tokens=30, logprobs=True, top_logprobs=3, stream=True, **GREEDY
    )
    entries = [e for c in chunks if c.choices[0].logprobs for e in c.choices[0].logprobs.content]
    assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
        [top.logprob for top in entry.top] for entry in expected.logprobs
    ]
    assert b"".join(bytes(e.bytes) for e in entries).decode(errors="replace") == expected.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_tokens(mesh, client, stream):
    full = mesh.client.generate(PROMPT, greedy(80, logprobs=0))
    stop = full.text[20:40]
    assert all(stop not in entry.token for entry in full.logprobs)
    reply = client.completions.create(
        prompt=PROMPT, max_tokens=50_000, stop=["never seen", stop], stream=stream, **GREEDY
    )
    choices = [part.choices[0] for part in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == full.text[: full.text.index(stop)]
    assert choices[-1].finish_reason == "stop"


def test_every_end_of_text_id_ends_an_answer(mesh, client):
    endings = set()
    for seed in range(30):
        params = greedy(400, seed=seed)
        params.temperature = 2
        ids = mesh.client.generate(PROMPT, params).token_ids
        assert len(ids) == 400
        if ends := [position for position, token in enumerate(ids) if token in END_IDS]:
            reply = client.completions.create(
                model=MODEL, prompt=PROMPT, max_tokens=400, temperature=2, seed=seed
            )
            assert reply.choices[0].finish_reason == "stop"
            assert reply.usage.completion_tokens == ends[0] + 1
            endings.add(ids[ends[0]])
        if endings == set(END_IDS):
            return
    pytest.fail(f"Only {endings} ended an answer")


def test_the_event_stream_on_the_wire(mesh):
    status, text = mesh.http("/v1/completions", {"prompt": PROMPT, "stream": True, "seed": 0})
    *events, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    assert json.loads(events[-1].removeprefix("data: "))["choices"][0]["finish_reason"]
