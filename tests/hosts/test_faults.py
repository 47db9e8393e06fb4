"""Each fault is staged between two hosts, named, and mended while the services keep running."""

import contextlib
import json
import re
import signal

import pytest

from shardmesh import UnavailableError
from tests.support.mesh import ENDLESS, greedy
from tests.support.processes import SHARDMESH, eventually, refusal
from tests.support.site import A_IP, B_IP, SCHEDULER, site

BOTH = ["node-a", "node-b"]


@pytest.fixture(scope="module")
def place():
    with site() as made:
        yield made


@pytest.fixture(scope="module")
def running(place, tied_model):
    # Its requests get a diagnosis at once. test_partitions.py has those that wait.
    # And node-a must not go on alone, as it would each time that a test takes node-b away.
    with place.cluster(
        tied_model, "-tp=2", "--no-reshard", env={"SHARDMESH_RECOVERY_TIMEOUT": "0"}
    ) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    """It waits for node-b's worker. `logged` counts in what it has logged during this test."""
    eventually(lambda: [w.host for w in running.status().workers] == ["node-a"], "one worker")
    start = len(running.scheduling.log)
    running.logged = lambda text: running.scheduling.log[start:].count(text)
    yield running
    assert "Traceback" not in running.scheduling.log


def assert_told(cluster, worker, diagnosis):
    """Once in each log, and to clients."""
    sentence = f"{diagnosis.code}: {diagnosis.message} {diagnosis.fix}"
    worker.wait_for_log(sentence)
    eventually(
        lambda: sentence in json.loads(cluster.http("/health")[1])["error"]["message"], "503"
    )
    with pytest.raises(UnavailableError, match=re.escape(sentence)):
        cluster.client.generate("hi")
    assert cluster.logged(sentence) == worker.log.count(sentence) == 1


def assert_comes_up(cluster):
    cluster.wait_until_ready()
    assert not cluster.status().diagnoses


def test_a_missing_rank_is_named_and_then_two_hosts_give_the_bits_of_one(place, cluster, mesh):
    """Left to itself, gloo would bind to 127.0.1.1."""
    missing = cluster.diagnosis("rank-missing", "1 of the 2 ranks")
    assert (missing.hosts, "1 from node-a" in missing.message) == (["node-a"], True)
    command = missing.fix.partition("run: shardmesh ")[2].split()
    with place.b.service(*command):
        assert_comes_up(cluster)
        status = json.loads(place.b.run("status", "--json", "--scheduler", SCHEDULER).stdout)
        answers = [
            one.client.generate("the fox", greedy(20, logprobs=0)) for one in (cluster, mesh)
        ]
    assert [(r["host"], r["interface"], r["transport"]) for r in status["groups"][0]["ranks"]] == [
        ("node-a", "east", "tcp"),
        ("node-b", "west", "tcp"),
    ]
    assert answers[0].logprobs == answers[1].logprobs
    assert cluster.logged("Rank 1 of g0 on node-b: trial") == 1
    assert "dport 53 counter packets 0 " in place.hop.output("nft", "list", "ruleset")


def test_other_source_and_then_other_torch(place, cluster):
    with contextlib.ExitStack() as source, contextlib.ExitStack() as torch:
        source.enter_context(place.other_source())
        torch.enter_context(place.other_torch())
        with place.worker_b() as worker:
            skew = cluster.diagnosis("version-skew", "shardmesh_worker/distributed/collectives.py")
            assert skew.hosts == BOTH
            assert_told(cluster, worker, skew)
            assert not cluster.status().groups

            source.close()
            skew = cluster.diagnosis("version-skew", "node-b has torch 2.11.0, and node-a has")
            assert_told(cluster, worker, skew)
            assert not cluster.logged(": trial")

            with place.other_source():
                torch.close()
                cluster.diagnosis("version-skew", "The source on node-b has changed in")
            assert_comes_up(cluster)


