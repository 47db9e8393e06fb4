"""The unit, checked by systemd's own tools. Its command and sample settings run on test hosts."""

import contextlib
import re
import shutil

from shardmesh import Client
from tests.deploy.containers import Container, tool
from tests.deploy.dockerfile import DEPLOY
from tests.support.hosts import bridge, hosts
from tests.support.hub import NAME, hub_with
from tests.support.mesh import greedy
from tests.support.processes import PATIENCE, SHARDMESH, free_ports, run

UNIT = (DEPLOY / "systemd/shardmesh@.service").read_text()
PROGRAM = "/opt/shardmesh/bin/shardmesh"


def setting(name):
    return re.search(rf"^{name}=(.*)", UNIT, re.MULTILINE)[1]


def test_systemd_accepts_the_unit(tmp_path):
    (tmp_path / "shardmesh@.service").write_text(UNIT.replace(PROGRAM, SHARDMESH))
    result = run("verify", tmp_path / "shardmesh@worker.service", command=[tool("systemd-analyze")])
    assert result.returncode == 0 and "shardmesh" not in result.stderr, result.stderr


def test_the_sample_settings_serve_from_two_hosts(tied_model, tmp_path):
    settings = shutil.copytree(DEPLOY / "systemd", tmp_path / "etc")
    file = settings / "scheduler.yaml"
    file.write_text(re.sub("model: .*", f"model: {NAME}", file.read_text()))
    env = dict(pair.split("=") for pair in setting("Environment").split())
    env |= {"SHARDMESH_MESH_TOKEN": "secret", "HF_ENDPOINT": "http://172.18.0.1"}

    with contextlib.ExitStack() as stack:
        switch, a, b = stack.enter_context(hosts("switch", "node-a", "node-b"))
        bridge(switch, [a, b])
        stack.enter_context(hub_with(tied_model, switch.listener(80)))
        for host, name in [(a, "scheduler"), (a, "worker"), (b, "worker"), (b, "router")]:
            volumes = {
                f"/var/cache/{setting('CacheDirectory')}": tmp_path / host.name,
                "/etc/shardmesh": settings,
                "/tmp": tmp_path / f"{host.name}-{name}",
            }
            start = setting("ExecStart").replace(PROGRAM, "shardmesh").replace("%i", name)
            command = ["env", "--unset=HF_HOME", *start.split()]
            stack.enter_context(Container(host, command, env, volumes))
        (port,) = free_ports(1)
        stack.enter_context(b.published(50051, port))
        with Client(f"127.0.0.1:{port}") as client:
            client.wait_until_ready(timeout=PATIENCE)
            assert len(client.generate("hi", greedy(4)).token_ids) == 4
