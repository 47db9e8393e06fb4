"""For a layout that the operator has set: shrink a group that has lost ranks, and grow it back."""

import logging
import math
import time
from dataclasses import replace

from shardmesh_common.telemetry.history import log_event
from shardmesh_common.wording import listed, size
from shardmesh_scheduler.bring_up import memory
from shardmesh_scheduler.bring_up.cell_groups import CellGroups
from shardmesh_scheduler.bring_up.fault import Fault
from shardmesh_scheduler.bring_up.lifecycle import GroupLifecycle
from shardmesh_scheduler.bring_up.placement import in_rank_order, place
from shardmesh_scheduler.layout.choice import Bounds
from shardmesh_scheduler.layout.estimates import Rates, merit, rates_of
from shardmesh_scheduler.membership.members import DeviceSlot
from shardmesh_scheduler.resharding.policy import (
    GRACE_SECONDS,
    WORTH_A_PAUSE,
    LayoutPolicy,
    Proposal,
    Proposals,
    merit_of,
)
from shardmesh_scheduler.resharding.survey import hardware_of

_log = logging.getLogger(__name__)
# A group of which nothing is left after so long has been removed, and is not begun again in part.
_SCALED_DOWN_SECONDS = 600
_FALLBACK_MARGIN = 1.5  # transformers' classes split only some weights, and have no memory plan


