"""`--layout auto`: measures the devices that join, and keeps the cell in the best layout."""

import time

from shardmesh_common import lifeline
from shardmesh_common.tasks import race
from shardmesh_common.wording import listed
from shardmesh_scheduler.bring_up.cell_groups import CellGroups
from shardmesh_scheduler.bring_up.fault import Fault
from shardmesh_scheduler.bring_up.network import probing
from shardmesh_scheduler.layout.choice import Bounds, Shape
from shardmesh_scheduler.layout.estimates import merit
from shardmesh_scheduler.membership.members import DeviceSlot
from shardmesh_scheduler.resharding.policy import (
    GRACE_SECONDS,
    WORTH_A_PAUSE,
    LayoutPolicy,
    Proposals,
    merit_of,
)
from shardmesh_scheduler.resharding.survey import measure_speeds

_SETTLE_SECONDS = 3  # workers that are started together still join a moment apart
_PROBE_AGAIN_SECONDS = 30


class AutoLayout(LayoutPolicy):
    def __init__(self, groups: CellGroups) -> None:
        super().__init__(groups)
        self._is_alone = lifeline.has_parent()  # under `serve`, no other worker will come
        self._bounds = Bounds()
        self._unreachable: list[Fault] = []
        self._probed_at = 0.0
        self._best_merit = 0.0  # when the most devices last served
        self._most_devices = 0

    @property
    def may_recover(self) -> bool:
        return self._state.has_served and not self._no_fit

    def missing(self) -> list[Fault]:
        roster, slots = self._roster, self._roster.usable_slots()
        if self._groups.lifecycles or (slots and not self._no_fit):
            return [roster.loss] if roster.loss and not self._serving_share() else []
        joined = f"{len(slots)} device(s) have joined, on {listed(one.host for one in slots)}."
        message = f"{joined} {self._no_fit}" if slots else "No worker has joined."
        if slots and self._is_alone:
            fix = "Use devices with more memory, a quantized checkpoint or a smaller model."
            return [Fault("out-of-memory", slots, message, fix, is_final=True)]
        return [roster.with_loss(Fault("rank-missing", slots, message, roster.how_to_add(None)))]

    def notes(self) -> list[Fault]:
        found = [f for f in self._unreachable if not any(one.gone.is_set() for one in f.agents)]
        share = self._serving_share()
        if self._loss and 0 < share < 1:
            message = (
                f"{self._loss.message} The cell serves on the other devices, at an estimated "
                f"{share:.0%} of its earlier speed."
            )
            fix = f"{self._loss.fix} The cell grows back by itself."
            hosts = self._loss.diagnosis.hosts
            found.append(Fault("degraded", [], message, fix, other_hosts=hosts))
        return found + self._unready_faults()

    def note_serving(self) -> None:
        serving = sum(len(one.members.slots) for one in self._groups.lifecycles if one.group)
        if serving >= self._most_devices:  # new measurements differ, and are no loss
            self._most_devices, self._best_merit = serving, self._serving_merit()
            self._loss = None

    def _serving_merit(self) -> float:
        return merit_of([one for one in self._groups.lifecycles if one.group])

    def _serving_share(self) -> float:
        return self._serving_merit() / self._best_merit if self._best_merit else 0

    async def _review(self) -> None:
        groups, now = self._groups, time.monotonic()
        await self._survey(now)
        if now - self._lost_at < GRACE_SECONDS:
            return
        stuck = self._stuck()
        working = [one for one in groups.lifecycles if one not in stuck]
        free = [slot for slot in self._free_slots() if slot.speed]
        added = await self._choose(free, self._known_faults(), self._bounds)
        ready = [slot for slot in free if slot.agent.has_stayed]
        if working and ready and self._state.settings.reshard:
            taken = [slot for one in working for slot in one.members.slots]
            anew = await self._choose([*taken, *ready], self._lasting_faults(), Bounds())
            is_better = merit(anew.rates) > WORTH_A_PAUSE * merit_of(working, added.rates)
            if is_better and await self._adopt(anew, "Changing the layout to"):
                if not self._loss:  # the new layout may use fewer devices
                    self._most_devices = 0
                return
        await self._adopt(added, "Adding groups with" if working else "The layout is")
        is_measured = len(free) == len(self._free_slots())
        if not free and not groups.lifecycles:
            self._release_all()
        self._note_no_fit(added.words if is_measured and not (working or added.groups) else "")

    async def _adopt(self, found: Proposals, news: str) -> bool:
        if not await self._change(found, f"{news} {found.words}"):
            return False
        if not self._state.settings.reshard:
            first = found.groups[0].settings
            shape = Shape(first.tensor_parallel_size, first.pipeline_parallel_size)
            self._bounds = Bounds(shape=shape)
        return True

    async def _survey(self, now: float) -> None:
        new = [slot for slot in self._groups.spare_slots() if not slot.speed]
        has_started = all(slot.rank.hello or slot.rank.troubled_at for slot in new)
        newest = max((slot.agent.joined_at for slot in new), default=0)
        if new and has_started and (self._is_alone or now - newest > _SETTLE_SECONDS):
            await self._probe()
            await measure_speeds(new, self._roster, self._state.settings.backend)
        elif self._unreachable and now - self._probed_at > _PROBE_AGAIN_SECONDS:
            await self._probe()

    async def _probe(self) -> None:
        slots: list[DeviceSlot] = self._roster.usable_slots()
        agents = list(dict.fromkeys(slot.agent for slot in slots))

        async def probe() -> None:
            self._unreachable = await probing.survey(agents, slots[0].kind)

        if probing.spans_hosts(agents):
            await race(probe(), *(agent.gone.wait() for agent in agents))
        self._probed_at = time.monotonic()
        self._roster.announce()
