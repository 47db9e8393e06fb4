"""The words for what keeps a cell from serving."""

from collections.abc import Collection

from shardmesh_protos.v1.status_pb2 import Diagnosis
from shardmesh_scheduler.members import Agent, Rank


def sentence(diagnosis: Diagnosis) -> str:
    return f"{diagnosis.code}: {diagnosis.message} {diagnosis.fix}"


def rank_missing(agents: Collection[Agent], needed: int, scheduler: str) -> Diagnosis:
    hosts = sorted({agent.hello.host for agent in agents})
    offered = sum(agent.hello.ranks for agent in agents)
    origin = f", from {', '.join(hosts)}" if hosts else ""
    return Diagnosis(
        code="rank-missing",
        hosts=hosts,
        message=f"{offered} of the {needed} ranks that a group needs have joined{origin}.",
        fix=f"Run: shardmesh worker --scheduler {scheduler} --ranks {needed - offered}",
    )


def graphs_given_up(fault: Diagnosis) -> Diagnosis:
    return Diagnosis(
        code=fault.code,
        hosts=fault.hosts,
        message=f"{fault.message} Groups now run without CUDA graphs, so they decode more slowly.",
        fix="Update the GPU's driver and restart the scheduler, or pass --enforce-eager.",
    )


def rank_lost(rank: Rank, cause: str, *, stalled: bool) -> Diagnosis:
    return Diagnosis(
        code="phase-stalled" if stalled else "rank-crashed",
        hosts=[rank.host],
        message=f"The rank with pid {rank.hello.pid} on {rank.host} {cause.rstrip('.')}.",
        fix=f"Try again once the group has formed anew; if it recurs, read the log on {rank.host}.",
    )
