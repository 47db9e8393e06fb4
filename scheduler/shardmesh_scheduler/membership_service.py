"""The streams of agents and ranks."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from shardmesh_common.tasks import race
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.membership_pb2_grpc import MembershipServicer
from shardmesh_scheduler.cell import Cell
from shardmesh_scheduler.members import Agent, Rank

# When a rank's stream breaks, its agent is about to say why, or to leave as well.
_AWAIT_CAUSE_SECONDS = 0.5


class MembershipService(MembershipServicer):
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def JoinAgent(  # type: ignore[override]
        self, requests: AsyncIterator[pb.JoinAgentRequest], context: Any
    ) -> None:
        if (first := await anext(requests, None)) is None:
            return
        agent = Agent(first.hello)
        self._cell.add_agent(agent)
        try:
            await race(self._hear_agent(agent, requests), agent.outbox.forward(context.write))
        finally:
            self._cell.remove_agent(agent)

    async def JoinRank(  # type: ignore[override]
        self, requests: AsyncIterator[pb.JoinRankRequest], context: Any
    ) -> None:
        if (first := await anext(requests, None)) is None:
            return
        if first.hello.agent_id not in self._cell.agents:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "its agent has not joined")
        rank = Rank(first.hello, self._cell.agents[first.hello.agent_id])
        self._cell.add_rank(rank)
        try:
            await race(self._hear_rank(rank, requests), rank.outbox.forward(context.write))
        finally:
            asyncio.get_running_loop().call_later(
                _AWAIT_CAUSE_SECONDS, self._cell.remove_rank, rank, "stopped answering"
            )

    async def _hear_agent(self, agent: Agent, requests: AsyncIterator[pb.JoinAgentRequest]) -> None:
        async for request in requests:
            match request.WhichOneof("message"):
                case "phase":
                    agent.phase = request.phase
                    self._cell.announce()
                case "rank_exit":
                    self._cell.rank_exited(agent, request.rank_exit)

    async def _hear_rank(self, rank: Rank, requests: AsyncIterator[pb.JoinRankRequest]) -> None:
        async for request in requests:
            match request.WhichOneof("message"):
                case "result":
                    self._cell.confirm(rank, request.result)
                case "phase":
                    rank.phase = request.phase
                    self._cell.announce()
                case "loaded":
                    self._cell.rank_loaded(rank)
                case "ready":
                    self._cell.rank_ready(rank, request.ready)
