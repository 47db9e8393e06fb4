"""Groups that shrink and grow back, and a layout that the scheduler chooses. Workers are hosts."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shardmesh import UnavailableError
from tests.support.families import save_family
from tests.support.mesh import ENDLESS, WITH_TOKEN, Mesh, greedy, serving
from tests.support.processes import eventually, refusal, run
from tests.support.sabotage import GIB, HURRIED, Sabotage, gpu
from tests.support.streams import Streams

HOLDS = "shardmesh_scheduler.membership.flapping"


def start(mesh, tmp_path, model, *flags, **constants):
    env = WITH_TOKEN | Sabotage(tmp_path, constants=HURRIED | constants, delay=0.01).env
    mesh.start("router", "--recovery-timeout=60")
    return mesh.start("scheduler", model, *flags, env=env), env


def serves_on(mesh, *sizes):
    def found():
        groups = mesh.status().groups
        return sorted(len(one.ranks) * (one.state == "serving") for one in groups) == [*sizes]

    eventually(found, f"groups of {sizes} ranks")


def test_a_group_shrinks_outlives_its_scheduler_and_grows_back_by_steps(tied_model, tmp_path):
    with Mesh() as mesh:
        scheduler, env = start(mesh, tmp_path, tied_model, "-tp=3")
        workers = [mesh.start("worker", env=env) for _ in range(2)]
        mesh.diagnosis("rank-missing", "2 of the 3")
        time.sleep(1.5)  # well past the grace
        assert not mesh.status().groups
        workers.append(mesh.start("worker"))
        mesh.wait_until_ready()
        with Streams(mesh.client) as streams:
            streams.go_on()
            for worker in workers[1:]:
                worker.process.kill()
            note = mesh.diagnosis("degraded", "serves on 1 of its 3 ranks")
            assert re.search(
                r"disconnected without notice.* estimated at \d+%.* tokens", note.message
            )
            assert f"worker --scheduler {mesh.scheduler} --ranks 2" in note.fix
            assert mesh.group().degraded and mesh.group().layout == "-tp 1 -pp 1"
            streams.go_on()

            scheduler.process.kill()
            scheduler = mesh.start("scheduler", tied_model, "-tp=3", env=env)
            mesh.diagnosis("degraded", "since the scheduler started")
            streams.go_on()
            mesh.start("worker", "--ranks=2")
            serves_on(mesh, 3)
            streams.go_on()
        assert not mesh.status().diagnoses
        assert "Traceback" not in scheduler.log

        scheduler.process.kill()  # another layout is a first start
        mesh.start("scheduler", tied_model, "-tp=4", env=env)
        mesh.diagnosis("rank-missing", "3 of the 4")
        time.sleep(1.5)
        assert not mesh.status().groups


def test_a_host_that_keeps_coming_and_going_is_left_out(tied_model, tmp_path):
    with Mesh() as mesh:
        start(mesh, tmp_path, tied_model, "-pp=2", **{HOLDS: {"_HOLD_SECONDS": [0.2, 600]}})
        mesh.start("worker")
        for _ in range(2):
            worker = mesh.start("worker")
            serves_on(mesh, 2)
            worker.process.kill()
            serves_on(mesh, 1)
        epoch = mesh.group().epoch
        for _ in range(2):
            worker = mesh.start("worker")
            mesh.diagnosis("degraded", "It grows back in 5")
            worker.process.kill()
            mesh.diagnosis("degraded", "more rank(s) have joined")
        assert (mesh.group().epoch, mesh.group().state) == (epoch, "serving")


def test_a_worker_that_fails_the_checks_costs_no_pause(tied_model, tmp_path):
    with Mesh() as mesh:
        start(mesh, tmp_path, tied_model, "-tp=2")
        workers = [mesh.start("worker") for _ in range(2)]
        serves_on(mesh, 2)
        workers[1].process.kill()
        serves_on(mesh, 1)
        epoch = mesh.group().epoch
        mesh.start("worker", env=WITH_TOKEN | {"TORCH_GLOO_LAZY_INIT": "1"})
        mesh.diagnosis("version-skew", "TORCH_GLOO_LAZY_INIT")
        assert (mesh.group().epoch, mesh.group().state) == (epoch, "serving")
        mesh.start("worker")
        serves_on(mesh, 2)


def test_a_device_on_which_ranks_keep_failing_is_left_out_under_serve(tied_model, tmp_path):
    sabotage = Sabotage(tmp_path, constants=HURRIED, delay=0.01)
    with serving(tied_model, "-tp=2", env=WITH_TOKEN | sabotage.env) as mesh:
        expected = mesh.client.generate("hi", greedy(5)).token_ids
        sabotage.order(load="crash")
        psutil.Process(mesh.group().ranks[1].pid).kill()
        assert "restart that worker" in mesh.diagnosis("degraded", "the disk is on fire").fix
        epoch = mesh.group().epoch
        time.sleep(1.5)  # it would have grown back by now, only to fail again
        assert mesh.client.generate("hi", greedy(5)).token_ids == expected
        assert mesh.group().epoch == epoch


def test_no_reshard_waits_and_too_little_memory_says_how_much(tied_model, tmp_path):
    with Mesh() as mesh:
        start(mesh, tmp_path, tied_model, "-tp=2", "--no-reshard")
        workers = [mesh.start("worker") for _ in range(2)]
        serves_on(mesh, 2)
        workers[1].process.kill()
        mesh.diagnosis("rank-missing", "1 of the 2")
        time.sleep(1.5)
        assert not mesh.status().groups

    with Mesh() as mesh:
        start(mesh, tmp_path, tied_model, "-tp=2", "--kv-cache-memory=1MiB")
        (folder := tmp_path / "gpus").mkdir()
        sabotage = Sabotage(folder, gpus=[gpu(name, free=GIB // 2) for name in "ab"])
        envs = (WITH_TOKEN | sabotage.env | {"CUDA_VISIBLE_DEVICES": n} for n in "01")
        workers = [mesh.start("worker", env=env) for env in envs]
        serves_on(mesh, 2)
        workers[1].process.kill()
        message = mesh.diagnosis("rank-missing", "cannot go on with the ranks").message
        assert re.search(r"needs 1.\d MiB, which is 1.\d MiB more than the 0 KiB", message)


def test_an_answer_goes_on_in_a_smaller_cache_until_it_is_full(untied_model, tmp_path):
    with Mesh() as mesh, ThreadPoolExecutor(1) as pool:
        start(mesh, tmp_path, untied_model, "-tp=2", "--kv-cache-memory=256KiB")
        (folder := tmp_path / "slow").mkdir()
        slow = Sabotage(folder, delay=0.1)
        workers = [mesh.start("worker"), mesh.start("worker", env=WITH_TOKEN | slow.env)]
        mesh.wait_until_ready()
        whole, ids = mesh.group().kv_blocks, []
        params = greedy(16 * whole - 10)

        def read():
            for chunk in mesh.client.stream([5], params):
                ids.extend(chunk.token_ids)

        reading = pool.submit(read)
        eventually(lambda: ids, "a token")
        workers[1].process.kill()
        serves_on(mesh, 1)
        smaller = mesh.group().kv_blocks
        assert smaller < whole
        eventually(lambda: len(ids) == 16 * smaller - 1, "the cache to fill")
        assert not reading.done()
        mesh.start("worker")
        reading.result()
        assert ids == mesh.client.generate([5], params).token_ids


def test_a_model_of_the_fallback_shrinks(tmp_path):
    with Mesh() as mesh:
        start(mesh, tmp_path, save_family(tmp_path / "model", "olmo"), "-tp=2")
        workers = [mesh.start("worker") for _ in range(2)]
        mesh.wait_until_ready()
        expected = mesh.client.generate("hi", greedy(5)).token_ids
        workers[1].process.kill()
        mesh.diagnosis("degraded")
        assert mesh.client.generate("hi", greedy(5)).token_ids == expected


def test_a_request_waits_for_as_long_as_a_load_advances_and_no_longer(tied_model, tmp_path):
    sabotage = Sabotage(tmp_path, deadline=4)
    with Mesh() as mesh:
        mesh.start("scheduler", tied_model, "-tp=2")
        mesh.start("router", "--recovery-timeout=5")
        mesh.start("worker", "--ranks=2", env=WITH_TOKEN | sabotage.env)
        mesh.wait_until_ready()
        next(chunks := mesh.client.stream("hi", ENDLESS))
        sabotage.order(load="slow")  # for 8 s
        psutil.Process(mesh.group().ranks[0].pid).kill()
        eventually(lambda: mesh.group().phase == "loading", "the load")
        assert len(mesh.client.generate("new", greedy(3)).token_ids) == 3
        assert mesh.group().epoch == 2
        sabotage.order(load="stall", deadline=600)
        for rank in mesh.group().ranks:
            psutil.Process(rank.pid).kill()
        with pytest.raises(UnavailableError, match=r"rank-crashed|phase-stalled"):
            list(chunks)


def test_auto_takes_in_later_workers_and_goes_on_without_a_lost_one(tied_model, tmp_path):
    with Mesh() as mesh:
        scheduler, _ = start(mesh, tmp_path, tied_model, "--layout=auto")
        mesh.diagnosis("rank-missing", "No worker has joined")
        first = mesh.start("worker")
        mesh.wait_until_ready()
        assert "The layout is -tp 1 -pp 1 -dp 1." in scheduler.log
        with Streams(mesh.client) as streams:
            streams.go_on()
            epoch = mesh.group().epoch
            mesh.start("worker", "--ranks=2")
            serves_on(mesh, 1, 1, 1)
            assert mesh.status().groups[0].epoch == epoch
            first.process.kill()
            serves_on(mesh, 1, 1)
            mesh.diagnosis("degraded", "of its earlier speed")
            streams.go_on()


def test_auto_waits_for_memory_that_another_process_holds(tied_model, tmp_path):
    with Mesh() as mesh:
        start(mesh, tmp_path, tied_model, "--layout=auto")
        (folder := tmp_path / "gpus").mkdir()
        sabotage = Sabotage(folder, gpus=[gpu("a", free=2**20)])
        mesh.start("worker", env=WITH_TOKEN | sabotage.env)
        mesh.diagnosis("rank-missing", "more than the 0 KiB")
        sabotage.order(gpus=[gpu("a")])
        serves_on(mesh, 1)


def test_serve_with_auto_splits_a_model_that_no_gpu_holds(tied_model, tmp_path):
    flags = "--layout=auto", "--max-model-len=100000", "--max-num-seqs=1"
    env = WITH_TOKEN | Sabotage(tmp_path, gpus=[gpu(n, free=GIB + 22 * 2**20) for n in "ab"]).env
    with serving(tied_model, *flags, env=env) as mesh:
        assert len(mesh.group().ranks) == 2
        assert len(mesh.client.generate("hi", greedy(3)).token_ids) == 3
    env = Sabotage(tmp_path, gpus=[gpu("a", free=GIB + 2**22)]).env
    with Mesh() as mesh:
        serve = mesh.start("serve", tied_model, *flags, env=env)
        assert serve.process.wait(100) == 1
        assert re.search(r"Error: out-of-memory: .* MiB more than", serve.log)


def test_plan_shows_the_choice_and_flags_that_clash_are_refused(tied_model):
    arguments = "plan", tied_model, "--layout=auto", "--host-devices=2x24GB,24GB", "--network=1Gbit"
    report = json.loads(run(*arguments, "--json").stdout)
    assert (report["layout"], report["replicas"]) == ("-tp 1 -pp 1 -dp 3", 3)
    assert f"The layout is {report['layout']}." in run(*arguments).stdout
    result = run("plan", tied_model, "--layout=auto", "--host-devices=1GB", "--json")
    assert (result.returncode, json.loads(result.stdout)["fits"]) == (1, False)
    assert "Leave out either" in refusal(*arguments, "-tp=2")
    assert "2 positive" in refusal("plan", tied_model, "-tp=2", "--tensor-shares=1,0")
