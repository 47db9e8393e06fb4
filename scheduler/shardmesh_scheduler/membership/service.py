"""The streams of agents and ranks."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from shardmesh_common.network.credentials import peer_ip
from shardmesh_common.network.dialling import HEARTBEAT_SECONDS, STOPPED
from shardmesh_common.tasks import race, wait_up_to
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.membership_pb2_grpc import MembershipServicer
from shardmesh_scheduler.membership.members import Agent, DeviceSlot, Rank
from shardmesh_scheduler.membership.roster import Roster

_log = logging.getLogger(__name__)
_SILENCE_SECONDS = 4 * HEARTBEAT_SECONDS
_SUSPECT_SECONDS = 3 * HEARTBEAT_SECONDS  # gRPC's keepalive may end a stream this early
_PAUSE_SECONDS = 2 * HEARTBEAT_SECONDS
_PROGRESS_LOG_SECONDS = 5


class MembershipService(MembershipServicer):
    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    async def JoinAgent(  # type: ignore[override]
        self, requests: AsyncIterator[pb.JoinAgentRequest], context: Any
    ) -> None:
        if (first := await anext(requests, None)) is None:
            return
        if first.hello.is_doctor != (self._roster.model is None):
            is_what = "a scheduler" if first.hello.is_doctor else "`shardmesh doctor --listen`"
            fix = "Point `doctor --join` at `doctor --listen`, and a worker at a scheduler."
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"is {is_what}. {fix}")
        agent = Agent(first.hello, peer_ip(context))
        stream = _AgentStream(agent, self._roster)
        self._roster.add(agent)
        try:
            await race(
                stream.receive(requests),
                stream.watch_clock(),
                agent.outbox.forward(context.write),
                self._roster.stopping.wait(),
                agent.given_up.wait(),
            )
        finally:
            self._roster.remove(agent, stream.loss())
        if self._roster.stopping.is_set():
            await context.abort(grpc.StatusCode.UNAVAILABLE, STOPPED)

    async def JoinRank(  # type: ignore[override]
        self, requests: AsyncIterator[pb.JoinRankRequest], context: Any
    ) -> None:
        if (first := await anext(requests, None)) is None:
            return
        agent = self._roster.agents.get(first.hello.agent_id)
        if not agent or first.hello.slot >= len(agent.slots):
            return
        slot = agent.slots[first.hello.slot]
        if (rank := slot.rank).generation != first.hello.generation:
            return
        rank.hello = first.hello
        self._roster.announce()
        try:
            reading = self._read_rank(slot, rank, requests)
            await race(reading, rank.outbox.forward(context.write), agent.gone.wait())
        finally:
            rank.is_disconnected = True
            rank.note_trouble()
            self._roster.announce()

    async def _read_rank(
        self, slot: DeviceSlot, rank: Rank, requests: AsyncIterator[pb.JoinRankRequest]
    ) -> None:
        logged, due = "", 0.0
        async for request in requests:
            match request.WhichOneof("message"):
                case "result":
                    rank.on_result(rank, request.result)
                    continue
                case "compiled_grammar_id":
                    rank.on_compiled(request.compiled_grammar_id)
                    continue
                case "adapter_slot":
                    rank.on_adapter_part(request.adapter_slot)
                    continue
                case "phase":
                    phase = rank.phase = request.phase
                    if phase.name != logged or time.monotonic() > due:
                        logged, due = phase.name, time.monotonic() + _PROGRESS_LOG_SECONDS
                        share = f" {phase.progress:.0%}" if phase.HasField("progress") else ""
                        _log.info("%s on %s: %s%s", rank.name, slot.host, phase.name, share)
                case "speed":
                    rank.speed = request.speed
                case "rendezvous":
                    rank.rendezvous = request.rendezvous
                case "trial":
                    rank.trial = request.trial
                case "loaded":
                    rank.has_loaded, rank.phase = True, pb.Phase(name="loading", progress=1)
                case "ready":
                    rank.ready, rank.phase = request.ready, pb.Phase(name="serving")
            self._roster.announce()


class _AgentStream:
    def __init__(self, agent: Agent, roster: Roster) -> None:
        self._agent = agent
        self._roster = roster
        self._heard_at = time.monotonic()
        self._awake_at, self._has_just_woken = time.monotonic(), False
        self._said_goodbye = False

    async def receive(self, requests: AsyncIterator[pb.JoinAgentRequest]) -> None:
        # An earlier release sends no heartbeat, and must stay long enough to be named.
        timeout = _SILENCE_SECONDS if self._agent.slots else None
        while request := await wait_up_to(timeout, anext(requests, None)):
            self._heard_at = time.monotonic()
            if request.HasField("goodbye"):
                self._said_goodbye = True
                return
            self._note(request)

    async def watch_clock(self) -> None:
        """A pause of this process also ends streams, and is no fault of the workers."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._has_just_woken = time.monotonic() - self._awake_at > _PAUSE_SECONDS
            self._awake_at = time.monotonic()

    def loss(self) -> tuple[str, str] | None:
        host, silence = self._agent.host, time.monotonic() - self._heard_at
        if self._said_goodbye or self._roster.stopping.is_set() or not self._agent.slots:
            return None
        if self._has_just_woken or time.monotonic() - self._awake_at > _PAUSE_SECONDS:
            return (
                "was lost while the scheduler itself stood still.",
                "Find out what paused the scheduler. Workers join again by themselves.",
            )
        if silence > _SUSPECT_SECONDS or self._agent.given_up.is_set():
            self._agent.silent_seconds = silence
            return (
                f"stopped answering for {silence:.0f} s: it is frozen, or its host is cut off.",
                f"Check {host} and its network. It joins again by itself once it can.",
            )
        return (
            "disconnected without notice: it was killed or has crashed, or a firewall cut it off.",
            f"Read its log, and look for the out-of-memory killer in dmesg on {host}.",
        )

    def _note(self, request: pb.JoinAgentRequest) -> None:
        agent = self._agent
        match request.WhichOneof("message"):
            case "answer":
                agent.receive(request.answer)
            case "phase":
                agent.phase = request.phase
                if request.phase.HasField("progress") and not request.phase.stalled_seconds:
                    self._roster.on_progress(agent)
                self._roster.announce()
            case "rank":
                state = request.rank
                if (rank := agent.slots[state.slot].rank).generation == state.generation:
                    rank.pid = state.pid
                    rank.has_ended = bool(state.ending)
                    if state.ending or 0 < state.limit_seconds < state.quiet_seconds:
                        rank.note_trouble()
                    elif state.limit_seconds:
                        self._roster.on_progress(agent)
                    self._roster.announce()
