"""How a rank is replaced: from the standby process, in its own process, or from nothing."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.mesh import WITH_TOKEN, Mesh, greedy, serving
from tests.support.processes import eventually, is_running
from tests.support.sabotage import Sabotage, gpu
from tests.support.streams import Streams
from tests.support.warm_start import COLD


def pids_after(mesh, epoch):
    def found():
        groups = mesh.status().groups
        return [one for one in groups if one.epoch > epoch and one.state == "serving"]

    return [rank.pid for rank in eventually(found, "the next epoch")[0].ranks]


def test_ranks_are_forked_and_a_standby_that_fails_is_done_without(model_copy):
    with Mesh() as mesh:
        mesh.start("scheduler", model_copy)
        mesh.start("router")
        worker = mesh.start("worker", env=WITH_TOKEN | COLD)
        mesh.wait_until_ready()
        expected = mesh.client.generate("hi", greedy(5)).token_ids

        def standby():
            """Once it waits for its agent. A rank that it has forked has the same command line."""
            rank = mesh.group().ranks[0].pid
            found = [p for p in worker.family() if "--standby" in p.cmdline() and p.pid != rank]
            with_torch = [p for p in found if any("libtorch" in m.path for m in p.memory_maps())]
            return next(
                (p for p in with_torch if p.cpu_percent(0.5) == 0 and p.status() == "sleeping"),
                None,
            )

        def is_forked_after_a_kill():
            group = mesh.group()
            psutil.Process(group.ranks[0].pid).kill()
            rank = psutil.Process(*pids_after(mesh, group.epoch))
            assert mesh.client.generate("hi", greedy(5)).token_ids == expected
            assert rank.ppid() == worker.process.pid
            return "--standby" in rank.cmdline()

        first = eventually(standby, "the standby")
        assert is_forked_after_a_kill()
        first.suspend()
        (model_copy / "model.safetensors").touch()  # so what was kept may be stale
        assert not is_forked_after_a_kill()
        assert not is_running(first)
        assert worker.log.count("was killed by SIGKILL") >= 2
        assert re.findall(r"loaded (the kept|\d+ MB)", worker.log) == ["0 MB", "the kept", "0 MB"]
        eventually(standby, "the next standby")


def test_a_gpu_rank_that_survives_keeps_its_process_unless_that_is_stuck(tied_model, tmp_path):
    stuck = {"shardmesh_worker.agent.rank_process": {"_STOPPED_SECONDS": 600}}
    env = WITH_TOKEN | Sabotage(tmp_path, gpus=[gpu("a"), gpu("b")], constants=stuck).env
    with serving(tied_model, "-tp=2", env=env) as mesh:
        expected = mesh.client.generate("hi", greedy(5)).token_ids
        first = pids_after(mesh, 0)
        psutil.Process(first[1]).kill()
        second = pids_after(mesh, 1)
        assert (second[0] == first[0], second[1] == first[1]) == (True, False)
        assert re.findall(r"Rank (\d) of g0 loaded the kept", mesh.serve.log) == ["0"]
        assert mesh.client.generate("hi", greedy(5)).token_ids == expected

        psutil.Process(mesh.status().scheduler.pid).kill()
        eventually(lambda: mesh.serve.log.count("loaded the kept") == 3, "both to rejoin")
        assert pids_after(mesh, 0) == second
        assert mesh.client.generate("hi", greedy(5)).token_ids == expected

        psutil.Process(second[0]).send_signal(signal.SIGSTOP)
        psutil.Process(second[1]).kill()
        assert not {*pids_after(mesh, 1)} & {*second}
        assert mesh.client.generate("hi", greedy(5)).token_ids == expected
        assert "Traceback" not in mesh.serve.log


def test_a_rank_that_sleeps_in_a_step_is_replaced_and_a_brief_stop_is_not(tied_model, tmp_path):
    sabotage = Sabotage(tmp_path, asleep=299, step_deadline=600)
    with (
        serving(tied_model, "-tp=2", env=WITH_TOKEN | sabotage.env) as mesh,
        Streams(mesh.client) as streams,
        ThreadPoolExecutor(1) as pool,
    ):
        streams.go_on()
        (rank := psutil.Process(mesh.group().ranks[1].pid)).suspend()
        rank.cpu_percent(0.7)
        rank.resume()
        streams.go_on()
        assert mesh.group().epoch == 1

        answer = pool.submit(mesh.client.generate, [299], greedy(3))
        mesh.serve.wait_for_log("and all its threads slept")
        sabotage.order(asleep=-1)
        assert len(answer.result().token_ids) == 3
        assert re.search(r"phase-stalled: .* Its stack: stand_still", mesh.serve.log)
        streams.go_on()
