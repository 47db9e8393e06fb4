"""What the SDK does beyond carrying requests: retries, diagnoses, traces, and `LLM`."""

import asyncio
import contextlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
from opentelemetry import trace

from shardmesh import (
    LLM,
    AsyncClient,
    Client,
    InvalidRequestError,
    OverloadedError,
    SamplingParams,
    ShardmeshError,
    TokensPrompt,
    UnavailableError,
)
from shardmesh_protos.v1 import inference_pb2 as pb
from shardmesh_protos.v1.inference_pb2_grpc import (
    InferenceServicer,
    add_InferenceServicer_to_server,
)
from tests.support.chats import QUESTION
from tests.support.mesh import Mesh, greedy
from tests.support.processes import Service, descendants, eventually, free_ports, is_running, run

EXAMPLES = Path(__file__).parents[2] / "examples"


class Flaky(InferenceServicer):
    def __init__(self, failures):
        self.failures, self.calls = failures, []

    def Generate(self, request, context):
        self.calls.append(dict(context.invocation_metadata()))
        if len(self.calls) <= self.failures:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")
        return pb.GenerateResponse(choices=[{"text": "done"}])

    def GenerateStream(self, request, context):
        self.calls.append({})
        yield pb.GenerateStreamResponse(choice={"text": "half"})
        context.abort(grpc.StatusCode.UNAVAILABLE, "gone")


