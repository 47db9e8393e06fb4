"""A mesh with TLS and a key, whose model has SentencePiece, reasoning and sampling defaults."""

import asyncio
import json
import shutil
import ssl

import openai
import psutil
import pytest

from shardmesh import (
    AsyncClient,
    AuthenticationError,
    Client,
    SamplingParams,
    StructuredOutputsParams,
    UnavailableError,
)
from tests.support import chats
from tests.support.certificates import make_certificate
from tests.support.checkpoints import sentencepiece_tokenizer
from tests.support.mesh import WITH_TOKEN, greedy, serving
from tests.support.processes import PATIENCE, refusal, run

KEY, ORIGIN = "a key of the tests", "https://app.example"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, untied_model):
    folder = shutil.copytree(untied_model, tmp_path_factory.mktemp("configured") / "model")
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "[TOOL_CALLS]"], special_tokens=True)
    tokenizer.chat_template = chats.TEMPLATES["mistral", 0].replace(
        "assistant:", f"assistant:{chats.THINKING}"
    )
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"top_k": 1, "temperature": 7}')
    return make_certificate(folder)


@pytest.fixture(scope="module")
def mesh(folder):
    flags = [f"--ssl-certfile={folder}/tls.crt", f"--ssl-keyfile={folder}/tls.key"]
    flags += [f'--allowed-origins=["{ORIGIN}"]', "--enable-auto-tool-choice"]
    with (
        serving(folder, *flags, env=WITH_TOKEN | {"SHARDMESH_API_KEY": KEY}) as mesh,
        Client(mesh.grpc, api_key=KEY, tls=folder / "tls.crt") as mesh.client,
    ):
        yield mesh
        assert KEY not in mesh.serve.log


@pytest.fixture(scope="module")
def web(mesh, folder):
    trusting = ssl.create_default_context(cafile=folder / "tls.crt")
    url = f"https://127.0.0.1:{mesh.http_port}"
    with openai.DefaultHttpxClient(base_url=url, verify=trusting, trust_env=False) as web:
        yield web


@pytest.fixture(scope="module")
def client(web):
    return openai.OpenAI(base_url=f"{web.base_url}/v1", api_key=KEY, http_client=web)


def test_only_health_and_the_docs_need_no_key(mesh, folder, web, client):
    assert {web.get(path).status_code for path in ("/health", "/docs", "/openapi.json")} == {200}
    assert web.get("/docs/files/%2e%2e/core.py").status_code == 404
    for path in ("/v1/models", "/version"):
        assert web.get(path).json()["error"]["code"] == "invalid_api_key"
        assert web.get(path, headers={"authorization": f"bearer {KEY}"}).status_code == 200
    for path in ("/v1/completions", "/tokenize", "/detokenize"):
        assert web.post(path, headers={"authorization": b"Bearer \xff"}).status_code == 401

    with Client(mesh.grpc, api_key="other", tls=folder / "tls.crt") as stranger:
        stranger.wait_until_ready(timeout=PATIENCE)
        for call in (stranger.generate, stranger.tokenize, lambda p: list(stranger.stream(p))):
            with pytest.raises(AuthenticationError):
                call("a")
        for call in (stranger.model_info, lambda: stranger.detokenize([1])):
            with pytest.raises(AuthenticationError):
                call()
    assert not any(KEY in " ".join(psutil.Process.cmdline(one)) for one in mesh.serve.family())


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "unknown authority"])
def test_a_client_that_cannot_verify_the_router_gets_nothing(mesh, tls):
    with (
        Client(mesh.grpc, api_key=KEY, tls=tls, max_retries=0) as one,
        pytest.raises(UnavailableError),
    ):
        one.generate("a")


def test_the_async_client_and_the_commands_take_tls_and_the_key(mesh, folder, tmp_path):
    async def ask():
        async with AsyncClient(mesh.grpc, api_key=KEY, tls=folder / "tls.crt") as client:
            return await client.detokenize(await client.tokenize("the é"))

    assert asyncio.run(ask()) == "<s> the é"
    env = {"SHARDMESH_API_KEY": KEY, "SHARDMESH_SSL_CA_CERTS": str(folder / "tls.crt")}
    assert (
        run("chat", f"--router={mesh.grpc}", "--max-tokens=2", env=env, input="a").returncode == 0
    )
    batch = (
        "batch",
        "/dev/stdin",
        f"-o{tmp_path}/out",
        f"--base-url=https://127.0.0.1:{mesh.http_port}",
    )
    assert "--api-key" in refusal(*batch, env=env | {"SHARDMESH_API_KEY": "other"}, input="a")
    assert run(*batch, env=env, input="a").returncode == 0


