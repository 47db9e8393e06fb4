"""The worker's agent: joins the scheduler, runs its ranks, and answers for its host."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from shardmesh_common.errors import DiagnosedError, sentence
from shardmesh_common.network.addresses import Address
from shardmesh_common.network.credentials import token_metadata
from shardmesh_common.network.dialling import HEARTBEAT_SECONDS, send, stay_connected, until_lost
from shardmesh_common.source import source_digests
from shardmesh_common.tasks import Mailbox, in_background, together
from shardmesh_common.telemetry.metrics import exposition
from shardmesh_common.telemetry.metrics_port import serving_metrics
from shardmesh_common.telemetry.trace_export import configured_resource
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.hosts_pb2 import HostFacts
from shardmesh_protos.v1.membership_pb2_grpc import MembershipStub
from shardmesh_protos.v1.questions_pb2 import Answer, Nothing, Question
from shardmesh_worker.agent import probe
from shardmesh_worker.agent.device_slot import DeviceSlot
from shardmesh_worker.agent.facts import count_as_free, host_facts, host_warnings
from shardmesh_worker.agent.metrics import WorkerMetrics
from shardmesh_worker.agent.model_copy import ModelCopy
from shardmesh_worker.agent.rank_process import RankSpec, rank_environment
from shardmesh_worker.agent.standby import Standby, later_imports
from shardmesh_worker.resources import cpu_domain

_log = logging.getLogger(__name__)
_REINSTALL_POLL_SECONDS = 2
_GOODBYE_SECONDS = 0.5


@dataclass(frozen=True)
class WorkerSettings:
    scheduler: Address
    token: str
    devices: list[str]
    interface: str | None = None
    local_model: Path | None = None
    threads: int | None = None
    is_doctor: bool = False


class Reinstalled(Exception):
    """The source on disk has become the scheduler's, so the process should start anew."""


class DoctorFinished(Exception):
    """The doctor has finished."""

    def __init__(self, checkup: pb.Checkup) -> None:
        self.checkup = checkup


async def run_agent(settings: WorkerSettings, metrics_address: Address | None = None) -> None:
    async with _worker(settings) as worker, serving_metrics(metrics_address, worker.metrics.page):
        await stay_connected(settings.scheduler, lambda to: _Membership(worker).run(to))


async def join_once(settings: WorkerSettings, channel: grpc.aio.Channel) -> None:
    async with _worker(settings) as worker:
        await until_lost(settings.scheduler, _Membership(worker).run(channel))


