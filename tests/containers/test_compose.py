"""`docker-compose up` on the project's own file, with the real model behind a local hub."""

import contextlib
import json
import re
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from shardmesh import SamplingParams
from tests.containers.engine import IP
from tests.containers.project import SERVICES, WORKERS, Project, container
from tests.support.checkpoints import REAL_MODEL
from tests.support.downloads import downloaded
from tests.support.hub import hub_with
from tests.support.mesh import Mesh
from tests.support.processes import PATIENCE, eventually

pytestmark = pytest.mark.timeout(600, func_only=True)  # each step of the build has its own limit

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
LOCKED_DOWN = {
    "read_only": True,
    "tmpfs": ["/tmp"],
    "cap_drop": ["ALL"],
    "security_opt": ["no-new-privileges"],
}


@pytest.fixture(scope="module", params=["as it is", "read-only"])
def project(request, built, tmp_path_factory):
    """Up, from empty volumes. `mesh` leads to the ports that it publishes."""
    engine, overrides = built.engine, []
    if is_read_only := request.param == "read-only":
        overrides = [tmp_path_factory.mktemp("compose") / "read-only.yaml"]
        overrides[0].write_text(yaml.safe_dump({"services": dict.fromkeys(SERVICES, LOCKED_DOWN)}))
    env = built.env | {"HF_ENDPOINT": f"http://{IP}"}
    project = Project(engine, built.clone, env, *overrides)
    project.is_read_only = is_read_only
    with contextlib.ExitStack() as stack:
        hub = hub_with(downloaded(REAL_MODEL), engine.listener(80), name=REAL_MODEL, xet=True)
        _, project.downloads = stack.enter_context(hub)
        stack.callback(project.compose, "down", "--volumes")
        stack.callback(lambda: print(project.compose("logs")))  # pytest shows it beside a failure
        project.compose("up", "--detach")
        project.mesh = stack.enter_context(Mesh())
        stack.enter_context(engine.published(8000, project.mesh.http_port))
        stack.enter_context(engine.published(50051, project.mesh.grpc_port))
        project.mesh.client.wait_until_ready(timeout=3 * PATIENCE)  # with two downloads
        yield project


def test_two_workers_answer_on_the_compiled_kernels(project):
    assert [project.complaint(service) for service in SERVICES] == [None] * len(SERVICES)
    status = project.status()
    (group,) = status["groups"]
    assert (status["model"], status["diagnoses"]) == (REAL_MODEL, [])
    assert tuple(rank["host"] for rank in group["ranks"]) == WORKERS
    assert all(rank["backend"].startswith("cpu (") for rank in group["ranks"])

    chunks = list(project.mesh.client.stream(QUESTION, SamplingParams(temperature=0)))
    text = "".join(chunk.text for chunk in chunks)
    assert len(chunks) > 1 and "Paris" in text
    asked = {"model": REAL_MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 16}
    reply = project.mesh.openai().chat.completions.create(**asked)
    assert reply.choices[0].message.content == text


def test_each_worker_has_a_cache_of_its_own_in_the_default_layout(project):
    hub = "/cache/huggingface/hub"
    weights = f"{hub}/models--{REAL_MODEL.replace('/', '--')}/snapshots/*/model.safetensors"
    for worker in WORKERS:
        stored = project.execute(worker, "sh", "-c", f"realpath -e {weights}")
        assert re.fullmatch(rf"{hub}/blobs/(\w\w)/\1\w{{62}}\n", stored)
    assert project.downloads.count("model.safetensors") == len(WORKERS)
    assert not project.execute("scheduler", "find", "/cache", "-size", "+20M")


def test_the_services_run_as_the_images_user_without_this_machines_settings(project):
    for service in SERVICES:
        users = project.engine.call("podman", "top", container(service), "user").split()[1:]
        assert set(users) == {"shardmesh"}
        assert project.execute(service, "id", "-u") == "1000\n"
        variables = project.execute(service, "cat", "/proc/1/environ").split("\0")
        names = {variable.partition("=")[0] for variable in variables}
        ours = {name for name in names if name.startswith(("HF_", "PIP_"))}
        assert ours == {"HF_HOME", "HF_ENDPOINT", "HF_TOKEN"}
        touch = "podman", "exec", container(service), "touch", "/home/shardmesh/file"
        assert ("Read-only" in project.engine.attempt(*touch).stderr) == project.is_read_only


def test_prometheus_scrapes_every_service(project):
    def scraped():
        path = "/api/v1/query?" + urllib.parse.urlencode({"query": "up == 1"})
        status, text = project.engine.get("127.0.0.1", 9090, path)
        samples = json.loads(text)["data"]["result"] if status == 200 else []
        return {sample["metric"]["instance"].partition(":")[0] for sample in samples}

    eventually(lambda: scraped() == {*SERVICES}, "Prometheus to scrape them all")


def test_a_stream_outlives_a_killed_worker_with_the_same_text(project):
    client, tokens, pieces, enough = project.mesh.client, [], [], []

    def params(length):
        return SamplingParams(max_tokens=length, seed=7, ignore_eos=True)

    def read():
        for chunk in client.stream("Once upon a time", params(8000), timeout=4 * PATIENCE):
            tokens.extend(chunk.token_ids)
            pieces.append(chunk.text)
            if enough and len(tokens) >= enough[0]:
                return

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            eventually(lambda: len(tokens) > 8 or reader.done(), "the first tokens")
            project.compose("kill", "worker-2")
            enough.append(len(tokens) + 200)
            reader.result()  # on worker-1 alone
        finally:
            enough.append(0)
            project.compose("start", "worker-2")

    whole = client.generate("Once upon a time", params(len(tokens)), timeout=PATIENCE)
    assert len(tokens) >= enough[0]
    assert (whole.token_ids, whole.text.rstrip("\ufffd")) == (tokens, "".join(pieces))
    assert project.downloads.count("model.safetensors") == len(WORKERS)  # its volume kept them
    project.wait_until_healthy()


def test_the_services_end_cleanly_and_a_worker_without_a_scheduler_is_unhealthy(project):
    """The last, since it leaves them stopped."""
    project.compose("stop", "scheduler")
    assert "scheduler:50052: that name does not resolve" in project.complaint("worker-1")
    project.compose("stop")
    assert {project.inspect(service)["State"]["ExitCode"] for service in SERVICES} == {0}
