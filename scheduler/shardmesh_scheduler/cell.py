"""Places requests on the groups that serve, and says what is wrong."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection

from shardmesh_common.errors import OperatorError
from shardmesh_common.telemetry.logs import printable
from shardmesh_common.wording import listed
from shardmesh_protos.v1.dispatch_pb2 import AdapterEntry, Interruption, Readiness
from shardmesh_protos.v1.tokens_pb2 import GrammarVocabulary
from shardmesh_scheduler.adapters.store import AdapterStore
from shardmesh_scheduler.bring_up import weights
from shardmesh_scheduler.bring_up.cell_groups import CellGroups
from shardmesh_scheduler.bring_up.fault import Fault, for_clients
from shardmesh_scheduler.bring_up.group_members import GroupMembers
from shardmesh_scheduler.bring_up.lifecycle import CellState
from shardmesh_scheduler.membership.members import Agent, DeviceSlot
from shardmesh_scheduler.membership.roster import Roster
from shardmesh_scheduler.resharding.auto import AutoLayout
from shardmesh_scheduler.resharding.fixed import FixedLayout
from shardmesh_scheduler.serving.group import MAX_WAITING, Group
from shardmesh_scheduler.serving.request import Request
from shardmesh_scheduler.telemetry.status_updates import StatusUpdates

_PROGRESS_SECONDS = 0.5
_TRIES_WITH_PROGRESS = 4  # for each group. A start that fails more often prolongs no wait.
_BALANCE_SECONDS = 0.25


class Cell:
    def __init__(self, roster: Roster, state: CellState, *, gives_up: bool) -> None:
        """If it `gives_up`, a fault that no retry can fix ends it."""
        self.roster = roster
        self.model = state.model
        self.adapters = AdapterStore(state.model)
        self._groups = CellGroups(roster, state, self._tell_routers, self._pass_on_error)
        self._layout = (AutoLayout if state.settings.layout else FixedLayout)(self._groups)
        self.lifecycles = self._groups.lifecycles
        self.router_faults: dict[object, Fault] = {}
        self.watchers: set[Callable[[Readiness], None]] = set()
        self.readiness = Readiness()
        self._state = state
        self._gives_up = gives_up
        self._progress, self._progress_at = 0, 0.0
        self._updates = StatusUpdates()
        self._outcome: asyncio.Future[None] = asyncio.Future()
        self._idle: set[Group] = set()
        self._is_due = False
        self._drain_seconds: float | None = None
        self._groups_before_loss = 0
        roster.on_change, roster.on_leave = self._review_soon, self._drop
        roster.on_progress = self._note_progress
        self._review()

    async def run(self) -> None:
        resharding = asyncio.create_task(self._layout.run())
        resharding.add_done_callback(self._pass_on_error)
        try:
            while not (await asyncio.wait([self._outcome], timeout=_BALANCE_SECONDS))[0]:
                self._balance()
                self._use_idle_time()
                requests = (one for group in self.groups for one in group.requests.values())
                if self.adapters.expire(one.adapter.digest for one in requests if one.adapter):
                    self._tell_routers()
            self._outcome.result()
        finally:
            self._outcome.cancel()
            resharding.cancel()
            self._groups.halt()

    def begin_drain(self, seconds: float) -> None:
        self._drain_seconds = seconds
        self._tell_routers()

    async def change_adapter(self, asked: AdapterEntry) -> AdapterEntry:
        entry = await self.adapters.change(asked)
        self._tell_routers()
        return entry

    def use_vocabulary(self, vocabulary: GrammarVocabulary) -> None:
        """Every router sends the same."""
        if not self._state.grammar_vocabulary:
            self._state.grammar_vocabulary = vocabulary
            for group in self.groups:
                group.grammars.load(vocabulary, later=self.roster.carries_on)

    @property
    def groups(self) -> list[Group]:
        return [lifecycle.group for lifecycle in self.lifecycles if lifecycle.group]

    def submit(self, request: Request) -> None:
        needed = request.sequence.max_length - 1  # the last token is never cached
        fitting = [group for group in self.groups if group.capacity >= needed]
        if not fitting:  # its router has not heard yet
            reason = self._assess().reason or "The only group with a large enough KV cache is gone."
            request.hand_back(Interruption(reason=reason))
        elif not (free := [group for group in fitting if group.has_room_for(request)]):
            request.refuse(f"{MAX_WAITING} requests are already waiting.")
        else:
            (min(free, key=lambda one: one.cost_of(request)) if free[1:] else free[0]).add(request)

    def cancel(self, request: Request) -> None:
        for group in self.groups:
            group.cancel(request)

    def give_back(self, requests: Collection[Request], most: int) -> None:
        """Hand back some of these that have not started."""
        movable = [(g, one) for g in self.groups for one in g.movable() if one in requests]
        for group, request in movable[:most]:
            group.withdraw(request)
            request.hand_back(Interruption(is_planned=True))

    def _balance(self) -> None:
        """Move requests that have not started to a group that has no queue."""
        for idle in [group for group in self.groups if not group.waiting]:
            busiest = max(self.groups, key=lambda group: group.waiting)
            excess = len(busiest.requests) * idle.speed - len(idle.requests) * busiest.speed
            if (count := int(excess / (busiest.speed + idle.speed))) < 1:
                continue
            givable = (one for one in busiest.movable() if busiest.would_give(one, idle))
            for request in itertools.islice(givable, count):
                busiest.withdraw(request)
                idle.add(request)
            idle.send_steps()

    def _use_idle_time(self) -> None:
        """A group that has only just formed is empty too, until its requests come back."""
        was_idle, self._idle = self._idle, {group for group in self.groups if not group.requests}
        for group in was_idle & self._idle:
            group.grammars.send_vocabulary()

    def send_steps(self) -> None:
        for group in self.groups:
            group.send_steps()

    def faults(self) -> list[Fault]:
        """Those that keep groups from serving, then those that are worked around."""
        roster, spare = self.roster, self.spare_slots()
        found = roster.exclusions()
        if not found:
            found += self._layout.missing()
        elif roster.loss:
            found.append(roster.loss)
        found += [fault for lifecycle in self.lifecycles for fault in lifecycle.faults]
        found += filter(None, map(weights.stalled, roster.agents.values()))
        idle = {*spare, *(slot.agent for slot in spare)}
        found += [fault for fault in self._groups.avoided if idle & {*fault.culprits}]
        found += self.router_faults.values()
        notes = [note for lifecycle in self.lifecycles for note in lifecycle.notes]
        found += filter(None, [*self._layout.notes(), *notes, self._state.graphs_given_up])
        return list({str(fault): fault for fault in found}.values())

    def _review_soon(self) -> None:
        """Not at once, since the caller may be a lifecycle that the review ends."""
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        self._is_due = False
        if self._outcome.done():
            return
        self._groups.regroup()
        self._layout.note_serving()
        self._weigh_groups()
        faults = self.faults()
        is_hopeless = self._gives_up and not self.groups and not self._layout.may_recover
        if is_hopeless and (final := [fault for fault in faults if fault.is_final]):
            self._outcome.set_exception(OperatorError(printable(str(final[0]))))
            self._groups.halt()
            return
        self._updates.post(faults)
        if len(self.groups) >= max(1, self._groups_before_loss):  # a spare has taken over
            self.roster.loss, self._groups_before_loss = None, 0
        self._tell_routers()

    def _weigh_groups(self) -> None:
        speeds = {one.group: one.rates.single for one in self.lifecycles if one.group and one.rates}
        for group, speed in speeds.items():
            group.speed = speed / max(speeds.values())

    def _note_progress(self, agent: Agent) -> None:
        """Routers count the time that a request may wait from here."""
        forming = any(one.is_advancing and agent in one.members.agents for one in self.lifecycles)
        is_hopeful = self._state.attempts <= _TRIES_WITH_PROGRESS * len(self.lifecycles)
        if forming and is_hopeful and time.monotonic() - self._progress_at > _PROGRESS_SECONDS:
            self._progress, self._progress_at = self._progress + 1, time.monotonic()

    def _tell_routers(self) -> None:
        readiness = self._assess()
        readiness.fingerprint, readiness.progress = self._state.identity.fingerprint, self._progress
        readiness.adapters.extend(self.adapters.entries.values())
        readiness.adapter_digests.extend(self.adapters.contents)
        if self._drain_seconds is not None:
            readiness.is_draining, readiness.drain_seconds = True, self._drain_seconds
        if readiness != self.readiness:
            self.readiness = readiness
            for watcher in self.watchers:
                watcher(readiness)

    def _assess(self) -> Readiness:
        if capacity := max((group.capacity for group in self.groups), default=0):
            longest = min(self.model.max_length, capacity)
            return Readiness(ready=True, max_model_len=longest, groups=len(self.groups))
        found = {phase for lifecycle in self.lifecycles for phase in _phases(lifecycle.members)}
        phases = listed(sorted(found)) or "measuring"
        starting = (
            f"The mesh is not up yet: its workers are in the phase {phases}. Try again shortly."
        )
        faults = self.faults()
        return Readiness(
            reason=for_clients(faults) or starting,
            max_model_len=self.model.max_length,
            diagnosis=faults[0].diagnosis if faults else None,
        )

    def spare_slots(self) -> list[DeviceSlot]:
        return self._groups.spare_slots()

    def _pass_on_error(self, task: asyncio.Task[None]) -> None:
        """A bug in bring-up must end the scheduler, not leave a group waiting for ever."""
        if not task.cancelled() and (error := task.exception()) and not self._outcome.done():
            self._outcome.set_exception(error)

    def _drop(self, agent: Agent, loss: Fault) -> None:
        if self.roster.loss is loss:
            self._groups_before_loss = max(self._groups_before_loss, len(self.groups))
        self._layout.note_loss(agent, loss)
        self._groups.drop(agent, loss)


def _phases(members: GroupMembers) -> set[str]:
    return {members.phase_of(slot).name for slot in members.slots} - {"serving"} or {"starting"}
