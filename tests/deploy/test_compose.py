"""The Dockerfile and the Compose files, in what tests/containers cannot run."""

import json
import re
from pathlib import Path

import yaml

from tests.deploy import dockerfile
from tests.deploy.containers import tool
from tests.deploy.dockerfile import DEPLOY
from tests.support.processes import run


def resolved(*files, **env):
    command = [tool("docker-compose"), *(f"--file={DEPLOY / file}" for file in files)]
    found = run("config", "--format=json", command=command, env=env)
    assert (found.returncode, found.stderr) == (0, "")
    return json.loads(found.stdout.replace("$$", "$"))["services"]


def mounts(service):
    return {one["target"]: one["source"] for one in service.get("volumes", [])}


def test_the_dockerfile_passes_hadolint_and_pins_what_the_tests_ran_on():
    linted = run(DEPLOY / "Dockerfile", command=[tool("hadolint")])
    assert (linted.returncode, linted.stdout) == (0, "")
    pins = set(re.findall(r"\b\w+==\S+", dockerfile.TEXT))
    assert pins and pins <= set((DEPLOY.parent / "constraints.txt").read_text().split())
    assert dockerfile.last("cuda", "USER") == "1000"
    assert list(dockerfile.STAGES)[-1] == "cpu"  # what a build without --target gives


def test_compose_passes_on_each_build_argument_and_leaves_the_defaults_alone(monkeypatch):
    def arguments(**env):
        services = resolved("compose.yaml", "compose.gpu.yaml", **env).values()
        found = [one["build"].get("args", {}) for one in services if "build" in one]
        return [{name: value for name, value in own.items() if value is not None} for own in found]

    mirror = {name: name.lower() for name in re.findall(r"^ARG (\w+)", dockerfile.TEXT, re.M)}
    for name in mirror:
        monkeypatch.delenv(name, raising=False)
    assert mirror and arguments(**mirror) == [mirror] * 3
    assert arguments() == [{}] * 3


def test_the_gpu_override_has_a_gpu_for_each_rank():
    services = resolved("compose.yaml", "compose.gpu.yaml")
    worker = services["worker-1"]
    (gpus,) = worker["deploy"]["resources"]["reservations"]["devices"]
    assert f"--tensor-parallel-size={gpus['count']}" in services["scheduler"]["command"]
    assert (worker["build"]["target"], worker["build"]["context"]) == ("cuda", str(DEPLOY.parent))
    assert "worker-2" not in services


def test_the_retrieval_example_builds_the_same_images_and_shows_adapters_only_to_a_scheduler():
    usual, services = resolved("compose.yaml"), resolved("compose.retrieval.yaml")
    for service in services.values():
        twin = "worker-1" if service["command"][0] == "worker" else "router"
        assert service["build"] == usual[twin]["build"]
    assert [name for name, one in services.items() if "/adapters" in mounts(one)] == ["chat"]
    assert mounts(services["chat"])["/adapters"] == str(DEPLOY.parent / "build/adapters")


def test_grafana_is_given_the_dashboard_and_the_data_source_that_it_names():
    files = {
        path: Path(source) for path, source in mounts(resolved("compose.yaml")["grafana"]).items()
    }
    settings = {
        Path(path).parent.name: yaml.safe_load(file.read_text())
        for path, file in files.items()
        if "provisioning" in path
    }
    (source,), (provider,) = (
        settings["datasources"]["datasources"],
        settings["dashboards"]["providers"],
    )
    (dashboard,) = (
        file for path, file in files.items() if path.startswith(provider["options"]["path"])
    )
    panels = [panel for panel in json.loads(dashboard.read_text())["panels"] if "targets" in panel]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
