import json
import os
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.support.hub import NAME, hub_with
from tests.support.mesh import WITH_TOKEN
from tests.support.processes import free_ports, refusal, run
from tests.support.sabotage import GIB, Sabotage, gpu

SECRETS = {
    "SHARDMESH_MESH_TOKEN": "hunter2",
    "HF_TOKEN": "hunter2",
    "https_proxy": "http://me:hunter2@127.0.0.1:9",
    "OTEL_EXPORTER_OTLP_HEADERS": "key=hunter2",
    "NCCL_PLUGIN_API_KEY": "hunter2",
    "TORCH_HUB_MIRROR": "https://me:hunter2@127.0.0.1:9",
}


def plan(*arguments, **options):
    result = run("plan", "--json", *arguments, **options)
    report = json.loads(result.stdout)
    assert result.returncode == (not report["fits"])
    return report


def test_doctor_alone_reports_the_host_and_its_gpus_and_no_secret(tmp_path):
    sabotage = Sabotage(tmp_path, gpus=[gpu("a", holders=[os.getpid()]), gpu("b")])
    result = run("doctor", env=SECRETS | sabotage.env | {"NCCL_ALGO": "[red]Ring\x1b[2J"})
    assert result.returncode == 0, result.stdout + result.stderr
    assert "hunter2" not in result.stdout + result.stderr
    for words in (
        re.escape(f"torch {torch.__version__}"),
        rf"GPU 0 .*GPU-a.* topology X \?, held by pid {os.getpid()}",
        "lo 127.0.0.1",
        "open_files",
        r"HF_TOKEN=\(set\)",
        r"NCCL_ALGO=\[red\]Ring \[2J",
        r"All-reduce of 2 ranks .* us .* MB/s",
    ):
        assert re.search(words, result.stdout), words


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--listen 127.0.0.1:{} --wait 1", "rank-missing"),
        ("--join 127.0.0.1:{} --wait 1", "peer-unreachable"),
        ("--listen 0.0.0.0:{}", "unauthenticated"),
        ("--device cuda", "too-few-devices"),
    ],
)
def test_a_doctor_that_cannot_begin_still_reports_its_host(flags, code):
    result = run("doctor", "--json", *flags.format(*free_ports(1)).split())
    report = json.loads(result.stdout)
    assert (result.returncode, [one["code"] for one in report["diagnoses"]]) == (1, [code])
    assert report["hosts"][0]["versions"]["torch"] == torch.__version__


def test_mistakes_get_a_message(tied_model):
    numbers = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "1"}
    launch = numbers | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "9"}
    assert "LOCAL_RANK below" in refusal("doctor", env=launch)
    assert "Choose from: " in refusal("doctor", "--interface", "nope")
    assert "pass --device-memory" in refusal("plan", tied_model, "--device=cuda")
    assert "bad-layout" in refusal("plan", tied_model, "-tp", 10)


def test_a_doctor_does_not_join_a_scheduler(mesh):
    assert "is a scheduler" in refusal("doctor", "--join", mesh.scheduler, env=WITH_TOKEN)


def test_the_plan_is_what_the_mesh_logs_and_then_holds(mesh, tied_model):
    report = plan(tied_model, "-tp", 2)
    assert [(rank["query_heads"], rank["kv_heads"]) for rank in report["ranks"]] == [
        ([0, 1, 2, 3, 4], [0, 1]),
        ([5, 6, 7, 8], [1, 2]),
    ]
    small = plan(tied_model, "-tp", 2, "--kv-cache-memory=1MiB")
    block_bytes = max(rank.kv_block_bytes for rank in mesh.group().ranks)
    assert small["kv_cache_tokens"] == 2**20 // block_bytes * 16
    assert small["requests"][0] == {"length": 1024, "count": small["kv_cache_tokens"] // 1024}
    assert re.search("Plan for rank 1 on .*: query heads 5-8, KV heads 1-2", mesh.serve.log)


def test_a_plan_reads_no_weights_from_the_hub(untied_model, tmp_path):
    with hub_with(untied_model) as (address, sent):
        env = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": address}
        report = plan(
            NAME, "--device-memory=8GiB", env=env | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        )
    assert not [name for name in sent if name.endswith(".safetensors")]
    tensors = [t for file in untied_model.glob("*.safetensors") for t in load_file(file).values()]
    assert report["ranks"][0]["weight_bytes"] == sum(tensor.nbytes for tensor in tensors)


def test_a_plan_that_does_not_fit_names_what_would(tied_model, tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    config = {"model_type": "llama", "max_position_embeddings": 2**17, **shape}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = [tmp_path, "--load-format=dummy", "--max-model-len=131072", "-tp", 2]
    gpus = Sabotage(tmp_path, gpus=[gpu("a"), gpu("b")]).env

    report = plan(*flags, env=gpus)
    described = plan(*flags, "--device-memory=80GiB")
    for rank in (*report["ranks"], *described["ranks"]):
        del rank["host"]
    assert report == described
    assert report["ranks"][0]["weight_bytes"] / GIB == pytest.approx(65.7, abs=0.1)
    (diagnosis,) = report["diagnoses"]
    options = re.findall(r"(--[\w-]+) (\d+)", diagnosis["fix"])
    assert [flag for flag, _ in options] == ["--tensor-parallel-size", "--max-model-len"]
    assert plan(*flags[:3], "=".join(options[0]), env=gpus)["fits"]
    assert plan(*flags[:2], *flags[3:], "=".join(options[1]), env=gpus)["fits"]
