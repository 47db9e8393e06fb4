"""Looks for a cut link when a step stands still. The ranks would wait for over a minute."""

import asyncio
from collections.abc import Sequence

from shardmesh_common.tasks import forever
from shardmesh_common.wording import listed
from shardmesh_scheduler.bring_up.fault import Fault, require_none
from shardmesh_scheduler.bring_up.group_members import GroupMembers
from shardmesh_scheduler.bring_up.network import probing
from shardmesh_scheduler.bring_up.root_cause import RankReport
from shardmesh_scheduler.membership.members import Agent
from shardmesh_scheduler.serving.group import Group

_POLL_SECONDS = 0.25
_CONNECTIONS_AFTER_SECONDS = 1
_PROBE_AFTER_SECONDS = 4


async def watch(
    members: GroupMembers, group: Group, endpoints: dict[Agent, probing.Endpoint]
) -> None:
    """Raise Failed for a cut. A slow rank or link still acknowledges packets, and is left alone."""
    if all(agent.is_local for agent in members.agents):
        await forever()
    while True:
        awaited = group.awaited_step
        await asyncio.sleep(_POLL_SECONDS)
        if not awaited or awaited != group.awaited_step:
            continue
        reports = await members.examine(with_stacks=False)  # it drops a host that is cut off
        quiet = min(one.state.quiet_seconds for one in reports)
        if quiet > _CONNECTIONS_AFTER_SECONDS:
            reports = await members.examine(with_stacks=False, with_connections=True)
            if awaited == group.awaited_step:
                require_none(_cut_connections(reports, endpoints))
        if quiet > _PROBE_AFTER_SECONDS and probing.spans_hosts(members.agents):
            await probing.confirm(endpoints, members.kind)  # RDMA has no connection to look at


def _cut_connections(
    reports: Sequence[RankReport], endpoints: dict[Agent, probing.Endpoint]
) -> list[Fault]:
    for one in (one for one in reports if one.state.unanswering_ips):
        ips = one.state.unanswering_ips
        peers = [agent for agent, end in endpoints.items() if end.interface.ip in ips]
        where = listed(peer.host for peer in peers) or "the scheduler"
        message = f"{one} gets no answer on its open connection to {where} at {listed(ips)}."
        fix = (
            "New ranks connect again. If it recurs, look for a firewall or an address "
            "translation that forgets connections."
        )
        return [Fault("peer-unreachable", [one.slot.agent, *peers], message, fix)]
    return []
