"""Real kills and freezes. Each stream must give what it would have given undisturbed."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shardmesh import InvalidRequestError, UnavailableError
from tests.support.mesh import ENDLESS, WITH_TOKEN, Mesh, greedy, serving
from tests.support.processes import PATIENCE, eventually, is_running, run
from tests.support.sabotage import Sabotage
from tests.support.streams import Streams


def test_streams_outlive_every_process_behind_the_router_of_serve(tied_model):
    with serving(tied_model, "-tp", 2) as mesh, Streams(mesh.client) as streams:
        for find, number, cause in [
            (lambda: mesh.group().ranks[1], signal.SIGKILL, "killed by SIGKILL"),
            (lambda: mesh.group().ranks[0], signal.SIGSTOP, "stopped answering"),
            (lambda: mesh.status().workers[0], signal.SIGKILL, "The worker was killed"),
            (lambda: mesh.status().scheduler, signal.SIGSTOP, "scheduler has been frozen"),
        ]:
            streams.go_on()
            victim = psutil.Process(find().pid)
            victim.send_signal(number)
            mesh.serve.wait_for_log(cause)
            eventually(lambda: not is_running(victim), "its end")  # noqa: B023
            assert len(mesh.client.generate("new", greedy(3)).token_ids) == 3
        streams.go_on()
        assert "Traceback" not in mesh.serve.log
        # Only the first start and the new worker have read the weights.
        assert len(re.findall(r"loaded \d+ MB", mesh.serve.log)) == 4
        assert mesh.serve.log.count("loaded the kept weights") >= 6


def test_replicas_share_by_prefix_and_load_and_take_over(tied_model):
    with serving(tied_model, "-dp", 2) as mesh:
        eventually(lambda: [g.state for g in mesh.status().groups] == ["serving"] * 2, "groups")

        def running_after(prompts):
            streams = []
            for prompt in prompts:
                streams.append(mesh.client.stream(prompt, ENDLESS))
                next(streams[-1])
            running = sorted(group.running for group in mesh.status().groups)
            for stream in streams:
                stream.close()
            eventually(lambda: not any(g.running for g in mesh.status().groups), "their end")
            return running

        assert running_after(["a", "b", "c", "d"]) == [2, 2]
        assert running_after([[7] * 200 + [own] for own in range(4)]) == [0, 4]
        assert running_after([[8] * 40 + [own] for own in range(5)]) == [2, 3]

        with Streams(mesh.client) as streams:
            streams.go_on()
            victim = psutil.Process(mesh.status().groups[0].ranks[0].pid)
            victim.kill()
            eventually(lambda: 3 in [g.running for g in mesh.status().groups], "the move")
            streams.go_on()


def test_only_the_request_that_crashes_ranks_fails_and_a_slow_rank_stays(tied_model, tmp_path):
    sabotage = Sabotage(tmp_path, poison=299, step_deadline=4)
    with serving(tied_model, env=WITH_TOKEN | sabotage.env) as mesh:
        sabotage.order(slow_steps=True)
        assert len(mesh.client.generate([5], greedy(1)).token_ids) == 1
        assert mesh.group().epoch == 1
        sabotage.order(slow_steps=False)

        with Streams(mesh.client) as streams:
            streams.go_on()
            with pytest.raises(InvalidRequestError, match=r"ran alone.*rank-crashed"):
                mesh.client.generate([299, 299, 299], greedy(5))
            mesh.wait_until_ready()
            streams.go_on()
        assert mesh.group().epoch == 5
        assert "times in a row" in mesh.serve.log


def test_kills_from_outside_during_one_prefill_are_not_held_against_it(tied_model, tmp_path):
    slow = WITH_TOKEN | Sabotage(tmp_path, pace=0.05).env
    with (
        serving(tied_model, "--max-num-batched-tokens=16", env=slow) as mesh,
        ThreadPoolExecutor(1) as pool,
    ):
        answer = pool.submit(mesh.client.generate, [5] * 800, greedy(1))
        for epoch in range(1, 5):
            eventually(lambda: (g := mesh.group()).epoch == epoch and g.running, "it")  # noqa: B023
            psutil.Process(mesh.group().ranks[0].pid).kill()
        assert len(answer.result().token_ids) == 1


def test_status_marks_a_spare_and_forgets_the_worker_that_it_replaces(tied_model):
    def ready_with(workers):
        status = mesh.status()  # once, since a worker can be lost between two
        return status.ready and len(status.workers) == workers and status

    with Mesh() as mesh:
        mesh.start("scheduler", tied_model, "-tp=2")
        pids = {mesh.start("worker").process.pid for _ in range(3)}
        before = eventually(lambda: ready_with(3), "the group")
        (spare,) = [worker.pid for worker in before.workers if worker.spare_ranks]
        command = "status", f"--scheduler={mesh.scheduler}", "--check"
        assert f"1 spare, pid {spare}" in run(*command).stdout
        psutil.Process(victim := min(pids - {spare})).kill()
        after = eventually(lambda: ready_with(2), "the spare")
        assert not after.diagnoses
        assert any(f"pid {victim}" in one.message for one in after.events if one.is_fault)

        result = run(*command, f"--scheduler={mesh.grpc}", "--json")
        first, second = map(json.loads, result.stdout.splitlines())
        assert (result.returncode, first["ready"], second["ready"]) == (1, True, False)
        assert "No scheduler answers" in second["error"]


def test_a_request_that_no_group_takes_in_time_ends_with_the_diagnosis(tied_model):
    with Mesh() as mesh:
        mesh.start("scheduler", tied_model)
        mesh.start("router", "--recovery-timeout=2")
        worker = mesh.start("worker")
        mesh.wait_until_ready()
        next(chunks := mesh.client.stream("hi", ENDLESS))
        worker.process.kill()
        with pytest.raises(UnavailableError, match=f"pid {worker.process.pid}") as failure:
            list(chunks)
        assert failure.value.diagnosis.code == "rank-missing"
        assert mesh.http("/v1/completions", {"prompt": "a"})[0] == 503


def test_a_router_drains_on_sigterm_and_stops_at_a_second_one(mesh):
    with Mesh() as second, ThreadPoolExecutor(1) as pool:
        second.scheduler = mesh.scheduler
        router = second.start("router", "--drain-timeout=200")
        second.wait_until_ready()
        next(endless := second.client.stream("hi", ENDLESS))
        short = second.client.stream("hi", greedy(1500))
        ids = list(next(short).token_ids)
        ending = pool.submit(list, endless)
        router.process.terminate()
        eventually(lambda: second.http("/health")[0] == 503, "it to say so")
        assert "shutting down" in second.http("/v1/completions", {"prompt": "a"})[1]
        ids += [token for chunk in short for token in chunk.token_ids]
        assert (len(ids), ending.done()) == (1500, False)
        router.process.terminate()
        assert "shutting down" in str(ending.exception(30))
        assert router.process.wait(30) == 0
        assert "Traceback" not in router.log


def test_a_reader_that_stops_is_paused_and_misses_no_token(mesh):
    body = {"prompt": "a", "max_tokens": 100_000, "temperature": 0, "ignore_eos": True}
    connection = mesh.connect()
    # Small segments keep the kernel's buffers small. Filling them is most of this test's work.
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1200)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    connection.sock.settimeout(PATIENCE)
    connection.sock.connect((connection.host, connection.port))
    connection.request(
        "POST", "/v1/completions", json.dumps(body | {"logprobs": 20, "n": 8, "stream": True})
    )
    response = connection.getresponse()
    eventually(lambda: mesh.group().running == 0, "its answers to be paused")

    values = []

    def read(tokens):
        goal = len(values) + tokens
        while len(values) < goal:
            choice = {"index": None}
            while choice["index"] != 0:
                if (line := response.readline()).startswith(b"data: {"):
                    (choice,) = json.loads(line[6:])["choices"]
            values.extend(choice["logprobs"]["token_logprobs"])

    while not mesh.group().running:
        read(50)
    read(len(values) + 300)  # well past what was on its way, which is at most as much again
    response.close()
    connection.close()
    expected = mesh.client.generate("a", greedy(len(values), logprobs=0)).logprobs
    assert values == [entry.logprob for entry in expected]
