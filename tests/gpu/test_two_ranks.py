"""Two uneven shards: over NCCL, with the all-reduces inside the graphs, or over gloo on the CPU."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shardmesh_common.network.addresses import free_ports
from tests.gpu.device import FULL_SIZE, ON_GPU
from tests.gpu.meshes import VISIBLE_GPUS, engine, launch
from tests.support import images
from tests.support.mesh import Mesh, greedy
from tests.support.oracle import (
    PROMISED,
    assert_matches_transformers,
    assert_scored_like_transformers,
)
from tests.support.telemetry import Metrics


@contextlib.contextmanager
def two_ranks(model, *flags):
    with Mesh() as mesh:
        (mesh.metrics_port,) = free_ports(1)
        flags += (f"--metrics-listen=127.0.0.1:{mesh.metrics_port}",)
        mesh.start("scheduler", model, *flags, "--dtype=float32", *engine(16), **launch())
        mesh.start("router", **launch())
        if ON_GPU and len(VISIBLE_GPUS) == 1:
            # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            for host in ("first", "second"):
                mesh.start("worker", **launch(NCCL_HOSTID=host))
        else:
            mesh.start("worker", "--ranks=2", **launch(VISIBLE_GPUS[:2]))
        mesh.wait_until_ready()
        yield mesh


def test_a_pipeline_takes_images(tmp_path):
    """It comes first, since the other mesh holds the GPUs until the end."""
    model, chat = images.save_idefics3(tmp_path), [images.turn(images.noise(1, 1))]
    with two_ranks(model, "-pp=2") as piped:
        reply = piped.client.chat(chat, greedy(3, logprobs=5, logit_bias=images.BIAS))
        assert piped.group().epoch == 1
    images.assert_sees_like_transformers(model, chat, reply, PROMISED)


@pytest.mark.hardware
def test_symmetric_memory_sums_inside_a_graph(tmp_path):
    def start(rank):
        own = {"CUDA_VISIBLE_DEVICES": VISIBLE_GPUS[0], "NCCL_HOSTID": str(rank)}
        command = sys.executable, "-m", "tests.gpu.symmetric_rank", str(rank), tmp_path / "store"
        env = os.environ | own | {"NCCL_SOCKET_IFNAME": "lo"}
        return subprocess.run(command, env=env, timeout=120).returncode

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, range(2))) == [0, 0]


@pytest.fixture(scope="module")
def mesh(tied_model):
    with two_ranks(tied_model, "-tp=2", "--speculative-method=ngram") as running:
        yield running


def test_two_ranks_match_transformers(mesh, tied_model):
    prompts = [list(range(5, 5 + length)) for length in ([1, 40, 300] if FULL_SIZE else [1, 8])]
    params = greedy(20 if FULL_SIZE else 4, logprobs=5, prompt_logprobs=2)
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: mesh.client.generate(prompt, params), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_matches_transformers(tied_model, prompt, reply, PROMISED)
        assert_scored_like_transformers(
            tied_model, prompt, reply.choices[0].prompt_logprobs, PROMISED
        )
    status = mesh.status()
    transports = {rank.transport for rank in status.groups[0].ranks}
    assert transports in ([{"nccl"}, {"nccl+nvlink"}] if ON_GPU else [{"gloo"}])
    assert status.groups[0].epoch == 1  # so graphs were not given up
    assert list(status.diagnoses) == []


def test_two_ranks_accept_the_same_drafts(mesh):
    def passes():
        return Metrics(mesh.metrics_port)("step_seconds_count")

    before, count = passes(), 100 if FULL_SIZE else 8
    reply = mesh.client.generate([9] * 4, greedy(count, logit_bias={9: 100}))
    assert reply.token_ids == [9] * count
    assert 0 < passes() - before <= count * 0.75


@pytest.mark.full_size
def test_a_rank_that_dies_does_not_leave_its_peer_waiting_in_a_graph(mesh):
    expected = mesh.client.generate([5], greedy(5)).token_ids
    rank = psutil.Process(mesh.group().ranks[1].pid)  # first, since a GPU ends the stream soon
    chunks = mesh.client.stream([5], greedy(200), timeout=150)
    count = len(next(chunks).token_ids)
    rank.kill()
    assert count + sum(len(chunk.token_ids) for chunk in chunks) == 200
    assert mesh.group().epoch == 2
    assert mesh.client.generate([5], greedy(5)).token_ids == expected