class _Worker:
    """What outlasts a scheduler."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.settings = settings
        self.source = source_digests()
        self.metrics = WorkerMetrics(settings.devices)
        self.standby = Standby(rank_environment())
        self.slots = [DeviceSlot(settings.token, self.standby) for _ in settings.devices]
        self.served_key = ""


@contextlib.asynccontextmanager
async def _worker(settings: WorkerSettings) -> AsyncIterator[_Worker]:
    worker = _Worker(settings)
    try:
        yield worker
    finally:
        await together(worker.standby.close(), *(slot.close() for slot in worker.slots))


class _Membership:
    """One stream to the scheduler. Ranks end with it, since their groups do."""

    def __init__(self, worker: _Worker) -> None:
        self._worker = worker
        self._settings, self._metrics, self._source = worker.settings, worker.metrics, worker.source
        self._cell_key = ""
        self._id = secrets.token_hex(8)
        self._outbox: Mailbox[pb.JoinAgentRequest] = Mailbox()
        self._listeners = probe.Listeners()
        self._slots: list[DeviceSlot] = []
        self._tasks: set[asyncio.Task[object]] = set()
        self._failure: asyncio.Future[object] = asyncio.Future()

    async def run(self, channel: grpc.aio.Channel) -> None:
        hello = await self._hello()
        call = MembershipStub(channel).JoinAgent(metadata=token_metadata(self._settings.token))
        self._send(hello=hello)
        self._spawn(self._outbox.forward(lambda message: send(call, message)))
        self._spawn(self._beat())
        listening, is_leaving = self._spawn(self._listen(aiter(call))), False
        try:
            await asyncio.wait([listening, self._failure], return_when=asyncio.FIRST_COMPLETED)
            if self._failure.done():
                self._failure.result()
            listening.result()
        except (asyncio.CancelledError, Reinstalled, DoctorFinished):
            is_leaving = True
            self._send(goodbye=Nothing())
            await asyncio.wait([self._spawn(call.code())], timeout=_GOODBYE_SECONDS)
            raise
        finally:
            self._metrics.slots, self._metrics.has_joined = [], False
            self._listeners.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._failure.done():
                self._failure.exception()  # or asyncio would log it
            if not is_leaving:
                await together(*(slot.vacate() for slot in self._slots))
            if any(slot.has_served for slot in self._slots):
                self._worker.served_key = self._cell_key

    async def _hello(self) -> pb.AgentHello:
        settings, facts = self._settings, await self._facts()
        for warning in [] if settings.is_doctor else host_warnings(facts):
            _log.warning("%s", warning)
        return pb.AgentHello(
            agent_id=self._id,
            host=facts.host,
            pid=os.getpid(),
            ranks=len(settings.devices),
            cpus=os.sched_getaffinity(0),
            cpu_domain=cpu_domain(),
            devices=settings.devices,
            facts=facts,
            source=self._source,
            dialled=str(settings.scheduler),
            is_doctor=settings.is_doctor,
            resource=configured_resource(),
            served_key=self._worker.served_key,
        )

    async def _listen(self, messages: AsyncIterator[pb.JoinAgentResponse]) -> None:
        async for message in messages:
            match message.WhichOneof("message"):
                case "welcome":
                    await self._begin(message.welcome)
                case "question":
                    self._spawn(self._answer(message.question))
                case "restart":
                    order = message.restart
                    self._metrics.restarts[order.slot] += 1
                    self._slots[order.slot].restart(order.generation, may_reuse=order.may_reuse)
                case "drop_weights":
                    self._slots[message.drop_weights].drop_weights()
                case "diagnosis":
                    _log.warning("%s", sentence(message.diagnosis))
                case "checkup":
                    raise DoctorFinished(message.checkup)
                case _:
                    raise DiagnosedError(
                        "version-skew",
                        f"the scheduler at {self._settings.scheduler} runs another release.",
                        "Install the same one on both hosts.",
                    )

    async def _begin(self, welcome: pb.Welcome) -> None:
        settings = self._settings
        self._metrics.slots, self._metrics.has_joined = self._slots, True
        if dict(welcome.source) != self._source:
            self._spawn(_await_reinstall(dict(welcome.source), settings))
            return
        if not settings.is_doctor:
            _log.info("Starting ranks on %s", ", ".join(settings.devices))
        target = await in_background(settings.scheduler.target)
        self._cell_key = welcome.cell_key
        self._slots += self._worker.slots
        for index, (slot, device) in enumerate(zip(self._slots, settings.devices, strict=True)):
            spec = RankSpec(target, self._id, index, 0, device, settings.threads)
            self._spawn(slot.run(spec, lambda state: self._send(rank=state)))
        self._copy = ModelCopy(welcome.model, settings.local_model, lambda p: self._send(phase=p))
        if welcome.HasField("model"):
            self._spawn(self._copy.prefetch())
            # On a GPU, a library that opened CUDA as it is imported would spoil every fork.
            if settings.devices[0] == "cpu":
                self._worker.standby.modules = later_imports(welcome.model)

    async def _answer(self, question: Question) -> None:
        answer = Answer(id=question.id)
        match question.WhichOneof("topic"):
            case "facts":
                await together(*(slot.settled() for slot in self._slots))
                answer.facts.CopyFrom(await self._facts())
            case "weights":
                stages = [range(one.start, one.stop) for one in question.weights.stages]
                answer.weights.CopyFrom(await self._copy.inspect(stages))
            case "listen":
                ips = [target.ip for target in question.listen.targets]
                answer.targets.extend(await self._listeners.open(ips))
            case "dial":
                times = question.dial.connect_seconds, question.dial.measure_seconds
                dials = (probe.dial(target, *times) for target in question.dial.targets)
                answer.probes.extend(await together(*dials))
            case "ranks":
                asked = question.ranks
                details = {
                    "with_stack": asked.with_stacks,
                    "with_connections": asked.with_connections,
                }
                states = (self._slots[index].state(**details) for index in asked.slots)
                answer.ranks.extend(await together(*states))
            case "metrics":
                answer.metrics = exposition(self._metrics.own())
        self._send(answer=answer)

    async def _facts(self) -> HostFacts:
        settings = self._settings
        with_gpus = settings.is_doctor or settings.devices[0] != "cpu"
        facts = await in_background(lambda: host_facts(settings.interface, with_gpus=with_gpus))
        self._worker.standby.expect((dict(facts.source), dict(facts.versions)))
        for index, slot in enumerate(self._worker.slots):
            state = slot.state_now()
            count_as_free(
                facts, settings.devices[index], slot.kept_bytes, state.pid if state else 0
            )
        return facts

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._send(heartbeat=Nothing())

    def _send(self, **message: Any) -> None:
        self._outbox.put(pb.JoinAgentRequest(**message))

    def _spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        """Its error ends the stream."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)


async def _await_reinstall(wanted: dict[str, str], settings: WorkerSettings) -> None:
    """The scheduler names the difference. Until it is gone, no rank is worth starting."""
    while True:
        if not settings.is_doctor and await in_background(source_digests) == wanted:
            raise Reinstalled
        await asyncio.sleep(_REINSTALL_POLL_SECONDS)