def test_a_firewall_that_drops_and_then_one_that_rejects(place, cluster):
    with contextlib.ExitStack() as dropping:
        dropping.enter_context(place.firewall(place.b, "drop"))
        with place.worker_b() as worker:
            silent = cluster.diagnosis("peer-unreachable", "silent")
            assert f"node-a cannot connect to node-b at {B_IP} (west)" in silent.message
            assert f"-s {A_IP} --dport 32768:60999" in silent.fix
            assert_told(cluster, worker, silent)
            assert {rank.phase for rank in cluster.group().ranks} <= {"comparing", "probing"}

            with place.firewall(place.a, "reject with tcp reset"):
                dropping.close()
                refused = cluster.diagnosis("peer-unreachable", "refused")
                assert f"node-b cannot connect to node-a at {A_IP} (east)" in refused.message
                assert_told(cluster, worker, refused)
            assert_comes_up(cluster)


def test_a_container_behind_address_translation(place, cluster):
    with place.translation(), place.worker_b() as worker:
        hidden = cluster.diagnosis("peer-unreachable", "node-b is behind address translation")
        assert "sees it as 10.77.1.1" in hidden.message
        assert "--network host" in hidden.fix
        assert_told(cluster, worker, hidden)


def test_a_hop_that_loses_large_packets_is_mended_by_pasting_the_fix(place, cluster):
    with place.narrow_hop(1372), place.worker_b() as worker:
        lost = cluster.diagnosis("large-packets-lost", "up to 1372 bytes")
        assert "1500 on east of node-a" in lost.message
        assert "1500 on west of node-b" in lost.message
        assert_told(cluster, worker, lost)
        name, command = re.search(r"run on (\S+): sudo (.*)", lost.fix).groups()
        {"node-a": place.a, "node-b": place.b}[name].sh(command)
        assert_comes_up(cluster)
        assert len(cluster.client.generate([5] * 500, greedy(2)).token_ids) == 2


def test_one_changed_bit_in_the_weights_and_then_a_file_cut_short(place, cluster, tied_model):
    with contextlib.ExitStack() as changed:
        changed.enter_context(place.other_weights(tied_model))
        with place.worker_b() as worker:
            differing = cluster.diagnosis("weights-differ", "differs from the copy on node-a")
            assert differing.hosts == ["node-b"]
            assert differing.message.startswith("model.safetensors")
            assert_told(cluster, worker, differing)

            file = tied_model / "model.safetensors"
            with place.b.replacing(file, file.read_bytes()[:50_000]):
                cluster.diagnosis("weights-differ", "has 50000 bytes instead of")
            changed.close()
            assert_comes_up(cluster)


def test_a_frozen_worker_is_named_and_joins_again_when_it_thaws(place, cluster):
    with place.worker_b() as worker:
        assert_comes_up(cluster)
        chunks = cluster.client.stream("hi", ENDLESS, timeout=60)
        next(chunks)
        family = worker.family()
        try:
            for process in family:
                process.send_signal(signal.SIGSTOP)
            cause = f"rank-missing: The worker with pid {worker.process.pid} on node-b .* frozen"
            with pytest.raises(UnavailableError, match=cause):
                list(chunks)
            assert cluster.diagnosis("rank-missing", "frozen").hosts == BOTH
        finally:
            for process in family:
                process.send_signal(signal.SIGCONT)
        assert_comes_up(cluster)
        worker.process.kill()
        cluster.diagnosis("rank-missing", "it was killed or has crashed")


def test_a_worker_without_the_token_is_refused_and_logged(place, cluster):
    refused = place.b.run("worker", "--scheduler", SCHEDULER, env={"SHARDMESH_MESH_TOKEN": ""})
    assert (refused.returncode, "unauthenticated" in refused.stderr) == (1, True)
    assert eventually(lambda: cluster.logged(f"Refused a caller at {B_IP}"), "the line") == 1


def test_a_scheduler_out_of_reach_is_explained(place):
    def complaint(address):
        return refusal("status", "--scheduler", address, command=place.b.command(SHARDMESH))

    assert "does not resolve" in complaint("typo:50052")
    assert "refused, perhaps because --listen is left on loopback" in complaint("node-a:50059")
    with place.firewall(place.a, "drop"):
        assert "silent, so a firewall may be dropping the packets" in complaint("node-a:50059")
