"""Streams across a network that is cut, and a name that stands for several cells."""

import re

from tests.support.hosts import Cluster, hosts
from tests.support.processes import eventually
from tests.support.site import site
from tests.support.streams import Streams


def test_streams_outlive_a_cut_between_ranks_and_a_cut_to_the_scheduler(tied_model):
    with site() as place, place.cluster(tied_model) as cluster, place.worker_b():
        cluster.wait_until_ready()
        with Streams(cluster.client) as streams:
            for code, spared in [
                ("peer-unreachable", ["tcp dport 50052", "tcp sport 50052"]),
                ("rank-missing", []),
            ]:
                streams.go_on()
                with place.hop.rules("forward", *(f"{rule} accept" for rule in spared), "drop"):
                    assert "node-b" in cluster.diagnosis(code).hosts
                cluster.wait_until_ready()
            streams.go_on()


def test_a_router_follows_a_name_to_each_of_its_addresses(tied_model):
    with hosts("node-a") as (host,):
        host.resolve("127.0.0.2 cells")
        with Cluster(host, tied_model, routed_to="cells:50053") as cluster:
            for ip, name in (("127.0.0.2", "first"), ("127.0.0.3", "second")):
                flags = f"--listen={ip}:50053", f"--served-model-name={name}"
                cluster.on(host, "scheduler", tied_model, *flags)
            eventually(lambda: "Connected" in cluster.routing.log, "the first cell")
            assert "second" not in cluster.http("/v1/models")[1]
            host.resolve("127.0.0.2 cells", "127.0.0.3 cells")
            eventually(lambda: "second" in cluster.http("/v1/models")[1], "the second cell")

            def cells():
                return re.findall(r"^shardmesh_cells.* (\d+)", cluster.http("/metrics")[1], re.M)

            eventually(lambda: sum(map(int, cells())) == 2, "the first cell to count only once")
            assert "first" in cluster.http("/v1/models")[1]
