"""Two hosts with a hop between them, and the faults that tests and benchmarks stage there.

Even when healthy it is unkind: on their own hosts, one name resolves to 127.0.1.1 and the other
not at all. DNS never answers, proxy variables lead nowhere, and interfaces have different names.
"""

import contextlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path

from tests.support.hosts import Cluster, Host, cable, hosts

A_IP, B_IP = "10.77.1.2", "10.77.2.2"
SCHEDULER = "node-a:50052"
PROXIES = dict.fromkeys(
    ["http_proxy", "https_proxy", "grpc_proxy"], "http://me:hunter2@127.0.0.1:9"
)


@dataclass
class Site:
    a: Host
    b: Host
    hop: Host

    def cluster(self, model, *flags, env=None):
        """All but the worker of node-b."""
        flags = flags or ("-tp", 2)
        cluster = Cluster(self.a, model, *flags, listen=SCHEDULER, env=PROXIES | (env or {}))
        cluster.worker_a = cluster.on(self.a, "worker", "--scheduler", SCHEDULER, env=PROXIES)
        return cluster

    def worker_b(self, env=None):
        return self.b.service("worker", "--scheduler", SCHEDULER, env=PROXIES | (env or {}))

    def other_source(self):
        """As in another commit, where the same calls stand at other line numbers."""
        file = _file_of("shardmesh_worker").with_name("distributed") / "collectives.py"
        return self.b.replacing(file, b"\n" + file.read_bytes())

    def other_torch(self):
        file = _file_of("torch").with_name("version.py")
        return self.b.replacing(file, file.read_bytes() + b"\n__version__ = '2.11.0+cpu'\n")

    def other_weights(self, model):
        content = bytearray((model / "model.safetensors").read_bytes())
        content[-1000] ^= 1
        return self.b.replacing(model / "model.safetensors", content)

    def firewall(self, host, verdict):
        """It admits the scheduler's port, as an operator's would."""
        admitted = ["iif lo", "ct state established,related", "tcp dport 50052"]
        return host.rules(
            "input", *(f"{rule} accept" for rule in admitted), f"meta l4proto tcp {verdict}"
        )

    def cut(self, what="host"):
        """The "host" node-b, the "link" between ranks, or only their open "connections"."""
        spared = [] if what == "host" else ["tcp dport 50052", "tcp sport 50052"]
        if what == "connections":
            spared += ["tcp flags & (syn | ack) == syn ct mark set 1", "ct mark 1"]
        return self.hop.rules("forward", *(f"{rule} accept" for rule in spared), "drop")

    @contextlib.contextmanager
    def narrow_hop(self, mtu):
        """Too large a packet is dropped, and the ICMP that would say so is too."""
        with self.hop.rules("output", "icmp type destination-unreachable drop"):
            self.hop.sh(
                f"ip route add {A_IP} dev to-a mtu {mtu}; ip route add {B_IP} dev to-b mtu {mtu}"
            )
            try:
                yield
            finally:
                self.hop.sh(f"ip route delete {A_IP}; ip route delete {B_IP}")
                self.a.sh("ip link set east mtu 1500")
                self.b.sh("ip link set west mtu 1500")

    @contextlib.contextmanager
    def translation(self):
        """node-b is like a container on a bridge of the hop."""
        with (
            self.hop.rules("postrouting", 'oifname "to-a" masquerade', kind="nat"),
            self.hop.rules("forward", 'iifname "to-a" ct state new drop'),
        ):
            yield


@contextlib.contextmanager
def site():
    with hosts("node-a", "node-b", "hop") as (a, b, hop):
        cable((a, "east", f"{A_IP}/24"), (hop, "to-a", "10.77.1.1/24"))
        cable((b, "west", f"{B_IP}/24"), (hop, "to-b", "10.77.2.1/24"))
        hop.sh("echo 1 > /proc/sys/net/ipv4/ip_forward")
        for host, gateway in ((a, "10.77.1.1"), (b, "10.77.2.1")):
            host.sh(f"ip route add default via {gateway}")
            host.use_name_server(gateway)
        b.sh("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6")
        b.resolve(f"{A_IP} node-a")
        with hop.rules("input", "th dport 53 counter drop"):
            yield Site(a, b, hop)


def _file_of(package):
    return Path(importlib.util.find_spec(package).origin)
