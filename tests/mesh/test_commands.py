"""`status`, `chat`, and what an operator's mistakes look like."""

import json
import os
import socket

import pytest

from shardmesh import InvalidRequestError, SamplingParams
from tests.support.checkpoints import CONTEXT, edit_config
from tests.support.mesh import Mesh, serving
from tests.support.oracle import tokenizer_of
from tests.support.processes import Service, free_ports, refusal, run


def serve_refusal(*arguments):
    flags = ["--port", "--grpc-port", "--scheduler-port"]
    return refusal("serve", *arguments, *map("{}={}".format, flags, free_ports(3)))


def test_status_finds_the_token_and_prints_a_table_or_json(mesh):
    report = json.loads(run("status", "--json", "--scheduler", mesh.scheduler).stdout)
    (group,) = report["groups"]
    assert (report["ready"], report["diagnoses"]) == (True, [])
    assert report["scheduler"]["host"] == socket.gethostname()
    assert (group["id"], group["epoch"], group["state"]) == ("g0", 1, "serving")
    assert [(rank["rank"], rank["phase"]) for rank in group["ranks"]] == [
        (0, "serving"),
        (1, "serving"),
    ]
    table = run("status", env={"SHARDMESH_SCHEDULER": mesh.scheduler, "COLUMNS": "200"}).stdout
    assert all(str(rank["pid"]) in table for rank in group["ranks"])


def test_status_watches_until_interrupted(mesh):
    with Service("status", "--json", "--watch", "--scheduler", mesh.scheduler) as watch:
        watch.wait_for_log('}\n{"')


def test_chat_remembers_the_conversation(mesh):
    params, messages, expected = SamplingParams(temperature=0, max_tokens=30), [], ""
    for line in ("hello", "and then?"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": mesh.client.chat(messages, params).text})
        expected += messages[-1]["content"] + "\n"
    flags = ["--router", mesh.grpc, "--temperature=0", "--max-tokens=30"]
    printed = run("chat", *flags, input="hello\n\nand then?\n").stdout
    # The random model writes control characters, which must not reach a terminal.
    controls = {*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")}
    assert printed == expected.translate(dict.fromkeys(controls))
    in_ascii = run("chat", *flags, input="hello\nand then?\n", env={"PYTHONIOENCODING": "ascii"})
    assert in_ascii.stdout == printed.encode("ascii", "replace").decode() != printed


@pytest.mark.parametrize("command", ["status", "worker"])
def test_a_wrong_token_is_refused(mesh, command):
    arguments = command, "--scheduler", mesh.scheduler
    assert "unauthenticated" in refusal(*arguments, env={"SHARDMESH_MESH_TOKEN": "guess"})


def test_the_routers_port_in_place_of_the_schedulers(mesh):
    assert "not a scheduler" in refusal("worker", "--scheduler", mesh.grpc)


def test_a_port_in_use_names_its_flag(mesh, tied_model):
    message = refusal("serve", tied_model, "--port", mesh.http_port)
    assert "port-in-use" in message
    assert "--port" in message


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp 10", "from 1 to 9"),
        ("-tp 0", "--tensor-parallel-size must be"),
        ("-tp two", "--tensor-parallel-size"),
        (f"--max-model-len {CONTEXT + 1}", f"at most {CONTEXT}"),
        ("--kv-cache-memory lots", "like 512MiB"),
        ("--kv-cache-memory 1MiB --max-model-len 100000", "or use --max-model-len 3632"),
        ("--chat-template nowhere.jinja", "cannot read nowhere.jinja"),
        ("--chat-template /dev/null", "is empty"),
        ("--quantization awq", "--quantization awq does not match this checkpoint"),
        ("--device cuda", "too-few-devices"),
        ("--max-model-length 5", "--max-model-len"),
    ],
)
def test_a_bad_flag_gets_a_message(tied_model, flags, words):
    assert words in serve_refusal(tied_model, *flags.split())


def test_a_bad_model_gets_a_message(model_copy):
    assert "There is no folder" in serve_refusal(model_copy / "missing")
    os.truncate(model_copy / "model.safetensors", 50_000)
    assert "has 50000 bytes instead of" in serve_refusal(model_copy)
    edit_config(model_copy, model_type="t5", is_encoder_decoder=True)
    assert "cannot be served: it has an encoder" in serve_refusal(model_copy)


def test_a_broken_template_names_its_line(tied_model, tmp_path):
    (tmp_path / "chat.jinja").write_text("fine\n{% for %}")
    assert "line 2" in serve_refusal(tied_model, "--chat-template", tmp_path / "chat.jinja")


def test_a_scheduler_off_loopback_needs_a_token(tied_model):
    assert "needs a token" in refusal("scheduler", tied_model, "--listen=0.0.0.0:50052")


def test_flags_beat_the_environment_which_beats_the_file(untied_model, tied_model, tmp_path):
    template, config = tmp_path / "chat.jinja", tmp_path / "mesh.yaml"
    template.write_bytes("é{{ messages[0].content }}\r\n!\r\n".encode("utf-16"))
    lines = ["served_model_name: file", "max-model-len: 50", "max-num-seqs: 2", "swap-space: 4"]
    lines += [f"chat-template: {template}", f"tokenizer: {tied_model}"]
    config.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    variables = {"SHARDMESH_SERVED_MODEL_NAME": "variable", "SHARDMESH_MAX_MODEL_LEN": "40"}
    flags = ["--config", config, "--max_model_len", 30, "--disable-chunked-mm-input"]

    with serving(f"--model={untied_model}", *flags, env=variables) as mesh:
        info, chat = mesh.client.model_info(), [{"role": "user", "content": "fox"}]
        assert (info.name, info.max_model_len) == ("variable", 30)
        assert mesh.client.tokenize(chat) == tokenizer_of(tied_model).encode("éfox\n!")
        assert mesh.serve.log.count("has no effect") == 2
        filled = mesh.client.chat(chat, SamplingParams(ignore_eos=True)).usage
        assert filled.prompt_tokens + filled.completion_tokens == 30


def test_a_worker_uses_its_own_copy_and_a_chat_needs_a_template(untied_model, tmp_path):
    for file in untied_model.glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    with Mesh() as mesh:
        mesh.start("scheduler", tmp_path)
        mesh.start("router")
        mesh.start("worker", "--model", untied_model)
        mesh.wait_until_ready()
        assert (
            mesh.client.generate("the", SamplingParams(ignore_eos=True)).finish_reason == "length"
        )
        with pytest.raises(InvalidRequestError, match="--chat-template"):
            mesh.client.chat([{"role": "user", "content": "hi"}])
