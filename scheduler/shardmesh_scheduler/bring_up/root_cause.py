"""When one rank fails, its peers soon fail too. This tells the first from its victims."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardmesh_common.wording import listed
from shardmesh_protos.v1.questions_pb2 import RankState
from shardmesh_scheduler.bring_up import devices
from shardmesh_scheduler.bring_up.fault import Fault
from shardmesh_scheduler.membership.members import DeviceSlot

_LEAST_OVERDUE_SECONDS = 5
_COLLECTIVE_FIXES = {
    "cpu": "Look for a firewall or a proxy that ends connections between the hosts, "
    "and try them with: shardmesh doctor",
    "cuda": "Check that the hosts have the same driver and no GPU errors in dmesg. "
    "For NCCL's full log, run: NCCL_DEBUG=INFO shardmesh doctor",
}
_CORRUPTION_FIX = (
    "Look for memory and NIC errors in dmesg, and try pairs of hosts with: shardmesh doctor"
)


@dataclass(frozen=True)
class RankReport:
    number: int  # in its group
    slot: DeviceSlot
    state: RankState

    def __str__(self) -> str:
        return f"Rank {self.number} with pid {self.state.pid} on {self.slot.host}"

    @property
    def phase(self) -> str:
        rank = self.slot.rank
        if self.state.activity == "capturing":
            return "capturing"  # its message may have died with it
        return rank.phase.name if rank.phase else "starting"

    @property
    def is_in_collective(self) -> bool:
        return self.state.activity in ("connecting", "waiting for peers")

    @property
    def has_stalled(self) -> bool:
        state = self.state
        return not state.ending and 0 < state.limit_seconds < state.quiet_seconds

    @property
    def is_cut_off(self) -> bool:
        return self.slot.rank.is_disconnected and not self.state.ending

    @property
    def failed_by_itself(self) -> bool:
        """An error from within a collective may only say that a peer has gone."""
        state = self.state
        may_be_victim = state.HasField("error") and not state.is_mistake and self.is_in_collective
        return bool(state.ending) and not may_be_victim


def is_false_alarm(reports: Sequence[RankReport], *, move_together: bool) -> bool:
    """Where ranks `move_together`, one may stand still for as long as another is moving."""
    if any(one.state.ending or one.is_cut_off for one in reports):
        return False
    limits = [one.state.limit_seconds for one in reports if one.has_stalled]
    busy = [one.state.quiet_seconds for one in reports if one.state.limit_seconds]
    if any(one.has_stalled and one.state.activity == "loading" for one in reports):
        return False  # it waits for its disk, not for a peer
    return not limits or (move_together and min(busy) < min(limits))


def is_clear(reports: Sequence[RankReport]) -> bool:
    """A dying process closes its sockets before its parent learns why, so it may pay to wait."""
    is_dying = any(one.state.ending or one.is_cut_off for one in reports)
    return not is_dying or any(one.failed_by_itself for one in reports)


def diagnose(reports: Sequence[RankReport]) -> Fault:
    if failed := [one for one in reports if one.failed_by_itself]:
        return _failure(_first(failed), reports)
    if frozen := [one for one in reports if one.state.is_stopped or one.is_cut_off]:
        return _frozen(_first(frozen))
    busy = [one for one in reports if one.state.limit_seconds and not one.state.ending]
    if stuck := [one for one in busy if not one.is_in_collective and _is_overdue(one, reports)]:
        return _stall(max(stuck, key=lambda one: one.state.quiet_seconds), stuck)
    return _collective([one for one in reports if one.is_in_collective] or reports)


def _first(reports: Sequence[RankReport]) -> RankReport:
    return min(reports, key=lambda one: one.slot.rank.troubled_at or math.inf)


def _is_overdue(one: RankReport, reports: Sequence[RankReport]) -> bool:
    """Or it has kept a peer waiting for about as long as that may wait."""
    waited = max(other.state.quiet_seconds for other in reports if other.state.limit_seconds)
    return one.has_stalled or one.state.quiet_seconds > max(waited / 2, _LEAST_OVERDUE_SECONDS)


def _failure(one: RankReport, reports: Sequence[RankReport]) -> Fault:
    state, slot = one.state, one.slot
    error = state.error
    if not error.code:
        message = f"{one}, in the phase {one.phase}, {state.ending.rstrip('.')}.{_evidence(one)}"
        fix = f"New ranks are started. If it recurs, read the worker's log on {slot.host}."
        if state.is_mistake:
            message, fix = f"{one} cannot start.", error.message
        fault = Fault("rank-crashed", [slot], message, fix, is_final=state.is_mistake)
        return replace(fault, is_external=state.was_signalled)
    message = f"{one}: {error.message}"
    if error.code == "collective-wrong":
        slots = [report.slot for report in reports]
        fix = _CORRUPTION_FIX if slot.kind == "cpu" else _COLLECTIVE_FIXES[slot.kind]
        return Fault(error.code, slots, message + _evidence(one), fix)
    if error.code == "device-busy":
        return devices.busy(slot, message)
    if error.code == "out-of-memory":
        message = f"{message} {devices.holders(slot, state.pid)}".strip()
    return Fault(error.code, [slot], message, error.fix, is_final=True)


def _frozen(one: RankReport) -> Fault:
    if one.state.is_stopped:
        cause = "a signal or a debugger has stopped its process."
    else:
        cause = f"its process is alive, but its stream to the scheduler has broken.{_evidence(one)}"
    return Fault(
        "phase-stalled",
        [one.slot],
        f"{one} stopped answering in the phase {one.phase}: {cause}",
        f"New ranks are started. If it recurs, find out what stops them on {one.slot.host}.",
        is_external=one.state.is_stopped,
    )


def _stall(one: RankReport, stuck: Sequence[RankReport]) -> Fault:
    others = listed(other.number for other in stuck if other is not one)
    asleep = ", and all its threads slept" * one.state.is_asleep
    suspect = "disk" if one.state.activity in ("importing", "loading") else "device and its load"
    return Fault(
        "phase-stalled",
        [one.slot],
        f"{one} made no progress for {one.state.quiet_seconds:.0f} s in the phase {one.phase}"
        f"{asleep}{others and f', nor did rank {others}'}.{_evidence(one)}",
        f"New ranks are started. If it recurs, check the {suspect} on {one.slot.host}.",
    )


def _collective(inside: Sequence[RankReport]) -> Fault:
    ranks = listed(f"{one.number} on {one.slot.host}" for one in inside)
    one = _first([one for one in inside if one.state.ending] or inside)
    if one.state.ending:
        event = (
            f"failed in the phase {one.phase}. {one} said: {one.state.error.message.rstrip('.')}"
        )
    else:
        event = f"stood still for {one.state.quiet_seconds:.0f} s in the phase {one.phase}"
    report = next((other for other in inside if other.state.nccl_warnings), one)
    return Fault(
        "collective-stalled",
        [other.slot for other in inside],
        f"A collective of ranks {ranks} {event}.{_evidence(report)}",
        _COLLECTIVE_FIXES[one.slot.kind],
    )


def _evidence(one: RankReport) -> str:
    parts = {"NCCL warned": one.state.nccl_warnings, "Its stack": one.state.stack}
    return "".join(f" {name}: {text.rstrip('.')}." for name, text in parts.items() if text)
