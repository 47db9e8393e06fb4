"""The cell's state, for `shardmesh status`."""

import os
import socket
from typing import Any

from shardmesh_protos.v1 import status_pb2 as pb
from shardmesh_protos.v1.membership_pb2 import Phase, RankReady
from shardmesh_protos.v1.status_pb2_grpc import StatusServicer
from shardmesh_scheduler.cell import Cell
from shardmesh_scheduler.group import Group
from shardmesh_scheduler.members import Agent, Rank


class StatusService(StatusServicer):
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        cell = self._cell
        return pb.GetStatusResponse(
            ready=cell.readiness.ready,
            model=cell.model.card.name,
            scheduler=pb.SchedulerStatus(host=socket.gethostname(), pid=os.getpid()),
            workers=[_worker(agent, len(cell.ranks_of(agent))) for agent in cell.agents.values()],
            groups=map(_group, cell.groups),
            diagnoses=cell.diagnoses(),
        )


def _phase(phase: Phase) -> dict[str, Any]:
    return {"phase": phase.name, "progress": phase.progress if phase.HasField("progress") else None}


def _worker(agent: Agent, joined: int) -> pb.WorkerStatus:
    hello = agent.hello
    phase = Phase(name="running") if joined >= hello.ranks else agent.phase
    return pb.WorkerStatus(host=hello.host, pid=hello.pid, ranks=hello.ranks, **_phase(phase))


def _group(group: Group) -> pb.GroupStatus:
    planner = group.planner
    return pb.GroupStatus(
        id=group.id,
        epoch=group.epoch,
        state="serving" if group.capacity else "forming",
        ranks=[_rank(index, rank) for index, rank in enumerate(group.ranks)],
        running=len(planner.running),
        waiting=len(planner.waiting),
        kv_blocks=planner.pool.capacity,
        kv_blocks_used=planner.pool.used,
        kv_blocks_cached=planner.pool.idle,
        preemptions=planner.preemptions % 2**32,
    )


def _rank(index: int, rank: Rank) -> pb.RankStatus:
    ready = rank.ready or RankReady()
    return pb.RankStatus(
        rank=index,
        host=rank.host,
        pid=rank.hello.pid,
        backend=ready.backend,
        transport=ready.transport,
        threads=ready.threads,
        kv_block_bytes=ready.kv_block_bytes,
        **_phase(rank.phase),
    )
