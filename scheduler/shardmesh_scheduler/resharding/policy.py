"""What the two layout policies share: choosing among device slots, and changing groups safely."""

import abc
import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from shardmesh_common.tasks import in_background, race
from shardmesh_common.telemetry.history import log_event
from shardmesh_scheduler.bring_up.cell_groups import CellGroups
from shardmesh_scheduler.bring_up.checks import refresh_facts
from shardmesh_scheduler.bring_up.fault import Failed, Fault
from shardmesh_scheduler.bring_up.lifecycle import GroupLifecycle
from shardmesh_scheduler.layout import shares
from shardmesh_scheduler.layout.choice import Bounds, choose
from shardmesh_scheduler.layout.estimates import Rates, merit
from shardmesh_scheduler.layout.hardware import HostDevice
from shardmesh_scheduler.membership.members import Agent, DeviceSlot
from shardmesh_scheduler.resharding.survey import hardware_of
from shardmesh_scheduler.settings import EngineSettings

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
GRACE_SECONDS = 3  # for a spare, or for a worker that only restarts
_RETRY_SECONDS = 10  # after hosts have failed the checks
WORTH_A_PAUSE = 1.1  # times the present speed


@dataclass(frozen=True)
class Proposal:
    slots: list[DeviceSlot]
    settings: EngineSettings
    rates: Rates | None = None

    def is_like(self, lifecycle: GroupLifecycle) -> bool:
        return (self.slots, self.settings) == (lifecycle.members.slots, lifecycle.settings)


@dataclass(frozen=True)
class Proposals:
    groups: Sequence[Proposal] = ()
    words: str = ""  # the flags and the reason, or without groups, why the model does not fit

    @property
    def rates(self) -> list[Rates]:
        return [one.rates for one in self.groups if one.rates]


