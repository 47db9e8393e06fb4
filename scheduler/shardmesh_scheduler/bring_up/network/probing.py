"""Has every host dial every address of every other, since gloo may dial in either direction."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from shardmesh_common.tasks import together
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.hosts_pb2 import (
    PROBE_OUTCOME_NO_ROUTE,
    PROBE_OUTCOME_PASSED,
    PROBE_OUTCOME_SILENT,
    Interface,
    ProbeResult,
    ProbeTarget,
)
from shardmesh_protos.v1.questions_pb2 import DialQuestion, ProbeTargets
from shardmesh_scheduler.bring_up.fault import Failed, Fault, require_none
from shardmesh_scheduler.bring_up.network import faults, interfaces
from shardmesh_scheduler.layout.hardware import measured_link
from shardmesh_scheduler.membership.members import Agent

# An interface that leads nowhere must not delay a healthy start, so the first round is brief.
# The second leaves time for a lost SYN to be sent again, and for ARP to give up.
_CONNECT_SECONDS = (0.5, 3.5)
_MEASURE_SECONDS = 0.5
_SURVEY_SECONDS = 0.1
_NO_PORT = ProbeResult(outcome=PROBE_OUTCOME_NO_ROUTE)  # for an address that could not be bound


@dataclass(frozen=True)
class Endpoint:
    interface: Interface
    environment: dict[str, str]


def spans_hosts(agents: Sequence[Agent]) -> bool:
    return len({agent.facts.network_id for agent in agents}) > 1


async def probe(agents: Sequence[Agent], kind: str) -> dict[Agent, Endpoint]:
    hosts = [agent.facts for agent in agents]
    is_alone = not spans_hosts(agents)
    offered = [interfaces.offers(host, kind, is_alone=is_alone) for host in hosts]
    empty = [agent for agent, own in zip(agents, offered, strict=True) if not own]
    require_none([faults.nothing_offered(agent, kind) for agent in empty])

    for seconds in _CONNECT_SECONDS:
        probes = {} if is_alone else await _dial_all(agents, offered, seconds)
        chosen = interfaces.choose(hosts, offered, probes)
        if chosen or all(result.outcome != PROBE_OUTCOME_SILENT for result in probes.values()):
            break
    if not chosen:
        raise Failed(*faults.explain(agents, offered, probes, kind))
    for pair in itertools.combinations(range(len(agents)), 2):
        _record_link(agents, pair, [chosen[index] for index in pair], probes)
    endpoints = {}
    for index, (agent, interface) in enumerate(zip(agents, chosen, strict=True)):
        passed = interfaces.reached(index, offered[index], probes)
        variables = interfaces.nccl_variables(agent.facts, interface, passed)
        endpoints[agent] = Endpoint(interface, variables if kind == "cuda" else {})
    return endpoints


async def survey(agents: Sequence[Agent], kind: str) -> list[Fault]:
    """Record the link of each pair of hosts, and say which pairs have none."""
    offered = [interfaces.offers(agent.facts, kind, is_alone=False) for agent in agents]
    for seconds in _CONNECT_SECONDS:
        probes, found = await _dial_all(agents, offered, seconds, _SURVEY_SECONDS), []
        for pair in itertools.combinations(range(len(agents)), 2):
            if not spans_hosts(both := [agents[index] for index in pair]):
                continue
            offers = [offered[index] for index in pair]
            own = {
                (pair.index(source), pair.index(target), ip): result
                for source, target in (pair, pair[::-1])
                for ip in (one.ip for one in offered[target])
                if (result := probes.get((source, target, ip)))
            }
            chosen = interfaces.choose([one.facts for one in both], offers, own)
            _record_link(both, (0, 1), chosen, own)
            if not chosen:
                empty = [one for one, offer in zip(both, offers, strict=True) if not offer]
                unable = [faults.nothing_offered(one, kind) for one in empty]
                found += unable or faults.explain(both, offers, own, kind)
        if not found:
            break
    return found


def _record_link(
    agents: Sequence[Agent],
    pair: tuple[int, int],
    chosen: Sequence[Interface] | None,
    probes: interfaces.Probes,
) -> None:
    """The first good measurement stands, since later ones compete with serving."""
    one, other = (agents[index] for index in pair)
    if not spans_hosts([one, other]) or (chosen and one.links.get(other.facts.network_id)):
        return
    link = None
    if chosen:
        results = probes[*pair, chosen[1].ip], probes[pair[1], pair[0], chosen[0].ip]
        link = measured_link([one.facts, other.facts], chosen, results)
    one.links[other.facts.network_id] = other.links[one.facts.network_id] = link


async def confirm(endpoints: dict[Agent, Endpoint], kind: str) -> None:
    """Raise Failed if the interfaces that are in use no longer connect their hosts."""
    agents, offered = list(endpoints), [[one.interface] for one in endpoints.values()]
    probes = await _dial_all(agents, offered, _CONNECT_SECONDS[-1])
    if any(result.outcome != PROBE_OUTCOME_PASSED for result in probes.values()):
        raise Failed(*faults.explain(agents, offered, probes, kind))


async def measure(endpoints: dict[Agent, Endpoint], kind: str) -> list[pb.MeasuredLink]:
    """One pair at a time, so that each has the network to itself."""
    agents = {agent.facts.network_id: agent for agent in endpoints}.values()
    links = []
    for source, target in ((a, b) for a in agents for b in agents if a is not b):
        interface = endpoints[target].interface
        question = DialQuestion(
            targets=await _listen(target, [interface]),
            connect_seconds=_CONNECT_SECONDS[-1],
            measure_seconds=_MEASURE_SECONDS,
        )
        (result,) = (await source.ask(dial=question)).probes or [_NO_PORT]
        if result.outcome != PROBE_OUTCOME_PASSED:
            probes = {(0, 1, interface.ip): result}
            raise Failed(*faults.explain([source, target], [[], [interface]], probes, kind))
        hosts = {"source": source.host, "target": target.host}
        links.append(pb.MeasuredLink(**hosts, interface=interface, result=result))
    return links


async def _listen(agent: Agent, offered: Sequence[Interface]) -> Sequence[ProbeTarget]:
    wanted = ProbeTargets(targets=[ProbeTarget(ip=interface.ip) for interface in offered])
    return (await agent.ask(listen=wanted)).targets


async def _dial_all(
    agents: Sequence[Agent],
    offered: Sequence[Sequence[Interface]],
    seconds: float,
    measure: float = 0,
) -> interfaces.Probes:
    ports = await together(*map(_listen, agents, offered))
    probes = {}

    async def dial_from(source: int) -> None:
        network = agents[source].facts.network_id
        peers = [index for index, one in enumerate(agents) if one.facts.network_id != network]
        for peer in peers:
            for interface in offered[peer]:
                probes[source, peer, interface.ip] = _NO_PORT
        targets = [(peer, port) for peer in peers for port in ports[peer]]
        question = DialQuestion(
            targets=[port for _, port in targets], connect_seconds=seconds, measure_seconds=measure
        )
        answer = await agents[source].ask(dial=question)
        for (peer, port), result in zip(targets, answer.probes, strict=True):
            probes[source, peer, port.ip] = result

    await together(*map(dial_from, range(len(agents))))
    return probes