class FixedLayout(LayoutPolicy):
    def __init__(self, groups: CellGroups) -> None:
        super().__init__(groups)
        self._size = self._state.settings.group_size
        self._is_on = self._state.settings.reshard and self._size > 1
        self._expected = 0  # the groups that have served together
        self._carried_on = 0  # the slots that served for this scheduler's predecessor
        self._whole_rates: Rates | None = None  # of a group in the layout that was asked for
        self._whole_tokens = self._weight_bytes = 0
        self._last_epoch = 0

    @property
    def may_recover(self) -> bool:
        return self._is_on and self._expected > 0 and not self._no_fit

    def missing(self) -> list[Fault]:
        found = self._roster.loss
        if len(self._groups.lifecycles) < self._state.settings.data_parallel_size:
            found = self._roster.too_few(self._groups.spare_slots(), self._size)
        if found and self._no_fit and not self._stuck():
            no_fit = f"The group cannot go on with the ranks that are left. {self._no_fit}"
            found = replace(found, message=f"{found.message} {no_fit}")
        return [found] if found else []

    def notes(self) -> list[Fault]:
        found = [
            self._degraded(one) for one in self._groups.lifecycles if one.is_degraded and one.group
        ]
        return found + self._unready_faults() * bool(found)

    def _degraded(self, lifecycle: GroupLifecycle) -> Fault:
        assert lifecycle.group
        members, loss, flags = lifecycle.members, self._loss, lifecycle.settings.layout_flags()
        sentences = [
            f"{members.id} serves on {len(members.slots)} of its {self._size} ranks, on "
            f"{listed(one.host for one in members.agents)}, with {flags}.",
            loss.message if loss else "The others have not joined since the scheduler started.",
        ]
        if lifecycle.rates and self._whole_rates:
            share = merit([lifecycle.rates]) / merit([self._whole_rates])
            sentences.append(f"Its speed is estimated at {share:.0%} of the whole group's.")
        before = f", and held {self._whole_tokens}" * bool(self._whole_tokens)
        sentences.append(f"Its KV cache holds {lifecycle.group.capacity} tokens{before}.")
        spare = self._groups.spare_slots()
        if (needed := self._size - len(members.slots) - len(spare)) > 0:
            fix = f"It grows back once {needed} more rank(s) have joined. "
            fix += self._roster.how_to_add(needed)
        elif held := [slot.agent for slot in spare if not slot.agent.has_stayed]:
            seconds = math.ceil(max(agent.held_until for agent in held) - time.monotonic())
            fix = f"It grows back in {seconds} s, if {listed(one.host for one in held)} stays."
        else:
            fix = "It grows back once the spare ranks have the weights and pass the checks."
            if self._broken:
                fix += " Fix what the other diagnoses name, and restart that worker."
        hosts = loss.diagnosis.hosts if loss else ()
        return Fault("degraded", members.slots, " ".join(sentences), fix, other_hosts=hosts)

    async def _review(self) -> None:
        if not self._is_on:
            self._release_all()
            return
        lifecycles, stuck = self._groups.lifecycles, self._stuck()
        degraded = [one for one in lifecycles if one.is_degraded]
        if degraded and len(self._whole()) + len(degraded) > self._expected:
            news = f"A whole group serves again, so {degraded[-1].members.id} is dissolved."
            log_event(_log, logging.INFO, news)
            self._groups.dissolve(degraded[-1])
            self._roster.announce()
        elif not (degraded and await self._grow(degraded)):
            await self._shrink(self._expected - len(lifecycles) + len(stuck))

    def _whole(self) -> list[GroupLifecycle]:
        return [one for one in self._groups.lifecycles if one.group and not one.is_degraded]

    def note_serving(self) -> None:
        whole = self._whole()
        if not self._state.has_served:
            slots = self._roster.usable_slots()
            served = sum(self._roster.has_served_before(slot.agent) for slot in slots)
            if served > self._carried_on:
                self._carried_on, self._expected = served, math.ceil(served / self._size)
        self._expected = max(self._expected, len(whole))
        if whole and (group := whole[0].group) and group.epoch != self._last_epoch:
            self._last_epoch, self._whole_tokens = group.epoch, group.capacity
            self._weight_bytes = sum(rank.ready.weight_bytes for rank in group.ranks if rank.ready)
            self._whole_rates = self._estimate(whole[0])
        for lifecycle in whole:
            lifecycle.rates = self._whole_rates

    def _estimate(self, lifecycle: GroupLifecycle) -> Rates | None:
        problem, slots = self._state.problem(), lifecycle.members.slots
        hardware, _ = hardware_of(slots, self._roster)
        if not problem or len(hardware.devices) < len(slots):
            return None
        return rates_of(problem, hardware, hardware.devices, lifecycle.settings, self._whole_tokens)

    async def _shrink(self, lacking: int) -> None:
        free, no_fit = self._free_slots(), ""
        if not free and not self._groups.lifecycles:
            self._release_all()
        elif lacking > 0 and not free:
            if time.monotonic() - self._lost_at > _SCALED_DOWN_SECONDS:
                self._expected = max(1, len(self._groups.lifecycles))
        elif lacking > 0 and self._has_waited(free):
            found = await self._smaller(free, self._known_faults(), lacking)
            if found.groups:
                await self._change(found, f"Going on with the ranks that are left: {found.words}")
            else:
                no_fit = found.words
        self._note_no_fit(no_fit)

    def _has_waited(self, free: list[DeviceSlot]) -> bool:
        """Also for the peers of a worker that has only just joined."""
        last = max(self._lost_at, *(slot.agent.joined_at for slot in free))
        return time.monotonic() - last > GRACE_SECONDS

    async def _grow(self, degraded: list[GroupLifecycle]) -> bool:
        own = [slot for one in degraded for slot in one.members.slots]
        spare = [
            s for s in self._free_slots() if s not in own and s.agent.has_stayed and s.rank.hello
        ]
        if not spare and not degraded[1:]:
            return False
        lasting = self._lasting_faults()
        for slots in place(
            [*own, *spare], self._size, self._known_faults() + self._unready_faults()
        ):
            if {*slots} & {*own} and not any(fault.would_meet(slots) for fault in lasting):
                whole = Proposals([Proposal(slots, self._groups.asked_layout(slots))])
                hosts = listed(slot.host for slot in slots)
                return await self._change(whole, f"Growing back to {self._size} ranks, on {hosts}.")
        found = await self._smaller([*own, *spare], lasting, len(degraded))
        working = [one for one in degraded if not one.stuck_seconds]
        is_better = merit(found.rates) > WORTH_A_PAUSE * merit_of(working)
        return is_better and await self._change(found, f"Growing back in part: {found.words}")

    async def _smaller(self, slots: list[DeviceSlot], avoided: list[Fault], most: int) -> Proposals:
        if self._state.model.architecture:
            return await self._choose(slots, avoided, Bounds(self._size - 1, most))
        usable = [
            slot for slot in in_rank_order(slots) if not any(f.would_meet([slot]) for f in avoided)
        ]
        groups = place(usable, min(len(usable), self._size - 1) or 1, avoided)
        devices = groups and memory.devices_of(groups[0], self._roster, idle=True)
        if not devices or not self._weight_bytes:
            return Proposals(words="The memory that this model would need there is not known.")
        needed = _FALLBACK_MARGIN * self._weight_bytes / len(devices)
        if (lacking := needed - min(one.free // one.ranks for one in devices)) > 0:
            return Proposals(words=f"Each would need about {size(lacking)} more memory.")
        settings = self._state.settings.laid_out(len(devices), 1)
        return Proposals([Proposal(groups[0], settings)], f"{settings.layout_flags()}.")