@contextlib.contextmanager
def serving_fake(router):
    server = grpc.server(ThreadPoolExecutor(2))
    add_InferenceServicer_to_server(router, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(None)


def test_a_refused_call_is_tried_again_but_never_a_stream_that_has_begun():
    with serving_fake(router := Flaky(3)) as address:
        with Client(address, max_retries=0) as client, pytest.raises(OverloadedError):
            client.generate("a")
        with Client(address) as client:
            assert (client.generate("a").text, len(router.calls)) == ("done", 4)
            with pytest.raises(UnavailableError):
                list(client.stream("a"))
    assert len(router.calls) == 5


def test_the_callers_span_is_the_parent():
    async def ask(address):
        async with AsyncClient(address) as client:
            await client.generate("a")

    span = trace.NonRecordingSpan(trace.SpanContext(0xAB, 0xCD, False, trace.TraceFlags(1)))
    with serving_fake(router := Flaky(0)) as address, Client(address) as client:
        client.generate("a")
        with trace.use_span(span):
            client.generate("a")
            asyncio.run(ask(address))
    parent = f"00-{0xAB:032x}-{0xCD:016x}-01"
    assert [call.get("traceparent") for call in router.calls] == [None, parent, parent]


def test_an_error_carries_the_diagnosis_after_real_retries(tied_model):
    with Mesh() as mesh:
        mesh.start("scheduler", tied_model, "-tp=2")
        mesh.start("router").wait_for_log("Connected")
        eventually(lambda: "rank-missing" in mesh.http("/health")[1], "the diagnosis")
        assert json.loads(mesh.http("/health")[1])["error"]["code"] == "rank-missing"
        with pytest.raises(UnavailableError) as refusal:
            mesh.client.generate("a")
    assert refusal.value.diagnosis.code == "rank-missing"
    assert "shardmesh worker" in refusal.value.diagnosis.fix


def test_llm_in_a_running_event_loop_gives_results_in_order_and_frees_all(mesh, tied_model, capsys):
    async def in_a_notebook():
        before = set(descendants(psutil.Process()))
        with LLM(tied_model, tensor_parallel_size=2, trust_remote_code=True, seed=0) as llm:
            check(llm)
            family = set(descendants(psutil.Process())) - before - {*mesh.serve.family()}
        assert len(family) >= 6 and not any(map(is_running, family))
        with pytest.raises(ShardmeshError, match="closed"):
            llm.generate("a")

    def check(llm):
        prompts = ["the fox", [5, 6], {"prompt_token_ids": [7]}, {"prompt": "a"}]
        settings = [greedy(count, logprobs=2, prompt_logprobs=0) for count in (90, 1, 30, 2)]
        outputs = llm.generate(prompts, settings)
        assert "4/4" in capsys.readouterr().err
        assert [one.prompt for one in outputs] == ["the fox", None, None, "a"]
        for output, params in zip(outputs, settings, strict=True):
            expected, (answer,) = (
                mesh.client.generate(output.prompt_token_ids, params),
                output.outputs,
            )
            assert (answer.text, answer.token_ids) == (expected.text, expected.token_ids)
            assert answer.cumulative_logprob == sum(one.logprob for one in expected.logprobs)
            assert (
                answer.logprobs[0][answer.token_ids[0]].decoded_token == expected.logprobs[0].token
            )
            assert len(output.prompt_logprobs) == len(output.prompt_token_ids)

        (chat,) = llm.chat(QUESTION, greedy(5, n=2), use_tqdm=False)
        template = llm.get_tokenizer().apply_chat_template
        assert chat.prompt == template(QUESTION, add_generation_prompt=True, tokenize=False)
        assert [one.text for one in chat.outputs] == [
            mesh.client.chat(QUESTION, greedy(5)).text
        ] * 2

        with pytest.raises(InvalidRequestError, match="index is 1"):
            llm.generate(["a", ""], greedy(100_000))
        assert llm.generate([]) == []

    asyncio.run(in_a_notebook())


def test_llm_runs_a_script_that_was_written_for_vllm(tied_model):
    port, grpc_port = free_ports(2)
    flags = {"port": port, "grpc_port": grpc_port, "api_key": "mine", "max_model_len": 40}
    flags |= {"chat_template": "<{{ messages[0].content }}>", "served_model_name": ["a", "b"]}
    with LLM(tied_model, hf_overrides={"rope_theta": 99.0}, enable_lora=False, **flags) as llm:
        started = time.time()
        prompt = TokensPrompt(prompt_token_ids=[5] * 30)
        (output,) = llm.generate(prompt, greedy(500, detokenize=False), use_tqdm=False)
        (answer,), metrics = output.outputs, output.metrics
        assert (answer.text, len(answer.token_ids), answer.finish_reason) == ("", 10, "length")
        times = metrics.arrival_time, metrics.first_token_time, metrics.last_token_time
        assert started <= times[0] < times[1] < times[2] <= metrics.finished_time <= time.time()

        assert llm.chat(QUESTION, max_tokens=1)[0].prompt == "<the weather>"
        other = "{{ messages[0].role }}"
        assert llm.chat(QUESTION, {"max_tokens": 1}, chat_template=other)[0].prompt == "user"
        for bad in ([5] * 40, [-1], [2**70], 1.5):
            with pytest.raises(InvalidRequestError, match=r"The prompt's index is 1\.$"):
                llm.generate(["a", bad], use_tqdm=False)

        assert llm.base_url == f"http://127.0.0.1:{port}/v1"
        with Client(f"127.0.0.1:{grpc_port}", api_key="mine", model="b") as client:
            assert client.model_info().name == "a"


def test_parameters_may_be_a_dict_or_keywords_and_a_url_says_what_to_write(mesh):
    expected = mesh.client.generate("a", greedy(5)).token_ids
    given = {"temperature": 0, "ignore_eos": True}
    assert mesh.client.generate("a", given | {"max_tokens": 5}).token_ids == expected
    assert mesh.client.generate("a", greedy(9), max_tokens=5).token_ids == expected
    assert mesh.client.chat(QUESTION, structured_outputs={"choice": ["ab"]}).text == "ab"
    with pytest.raises(TypeError, match="max_new_tokens is not a field of SamplingParams"):
        mesh.client.generate("a", max_new_tokens=5)
    with pytest.raises(ValueError, match='such as "node:50051"'):
        Client("http://node:8000/v1")


def test_llm_takes_more_prompts_than_a_queue_holds(tied_model):
    many = [[number % 300, number // 300] for number in range(4400)]
    with LLM(tied_model, threads_per_rank=1) as llm:
        outputs = llm.generate(many, SamplingParams(max_tokens=1), use_tqdm=False)
    assert [one.prompt_token_ids for one in outputs] == many


def test_llm_names_why_it_cannot_start(tied_model, tmp_path):
    with pytest.raises(ShardmeshError, match=r"config\.json"):
        LLM(tmp_path)
    with pytest.raises(ShardmeshError) as refusal:
        LLM(tied_model, colour="red", max_num_seqs="many")
    assert str(refusal.value).splitlines() == [
        "The mesh did not start: `shardmesh serve` has no flag --colour. --help lists its flags.",
        "--max-num-seqs takes a whole number, not 'many'.",
    ]


def test_a_script_without_a_main_guard_opens_llm_twice_and_leaves_nothing(tied_model, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import runpy, sys, torch, psutil\n"
        "torch.ones(64, 64) @ torch.ones(64, 64)\n"
        f"runpy.run_path({str(EXAMPLES / 'offline.py')!r}).pop('llm').close()\n"
        "assert not psutil.Process().children()\n"
        "from shardmesh import LLM\n"
        "llm = LLM(sys.argv[1])\n"
        "print('pids', *(one.pid for one in psutil.Process().children(recursive=True)))\n"
    )
    with Service(script, tied_model, command=(sys.executable,)) as service:
        assert service.process.wait(120) == 0
        assert service.log.count("Prompt: ") == 3 and "Traceback" not in service.log
        pids = service.log.partition("pids ")[2].partition("\n")[0].split()
    assert len(pids) >= 5 and not any(psutil.pid_exists(int(pid)) for pid in pids)


@pytest.mark.parametrize(
    ("name", "printed"),
    [("structured_output", "Review("), ("tool_calls", "get_weather("), ("openai_client", "tokens")],
)
def test_the_examples_for_a_running_mesh(mesh, name, printed):
    address = f"http://127.0.0.1:{mesh.http_port}/v1" if "openai" in name else mesh.grpc
    result = run(EXAMPLES / f"{name}.py", address, command=(sys.executable,), env={"no_proxy": "*"})
    assert result.returncode == 0, result.stderr
    assert printed in result.stdout


def test_tokenize_detokenize_and_version_over_http(mesh):
    text = "naïve 🙂<|end|>"
    found = json.loads(mesh.http("/tokenize", {"prompt": text, "return_token_strs": True})[1])
    assert found["tokens"] == mesh.client.tokenize(text)
    assert (found["count"], found["token_strs"][-1]) == (len(found["tokens"]), "<|end|>")
    assert json.loads(mesh.http("/detokenize", {"tokens": found["tokens"]})[1]) == {"prompt": text}
    assert json.loads(mesh.http("/version")[1]) == {"version": run("--version").stdout.strip()}
