"""A real Ray cluster, on test hosts with no route out: Ray tries to reach outside addresses."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.hosts import bridge, hosts
from tests.support.processes import PATIENCE, Service, run

ADDRESS = "172.18.0.2:6379"
_RAY = Path(sys.executable).with_name("ray")
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "a-secret-of-the-test-cluster",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    # A lost node is noticed in seconds.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}


class RayCluster:
    def __init__(self, members, exits, env):
        self.hosts = {host.name: host for host in members}
        self.head = members[0]
        self.env = _SETTINGS | {"RAY_ADDRESS": ADDRESS}
        self._exits, self._node_env = exits, env
        # A short path, since Ray keeps sockets under it.
        self._folder = exits.enter_context(tempfile.TemporaryDirectory(prefix="ray"))

    def start_node(self, name, *, cpus, gpus=0):
        host, number = self.hosts[name], list(self.hosts).index(name)
        head = ["--head", "--include-dashboard=false", f"--temp-dir={self._folder}"]
        node = Service(
            *("start", "--block", "--disable-usage-stats", f"--object-store-memory={80 * 2**20}"),
            *(f"--node-ip-address=172.18.0.{2 + number}", f"--plasma-directory={self._folder}"),
            *("--node-manager-port=6380", "--object-manager-port=6381"),
            *(f"--num-cpus={cpus}", f"--num-gpus={gpus}"),
            *(head if host is self.head else [f"--address={ADDRESS}"]),
            env=_SETTINGS | self._node_env | {"PYTHONUNBUFFERED": "1"},
            command=host.command(_RAY),
        )
        self._exits.enter_context(node)
        self._exits.callback(switch_off, node)  # Ray takes half a minute to stop in order
        node.wait_for_log("Ray runtime started")
        return node

    def python(self, *arguments):
        """The output of a driver that must succeed. It may start several meshes in turn."""
        command = self.head.command(sys.executable)
        result = run(*arguments, env=self.env, command=command, timeout=2 * PATIENCE)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def placement_groups(self):
        """The bundles of each that holds resources or waits for them."""
        script = (
            "import json, ray; ray.init(); print(json.dumps([list(group['bundles'].values()) "
            "for group in ray.util.placement_group_table().values() "
            "if group['state'] != 'REMOVED']))"
        )
        return json.loads(self.python("-c", script).splitlines()[-1])


def switch_off(node):
    for process in node.family() if node.process.poll() is None else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    node.process.wait(30)


@contextlib.contextmanager
def ray_cluster(*names, env):
    with hosts("switch", *names) as (switch, *members), contextlib.ExitStack() as exits:
        bridge(switch, members)
        yield RayCluster(members, exits, env)
