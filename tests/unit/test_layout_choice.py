"""The choice of a layout, from described devices and from the facts that workers record."""

import itertools
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmesh_common.errors import OperatorError
from shardmesh_common.network.addresses import Address
from shardmesh_models.sharding import split_by
from shardmesh_models.specs.architecture import Architecture
from shardmesh_protos.v1.hosts_pb2 import Gpu, HostFacts, Interface, ProbeResult
from shardmesh_protos.v1.membership_pb2 import AgentHello
from shardmesh_scheduler.layout.choice import Bounds, choose
from shardmesh_scheduler.layout.described import described_hardware
from shardmesh_scheduler.layout.estimates import Problem
from shardmesh_scheduler.layout.hardware import Speed, measured_link
from shardmesh_scheduler.layout.shares import shortfall, unequal_if_needed
from shardmesh_scheduler.membership.members import Agent
from shardmesh_scheduler.membership.roster import Roster
from shardmesh_scheduler.resharding.survey import hardware_of
from shardmesh_scheduler.settings import EngineSettings

GIB = 2**30
_SHAPES = {"0.5B": (896, 4864, 24, 14, 2), "8B": (4096, 14336, 32, 32, 8)}
_SHAPES |= {"32B": (5120, 27648, 64, 40, 8), "70B": (8192, 28672, 80, 64, 8)}
_SHAPES |= {"405B": (16384, 53248, 126, 128, 8)}
_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
A10, H100 = Speed(0.5e12, 0.7e14), Speed(3e12, 7e14)


def problem(size, **flags):
    config = dict(zip(_KEYS.split(), _SHAPES[size], strict=True))
    config |= {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 32_768}
    return Problem(Architecture.from_config(config), EngineSettings(**flags), "bfloat16")


def chosen(size, hosts, network="10Gbit", kind="cuda", bounds=Bounds(), **flags):  # noqa: B008
    hardware = described_hardware(hosts, network, kind)
    return choose(problem(size, layout="auto", **flags), hardware, bounds)


def host(name, gpus, gib, link, *, held=(), rdma=False):
    """`held` are the GPUs that another process has filled."""
    cards = [
        Gpu(memory=gib * GIB, memory_free=(1 if n in held else gib) * GIB, links=[link] * gpus)
        for n in range(gpus)
    ]
    facts = HostFacts(host=name, network_id=name, gpus=cards, rdma_devices=["mlx5_0"] * rdma)
    devices = [f"cuda:{n}" for n in range(gpus)]
    return Agent(AgentHello(agent_id=name, host=name, devices=devices, facts=facts), "10.0.0.1")


def recorded(size, agents, speed, megabits=10_000):
    """Without `megabits`, the hosts cannot reach each other."""
    roster = Roster(Address("0.0.0.0", 1), None)
    roster.agents = {one.host: one for one in agents}
    probe = ProbeResult(bytes_per_second=min(600e6, 1.2e5 * (megabits or 0)), wire_seconds=80e-6)
    for pair in itertools.permutations(agents, 2):
        ends = [one.facts for one in pair], [Interface(megabits=megabits)] * 2, [probe] * 2
        pair[0].links[pair[1].host] = megabits and measured_link(*ends)
    slots = [slot for one in agents for slot in one.slots]
    for number, slot in enumerate(slots):
        slot.speed = speed.times(1 - 0.03 * (number % 3))  # no two measurements agree
    return choose(problem(size, layout="auto"), hardware_of(slots, roster)[0])


def hosts_of_stages(choice):
    return [
        {one.host for one in replica.devices[first : first + size]}
        for replica in choice.replicas
        for size in [replica.settings.tensor_parallel_size]
        for first in range(0, len(replica.devices), size)
    ]


def test_two_hosts_of_four_gpus_and_of_one():
    choice = recorded("70B", [host(name, 4, 48, "PHB") for name in "ab"], A10)
    assert all(len(hosts) == 1 for hosts in hosts_of_stages(choice))
    assert sum(len(one.devices) for one in choice.replicas) == 8
    assert "shares" not in choice.flags
    pair = [host(name, 1, 48, "X") for name in "ab"]
    assert recorded("32B", pair, A10).flags == "-tp 1 -pp 2 -dp 1"
    assert recorded("8B", pair, A10, 1000).flags == "-tp 1 -pp 1 -dp 2"


@pytest.mark.parametrize("gpus", [2, 4])
def test_some_gpus_of_one_host_are_sharded_more_widely_with_nvlink(gpus):
    on_pcie, on_nvlink = (recorded("32B", [host("a", gpus, 80, k)], H100) for k in ("SYS", "NV"))
    shards = [one.replicas[0].settings.tensor_parallel_size for one in (on_pcie, on_nvlink)]
    assert shards[0] < shards[1]
    assert "NVLink" in on_nvlink.reason