class LayoutPolicy(abc.ABC):
    def __init__(self, groups: CellGroups) -> None:
        self._groups, self._roster, self._state = groups, groups.roster, groups.state
        self._loss: Fault | None = None  # the last
        self._lost_at = float("-inf")
        self._broken: list[Fault] = []  # they stand until a worker restarts
        self._unready: list[tuple[Fault, float]] = []  # found by checks, which are repeated
        self._chosen: dict[object, Proposals] = {}
        self._reviewed: object = None
        self._no_fit = ""  # why the devices that are free can form no group that is needed

    async def run(self) -> None:
        await race(self._keep_reviewing(), self._watch_memory())

    async def _watch_memory(self) -> None:
        """Another process may give back the memory of a device that no group has."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            is_needed = self._no_fit or self._state.settings.layout
            for agent in {slot.agent for slot in self._groups.spare_slots() if is_needed}:
                with contextlib.suppress(Failed):  # the bring-up of its next group will say so
                    await race(refresh_facts(agent), agent.gone.wait())

    async def _keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for agent in self._roster.agents.values():
                if agent.is_held_back and agent.has_stayed:
                    self._release([agent])
            self._reviewed = self._situation()
            await self._review()

    def note_loss(self, agent: Agent, loss: Fault) -> None:
        """Before its groups end. A host that has been silent has had its grace already."""
        if any(agent in one.members.agents for one in self._groups.lifecycles):
            self._loss, self._lost_at = loss, time.monotonic() - agent.silent_seconds
        self._broken = [fault for fault in self._broken if agent not in fault.agents]
        self._unready = [(f, at) for f, at in self._unready if agent not in f.agents]
        self._chosen.clear()

    @abc.abstractmethod
    def note_serving(self) -> None:
        """After each change, since a group may fail before the next review."""

    @abc.abstractmethod
    async def _review(self) -> None: ...

    @abc.abstractmethod
    def missing(self) -> list[Fault]:
        """Why the cell has too few groups."""

    @abc.abstractmethod
    def notes(self) -> list[Fault]:
        """Why it serves with less than it could."""

    @property
    @abc.abstractmethod
    def may_recover(self) -> bool:
        """Whether another layout may yet get round a fault that no retry can fix."""

    def _release(self, agents: Collection[Agent]) -> None:
        for agent in agents:
            agent.is_held_back, agent.held_until = False, 0
            self._roster.announce()

    def _release_all(self) -> None:
        self._release([one for one in self._roster.agents.values() if one.is_held_back])

    def _note_no_fit(self, why: str) -> None:
        if why:
            self._release_all()
        if why != self._no_fit:
            self._no_fit = why
            self._roster.announce()

    def _situation(self) -> object:
        """Choices and checks take time, and are void if this changes meanwhile."""
        lifecycles = [(one, bool(one.stuck_seconds)) for one in self._groups.lifecycles]
        return lifecycles, [*self._roster.agents.values()]

    def _stuck(self) -> list[GroupLifecycle]:
        return [one for one in self._groups.lifecycles if one.stuck_seconds > GRACE_SECONDS]

    def _free_slots(self) -> list[DeviceSlot]:
        spare = [slot for slot in self._groups.spare_slots() if not slot.agent.is_held_back]
        return spare + [slot for one in self._stuck() for slot in one.members.slots]

    def _known_faults(self) -> list[Fault]:
        """Those that a group which is needed at once should stay clear of."""
        stuck = [fault for one in self._stuck() for fault in one.faults]
        return [*stuck, *self._groups.lately_avoided, *self._lasting_faults()]

    def _lasting_faults(self) -> list[Fault]:
        """Those that are not worth checking again yet."""
        recent = time.monotonic() - _RETRY_SECONDS
        return [*self._broken, *(fault for fault, at in self._unready if at > recent)]

    async def _choose(
        self, slots: Sequence[DeviceSlot], avoided: Sequence[Fault], bounds: Bounds
    ) -> Proposals:
        problem = self._state.problem()
        hardware, slot_of = hardware_of(slots, self._roster)
        if not problem or not hardware.devices:
            return Proposals(words="Their memory is not known." if slots else "")
        # Running out of memory is a fault of the layout, and not of the device.
        avoided = [fault for fault in avoided if fault.code != "out-of-memory"]
        key = (
            *((slot, one.memory.free >> 28) for one, slot in slot_of.items()),
            frozenset(tuple(fault.culprits) for fault in avoided),
            *(frozenset(hardware.links), bounds, problem.stored_dtype),
        )
        if key in self._chosen:
            return self._chosen[key]

        def allows(devices: Sequence[HostDevice]) -> bool:
            return not any(f.would_meet([slot_of[one] for one in devices]) for f in avoided)

        bounded = replace(bounds, allows=allows)
        if choice := await in_background(lambda: choose(problem, hardware, bounded)):
            groups = [
                Proposal([slot_of[device] for device in one.devices], one.settings, one.rates)
                for one in choice.replicas
            ]
            found = Proposals(groups, f"{choice.flags}. {choice.reason}")
        elif avoided:
            found = Proposals(words="No layout both fits and gets round their faults.")
        else:
            found = Proposals(words=shares.shortfall(problem, [one.memory for one in slot_of]))
        self._chosen = dict([*self._chosen.items()][-7:]) | {key: found}
        return found

    async def _change(self, wanted: Proposals, news: str) -> bool:
        """Form these groups in place of those that have their slots, unless the checks fail."""
        groups = self._groups
        new = [one for one in wanted.groups if not any(map(one.is_like, groups.lifecycles))]
        slots = {slot for one in new for slot in one.slots}
        replaced = [one for one in groups.lifecycles if slots & {*one.members.slots}]
        if not new or self._situation() != self._reviewed:
            return False
        if any(not one.stuck_seconds for one in replaced) and not await self._pass(new):
            return False
        log_event(_log, logging.INFO, news)
        for lifecycle in replaced:
            self._give_up(lifecycle, slots)
        for one in new:
            groups.form(one.slots, one.settings).rates = one.rates
        self._unready.clear()
        self._roster.announce()
        return True

    def _give_up(self, lifecycle: GroupLifecycle, reused: Collection[DeviceSlot]) -> None:
        if lifecycle.stuck_seconds:
            self._loss = lifecycle.faults[0]
            lasting = filter(lifecycle.needs_ranks_to_find, lifecycle.faults)
            self._broken += [fault for fault in lasting if not fault.would_meet([*reused])]
            left_out = {slot.agent for slot in lifecycle.members.slots if slot not in reused}
            self._roster.hold_back(left_out - {slot.agent for slot in reused})
        self._groups.dissolve(lifecycle)

    async def _pass(self, proposals: Sequence[Proposal]) -> bool:
        """The checks and downloads that need no rank, while the present groups go on serving."""

        async def check() -> None:
            for one in proposals:
                await self._groups.unstarted(one.slots, one.settings).check_hosts()

        try:  # A download can take an hour, and a loss meanwhile must not wait for it.
            changed = self._roster.changed.until(lambda: self._situation() != self._reviewed)
            await race(check(), changed)
        except Failed as failed:
            self._unready = [(fault, time.monotonic()) for fault in failed.faults]
            self._roster.announce()
            return False
        return self._situation() == self._reviewed

    def _unready_faults(self) -> list[Fault]:
        return [fault for fault, _ in self._unready]


def merit_of(lifecycles: Collection[GroupLifecycle], more: Sequence[Rates] = ()) -> float:
    return merit([*(one.rates for one in lifecycles if one.rates), *more])
