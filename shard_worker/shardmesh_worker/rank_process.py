"""One rank's process, as its agent sees it."""

import asyncio
import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass
from typing import Self

from shardmesh_common import lifeline
from shardmesh_common.credentials import TOKEN_VARIABLE
from shardmesh_protos.v1.membership_pb2 import RankExit
from shardmesh_worker.progress import STALL_SECONDS, Progress

_POLL_SECONDS = 1
_STOP_SECONDS = 2


@dataclass(frozen=True)
class RankSpec:
    """What a rank is told on its command line. The scheduler tells it the rest."""

    scheduler: str
    agent_id: str
    device: str
    weights_folder: str
    interface: str
    ip: str
    threads: int | None


class RankProcess:
    def __init__(self, process: asyncio.subprocess.Process, progress: Progress) -> None:
        self.pid = process.pid
        self.progress = progress
        self.was_replaced = False
        self._process = process

    @classmethod
    async def start(cls, spec: RankSpec, token: str) -> Self:
        progress = Progress.create()
        environment = {
            "GLOO_SOCKET_IFNAME": spec.interface,
            "NCCL_SOCKET_IFNAME": f"={spec.interface}",
            "OPENBLAS_NUM_THREADS": "1",  # numpy would start a thread per core, all unused
            **os.environ,
            TOKEN_VARIABLE: token,
        }
        arguments = json.dumps(asdict(spec)), str(progress.descriptor)
        try:
            process = await asyncio.create_subprocess_exec(
                *lifeline.child_command("shardmesh_worker.rank", *arguments),
                env=lifeline.child_environment(environment),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[progress.descriptor],
                start_new_session=True,
            )
        finally:
            os.close(progress.descriptor)
        return cls(process, progress)

    async def watch(self) -> RankExit:
        """Wait for the process to end, or to stall. A stalled one is left for `stop`."""
        seen, since = self.progress.read(), time.monotonic()
        while (returncode := await self._wait(_POLL_SECONDS)) is None:
            if (now := self.progress.read()) != seen:
                seen, since = now, time.monotonic()
            limit = STALL_SECONDS.get(seen[1])
            if limit and time.monotonic() - since > limit:
                activity = seen[1].name.lower().replace("_", " ")
                cause = f"made no progress for {limit:.0f} s while {activity}"
                return RankExit(pid=self.pid, cause=cause, stalled=True)
        error = self.progress.error
        cause = f"failed: {error}" if error else lifeline.describe_exit(returncode)
        return RankExit(pid=self.pid, cause=cause)

    def replace(self) -> None:
        self.was_replaced = True
        self._kill()

    async def stop(self) -> None:
        """Give it a moment to export its traces, then kill it."""
        try:
            with contextlib.suppress(ProcessLookupError):
                self._process.terminate()
            await self._wait(_STOP_SECONDS)
        finally:
            self._kill()
        await self._wait(_STOP_SECONDS)

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def _wait(self, seconds: float) -> int | None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), seconds)
        return self._process.returncode