def test_a_key_or_certificate_that_cannot_work_is_refused(folder):
    assert "--api-key must be" in refusal("router", "--api-key=")
    assert "matching pair" in refusal("router", f"--ssl-certfile={folder}/tls.crt")


def test_only_the_named_pages_may_call_from_a_browser(web):
    def allowed(origin):
        asking = {"origin": origin, "access-control-request-method": "POST"}
        return web.options("/v1/completions", headers=asking).headers.get(
            "access-control-allow-origin"
        )

    assert (allowed(ORIGIN), allowed("https://other.example")) == (ORIGIN, None)


def test_the_generation_config_sets_defaults_that_a_request_can_change(mesh):
    def ask(**given):
        return mesh.client.generate("a", SamplingParams(ignore_eos=True, seed=0, **given)).token_ids

    assert ask() == ask(temperature=0) != ask(top_k=0)
    assert "generation config is not used. temperature" in mesh.serve.log


def test_a_prompt_has_one_beginning_of_text(mesh):
    tokenize = mesh.client.tokenize
    for ids in (tokenize("a"), tokenize("<s>a"), tokenize(chats.QUESTION)):
        assert (ids[0], ids.count(1)) == (1, 1)
    assert tokenize(chats.QUESTION, add_special_tokens=True) == tokenize(chats.QUESTION)
    assert 1 not in tokenize("a", add_special_tokens=False)


def test_streamed_text_keeps_its_spaces(mesh):
    prompt = mesh.client.tokenize("the")
    words = mesh.client.tokenize("the a", add_special_tokens=False)
    params = SamplingParams(top_k=0, seed=0, logit_bias=dict.fromkeys(words, 100))
    text = "".join(chunk.text for chunk in mesh.client.stream(prompt, params))
    ids = mesh.client.generate(prompt, params).token_ids
    assert f"<s> the{text}" == mesh.client.detokenize(prompt + ids)
    assert text.count(" ") == 16


def test_a_final_message_is_continued(mesh):
    begun = [*chats.QUESTION, {"role": "assistant", "content": "it is"}]
    prompt = mesh.client.tokenize(begun, continue_final_message=True)
    assert mesh.client.detokenize(prompt).endswith("assistant:it is")
    reply = mesh.client.chat(begun, greedy(9), continue_final_message=True)
    assert reply.text == mesh.client.generate(prompt, greedy(9)).text


def test_reasoning_stays_free_and_is_split_from_a_structured_answer(mesh, client):
    settings = {"seed": 0, "top_k": 0, "max_tokens": 5000}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    params = SamplingParams(
        structured_outputs=StructuredOutputsParams(regex="[0-9]{4}"), **settings
    )
    ours = mesh.client.chat(chats.QUESTION, params, **thinking)
    assert len(ours.reasoning) > 4 and ours.text.isdigit() and len(ours.text) == 4

    more = settings | thinking | {"structured_outputs": {"regex": "[0-9]{4}"}}
    asked = {"model": "", "messages": chats.QUESTION, "extra_body": more}
    message = client.chat.completions.create(**asked).choices[0].message
    assert (message.reasoning, message.reasoning_content) == (ours.reasoning,) * 2
    deltas = [one.choices[0].delta for one in client.chat.completions.create(**asked, stream=True)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == ours.reasoning
    assert "".join(delta.content for delta in deltas) == message.content == ours.text


def test_a_mark_that_is_a_special_token_opens_a_call(mesh):
    options = {"tools": chats.TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    chunks = list(
        mesh.client.stream(
            chats.QUESTION, chat_template_kwargs={"enable_thinking": False}, **options
        )
    )
    first, *others = (call for chunk in chunks for call in chunk.tool_calls)
    assert mesh.client.detokenize(chunks[0].token_ids[:1]) == "[TOOL_CALLS]"
    assert (len(first.id), chunks[-1].finish_reason) == (9, "tool_calls")
    assert {(call.index, call.id) for call in others} <= {(0, "")}
    assert isinstance(json.loads("".join(call.arguments for call in (first, *others))), dict)
