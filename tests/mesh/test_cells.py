"""A router before several cells, and what it does when it has too much."""

import contextlib
import http.client
import itertools
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from shardmesh import Client, InvalidRequestError, OverloadedError, UnavailableError
from shardmesh_common.network.channels import CHANNEL_OPTIONS
from shardmesh_common.network.credentials import token_metadata
from shardmesh_protos.v1.dispatch_pb2_grpc import DispatchStub
from shardmesh_protos.v1.membership_pb2_grpc import MembershipStub
from tests.support.certificates import make_certificate
from tests.support.mesh import WITH_TOKEN, Mesh, greedy, serving
from tests.support.processes import PATIENCE, eventually, refusal, run
from tests.support.sabotage import Sabotage
from tests.support.streams import Streams


def test_restarting_every_worker_and_scheduler_in_turn_fails_no_request(tied_model, tmp_path):
    env = WITH_TOKEN | Sabotage(tmp_path, delay=0.02).env
    with Mesh() as one, Mesh() as other, ThreadPoolExecutor(1) as pool:
        commands = [
            (cell, *more)
            for cell in (one, other)
            for more in [["worker"], ["scheduler", tied_model, "--drain-timeout=200"]]
        ]
        services = [cell.start(*command, env=env) for cell, *command in commands]
        router = one.start("router", f"--scheduler={other.scheduler}")
        eventually(lambda: router.log.count("Connected") == 2, "both cells")
        eventually(lambda: one.status().ready and other.status().ready, "both groups")
        expected, done = one.client.generate("a", greedy(30)).text, threading.Event()

        def ask_over_and_over():  # over HTTP, where no client retries
            body = {"prompt": "a", "max_tokens": 30, "temperature": 0, "ignore_eos": True}
            while not done.wait(0.05):
                status, text = one.http("/v1/completions", body)
                assert (status, json.loads(text)["choices"][0]["text"]) == (200, expected)

        with contextlib.ExitStack() as cleanup, Streams(one.client) as streams:
            streams.go_on()
            assert one.group().running and other.group().running
            cleanup.callback(done.set)
            asking = pool.submit(ask_over_and_over)
            for service, (cell, *command) in zip(services, commands, strict=True):
                service.process.terminate()
                assert service.process.wait(30) == 0
                streams.go_on()
                cell.start(*command, env=env)
                eventually(lambda: cell.status().ready, "its cell")  # noqa: B023
        asking.result()
        assert "Traceback" not in router.log


def test_a_request_goes_to_the_cell_of_its_model(mesh, untied_model):
    with Mesh() as other:
        scheduler = other.start("scheduler", untied_model, "--served-model-name=other")
        other.start("router", f"--scheduler={mesh.scheduler}").wait_for_log("Listening")
        client = other.openai()
        eventually(lambda: other.http("/v1/models")[0] == 200, "a model")
        eventually(lambda: len(client.models.list().data) == 2, "both models")
        with pytest.raises(InvalidRequestError, match="Name one"):
            other.client.generate("a")
        with Client(other.grpc, model="org/tiny") as tiny:
            assert tiny.generate("a", greedy(9)).text == mesh.client.generate("a", greedy(9)).text
        with Client(other.grpc, model="other", max_retries=0) as idle:
            assert idle.tokenize("a") != mesh.client.tokenize("a")
            with pytest.raises(UnavailableError, match="rank-missing"):
                idle.generate("a")
        scheduler.process.terminate()
        eventually(lambda: len(client.models.list().data) == 1, "the retired model to go")
        assert other.client.generate("a", greedy(1)).model == "org/tiny"


def test_queued_requests_move_to_a_group_or_a_cell_that_comes_up_idle(tied_model, tmp_path):
    slow = WITH_TOKEN | Sabotage(tmp_path, pace=0.1).env
    with Mesh() as one, Mesh() as other:
        for cell in (one, other):
            cell.start("scheduler", tied_model, "--max-num-seqs=1")
        one.start("worker", env=slow)
        router = one.start("router", f"--scheduler={other.scheduler}")
        one.wait_until_ready()
        with contextlib.closing(one.client.stream("a", greedy(100_000, n=6))) as stream:
            next(stream)

            def loads(cell):
                return sorted(group.running + group.waiting for group in cell.status().groups)

            one.start("worker", env=slow)
            eventually(lambda: loads(one) == [3, 3], "the second group's share")
            other.start("worker", env=slow)
            eventually(lambda: other.status().ready and other.group().running, "the other cell")
            assert "interrupted" not in router.log


