"""The Dockerfile, and the Compose file's own services with a host for each container."""

import contextlib
import json
import re
from pathlib import Path

import yaml

from tests.deploy import dockerfile
from tests.deploy.containers import Container, prometheus, tool
from tests.deploy.dockerfile import DEPLOY
from tests.support.certificates import make_certificate
from tests.support.hosts import bridge, hosts
from tests.support.hub import NAME, hub_with
from tests.support.mesh import Mesh
from tests.support.processes import eventually, run


def resolved(*files):
    command = [tool("docker-compose"), *(f"--file={DEPLOY / file}" for file in files)]
    found = run("config", "--format=json", command=command, env={"MODEL": NAME, "HF_TOKEN": ""})
    assert (found.returncode, found.stderr) == (0, "")
    return json.loads(found.stdout.replace("$$", "$"))["services"]


def mounts(service):
    return {one["target"]: one["source"] for one in service.get("volumes", [])}


def test_the_dockerfile_passes_hadolint_and_pins_what_the_tests_ran_on():
    linted = run(DEPLOY / "Dockerfile", command=[tool("hadolint")])
    assert (linted.returncode, linted.stdout) == (0, "")
    pins = set(re.findall(r"\b\w+==\S+", dockerfile.TEXT))
    assert pins and pins <= set((DEPLOY.parent / "constraints.txt").read_text().split())
    assert {dockerfile.last(image, "USER") for image in ("slim", "cpu", "cuda")} == {"1000"}
    assert list(dockerfile.STAGES)[-1] == "cpu"  # what a build without --target gives


def test_the_health_check_follows_the_containers_own_flags(tmp_path):
    tls = make_certificate(tmp_path / "tls")
    (tls / "flags.yaml").write_text(f"port: 8443\nssl-keyfile: {tls / 'tls.key'}")
    flags = ["router", "--config", "/tls/flags.yaml", "--ssl-certfile", "/tls/tls.crt"]
    volumes = {"/tls": tls, "/tmp": tmp_path / "tmp"}
    with hosts("alone") as (host,), Container.of_image("slim", host, flags, {}, volumes) as router:
        router.wait_for_log("Listening on https")
        check = dockerfile.command("slim", "HEALTHCHECK")
        eventually(lambda: "No scheduler answers" in router.execute(check).stderr, "its diagnosis")
        assert router.execute(check).returncode == 1


def test_the_gpu_override_has_a_gpu_for_each_rank():
    services = resolved("compose.yaml", "compose.gpu.yaml")
    worker = services["worker-1"]
    (gpus,) = worker["deploy"]["resources"]["reservations"]["devices"]
    assert f"--tensor-parallel-size={gpus['count']}" in services["scheduler"]["command"]
    assert (worker["build"]["target"], worker["build"]["context"]) == ("cuda", str(DEPLOY.parent))
    assert "worker-2" not in services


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


def test_the_services_form_one_group_answer_and_are_scraped(tied_model, tmp_path):
    services = resolved("compose.yaml")
    ours = {name: service for name, service in services.items() if "build" in service}
    assert services.keys() - ours.keys() == {"grafana", "jaeger", "prometheus"}
    assert all(service["hostname"] == name for name, service in services.items())

    with contextlib.ExitStack() as stack:
        switch, *members = stack.enter_context(hosts("switch", *services))
        bridge(switch, members)
        on = {host.name: host for host in members}
        _, downloads = stack.enter_context(hub_with(tied_model, switch.listener(80)))
        running = {}
        for name, service in ours.items():
            cache = tmp_path / mounts(service).get("/cache", f"{name}-cache")
            env = service["environment"] | {"HF_ENDPOINT": "http://172.18.0.1"}
            container = Container.of_image(
                *(service["build"]["target"], on[name], service["command"], env),
                {"/cache": cache, "/tmp": tmp_path / name},
            )
            running[name] = stack.enter_context(container)
        config = mounts(services["prometheus"])["/etc/prometheus/prometheus.yml"]
        query = stack.enter_context(prometheus(on["prometheus"], config, tmp_path))

        def is_healthy(name):
            check = dockerfile.command(ours[name]["build"]["target"], "HEALTHCHECK")
            result = running[name].execute(check)
            assert "Traceback" not in result.stderr
            return result.returncode == 0

        mesh = stack.enter_context(Mesh())
        for port, as_port in zip(ours["router"]["ports"], mesh.ports, strict=False):
            stack.enter_context(on["router"].published(port["target"], as_port))
        mesh.wait_until_ready()
        assert all(map(is_healthy, ours))
        messages = [{"role": "user", "content": "hi"}]
        reply = mesh.openai().chat.completions.create(model=NAME, messages=messages, max_tokens=5)
        assert reply.usage.completion_tokens > 0
        assert "Forming g0 from 2 rank(s) on worker-1 and worker-2" in running["scheduler"].log
        assert downloads.count("model.safetensors") == 1
        assert "is ready" in running["scheduler"].execute(["shardmesh", "status"]).stdout
        eventually(lambda: len(query("up == 1")) == len(ours), "Prometheus to scrape them all")

        assert running["worker-2"].stop() == 0
        running["scheduler"].wait_for_log("The worker on worker-2 left")
        assert not is_healthy("router")
        assert running["scheduler"].stop() == 0
        assert not is_healthy("worker-1")