def test_two_hosts_of_eight_gpus_with_two_networks_and_a_gpu_that_is_held():
    whole = [host(name, 8, 80, "NV") for name in "ab"]
    assert recorded("405B", whole, H100).flags.startswith("-tp 8 -pp 2")
    assert "RDMA" in recorded("405B", [host(n, 8, 80, "NV", rdma=True) for n in "ab"], H100).reason
    choice = recorded("70B", [host("a", 8, 80, "NV", held=[3]), whole[1]], H100)
    used = {(one.host, one.name) for replica in choice.replicas for one in replica.devices}
    assert ("a", "cuda:3") not in used
    assert {name for name, _ in used} == {"a", "b"}


def test_a_small_model_gets_a_replica_on_each_of_two_gpus():
    choice = recorded("0.5B", [host("a", 2, 48, "PHB")], A10)
    assert choice.flags == "-tp 1 -pp 1 -dp 2"
    assert "no token crosses a link" in choice.reason


def test_containers_that_cannot_reach_each_other_share_no_group():
    agents = [host(name, 2, 24, "PHB") for name in "ab"]
    assert recorded("32B", agents, A10).flags.endswith("-dp 1")
    assert recorded("32B", agents, A10, None) is None
    apart = recorded("8B", agents, A10, None).replicas
    assert {frozenset(one.host for one in r.devices) for r in apart} == {*map(frozenset, "ab")}


def test_a_slow_link_gets_a_pipeline_and_a_faster_device_a_larger_share():
    assert chosen("70B", "4x24GB,4x24GB").flags == "-tp 4 -pp 2 -dp 1"
    fast, slow = (chosen("8B", "16GB,16GB@0.5", net, "cpu") for net in ("25Gbit", "1Gbit,2ms"))
    assert fast.flags == "-tp 2 -pp 1 --tensor-shares 67,33 -dp 1"
    first, second = slow.replicas[0].settings.layer_counts()
    assert slow.flags.startswith("-tp 1 -pp 2") and first > second


def test_the_flags_of_a_choice_give_the_same_plan():
    hardware = described_hardware("80GB+2x24GB", "10Gbit", "cuda")
    (replica,) = (choice := chosen("32B", "80GB+2x24GB")).replicas
    words = shlex.split(choice.flags)
    flags = dict(zip(words[::2], words[1::2], strict=True))
    pinned = problem(
        "32B",
        tensor_parallel_size=int(flags["-tp"]),
        pipeline_parallel_size=int(flags["-pp"]),
        tensor_shares=flags.get("--tensor-shares"),
        pipeline_layers=flags.get("--pipeline-layers"),
    )
    plan = pinned.plan(pinned.settings, [one.memory for one in hardware.devices])
    assert plan.fits and plan.tokens == replica.tokens
    assert plan.ranks[0].weights > 2 * plan.ranks[1].weights


def test_the_operators_settings_bound_the_choice():
    assert len(chosen("8B", "8x80GB+nvlink", data_parallel_size=8).replicas) == 8
    assert "-pp 1" in chosen("32B", "48GB,48GB", speculative_method="ngram").flags
    assert chosen("8B", "2x24GB", max_model_len=32_768).replicas[0].tokens >= 32_768
    (only,) = chosen("70B", "7x80GB+nvlink", bounds=Bounds(5, 1)).replicas
    assert 2 <= len(only.devices) <= 5


@pytest.mark.parametrize("layout", [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 3}])
def test_an_explicit_layout_is_unequal_only_where_it_must_be(layout):
    devices = [one.memory for one in described_hardware("80GB+2x24GB", "rdma", "cuda").devices]
    small, large, huge = (problem(size, **layout) for size in ("8B", "32B", "70B"))
    assert unequal_if_needed(small, devices) == small.settings
    assert not large.plan(large.settings, devices).fits
    assert large.plan(unequal_if_needed(large, devices), devices).fits
    assert unequal_if_needed(huge, devices) == huge.settings
    assert "needs 131.4 GiB, which is 30.1 GiB more than" in shortfall(huge, devices)


@given(
    st.integers(0, 500), st.lists(st.integers(1, 99), min_size=1, max_size=9), st.integers(1, 64)
)
def test_unequal_shares_hold_everything_once_and_leave_no_rank_empty(total, shares, unit):
    parts = [split_by(total, shares, index, unit) for index in range(len(shares))]
    assert [item for part in parts for item in part] == list(range(total))
    assert all(parts) or total < len(shares)
    for part, share in zip(parts, shares, strict=True):
        assert len(part) <= (total + (len(shares) + 1) * unit) * share / sum(shares) + unit


@pytest.mark.parametrize("hosts", ["", "4x", "0x24GB", "24GB@0", "nvlink", "24GB,,24GB", "999x1GB"])
def test_hosts_that_are_not_understood(hosts):
    with pytest.raises(OperatorError, match="--host-devices"):
        described_hardware(hosts, "10Gbit", "cuda")


def test_hosts_as_people_type_them():
    def facts(*described):
        hardware = described_hardware(*described, "cuda")
        return [(one.host, one.memory) for one in hardware.devices], hardware.links

    assert facts(' ["2 X 24 gb", 2*24GB ] ', " 10 GbE") == facts("24GB+24GB,2x24GB", "10000Mbit/s")
    with pytest.raises(OperatorError, match="--network"):
        facts("24GB", "fast")
