import asyncio
import json
import shutil
import subprocess

import pytest

from shardmesh import AsyncClient, Client, InvalidRequestError, ShardmeshError, UnavailableError
from tests.support.checkpoints import END_IDS, VOCABULARY
from tests.support.mesh import greedy
from tests.support.oracle import tokenizer_of
from tests.support.processes import free_ports

CHAT = [{"role": "user", "content": "the lazy dog"}]


@pytest.mark.parametrize("prompt", ["the fox", [5, 6], CHAT], ids=["text", "ids", "chat"])
def test_chunks_add_up_to_the_whole_answer_in_both_clients(mesh, prompt):
    params, method = greedy(60, logprobs=2), "chat" if prompt is CHAT else "generate"

    async def ask():
        async with AsyncClient(mesh.grpc) as client:
            await client.wait_until_ready(timeout=10)
            whole = await getattr(client, method)(prompt, params)
            return whole, [chunk async for chunk in client.stream(prompt, params)]

    whole = getattr(mesh.client, method)(prompt, params)
    whole_async, chunks_async = asyncio.run(ask())
    assert whole_async.choices == whole.choices
    for chunks in (list(mesh.client.stream(prompt, params)), chunks_async):
        assert "".join(chunk.text for chunk in chunks) == whole.text
        assert [entry for chunk in chunks for entry in chunk.logprobs] == whole.logprobs
        assert not any(chunk.finish_reason or chunk.usage for chunk in chunks[:-1])
        assert (chunks[-1].finish_reason, chunks[-1].usage.completion_tokens) == ("length", 60)


def test_tokenize_and_model_info_in_both_clients(mesh, tied_model):
    async def ask():
        async with AsyncClient(mesh.grpc) as client:
            with pytest.raises(InvalidRequestError) as refusal:
                await client.generate("")
            return await client.tokenize(CHAT), await client.model_info(), refusal.value.field

    tokenizer, info = tokenizer_of(tied_model), mesh.client.model_info()
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    assert mesh.client.tokenize("naïve 🙂") == tokenizer.encode("naïve 🙂")
    assert (info.name, info.vocab_size, info.eos_token_ids) == ("org/tiny", VOCABULARY, END_IDS)
    assert asyncio.run(ask()) == (ids, info, "prompt")


def test_a_wrong_address_is_named(mesh):
    nobody = f"127.0.0.1:{free_ports(1)[0]}"
    with Client(nobody) as client, pytest.raises(UnavailableError, match=nobody):
        client.generate("hi")
    with Client(mesh.scheduler) as client, pytest.raises(ShardmeshError, match="not a router"):
        client.generate("hi")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_lists_checks_health_and_generates(mesh):
    def grpcurl(action, data=None):
        options = ["-d", json.dumps(data)] if data else []
        command = ["grpcurl", "-plaintext", *options, mesh.grpc, action]
        return subprocess.check_output(command, text=True, timeout=60)

    assert {"shardmesh.v1.Inference", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    request = {"prompt": "hi", "params": {"max_tokens": 5, "temperature": 0, "ignore_eos": True}}
    reply = json.loads(grpcurl("shardmesh.v1.Inference/Generate", request))
    assert reply["choices"][0]["text"] == mesh.client.generate("hi", greedy(5)).text
