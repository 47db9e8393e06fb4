"""Starting in any order, failing with a cause, and stopping without a trace."""

import contextlib
import os
import signal
import socket
import threading
from pathlib import Path

import grpc
import psutil
import pytest

from shardmesh import UnavailableError
from shardmesh_common.network.channels import CHANNEL_OPTIONS
from shardmesh_protos.v1.dispatch_pb2_grpc import DispatchStub
from tests.support.mesh import ENDLESS, Mesh, serving
from tests.support.processes import SHARDMESH, eventually, is_running
from tests.support.streams import Streams
from tests.support.warm_start import COLD


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=repr)
def test_stopping_serve_in_the_middle_of_a_stream_leaves_nothing(tied_model, tmp_path, number):
    # Either gentle signal stops the services in the same way, so one cold start is enough.
    env = {"TMPDIR": str(tmp_path)} | (COLD if number == signal.SIGTERM else {})
    with serving(tied_model, "-tp", 2, "--drain-timeout=1", env=env) as mesh:
        chunks = mesh.client.stream("hi", ENDLESS)
        next(chunks)
        family = eventually(lambda: len(now := mesh.serve.family()) == 7 and now, "the standby")
        mapped = {region.path for process in family for region in process.memory_maps()}
        os.killpg(mesh.serve.process.pid, number)  # as a terminal sends Ctrl-C

        with pytest.raises(UnavailableError):
            list(chunks)
        assert mesh.serve.process.wait(30) == (-number if number == signal.SIGKILL else 0)
        eventually(lambda: not any(map(is_running, family)), "all processes to end", seconds=15)
        for port in mesh.ports:
            socket.create_server(("127.0.0.1", port)).close()
        assert not [p for p in mapped if p.startswith("/dev/shm") and Path(p).exists()]
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]
        assert "Traceback" not in mesh.serve.log


def test_killing_serve_while_it_starts_leaves_nothing(tied_model):
    with Mesh() as mesh:
        serve = mesh.start("serve", tied_model, "-tp", 2, env=COLD)  # so that ranks still import
        family = eventually(lambda: len(now := serve.family()) == 6 and now, "the ranks")
        serve.process.kill()
        eventually(lambda: not any(map(is_running, family)), "all processes to end", seconds=15)


def test_a_scheduler_stops_quietly_with_streams_open(tied_model):
    with Mesh() as mesh, grpc.insecure_channel(mesh.scheduler, CHANNEL_OPTIONS) as channel:
        for _ in range(5):  # the order in which its handlers end differs from time to time
            scheduler = mesh.start("scheduler", tied_model, env=COLD)
            route, silence = DispatchStub(channel).Route, threading.Event()
            streams = [route(iter(silence.wait, True), wait_for_ready=True) for _ in range(20)]
            for stream in streams:
                next(stream)
            scheduler.process.terminate()
            assert scheduler.process.wait(30) == 0
            silence.set()
            assert "Traceback" not in scheduler.log


def test_services_start_in_any_order_and_the_scheduler_may_restart(tied_model):
    with Mesh() as mesh:
        mesh.start("worker")
        mesh.start("router").wait_for_log("Listening")
        eventually(lambda: "No scheduler answers" in mesh.http("/health")[1], "the reason")
        assert mesh.http("/health")[0] == 503

        scheduler = mesh.start("scheduler", tied_model, "-tp", 2)
        eventually(lambda: "1 of the 2 ranks" in mesh.http("/health")[1], "the diagnosis")
        with pytest.raises(UnavailableError, match=f"worker --scheduler {mesh.scheduler}"):
            mesh.client.generate("hi")
        assert [diagnosis.code for diagnosis in mesh.status().diagnoses] == ["rank-missing"]

        mesh.start("worker")
        mesh.wait_until_ready()
        with Streams(mesh.client) as streams:
            streams.go_on()
            scheduler.process.kill()
            eventually(lambda: "No scheduler answers" in mesh.http("/health")[1], "the reason")
            mesh.start("scheduler", tied_model, "-tp", 2)
            mesh.wait_until_ready()
            streams.go_on()


def test_serve_ends_when_a_service_keeps_dying(tied_model):
    with serving(tied_model) as mesh:
        worker = psutil.Process(mesh.status().workers[0].pid)
        others = set(mesh.serve.process.children()) - {worker}

        def kill_the_worker():
            for child in set(mesh.serve.process.children()) - others:
                with contextlib.suppress(psutil.Error):
                    child.kill()
            return mesh.serve.process.poll() is not None

        family = mesh.serve.family()
        eventually(kill_the_worker, "serve to give up")
        assert (mesh.serve.process.returncode, "restarts in" in mesh.serve.log) == (1, True)
        eventually(lambda: not any(map(is_running, family)), "all processes to end", seconds=15)


def test_only_ranks_load_torch_and_only_loopback_is_listened_on(mesh):
    family = mesh.serve.family()
    with_torch = {p.pid for p in family if any("libtorch" in m.path for m in p.memory_maps())}
    standby = {process.pid for process in family if "--standby" in process.cmdline()}
    assert with_torch - standby == {rank.pid for rank in mesh.group().ranks}
    hosts = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


def test_threads_follow_the_affinity_mask(tied_model):
    one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    with Mesh() as mesh:
        mesh.start("scheduler", tied_model)
        mesh.start("worker", command=[*one_cpu, SHARDMESH])
        eventually(lambda: mesh.status().ready, "the group")
        assert mesh.group().ranks[0].threads == 1
