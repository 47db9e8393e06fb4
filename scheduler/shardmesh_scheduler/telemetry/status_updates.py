"""Logs each diagnosis once, here and on the workers concerned, however often it is found again."""

import asyncio
import logging
import re
from collections.abc import Sequence

from shardmesh_common.telemetry.history import log_event
from shardmesh_scheduler.bring_up.fault import Fault
from shardmesh_scheduler.telemetry import metrics

_log = logging.getLogger(__name__)
# Workers that are started together still join a moment apart.
_JOIN_GRACE_SECONDS = 5


class StatusUpdates:
    def __init__(self) -> None:
        self._standing: dict[object, asyncio.Handle | None] = {}

    def post(self, faults: Sequence[Fault]) -> None:
        """`faults` are all that are active now."""
        current = {_identity(fault): fault for fault in faults}
        for key in self._standing.keys() - current.keys():
            if pending := self._standing.pop(key):
                pending.cancel()
        for key, fault in current.items():
            if key in self._standing:
                continue
            self._standing[key] = None
            if fault.code == "rank-missing" and not fault.other_hosts:
                loop = asyncio.get_running_loop()
                self._standing[key] = loop.call_later(_JOIN_GRACE_SECONDS, _publish, fault)
            else:
                _publish(fault)


def _identity(fault: Fault) -> object:
    """Pids, times, free memory and the library's words differ from one try to the next."""
    cause = re.sub(r"\d+", "", re.split(r" said: | Its stack: | NCCL warned: ", fault.message)[0])
    fix = "" if fault.code == "degraded" else fault.fix  # which follows the group's way back
    return fault.code, tuple(fault.culprits), cause, re.sub(r"\d+", "", fix)


def _publish(fault: Fault) -> None:
    log_event(_log, logging.WARNING, str(fault))
    metrics.DIAGNOSES.labels(fault.code).inc()
    for agent in fault.agents:
        agent.tell(diagnosis=fault.diagnosis)
