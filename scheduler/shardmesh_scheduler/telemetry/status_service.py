"""The cell's state, for `shardmesh status`, for routers and for the metrics."""

import os
import socket
from collections import Counter
from typing import Any

from shardmesh_common.tasks import wait_up_to
from shardmesh_common.telemetry.history import EVENTS
from shardmesh_common.telemetry.metrics import exposition
from shardmesh_protos.v1 import status_pb2 as pb
from shardmesh_protos.v1.membership_pb2 import Phase, RankReady
from shardmesh_protos.v1.questions_pb2 import Nothing
from shardmesh_protos.v1.status_pb2_grpc import StatusServicer
from shardmesh_scheduler.bring_up.lifecycle import GroupLifecycle
from shardmesh_scheduler.cell import Cell
from shardmesh_scheduler.membership.members import Agent, DeviceSlot
from shardmesh_scheduler.telemetry import metrics

_WORKER_SECONDS = 0.5  # within the time that a router waits


class StatusService(StatusServicer):
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        return status_of(self._cell)

    async def GetMetrics(
        self, request: pb.GetMetricsRequest, context: Any
    ) -> pb.GetMetricsResponse:
        text = exposition(metrics.own(status_of(self._cell)))
        agent = next(iter(self._cell.roster.agents.values()), None)
        if agent and (answer := await wait_up_to(_WORKER_SECONDS, agent.ask(metrics=Nothing()))):
            text += answer.metrics
        return pb.GetMetricsResponse(exposition=text)


def status_of(cell: Cell) -> pb.GetStatusResponse:
    readiness, spares = cell.readiness, Counter(slot.agent for slot in cell.spare_slots())
    return pb.GetStatusResponse(
        ready=readiness.ready and not readiness.is_draining,
        draining=readiness.is_draining,
        fingerprint=readiness.fingerprint,
        revision=cell.model.source.commit,
        events=EVENTS,
        model=cell.model.card.name,
        scheduler=pb.SchedulerStatus(host=socket.gethostname(), pid=os.getpid()),
        workers=[_worker(agent, spares[agent]) for agent in cell.roster.agents.values()],
        groups=map(_group, cell.lifecycles),
        diagnoses=[fault.diagnosis for fault in cell.faults()],
    )


def _phase(phase: Phase) -> dict[str, Any]:
    return {"phase": phase.name, "progress": phase.progress if phase.HasField("progress") else None}


def _worker(agent: Agent, spare_ranks: int) -> pb.WorkerStatus:
    hello, phase = agent.hello, agent.phase
    if phase.name == "starting" and agent.slots and all(slot.rank.hello for slot in agent.slots):
        phase = Phase(name="running")
    return pb.WorkerStatus(
        host=hello.host, pid=hello.pid, ranks=hello.ranks, spare_ranks=spare_ranks, **_phase(phase)
    )


def _group(lifecycle: GroupLifecycle) -> pb.GroupStatus:
    members = lifecycle.members
    status = pb.GroupStatus(
        id=members.id,
        epoch=members.epoch,
        state="serving" if lifecycle.group else "forming",
        phase=str(members.stage),
        layout=lifecycle.settings.layout_flags(),
        degraded=lifecycle.is_degraded,
        ranks=[
            _rank(index, slot, members.phase_of(slot)) for index, slot in enumerate(members.slots)
        ],
    )
    if lifecycle.group:
        planner = lifecycle.group.planner
        status.running, status.waiting = len(planner.running), lifecycle.group.waiting
        pool = planner.cache.pool
        status.kv_blocks = pool.capacity
        status.kv_blocks_used, status.kv_blocks_cached = pool.used, pool.idle
        status.preemptions = planner.preemptions % 2**32
        for rank, spent in zip(status.ranks, lifecycle.group.timings.snapshot.ranks, strict=True):
            rank.compute_seconds, rank.wait_seconds = spent.compute, spent.wait
    return status


def _rank(index: int, slot: DeviceSlot, phase: Phase) -> pb.RankStatus:
    ready = slot.rank.ready or RankReady()
    return pb.RankStatus(
        rank=index,
        host=slot.host,
        pid=slot.rank.pid,
        device=slot.device,
        interface=slot.interface,
        backend=ready.backend,
        transport=ready.transport,
        threads=ready.threads,
        kv_block_bytes=ready.kv_block_bytes,
        **_phase(phase),
    )
