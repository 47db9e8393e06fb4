"""`shardmesh ray` and Ray Data, on a real Ray cluster. Its GPUs are made up."""

import contextlib
import json
import time
from pathlib import Path

import psutil
import pytest

from tests.deploy.ray_nodes import ray_cluster, switch_off
from tests.support.mesh import Mesh, greedy
from tests.support.oracle import assert_matches_transformers
from tests.support.processes import SHARDMESH, eventually, is_running, refusal
from tests.support.sabotage import Sabotage, gpu

GPUS = [gpu(name) for name in "abcd"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two ranks on CPUs with two threads each must take both nodes. A third node can be added."""
    gpus = Sabotage(tmp_path_factory.mktemp("gpus"), gpus=GPUS)
    env = gpus.env | {"CUDA_VISIBLE_DEVICES": "1,3"}
    with ray_cluster("head", "node-b", "node-c", env=env) as running:
        running.gpus = gpus
        running.start_node("head", cpus=2, gpus=2)
        running.node_b = running.start_node("node-b", cpus=3)
        yield running


def refused(cluster, *arguments, env=None):
    command = cluster.head.command(SHARDMESH)
    return refusal("ray", *arguments, env=cluster.env | (env or {}), command=command)


@contextlib.contextmanager
def cell(cluster, *arguments):
    with Mesh() as mesh, contextlib.ExitStack() as exits:
        for port, as_port in zip((8000, 50051), mesh.ports, strict=False):
            exits.enter_context(cluster.head.published(port, as_port))
        mesh.driver = exits.enter_context(cluster.head.service("ray", *arguments, env=cluster.env))
        mesh.driver.wait_for_log("Ready")
        yield mesh


def ranks(cluster):
    found = cluster.head.run("status", "--scheduler=172.18.0.2:50052", "--json")
    return [rank for group in json.loads(found.stdout)["groups"] for rank in group["ranks"]]


def test_a_cluster_that_is_too_small_is_named_at_once(cluster, tied_model):
    started = time.monotonic()
    message = refused(cluster, tied_model, "-tp", 2, "-dp", 2)
    assert time.monotonic() - started < 15
    assert "too-few-devices: 4 rank(s) need 1 CPU and 1 GPU each" in message
    assert "room for 2" in message and "node-b (3 CPU and 0 GPU)" in message
    # Five CPUs in all, but no node has four.
    assert "room for 0" in refused(cluster, tied_model, "--device=cpu", "--threads-per-rank=4")
    assert "ray job submit" in refused(cluster, tied_model, "--ray-address=ray://head:10001")


def test_ranks_on_one_node_share_a_worker_with_the_gpus_that_ray_gave(cluster, tied_model):
    with cell(cluster, tied_model, "-tp", 2) as mesh:
        found = ranks(cluster)
        assert [(r["host"], r["device"]) for r in found] == [("head", "cuda:0"), ("head", "cuda:1")]
        (worker,) = {psutil.Process(rank["pid"]).parent() for rank in found}
        assert worker.environ()["CUDA_VISIBLE_DEVICES"] == "1,3"

        others = ["--port=8001", "--grpc-port=50061", "--scheduler-port=50062"]
        busy = refused(cluster, tied_model, *others, "--placement-timeout=3")
        assert "after 3 s the Ray cluster has 3 CPU and 0 GPU free" in busy

        mesh.driver.process.kill()
        eventually(lambda: not is_running(worker), "the worker to follow its driver")
    eventually(lambda: not cluster.placement_groups(), "Ray to free the GPUs")


def test_a_worker_that_gives_up_ends_the_start_with_its_own_words(cluster, tied_model):
    cluster.gpus.order(gpus=[])
    try:
        message = refused(cluster, tied_model)
    finally:
        cluster.gpus.order(gpus=GPUS)
    assert "Error: The worker on head gave up: too-few-devices: 1 rank(s) need" in message


def test_a_fault_that_stands_ends_the_start(cluster, tied_model):
    rule = "iifname eth0 tcp dport 32768-60999 ct state new reject with tcp reset"  # not Ray's
    with cluster.hosts["node-b"].rules("input", rule):
        flags = ["-tp", 2, "--device=cpu", "--threads-per-rank=2", "--fault-timeout=2"]
        message = refused(cluster, tied_model, *flags).rpartition("Error: ")[2]
    assert message.startswith("peer-unreachable") and "--fault-timeout" in message


def test_ray_data_answers_every_row_on_two_ranks_and_outlives_its_actor(
    cluster, tied_model, mesh, tmp_path
):
    texts = ["The sea is", "A fox", None, "far too long " * 64, "Once", "upon a time"]
    user = {"role": "user", "content": "hi"}
    chats = [[user], [user | {"name": "Ann"}, {"role": "assistant", "content": "Yes?"}, user]]
    (tmp_path / "questions.json").write_text(json.dumps([texts, chats]))
    cluster.python(Path(__file__).with_name("ray_job.py"), tied_model, tmp_path)
    assert (tmp_path / "killed").exists()
    found = json.loads((tmp_path / "answers.json").read_text())

    for question, row in zip([*texts, *chats], found, strict=True):
        if question in texts[2:4]:
            assert row["error"].startswith("prompt") and row["finish_reason"] == "error"
            continue
        ask = mesh.client.generate if isinstance(question, str) else mesh.client.chat
        reply = ask(question, greedy(6))
        assert row == {
            "generated_text": reply.text,
            "finish_reason": "length",
            "num_input_tokens": reply.usage.prompt_tokens,
            "num_generated_tokens": 6,
            "error": "",
        }


def test_a_cell_spans_two_nodes_and_its_stream_outlives_one(cluster, tied_model):
    with cell(
        cluster, tied_model, "-tp", 2, "--device=cpu", "--threads-per-rank=2", "--dtype=float32"
    ) as mesh:
        assert cluster.placement_groups() == [[{"CPU": 2}, {"CPU": 2}]]
        assert [(r["host"], r["threads"]) for r in ranks(cluster)] == [("head", 2), ("node-b", 2)]
        reply = mesh.client.generate([5, 6], greedy(10, logprobs=1))
        assert_matches_transformers(tied_model, [5, 6], reply)

        cluster.start_node("node-c", cpus=2)
        stream = mesh.client.stream([5, 6], greedy(100))
        tokens = list(next(stream).token_ids)
        switch_off(cluster.node_b)
        tokens += [token for chunk in stream for token in chunk.token_ids]
        eventually(lambda: [one["host"] for one in ranks(cluster)] == ["head", "node-c"], "node-c")
        assert tokens == mesh.client.generate([5, 6], greedy(100)).token_ids

        mesh.driver.process.terminate()
        assert mesh.driver.process.wait(30) == 0
        assert "Traceback" not in mesh.driver.log
    assert not cluster.placement_groups()
