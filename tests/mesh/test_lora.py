"""Adapters that are loaded into a running mesh, and what they outlive."""

import json
import shutil

import psutil
import pytest

from shardmesh import LLM, Client, DeadlineExceededError, InvalidRequestError, LoRARequest
from tests.support.adapters import merged, save_kinds
from tests.support.hub import hub_with
from tests.support.mesh import ENDLESS, WITH_TOKEN, greedy, serving
from tests.support.oracle import PROMISED, assert_matches_transformers
from tests.support.processes import eventually, is_running
from tests.support.streams import Streams

PROMPT, ASKED = list(range(5, 45)), greedy(6, logprobs=3)


@pytest.fixture(scope="module")
def adapters(tied_model, tmp_path_factory):
    return save_kinds(tied_model, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def adapted(tied_model, adapters, tmp_path_factory):
    allowed = adapters["everything"].parent
    flags = "--enable-lora", "--lora-modules", f"fixed={adapters['one layer']}", "--max-loras=2"
    flags += "--max-lora-rank=32", "--allowed-lora-sources", allowed, "org/*"
    with hub_with(adapters["patterns"], wait_for_weights=lambda: None, name="org/lora") as (hub, _):
        env = WITH_TOKEN | {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path_factory.mktemp("hub"))}
        with serving(tied_model, "-tp=2", "--served-model-name=base", *flags, env=env) as mesh:
            yield mesh
            assert "Traceback" not in mesh.serve.log


def assert_answers_like(mesh, name, adapter):
    reply = mesh.client.generate(PROMPT, ASKED, model=name)
    assert_matches_transformers(merged(adapter), PROMPT, reply, PROMISED)
    assert reply.model == name
    return reply


def load(mesh, name, path, **more):
    return mesh.http("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **more})


def names(mesh):
    return [one.id for one in mesh.openai().models.list()]


def test_loading_is_off_without_the_flag(mesh, adapters):
    for status, text in (
        load(mesh, "a", adapters["patterns"]),
        mesh.http("/v1/unload_lora_adapter", {"lora_name": "a"}),
    ):
        assert status == 403 and "--allowed-lora-sources" in text


def test_load_replace_and_unload(adapted, adapters):
    assert load(adapted, "a", "org/lora")[0] == 200
    assert names(adapted) == ["base", "a", "fixed"]
    first = assert_answers_like(adapted, "a", adapters["patterns"])
    assert "load_inplace" in load(adapted, "a", adapters["everything"])[1]
    adapted.client.load_lora_adapter("a", adapters["everything"], load_inplace=True)
    second = assert_answers_like(adapted, "a", adapters["everything"])
    assert second.usage.cached_tokens == 0
    base = adapted.client.generate(PROMPT, ASKED)
    assert len({one.system_fingerprint for one in (first, second, base)}) == 3

    stream = adapted.client.stream(PROMPT, greedy(300), model="a")
    tokens = next(stream).token_ids
    adapted.client.unload_lora_adapter("a")
    tokens += [token for chunk in stream for token in chunk.token_ids]
    assert (len(tokens), tokens[:6]) == (300, second.token_ids)
    assert adapted.http("/v1/completions", {"model": "a", "prompt": "a"})[0] == 404
    assert names(adapted) == ["base", "fixed"]


def test_a_bad_adapter_is_refused_and_harms_no_stream(adapted, adapters, tmp_path):
    good = adapters["patterns"]
    broken = shutil.copytree(good, good.with_name("broken"))
    (broken / "adapter_model.safetensors").write_bytes(b"version https://git-lfs")
    outside = shutil.copytree(good, tmp_path / "outside")
    with Client(adapted.grpc, model="fixed") as client, Streams(client) as streams:
        streams.go_on()
        for name, path, words in [
            ("b", broken, "adapter_model.safetensors"),
            ("b", outside, "--allowed-lora-sources"),
            ("b", "org/absent", "org/absent"),
            ("b", "a\0b", "printable"),
            ("base", good, "A model has this name"),
            ("b\nc", good, "printable"),
        ]:
            status, text = load(adapted, name, path)
            assert status == 400 and words in json.loads(text)["error"]["message"]
        streams.go_on()
    assert (names(adapted), adapted.group().epoch) == (["base", "fixed"], 1)


def test_a_busy_slot_keeps_no_adapter_waiting_for_ever(adapted, adapters):
    for name in ("everything", "patterns"):
        adapted.client.load_lora_adapter(name, adapters[name])
    busy = [adapted.client.stream("a", ENDLESS, model=name) for name in ("everything", "fixed")]
    assert all(map(next, busy))
    abandoned = adapted.client.stream("a", ENDLESS, model="patterns", timeout=0.3)
    with pytest.raises(DeadlineExceededError):
        next(abandoned)
    busy[0].close()
    assert_answers_like(adapted, "patterns", adapters["patterns"])
    busy[1].close()
    adapted.wait_until_idle()


def test_a_loaded_adapter_and_its_streams_outlive_a_rank_and_the_scheduler(adapted, adapters):
    adapted.client.load_lora_adapter("kept", adapters["everything"])
    adapted.client.unload_lora_adapter("fixed")
    with Client(adapted.grpc, model="kept") as client, Streams(client) as streams:
        for find in (lambda: adapted.group().ranks[1], lambda: adapted.status().scheduler):
            streams.go_on()
            (victim := psutil.Process(find().pid)).kill()
            eventually(lambda: not is_running(victim), "its end")
            assert_answers_like(adapted, "kept", adapters["everything"])
        streams.go_on()
    assert "fixed" not in names(adapted)


def test_llm_on_an_adapter_and_with_lora_requests(tied_model, adapters):
    own, other = adapters["patterns"], adapters["everything"]
    with LLM(own, enable_lora=True) as llm, Client(llm.grpc_address, api_key=llm.api_key) as client:
        asked = [None, LoRARequest("other", 1, other)]
        outputs = llm.generate([PROMPT] * 2, ASKED, lora_request=asked, use_tqdm=False)
        for name, folder, output in zip(("", "other"), (own, other), outputs, strict=True):
            reply = client.generate(PROMPT, ASKED, model=name)
            assert_matches_transformers(merged(folder), PROMPT, reply, PROMISED)
            assert output.outputs[0].token_ids == reply.token_ids
        with pytest.raises(InvalidRequestError, match="adapter_config"):
            llm.generate("a", lora_request=LoRARequest("no", 2, tied_model), use_tqdm=False)
