"""Hosts on one machine: network namespaces with their own hostnames."""

import contextlib
import os
import shutil
import subprocess
from typing import NamedTuple

import pytest


class Host(NamedTuple):
    name: str
    ip: str

    def command(self, *program):
        named = ["sh", "-c", 'hostname "$0" && exec "$@"', self.name]
        return ["ip", "netns", "exec", self.name, "unshare", "--uts", *named, *program]


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, timeout=30)


@contextlib.contextmanager
def two_hosts():
    """Joined by a cable whose ends have different names. Neither host's name resolves."""
    first, second = (Host(f"host-{n}-{os.getpid()}", f"10.77.0.{n}") for n in (1, 2))
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2")
    with contextlib.ExitStack() as cleanup:
        for host in (first, second):
            try:
                _ip(f"netns add {host.name}")
            except subprocess.CalledProcessError:
                pytest.skip("network namespaces need root")
            cleanup.callback(_ip, f"netns delete {host.name}")
        _ip(f"-n {first.name} link add east type veth peer name west netns {second.name}")
        for host, link in ((first, "east"), (second, "west")):
            _ip(f"-n {host.name} address add {host.ip}/24 dev {link}")
            _ip(f"-n {host.name} link set {link} up")
            _ip(f"-n {host.name} link set lo up")
        yield first, second
