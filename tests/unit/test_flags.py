import json
import logging
import os
import shlex

import pytest

from shardmesh_cli.arguments.command_line import flags_of
from shardmesh_cli.arguments.vllm_flags import VLLM_FLAGS
from shardmesh_cli.flags import as_arguments
from shardmesh_cli.main import app_for, create_app
from shardmesh_common.errors import OperatorError
from shardmesh_common.network.credentials import read_token
from shardmesh_scheduler.settings import EngineSettings, model_names

CONFIG = """\
# One file for every service.
model: org/name
tensor_parallel_size: 2
served-model-name: "007"
enable-prefix-caching: no
revision:
ranks: 3
port: 9000
"""
SETTINGS = EngineSettings(
    tensor_parallel_size=2, served_model_name="007", enable_prefix_caching=False
)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SHARDMESH_")]:
        monkeypatch.delenv(name)


def parse(*arguments):
    app, words = app_for(list(map(str, arguments)))
    return app.parse_args(words, exit_on_error=False)[1].arguments


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \n\n", "\xa0\n"])
def test_files_mean_the_same_however_they_were_saved(tmp_path, encoding, line_end):
    file = tmp_path / "file"
    file.write_bytes(CONFIG.replace("\n", line_end).encode(encoding))
    assert parse("scheduler", "--config", file)["engine"] == SETTINGS
    assert parse("serve", "--config", file)["model"] == "org/name"
    assert parse("worker", "--config", file)["ranks"] == 3
    assert parse("router", "--config", file)["ports"].port == 9000
    file.write_bytes(f"sécret{line_end}".encode(encoding))
    assert read_token(file) == "sécret"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"max-model-length: 5", "line 1 .* Did you mean max-model-len"),
        (b"port: 1\nport: 2", "line 2 .* second time"),
        (b"port: [1, 2]", "single value"),
        (b"port=1", "must have lines like"),
        (b"port: 'open", "not valid YAML"),
        ("host: café".encode("latin-1"), "not UTF-8"),
        (b"scheduling-policy: lifo", "not supported"),
        pytest.param(b"#" * 2**21, "over 1 MiB", id="huge"),
    ],
)
def test_a_bad_config_file_names_the_cause(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(OperatorError, match=words):
        parse("serve", "model", "--config", tmp_path / "file")


def test_every_flag_is_a_variable_and_kubernetes_links_are_not(monkeypatch):
    monkeypatch.setenv("SHARDMESH_MODEL", "org/name")
    monkeypatch.setenv("SHARDMESH_TENSOR_PARALLEL_SIZE", "2")
    monkeypatch.setenv("SHARDMESH_SERVED_MODEL_NAME", "007")
    monkeypatch.setenv("SHARDMESH_ENABLE_PREFIX_CACHING", "0")
    monkeypatch.setenv("SHARDMESH_PORT", "tcp://10.0.0.1:8000")
    arguments = parse("serve")
    assert (arguments["model"], arguments["engine"]) == ("org/name", SETTINGS)
    assert "ports" not in arguments


def test_a_command_line_for_vllm():
    line = "--model m -tp 2 --swap-space 4 --max_num_seqs=8 --distributed-executor-backend=ray"
    engine = parse("serve", *line.split())["engine"]
    assert engine == EngineSettings(tensor_parallel_size=2, max_num_seqs=8)
    assert not parse("serve", "m", "--disable-log-requests")["ports"].log_requests
    assert parse("scheduler", "m", "--disable-log-requests")["model"] == "m"


def serve(line):
    return parse("serve", *shlex.split(line))


@pytest.mark.parametrize(
    ("given", "tokens"),
    [
        ("32k", 32_000),
        ("32K", 32_768),
        ("25.6k", 25_600),
        ("1M", 2**20),
        ("auto", None),
        ("-1", None),
    ],
)
def test_a_context_length_is_written_as_for_vllm(given, tokens, tmp_path):
    (tmp_path / "file").write_text("max-model-len: 64")
    arguments = serve(f"m -tp 2 --max-model-len {given} --config {tmp_path / 'file'}")
    assert arguments["engine"].max_model_len == tokens


@pytest.mark.parametrize(
    "line",
    [
        "m --served-model-name a b,c --api-key k1 k2",
        "--served-model-name a b,c --api-key k1 k2 m",
        "--api-key k1,k2 --trust-remote-code m --served-model-name a b,c",
        "--served-model-name a b,c --model m --api-key k1 k2",
    ],
)
def test_a_flag_with_several_values_leaves_the_model_alone(line):
    arguments = serve(line)
    assert arguments["model"] == "m"
    assert model_names(arguments["engine"].served_model_name) == ["a", "b,c"]
    assert arguments["ports"].api_keys() == ["k1", "k2"]


def test_one_name_before_the_model_stays_one_name():
    arguments = serve("--served-model-name a m")
    assert (arguments["model"], arguments["engine"].served_model_name) == ("m", "a")


def test_keys_of_json_flags_and_flags_under_other_names():
    arguments = serve(
        "m --speculative-config.method mtp --speculative-config.num_speculative_tokens=1 "
        """--hf-overrides '{"a": 1}' --rope-scaling '{"factor": 4}' --hf-overrides.b.c_d x """
        "--language-model-only --kv-cache-memory-bytes 4096 --no-enable-log-requests "
        "--load_format mistral"
    )
    engine = arguments["engine"]
    assert engine.speculation() == (1, None, True)
    assert engine.config_overrides() == {"a": 1, "rope_scaling": {"factor": 4}, "b": {"c_d": "x"}}
    assert (engine.image_limit(), engine.kv_cache_bytes(), engine.load_format) == (0, 4096, "auto")
    assert not arguments["ports"].log_requests


@pytest.mark.parametrize("text", ["[]", "{x", "[" * 9999], ids=["list", "broken", "deep"])
@pytest.mark.parametrize("flag", ["--speculative-config", "--mm-processor-kwargs"])
@pytest.mark.parametrize("beside", ["--speculative-method ngram", "{}.key 1"])
def test_a_json_flag_without_an_object_is_refused_by_name(flag, text, beside):
    with pytest.raises(OperatorError, match=f"{flag} .*JSON"):
        serve(f"m {flag} '{text}' {beside.format(flag)}")["engine"].check()


def test_harmless_flags_get_a_notice_and_change_nothing(caplog):
    caplog.set_level(logging.INFO)
    arguments = serve(
        """--async-scheduling m --compilation-config '{"level": 3}' -cc.mode=3 -O3 """
        "--tokenizer-mode auto --uvicorn-log-level warning "
        "--cudagraph-capture-sizes 1 2 4 --no-enable-chunked-prefill --enable-sleep-mode=False"
    )
    assert arguments == {"model": "m"}
    assert caplog.text.count("has no effect") == 9


def test_all_problems_are_reported_at_once_and_no_secret_is(tmp_path):
    (tmp_path / "file").write_text("enable-sleep-mode: true\ncolour: red\nseed: x")
    with pytest.raises(OperatorError) as refusal:
        serve(
            "m --enable-moe-shared-loras --lora-modules a=b c --task reward --hf-token s3cret "
            "--dtype int4 "
            "--max-num-seqs many --max-model-length 5 --frobnicate s3cret -tp 0 --hf-overrides {x "
            f"--root-path llm --config {tmp_path / 'file'} --port"
        )
    lines = str(refusal.value).splitlines()
    for words in (
        *("-loras is not supported. Adapters", "--lora-modules takes", "--task reward is"),
        *("Set HF_TOKEN", "--dtype int4 is not", "--max-num-seqs takes a whole number"),
        *("Did you mean --max-model-len?", "no flag --frobnicate. --help", "--port needs a value"),
        *("--tensor-parallel-size must be", "--hf-overrides is not valid JSON", "--root-path must"),
        *("--enable-sleep-mode is not", "'colour' is not a flag. --help", "seed (from"),
    ):
        lines.remove(next(line for line in lines if words in line))
    assert not lines and "s3cret" not in str(refusal.value)


def test_a_flag_of_another_service_says_whose_it_is():
    with pytest.raises(OperatorError, match=r"no flag --port\. It is for the router"):
        parse("scheduler", "m", "--port", 1)


def test_no_flag_of_vllm_is_in_two_classes():
    """Routers and workers once ignored a few that are now the scheduler's, and so they still do."""
    both = {f"--{name}" for name in VLLM_FLAGS} & flags_of(create_app(), "serve").keys()
    assert both == {
        *("--convert", "--runner", "--task", "--max-loras", "--max-lora-rank"),
        "--disable-custom-all-reduce",
    }
    ignored = "--task=generate", "--max-loras=2", "--disable-custom-all-reduce"
    assert parse("worker", *ignored) == parse("worker")
    engine = serve("m --task embed --max-loras 2 --lora-modules a=b c=d,e")["engine"]
    assert (engine.asked_task(), engine.max_loras) == ("embed", 2)
    assert engine.adapters() == {"a": "b", "c": "d,e"}


def test_a_config_file_for_vllm(tmp_path):
    (file := tmp_path / "file").write_text(
        "async-scheduling: true\nno-enable-prefix-caching: true\nno-enforce-eager: false\n"
        "served-model-name: [a, 007]\napi-key:\n  - k1\n  - k2\nmax-model-len: 8K\n"
        "hf-overrides:\n  text_config: {rope_theta: 5.0}\ncompilation-config: {level: 3}\n"
        "cudagraph-capture-sizes: [1, 2]\nno-enable-log-requests: true\nenable-lora: false\n"
    )
    arguments = serve(f"m --config {file}")
    assert arguments["engine"] == EngineSettings(
        enable_prefix_caching=False,
        enforce_eager=True,
        served_model_name=json.dumps(["a", "007"]),
        max_model_len=8192,
        hf_overrides=json.dumps({"text_config": {"rope_theta": 5.0}}),
    )
    assert arguments["ports"].api_keys() == ["k1", "k2"]
    assert not parse("router", "--config", file)["ports"].log_requests


def test_serve_hands_its_children_the_same_settings():
    settings = EngineSettings(served_model_name="--a b=c", enable_prefix_caching=False, seed=-1)
    assert parse("scheduler", "m", *as_arguments(settings))["engine"] == settings


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("512MiB", 2**29), ("1.5 gb", 1_500_000_000), ("2Ki", 2048)]
)
def test_sizes(text, size):
    assert EngineSettings(kv_cache_memory=text).kv_cache_bytes() == size
