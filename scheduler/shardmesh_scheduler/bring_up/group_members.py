"""The device slots of one group, and waits on their ranks that always end."""

import asyncio
import enum
import logging
from collections.abc import Callable, Sequence

from shardmesh_common.tasks import forever, race, together
from shardmesh_protos.v1.membership_pb2 import Phase
from shardmesh_protos.v1.questions_pb2 import RanksQuestion, RankState
from shardmesh_scheduler.bring_up import root_cause
from shardmesh_scheduler.bring_up.fault import Failed, Fault
from shardmesh_scheduler.bring_up.root_cause import RankReport
from shardmesh_scheduler.membership.members import Agent, DeviceSlot, Rank
from shardmesh_scheduler.membership.roster import Roster
from shardmesh_scheduler.telemetry.attempt_trace import AttemptTrace

_log = logging.getLogger(__name__)
_AWAIT_CAUSE_SECONDS = (0.05, 0.2, 0.75)
_ANSWER_SECONDS, _POLL_SECONDS = 3, 0.25


class Stage(enum.IntEnum):
    """The states of a group, in order. Workers join before the group exists."""

    COMPARING = enum.auto()
    PROBING = enum.auto()
    STARTING = enum.auto()  # waiting for ranks that still import torch
    TRIAL = enum.auto()
    LOADING = enum.auto()
    WARMING = enum.auto()
    SERVING = enum.auto()

    def __str__(self) -> str:
        return self.name.lower()


class RankFailed(Failed):
    def __init__(self, fault: Fault, phases: set[str]) -> None:
        super().__init__(fault)
        self.phases = phases  # those that the group's ranks were in


class GroupMembers:
    def __init__(self, id: str, slots: list[DeviceSlot], roster: Roster) -> None:
        self.id = id
        self.slots = slots
        self.roster = roster
        self.agents = list(dict.fromkeys(slot.agent for slot in slots))
        self.kind = slots[0].kind
        self.epoch = next(roster.epochs)
        self.stage = self.furthest = Stage.COMPARING  # the latter, since the last fault
        self.is_quiet = False  # its hosts are only checked, and it may never form
        self._logged: set[Stage] = set()
        self._trace = AttemptTrace(id)

    @property
    def ranks(self) -> list[Rank]:
        return [slot.rank for slot in self.slots]

    def phase_of(self, slot: DeviceSlot) -> Phase:
        if slot.rank.phase:
            return slot.rank.phase
        is_fetching = slot.agent.phase.name in ("downloading", "hashing")
        if is_fetching and self.stage == Stage.LOADING:
            return slot.agent.phase
        return Phase(name=str(self.stage if self.stage <= Stage.LOADING else Stage.STARTING))

    def enter(self, stage: Stage) -> None:
        self.stage, self.furthest = stage, max(stage, self.furthest)
        self._note_phases()
        # Checks repeat every few seconds.
        if stage not in self._logged and stage != Stage.SERVING and not self.is_quiet:
            self._logged.add(stage)
            _log.info("%s, epoch %d: %s", self.id, self.epoch, stage)
        self.roster.announce()

    def end_attempt(self, faults: Sequence[Fault] = ()) -> dict[str, str]:
        """Export its trace, and return the fields that lead from the log to that."""
        return self._trace.end(self.epoch, faults)

    def _note_phases(self) -> None:
        if self.stage == Stage.SERVING:
            return
        phases = {slot: self.phase_of(slot).name for slot in self.slots}
        if self.stage == Stage.TRIAL:  # a rank gets its own phase only once rank 0 can be met
            phases |= {slot: "connecting" for slot in self.slots if not slot.rank.phase}
        self._trace.note(phases)

    def renew(self) -> bool:
        """Replace the ranks that cannot join a new epoch, and say whether there were any."""
        spent = [
            slot
            for slot in self.slots
            if slot.rank.is_spent or slot.rank.troubled_at or slot.rank.build != slot.agent.build
        ]
        for slot in spent:
            slot.restart()
        if spent:
            self.epoch = next(self.roster.epochs)
            self._logged.clear()
        return bool(spent)

    async def until(self, condition: Callable[[], object]) -> None:
        """Agents hold the deadlines: a rank that ends or stalls makes this raise RankFailed."""

        def is_over() -> object:
            self._note_phases()
            return self.is_troubled or condition()

        while True:
            await self.roster.changed.until(is_over)
            if not self.is_troubled:
                return
            await self._investigate()

    async def until_all(self, condition: Callable[[Rank], object]) -> None:
        await self.until(lambda: all(map(condition, self.ranks)))

    @property
    def is_troubled(self) -> bool:
        return any(rank.troubled_at for rank in self.ranks)

    async def _investigate(self) -> None:
        suspects = [rank for rank in self.ranks if rank.troubled_at]
        reports = await self.examine(with_stacks=False)
        move_together = Stage.TRIAL <= self.stage <= Stage.WARMING
        if root_cause.is_false_alarm(reports, move_together=move_together):
            for rank in suspects:
                if not (rank.is_disconnected or rank.has_ended):  # while it was examined
                    rank.troubled_at = None
            self.roster.announce()
            return
        for seconds in _AWAIT_CAUSE_SECONDS:
            if not root_cause.is_clear(reports):
                await asyncio.sleep(seconds)
                reports = await self.examine(with_stacks=False)
        if not any(report.failed_by_itself for report in reports):
            # Only the stacks are taken: a rank that moves at this last moment is still the cause.
            interrupted = await self.examine(with_stacks=True)
            for report, later in zip(reports, interrupted, strict=True):
                report.state.stack = later.state.stack
        raise RankFailed(root_cause.diagnose(reports), {report.phase for report in reports})

    async def examine(
        self, *, with_stacks: bool, with_connections: bool = False
    ) -> list[RankReport]:
        states: dict[DeviceSlot, RankState] = {}

        async def ask(agent: Agent) -> None:
            own = [slot for slot in self.slots if slot.agent is agent]
            question = RanksQuestion(
                slots=[slot.index for slot in own],
                with_stacks=with_stacks,
                with_connections=with_connections,
            )
            states.update(zip(own, (await agent.ask(ranks=question)).ranks, strict=True))

        # Streams are waiting, so a host that is cut off must not have a heartbeat's whole time.
        seconds = _ANSWER_SECONDS * (2 if with_stacks or with_connections else 1)
        await together(*(race(ask(one), self._give_up(one, seconds)) for one in self.agents))
        return [RankReport(number, slot, states[slot]) for number, slot in enumerate(self.slots)]

    async def _give_up(self, agent: Agent, seconds: float) -> None:
        """Its loss ends the group. Polls are counted, so a pause of the scheduler drops nobody."""
        if self.stage == Stage.SERVING and not agent.is_local:
            for _ in range(round(seconds / _POLL_SECONDS)):
                await asyncio.sleep(_POLL_SECONDS)
            agent.given_up.set()
        await forever()
