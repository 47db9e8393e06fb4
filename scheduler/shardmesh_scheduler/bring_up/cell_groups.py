"""The groups of a cell, and the forming of groups in the layout that was asked for."""

import asyncio
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Sequence

from shardmesh_common.wording import listed
from shardmesh_scheduler.bring_up import memory
from shardmesh_scheduler.bring_up.fault import Fault, for_clients
from shardmesh_scheduler.bring_up.group_members import GroupMembers
from shardmesh_scheduler.bring_up.lifecycle import CellState, GroupLifecycle
from shardmesh_scheduler.bring_up.placement import place
from shardmesh_scheduler.layout.shares import unequal_if_needed
from shardmesh_scheduler.membership.members import Agent, DeviceSlot
from shardmesh_scheduler.membership.roster import Roster
from shardmesh_scheduler.settings import EngineSettings

_log = logging.getLogger(__name__)
_AVOID_SECONDS = 60


class CellGroups:
    def __init__(
        self,
        roster: Roster,
        state: CellState,
        on_stop: Callable[[], None],
        on_end: Callable[[asyncio.Task[None]], None],
    ) -> None:
        """`on_stop` is each lifecycle's. `on_end` gets a lifecycle's task once that is done."""
        self.roster, self.state = roster, state
        self.lifecycles: dict[GroupLifecycle, asyncio.Task[None]] = {}
        self._on_stop, self._on_end = on_stop, on_end
        self._avoided: list[tuple[Fault, float]] = []

    @property
    def avoided(self) -> list[Fault]:
        """The faults of groups that were dissolved."""
        return [fault for fault, _ in self._avoided]

    @property
    def lately_avoided(self) -> list[Fault]:
        return [fault for fault, _ in self._recent_faults()]

    def _recent_faults(self) -> list[tuple[Fault, float]]:
        return [(f, at) for f, at in self._avoided if time.monotonic() - at < _AVOID_SECONDS]

    def spare_slots(self) -> list[DeviceSlot]:
        taken = {slot for lifecycle in self.lifecycles for slot in lifecycle.members.slots}
        return [slot for slot in self.roster.usable_slots() if slot not in taken]

    def regroup(self) -> None:
        for slots in (one.members.slots for one in self.lifecycles if one.group):
            self._avoided = [(f, at) for f, at in self._avoided if not f.would_meet(slots)]
        if self.state.settings.layout:
            return
        loose = [one for one in self.lifecycles if one.may_be_regrouped and not one.is_degraded]
        if failing := [fault for lifecycle in loose for fault in lifecycle.faults]:
            # If every placement fails, those that were given up must be tried again in time.
            self._avoided = self._recent_faults()
        spare = [slot for slot in self.spare_slots() if not slot.agent.is_held_back]
        free = {*spare, *(slot for one in loose for slot in one.members.slots)}
        pool = [slot for slot in self.roster.usable_slots() if slot in free]
        wanted = place(pool, self.state.settings.group_size, failing + self.avoided)
        for lifecycle in loose:
            if same := next((s for s in wanted if {*s} == {*lifecycle.members.slots}), None):
                wanted.remove(same)
            else:
                self.dissolve(lifecycle)
        for slots in wanted:
            self.form(slots, self.asked_layout(slots))

    def asked_layout(self, slots: Sequence[DeviceSlot]) -> EngineSettings:
        problem, devices = self.state.problem(), memory.devices_of(slots, self.roster, idle=True)
        return unequal_if_needed(problem, devices) if problem and devices else self.state.settings

    def form(self, slots: list[DeviceSlot], settings: EngineSettings) -> GroupLifecycle:
        lifecycle = self.unstarted(slots, settings)
        hosts, name = listed(slot.host for slot in slots), lifecycle.members.id
        layout = f", with {settings.layout_flags()}" * (settings != self.state.settings)
        _log.info("Forming %s from %d rank(s) on %s%s", name, len(slots), hosts, layout)
        task = self.lifecycles[lifecycle] = asyncio.create_task(lifecycle.run())
        task.add_done_callback(self._on_end)
        return lifecycle

    def unstarted(self, slots: list[DeviceSlot], settings: EngineSettings) -> GroupLifecycle:
        taken = {lifecycle.members.id for lifecycle in self.lifecycles}
        name = next(f"g{n}" for n in itertools.count() if f"g{n}" not in taken)
        members = GroupMembers(name, slots, self.roster)
        return GroupLifecycle(members, self.state, settings, self._on_stop, self.spare_slots)

    def dissolve(self, lifecycle: GroupLifecycle) -> None:
        """Its requests move, and nothing is held against them."""
        self._avoided += [(fault, time.monotonic()) for fault in lifecycle.faults]
        self._end(lifecycle, None)

    def drop(self, agent: Agent, loss: Fault) -> None:
        self._avoided = [(fault, at) for fault, at in self._avoided if agent not in fault.agents]
        for lifecycle in [one for one in self.lifecycles if agent in one.members.agents]:
            lifecycle.members.end_attempt([dataclasses.replace(loss, culprits=[agent])])
            self._end(lifecycle, for_clients([loss]))

    def halt(self) -> None:
        for task in self.lifecycles.values():
            task.cancel()

    def _end(self, lifecycle: GroupLifecycle, failure: str | None) -> None:
        self.lifecycles.pop(lifecycle).cancel()
        lifecycle.end(failure)
