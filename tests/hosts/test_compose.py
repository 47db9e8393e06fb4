"""The Compose file's own commands, variables and health checks, with a host for each container."""

import contextlib
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.hosts import bridge, hosts
from tests.support.hub import NAME, hub_with
from tests.support.mesh import Mesh
from tests.support.processes import Service, environment, eventually, run

DEPLOY = Path(__file__).parents[2] / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def tool(name):
    beside_python = Path(sys.executable).with_name(name)
    return shutil.which(name) or shutil.which(beside_python) or pytest.skip(f"needs {name}")


def test_the_dockerfile_passes_hadolint_and_pins_what_the_tests_ran_on():
    linted = run(DEPLOY / "Dockerfile", command=[tool("hadolint")])
    assert (linted.returncode, linted.stdout) == (0, "")
    pins = set(re.findall(r"\b\w+==\S+", DOCKERFILE))
    assert pins and pins <= set((DEPLOY.parent / "constraints.txt").read_text().split())


def test_the_services_form_one_group_and_answer(tied_model, tmp_path):
    command = [tool("docker-compose"), "--file", DEPLOY / "compose.yaml"]
    resolved = run("config", "--format=json", command=command, env={"MODEL": NAME, "HF_TOKEN": ""})
    assert (resolved.returncode, resolved.stderr) == (0, "")
    services = json.loads(resolved.stdout.replace("$$", "$"))["services"]
    ours = {name: service for name, service in services.items() if "build" in service}
    assert services.keys() - ours.keys() == {"jaeger"}
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
    image = dict(re.findall(r"(\w+)=(/cache\S*)", DOCKERFILE))

    with contextlib.ExitStack() as stack:
        assert all(service["hostname"] == name for name, service in services.items())
        switch, *containers = stack.enter_context(hosts("switch", *services))
        bridge(switch, containers)
        _, downloads = stack.enter_context(hub_with(tied_model, switch.listener(80)))
        commands, logs = {}, {}
        for name, host in zip(services, containers, strict=True):
            if service := ours.get(name):
                volumes = {one["target"]: one["source"] for one in service.get("volumes", [])}
                cache = str(tmp_path / volumes.get("/cache", name))
                env = {variable: path.replace("/cache", cache) for variable, path in image.items()}
                env |= service["environment"] | {"HF_ENDPOINT": "http://172.18.0.1"}
                env["PATH"] = f"{Path(sys.executable).parent}:{environment()['PATH']}"
                started = Service(*service["command"], env=env, command=host.command(*entrypoint))
                logs[name] = stack.enter_context(started)
                kind, *check = service["healthcheck"]["test"]
                commands[name] = host.command(*(["sh", "-c"] * (kind == "CMD-SHELL")), *check), env

        def is_healthy(name):
            command, env = commands[name]
            return run(command=command, env=env).returncode == 0

        mesh = stack.enter_context(Mesh())
        router = containers[list(services).index("router")]
        for port, as_port in zip(ours["router"]["ports"], mesh.ports, strict=False):
            stack.enter_context(router.published(port["target"], as_port))
        mesh.wait_until_ready()
        for name in ours:
            eventually(lambda name=name: is_healthy(name), f"{name} to be healthy")
        messages = [{"role": "user", "content": "hi"}]
        reply = mesh.openai().chat.completions.create(model=NAME, messages=messages, max_tokens=5)
        assert reply.usage.completion_tokens > 0
        assert "Forming g0 from 2 rank(s) on worker-1 and worker-2" in logs["scheduler"].log
        assert downloads.count("model.safetensors") == 1

        logs["worker-2"].process.terminate()
        logs["scheduler"].wait_for_log("The worker on worker-2 left")
        assert not is_healthy("worker-2")
        assert not is_healthy("router")
