"""One rank's process, as its agent sees it."""

import asyncio
import contextlib
import json
import os
import signal
import time
from dataclasses import asdict, dataclass
from typing import Self

from shardmesh_common import lifeline
from shardmesh_common.network.credentials import TOKEN_VARIABLE
from shardmesh_common.tasks import in_background, wait_up_to
from shardmesh_protos.v1.questions_pb2 import RankState
from shardmesh_worker.agent import process_inspection
from shardmesh_worker.agent.standby import RANK_MODULE, ForkedProcess, Standby
from shardmesh_worker.agent.variables import relevant_variables
from shardmesh_worker.kept_weights import KeptWeights
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.resources import out_of_memory_kills

_POLL_SECONDS = 0.5
_STOPPED_SECONDS = 2  # a profiler or a live migration stops a process for less
_ASLEEP_SECONDS = 3
_ABORT_SECONDS = 5
_STOP_SECONDS = 2
_DEATH_SECONDS = 10  # a GPU's driver can take that long to free a killed process's memory
_STACK_SECONDS = 0.3
# Exits that only another process causes. A rank turns SIGTERM into status 0.
_SIGNALLED = (0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


@dataclass(frozen=True)
class RankSpec:
    """What a rank is told on its command line. The scheduler tells it the rest."""

    scheduler: str
    agent_id: str
    slot: int
    generation: int
    device: str
    threads: int | None


def rank_environment() -> dict[str, str]:
    defaults = {
        "OPENBLAS_NUM_THREADS": "1",  # numpy would start a thread per core, all unused
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as NVML counts them
    }
    return defaults | dict(os.environ)


class _Unchanged:
    """Times how long something has stayed as it is."""

    def __init__(self) -> None:
        self._seen: object = None
        self._since = time.monotonic()

    def seconds(self, now: object) -> float:
        """None counts as a change."""
        if now is None or now != self._seen:
            self._seen, self._since = now, time.monotonic()
        return time.monotonic() - self._since


class RankProcess:
    def __init__(self, spec: RankSpec, weights: KeptWeights) -> None:
        self.has_advanced = False  # in bring-up, between the last two looks
        self._spec = spec
        self._weights = weights
        self._progress = Progress.create()
        self._stacks = os.memfd_create("shardmesh-stacks")
        self._nccl_log = os.memfd_create("shardmesh-nccl")
        self._quiet, self._stopped, self._asleep = _Unchanged(), _Unchanged(), _Unchanged()
        self._looked_at = time.monotonic()
        self._memory_kills = out_of_memory_kills()
        self._process: asyncio.subprocess.Process | ForkedProcess

    async def start(self, token: str, standby: Standby) -> Self:
        (stdin, self._lifeline), (orders, self._orders) = os.pipe(), os.pipe()
        named = self._progress.descriptor, self._stacks, self._weights.descriptor, orders
        arguments, passed = [json.dumps(asdict(self._spec)), *map(str, named)], [*named]
        variables = lifeline.child_environment({TOKEN_VARIABLE: token})
        if not relevant_variables(os.environ).keys() & {"NCCL_DEBUG", "NCCL_DEBUG_FILE"}:
            variables |= {
                "NCCL_DEBUG": "WARN",
                "NCCL_DEBUG_FILE": f"/proc/self/fd/{self._nccl_log}",
            }
            passed.append(self._nccl_log)
        try:
            forked = await standby.fork(arguments, variables, {0: stdin} | {n: n for n in passed})
            self._process = forked or await asyncio.create_subprocess_exec(
                *lifeline.child_command(RANK_MODULE, *arguments),
                env=rank_environment() | variables,
                stdin=stdin,
                pass_fds=passed,
                start_new_session=True,
            )
        except BaseException:
            self.close()
            raise
        finally:
            os.close(stdin)
            os.close(orders)
        return self

    @property
    def is_forked(self) -> bool:
        return isinstance(self._process, ForkedProcess)

    @property
    def has_served(self) -> bool:
        return self._progress.has_served

    @property
    def is_unloaded(self) -> bool:
        return not self.has_served and self._progress.read()[1] <= Activity.IDLE

    @property
    def kept_bytes(self) -> int:
        return self._progress.kept_bytes

    @property
    def met_bad_memory(self) -> bool:
        return self._process.returncode == -signal.SIGBUS

    async def look(self) -> RankState:
        """After a moment, or when the process ends."""
        await self._wait(_POLL_SECONDS)
        state, before, self._looked_at = self.state(), self._looked_at, time.monotonic()
        is_starting = state.limit_seconds > 0 and not self.has_served
        self.has_advanced = is_starting and state.quiet_seconds < self._looked_at - before
        return state

    def state(self) -> RankState:
        pid, returncode, error = self._process.pid, self._process.returncode, self._progress.error
        ending = "" if returncode is None else lifeline.describe_exit(returncode)
        counter, activity = self._progress.read()
        # One import, tensor or compiled kernel can take long, and still be moving all the time.
        is_opaque = not self.has_served and activity not in (Activity.IDLE, Activity.CAPTURING)
        quiet = self._quiet.seconds((counter, is_opaque and process_inspection.work_done(pid)))
        limit = self._progress.stall_seconds(activity)
        # A GPU's host sleeps while it waits for its kernels.
        should_run = self.has_served and activity == Activity.COMPUTING and self._is_on_cpu
        sleep = process_inspection.sleep_of(pid) if should_run else None
        if is_asleep := self._asleep.seconds(sleep) > _ASLEEP_SECONDS:
            limit = _ASLEEP_SECONDS
        is_stopped = not ending and process_inspection.is_stopped(pid)
        stopped = self._stopped.seconds(counter if is_stopped else None)
        if stopped > _STOPPED_SECONDS:
            limit = _STOPPED_SECONDS
        return RankState(
            slot=self._spec.slot,
            generation=self._spec.generation,
            pid=pid,
            ending=f"failed: {error.message}" if error else ending,
            error=error,
            is_mistake=self._progress.is_mistake,
            activity=activity.name.lower().replace("_", " "),
            quiet_seconds=quiet,
            limit_seconds=limit,
            is_stopped=is_stopped,
            is_asleep=is_asleep,
            stack=process_inspection.main_stack(self._stacks),
            nccl_warnings=process_inspection.nccl_warnings(self._nccl_log),
            was_signalled=returncode in _SIGNALLED and out_of_memory_kills() == self._memory_kills,
        )

    async def unanswering_ips(self) -> list[str]:
        return await in_background(lambda: process_inspection.unanswering_ips(self._process.pid))

    async def dump_stack(self) -> None:
        counter, activity = self._progress.read()
        # Before its first progress it has no handler yet, and the signal would end it.
        if counter and activity != Activity.IDLE and self._process.returncode is None:
            self._signal(process_inspection.STACK_SIGNAL)
            await self._wait(_STACK_SECONDS)

    async def end_epoch(self) -> bool:
        """Whether the process has aborted its collectives in time, and can serve another."""
        if self._is_on_cpu or not self.has_served:
            return False
        self._order("")
        deadline = time.monotonic() + _ABORT_SECONDS
        while await self._wait(0.02) is None and time.monotonic() < deadline:
            if not self.has_served:
                return True
        return False

    def rejoin(self, spec: RankSpec) -> None:
        self._spec = spec
        self._order(json.dumps(asdict(spec)))

    async def stop(self, *, gently: bool) -> None:
        """Kill it, `gently` after a moment in which it can end by itself."""
        try:
            if gently:
                self._signal(signal.SIGTERM)
                await self._wait(_STOP_SECONDS)
        finally:
            self._signal(signal.SIGKILL)
            await self._wait(_STOP_SECONDS if gently else _DEATH_SECONDS)

    def close(self) -> None:
        pipes = self._lifeline, self._orders
        for descriptor in (self._progress.descriptor, self._stacks, self._nccl_log, *pipes):
            os.close(descriptor)

    @property
    def _is_on_cpu(self) -> bool:
        return self._spec.device == "cpu"

    def _order(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # it has ended, which its state will show
            os.write(self._orders, f"{line}\n".encode())

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self._process.returncode is None:  # Popen's own would reap it behind asyncio's back
                os.kill(self._process.pid, number)

    async def _wait(self, seconds: float) -> int | None:
        await wait_up_to(seconds, self._process.wait())
        return self._process.returncode