def test_a_key_that_floods_is_refused_while_another_is_served(tied_model):
    env = WITH_TOKEN | {"SHARDMESH_API_KEY": "flood, modest"}
    with (
        serving(tied_model, "--max-num-seqs=4", env=env) as mesh,
        Client(mesh.grpc, api_key="flood", max_retries=0) as flood,
        Client(mesh.grpc, api_key="modest") as modest,
        ThreadPoolExecutor(5) as pool,
    ):
        floods = [pool.submit(flood.generate, ["a"] * 8, greedy(300, n=128)) for _ in range(5)]
        refused = eventually(lambda: [one for one in floods if one.done()], "a refusal")[0]
        assert isinstance(refused.exception(), OverloadedError)
        assert refused.exception().retry_after == 1
        assert len(modest.generate("a", greedy(5, priority=9)).token_ids) == 5
        assert mesh.group().waiting > 3000

        body = json.dumps({"prompt": ["a"] * 8, "n": 128, "stream": True})
        with contextlib.ExitStack() as connections:
            for _ in range(2):
                connection = connections.enter_context(contextlib.closing(mesh.connect()))
                connection.request(
                    "POST", "/v1/completions", body, {"authorization": "Bearer flood"}
                )
            response = connection.getresponse()
        assert (response.status, response.getheader("Retry-After")) == (429, "1")
        flood.close()

        with grpc.insecure_channel(mesh.scheduler, CHANNEL_OPTIONS) as channel:
            membership, keys = MembershipStub(channel), (("authorization", "Bearer modest"),)
            for call, metadata in itertools.product(
                [DispatchStub(channel).Route, membership.JoinAgent, membership.JoinRank],
                [keys, token_metadata("modest")],
            ):
                assert (
                    call(iter(()), metadata=metadata, timeout=PATIENCE).code().name
                    == "UNAUTHENTICATED"
                )


def test_mutual_tls_on_every_hop(tied_model, tmp_path):
    ours, theirs = make_certificate(tmp_path / "ours"), make_certificate(tmp_path / "theirs")
    flags = [f"--mesh-tls={ours}", f"--ssl-client-ca={ours}/ca.crt"]
    flags += [f"--ssl-certfile={ours}/tls.crt", f"--ssl-keyfile={ours}/tls.key"]
    with serving(tied_model, *flags) as mesh:

        def ask(folder):
            identity = folder and (folder / "tls.crt", folder / "tls.key")
            with Client(
                mesh.grpc, tls=ours / "ca.crt", tls_identity=identity, max_retries=0
            ) as one:
                return one.generate("a", greedy(3)).token_ids

        def get_health(folder):
            context = ssl.create_default_context(cafile=ours / "ca.crt")
            context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
            connection = http.client.HTTPSConnection("127.0.0.1", mesh.http_port, context=context)
            with contextlib.closing(connection):
                connection.request("GET", "/health")
                return connection.getresponse().status

        assert (len(ask(ours)), get_health(ours)) == (3, 200)
        for stranger in (None, theirs):
            with pytest.raises(UnavailableError):
                ask(stranger)
        with pytest.raises(OSError):
            get_health(theirs)

        options = f"--ssl-ca-certs={ours}/ca.crt", "--max-tokens=2"
        options += f"--ssl-client-certfile={ours}/tls.crt", f"--ssl-client-keyfile={ours}/tls.key"
        batch = "batch", "/dev/stdin", f"-o{tmp_path}/out", f"--base-url=127.0.0.1:{mesh.http_port}"
        for command in (("chat", f"--router={mesh.grpc}"), batch):
            assert run(*command, *options, input="a").returncode == 0

        status = "status", f"--scheduler={mesh.scheduler}"
        assert "is ready" in run(*status, f"--mesh-tls={ours}").stdout
        assert "--mesh-tls differs" in refusal(*status)
        (theirs / "ca.crt").write_bytes((ours / "ca.crt").read_bytes())
        assert "--mesh-tls differs" in refusal(*status, f"--mesh-tls={theirs}")
        assert "must hold ca.crt" in refusal(*status, f"--mesh-tls={tmp_path}")
