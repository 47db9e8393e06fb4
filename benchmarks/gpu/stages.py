"""Runs the phases of `gpu-check` in turn, and keeps the report and the packed logs current."""

import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.child import Child, stop
from benchmarks.gpu.report import Report, describe, pack_logs

_STOP_SECONDS = 10
_PACK_SECONDS = 2


class Phase(NamedTuple):
    stages: dict[str, list[str]]  # Python's arguments, by the stage's name
    at_once: int = 1


class Stages:
    def __init__(self, report: Report, archive: Path, logs: Path, env: dict[str, str]) -> None:
        self._report = report
        self._archive = archive
        self._logs = logs
        self._env = env
        self._running: dict[str, Child] = {}
        self._printed_figures = 0
        self._next_packing = 0.0

    def run(self, phases: list[Phase], seconds: float) -> None:
        """Stages have ended within `seconds`, or a moment later if one has to be killed.

        Each phase has an equal share, and what earlier ones leave.
        """
        deadline, own = time.monotonic(), seconds / len(phases)
        for phase in phases:
            deadline += own
            to_stop = min(_STOP_SECONDS, own / 4)
            try:
                self._run_phase(phase, deadline - to_stop)
            except KeyboardInterrupt:
                self._stop("INTERRUPTED", to_stop)
                raise
            self._stop("OUT OF TIME", to_stop)

    def _run_phase(self, phase: Phase, deadline: float) -> None:
        waiting = list(phase.stages)
        while (waiting or self._running) and time.monotonic() < deadline:
            while waiting and len(self._running) < phase.at_once:
                name = waiting.pop(0)
                self._report.set_stage(name, "RUNNING")
                log = self._logs / f"{name.replace(' ', '-')}.log"
                self._running[name] = Child(phase.stages[name], self._env, log)
            time.sleep(0.1)
            for name, child in list(self._running.items()):
                if (code := child.process.poll()) is not None:
                    self._end(name, "FAILED" if code else "passed")
            if time.monotonic() > self._next_packing:
                self._publish()

    def _stop(self, outcome: str, seconds: float) -> None:
        stop(list(self._running.values()), seconds)
        for name in list(self._running):
            self._end(name, outcome)

    def _end(self, name: str, outcome: str) -> None:
        child = self._running.pop(name)
        self._publish()
        self._report.set_stage(name, outcome, child.seconds)
        if outcome != "passed":
            print(f"--- The end of {child.log.name}:")
            print(child.log.read_text(errors="replace")[-6000:])
        print(f"{name}: {outcome} in {child.seconds} s", flush=True)

    def _publish(self) -> None:
        pack_logs(self._logs, self._archive)
        self._next_packing = time.monotonic() + _PACK_SECONDS
        for figure in self._report.read()["figures"][self._printed_figures :]:
            print(describe(figure), flush=True)
            self._printed_figures += 1
