"""The worker's agent: joins the scheduler, fetches the weights, and keeps its ranks running."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import grpc

from shardmesh_common.addresses import Address
from shardmesh_common.credentials import token_metadata
from shardmesh_common.dialling import send, stay_connected
from shardmesh_common.errors import OperatorError
from shardmesh_common.logs import ProgressLog
from shardmesh_common.tasks import Mailbox, in_background, race
from shardmesh_models.architecture import Architecture
from shardmesh_models.checkpoint import read_checkpoint
from shardmesh_models.sources import download_weights
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.membership_pb2_grpc import MembershipStub
from shardmesh_worker.network import Interface, interface_towards
from shardmesh_worker.rank_process import RankProcess, RankSpec

_log = logging.getLogger(__name__)
_MAX_FAILED_STARTS = 3


@dataclass(frozen=True)
class WorkerSettings:
    scheduler: Address
    token: str
    devices: list[str]
    local_model: Path | None
    interface: Interface | None
    threads: int | None


async def run_agent(settings: WorkerSettings) -> None:
    await stay_connected(settings.scheduler, lambda channel: _Membership(settings).run(channel))


class _Membership:
    """One stream to the scheduler. Ranks end with it, since their groups do."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._id = secrets.token_hex(8)
        self._outbox: Mailbox[pb.JoinAgentRequest] = Mailbox()
        self._source: asyncio.Future[pb.ModelSource] = asyncio.Future()
        self._ranks: dict[int, RankProcess] = {}

    async def run(self, channel: grpc.aio.Channel) -> None:
        call = MembershipStub(channel).JoinAgent(metadata=token_metadata(self._settings.token))
        hello = pb.AgentHello(
            agent_id=self._id,
            host=socket.gethostname(),
            pid=os.getpid(),
            ranks=len(self._settings.devices),
            cpus=os.sched_getaffinity(0),
        )
        self._outbox.put(pb.JoinAgentRequest(hello=hello))
        speaking = self._outbox.forward(lambda message: send(call, message))
        await race(self._listen(aiter(call)), speaking, self._work())

    async def _listen(self, messages: AsyncIterator[pb.JoinAgentResponse]) -> None:
        async for message in messages:
            if message.HasField("model"):
                self._source.set_result(message.model)
            elif rank := self._ranks.get(message.replace_pid):
                rank.replace()

    async def _work(self) -> None:
        settings = self._settings
        source = await self._source
        folder = Path()
        if not source.dummy_weights:
            folder = await self._fetch(source)
            architecture = Architecture.from_config(json.loads(source.config_json))
            await in_background(lambda: read_checkpoint(folder, architecture))
        interface = settings.interface or await in_background(
            lambda: interface_towards(settings.scheduler)
        )
        self._report(pb.Phase(name="starting"))
        _log.info("Starting ranks on %s", ", ".join(settings.devices))
        specs = [
            RankSpec(
                str(settings.scheduler), self._id, on, str(folder), *interface, settings.threads
            )
            for on in settings.devices
        ]
        await race(*map(self._keep_running, specs))

    async def _fetch(self, source: pb.ModelSource) -> Path:
        # A config file that all services share gives workers the scheduler's own MODEL.
        if (local := self._settings.local_model) and str(local) != source.location:
            return local.expanduser()
        if not source.commit:
            return Path(source.location)
        loop = asyncio.get_running_loop()
        log = ProgressLog(_log, f"Downloading {source.location}")

        def report(share: float) -> None:
            if log.update(share):
                loop.call_soon_threadsafe(
                    self._report, pb.Phase(name="downloading", progress=share)
                )

        return await in_background(
            lambda: download_weights(source.location, source.commit, source.weight_files, report)
        )

    async def _keep_running(self, spec: RankSpec) -> None:
        failed_starts = 0
        while True:
            rank = await RankProcess.start(spec, self._settings.token)
            self._ranks[rank.pid] = rank
            try:
                ending = await rank.watch()
                self._outbox.put(pb.JoinAgentRequest(rank_exit=ending))
            finally:
                del self._ranks[rank.pid]
                await rank.stop()

            if rank.progress.is_mistake:
                raise OperatorError(rank.progress.error)
            if rank.was_replaced and not rank.progress.error:
                continue
            failed_starts = 0 if rank.progress.has_served else failed_starts + 1
            if failed_starts == _MAX_FAILED_STARTS:
                raise OperatorError(
                    f"rank-crashed: the rank on {spec.device} did not start in {failed_starts} "
                    f"tries. The last one {ending.cause}. Mend that and start the worker again."
                )
            _log.warning("The rank with pid %d %s. Starting another.", rank.pid, ending.cause)
            await asyncio.sleep(failed_starts)

    def _report(self, phase: pb.Phase) -> None:
        self._outbox.put(pb.JoinAgentRequest(phase=phase))
