"""Streams across a network that is cut, and a name that stands for several cells."""

import re

from tests.support.hosts import Cluster, hosts
from tests.support.processes import eventually
from tests.support.sabotage import HURRIED, Sabotage
from tests.support.site import site
from tests.support.streams import Streams


def test_streams_outlive_cut_connections_a_cut_link_and_a_host_that_is_cut_off(
    tied_model, tmp_path
):
    # On a busy machine, a shorter wait for an answer would give up a healthy host.
    scheduling = {name: one for name, one in HURRIED.items() if "group_members" not in name}
    env = Sabotage(tmp_path, constants=scheduling, delay=0.01).env
    with site() as place, place.cluster(tied_model, env=env) as cluster, place.worker_b(env):
        cluster.wait_until_ready()
        with Streams(cluster.client) as streams:
            streams.go_on()
            with place.cut("connections"):
                cluster.scheduling.wait_for_log("gets no answer on its open connection to node-")
                streams.go_on()
                assert len(cluster.group().ranks) == 2
            for what, cause in [
                ("link", "cannot connect to"),
                ("host", "on node-b stopped answering"),
            ]:
                with place.cut(what):
                    assert "node-b" in cluster.diagnosis("degraded", cause).hosts
                    streams.go_on()
                    assert len(cluster.group().ranks) == 1
                eventually(lambda: (now := cluster.status()).ready and not now.diagnoses, "node-b")
                streams.go_on()
                assert len(cluster.group().ranks) == 2


def test_auto_gives_hosts_that_cannot_reach_each_other_a_replica_each(tied_model, tmp_path):
    env = Sabotage(tmp_path, constants=HURRIED).env
    with (
        site() as place,
        place.translation(),
        place.cluster(tied_model, "--layout=auto", env=env) as cluster,
        place.worker_b(),
    ):
        assert cluster.diagnosis("peer-unreachable").hosts == ["node-a", "node-b"]
        eventually(lambda: [g.state for g in cluster.status().groups] == ["serving"] * 2, "both")
        assert {g.ranks[0].host for g in cluster.status().groups} == {"node-a", "node-b"}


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
