"""The stages that need no model. `shardmesh doctor` runs these very ones."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from shardmesh_common.tasks import together
from shardmesh_common.wording import listed
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.questions_pb2 import Nothing
from shardmesh_scheduler.bring_up import devices, skew
from shardmesh_scheduler.bring_up.fault import Failed, Fault, require_none
from shardmesh_scheduler.bring_up.group_members import GroupMembers, RankFailed, Stage
from shardmesh_scheduler.bring_up.network import probing
from shardmesh_scheduler.bring_up.network.nccl_settings import (
    WorkaroundSearch,
    are_joined_by_nvlink,
)
from shardmesh_scheduler.membership.members import Agent, DeviceSlot

_log = logging.getLogger(__name__)
_FACTS_SECONDS = 15
GPU_CONNECT_SECONDS = 120  # NCCL has taken 55 s to start on 8 GPUs (NVIDIA/nccl#1646)
_REPORT_WAIT_SECONDS = 10


class Checks:
    def __init__(self, members: GroupMembers, connect_seconds: int | None) -> None:
        self.endpoints: dict[Agent, probing.Endpoint] = {}
        self.workaround: Fault | None = None  # being tried, or in force
        self.waiting: Fault | None = None  # while a trial takes long
        self.nccl_only: Fault | None = None  # once a trial of symmetric memory has failed
        self._members = members
        self._connect_seconds = connect_seconds or (
            GPU_CONNECT_SECONDS if members.kind == "cuda" else 0
        )
        self._workarounds = WorkaroundSearch(members.slots)
        self._tries_symmetric_memory = False

    async def compare(self) -> None:
        members = self._members
        members.enter(Stage.COMPARING)
        await together(*map(refresh_facts, members.agents))
        differences = skew.since_start(members.agents) + skew.between_hosts(
            members.agents, members.kind
        )
        require_none(differences + devices.locked(members.slots))

    async def probe(self) -> None:
        members = self._members
        if len(members.slots) == 1:
            return
        members.enter(Stage.PROBING)
        earlier, self.endpoints = self.endpoints, await probing.probe(members.agents, members.kind)
        for slot in members.slots:
            slot.interface = self.endpoints[slot.agent].interface.name
        if (
            probing.spans_hosts(members.agents)
            and earlier != self.endpoints
            and not members.is_quiet
        ):
            for agent, endpoint in self.endpoints.items():
                chosen = endpoint.interface
                _log.info("%s uses %s (%s)", agent.host, chosen.name, chosen.ip)

    async def trial(self, template: Callable[[DeviceSlot], pb.Assignment]) -> None:
        """NCCL reads its settings once, so each further try needs new ranks."""
        members = self._members
        while True:
            try:
                await self._try(template)
            except RankFailed as failed:
                if self._tries_symmetric_memory and "trial" in failed.phases:
                    self.nccl_only = fault = _without_symmetric_memory(failed.faults[0])
                elif not failed.faults[0].code.startswith("collective-"):
                    raise
                else:
                    self.workaround = None
                    self.workaround = fault = self._workarounds.after_failure(failed.faults[0])
                members.end_attempt([fault])
                members.renew()
                members.roster.announce()
                await asyncio.sleep(0)  # so that the log has the fault before the next try
            else:
                self.workaround = self._workarounds.passed()
                return

    async def _try(self, template: Callable[[DeviceSlot], pb.Assignment]) -> None:
        members = self._members
        if any(slot.rank.build != slot.agent.build for slot in members.slots):
            members.renew()  # the operator has installed something since they started
        members.enter(Stage.STARTING)
        await members.until_all(lambda rank: rank.hello)
        if outdated := [slot for slot in members.slots if self._has_other_environment(slot)]:
            for slot in outdated:
                slot.restart()
            await members.until_all(lambda rank: rank.hello)
        if faults := skew.between_libraries(members.slots):
            for slot in members.slots:
                slot.rank.is_spent = True  # only a new process can load another library
            raise Failed(*faults)

        members.enter(Stage.TRIAL)
        report = asyncio.get_running_loop().call_later(_REPORT_WAIT_SECONDS, self._report_wait)
        try:
            await self._assign(template)
            await members.until_all(lambda rank: rank.trial)
        finally:
            report.cancel()
            self.waiting = None

    def _environment(self, slot: DeviceSlot) -> dict[str, str]:
        endpoint = self.endpoints.get(slot.agent)
        return endpoint.environment | self._workarounds.environment if endpoint else {}

    def _has_other_environment(self, slot: DeviceSlot) -> bool:
        """NCCL in a process that is reused would go on with the settings of its first group."""
        fixed = dict(slot.rank.hello.fixed_environment) if slot.rank.hello else {}
        return bool(fixed and self.endpoints) and fixed != self._environment(slot)

    async def _assign(self, template: Callable[[DeviceSlot], pb.Assignment]) -> None:
        members = self._members
        first, self._tries_symmetric_memory = members.ranks[0], False
        for number, slot in enumerate(members.slots):
            assignment = template(slot)
            assignment.group_id, assignment.epoch = members.id, members.epoch
            assignment.rank, assignment.size = number, len(members.slots)
            assignment.connect_seconds = self._connect_seconds
            width = assignment.size // (len(assignment.settings.stage_layers) or 1)
            stage = members.slots[number // width * width :][:width]
            assignment.single_host = len({other.host for other in stage}) == 1
            is_trusted = not self.nccl_only and not self._workarounds.current
            assignment.symmetric_memory &= is_trusted and are_joined_by_nvlink(stage)
            self._tries_symmetric_memory |= assignment.symmetric_memory
            if endpoint := self.endpoints.get(slot.agent):
                assignment.ip, assignment.rendezvous = endpoint.interface.ip, first.rendezvous
                assignment.environment.update(self._environment(slot))
            slot.rank.name = f"Rank {number} of {members.id}"
            slot.rank.is_spent, slot.rank.phase = True, pb.Phase(name="connecting")
            slot.rank.tell(assignment=assignment)
            await members.until(lambda: first.rendezvous or len(members.slots) == 1)

    def _report_wait(self) -> None:
        members = self._members
        if not self._connect_seconds:  # the agents' own deadline is near
            return
        cause = " NCCL can take a minute to start on many GPUs." if members.kind == "cuda" else ""
        self.waiting = Fault(
            "collective-slow",
            members.slots,
            f"The ranks of {members.id} on {listed(one.host for one in members.agents)} have not "
            f"finished connecting in {_REPORT_WAIT_SECONDS} s.{cause}",
            f"Wait: they are given {self._connect_seconds} s, "
            "which --distributed-timeout-seconds changes.",
        )
        members.roster.announce()


def _without_symmetric_memory(fault: Fault) -> Fault:
    return replace(
        fault,
        message=f"{fault.message} New ranks leave all all-reduces to NCCL, which is slower.",
        fix="Update the driver and restart the scheduler, or pass --disable-custom-all-reduce.",
        is_final=False,
    )


async def refresh_facts(agent: Agent) -> None:
    try:
        async with asyncio.timeout(_FACTS_SECONDS):
            agent.note_facts((await agent.ask(facts=Nothing())).facts)
    except TimeoutError:
        message = f"The worker on {agent.host} has not described its host in {_FACTS_SECONDS} s."
        fix = "On that host, check that nvidia-smi answers and that the install's disk responds."
        raise Failed(Fault("phase-stalled", [agent], message, fix)) from None
