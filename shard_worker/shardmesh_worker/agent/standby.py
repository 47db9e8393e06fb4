"""Keeps a process that has imported torch, from which a new rank is forked in milliseconds."""

import asyncio
import contextlib
import ctypes
import json
import logging
import os
import signal
import socket
from collections.abc import Iterator, Mapping, Sequence

from shardmesh_common import lifeline
from shardmesh_common.tasks import in_background, wait_up_to
from shardmesh_models.specs.fallback import Fallback, read_model
from shardmesh_protos.v1.membership_pb2 import ModelSource

_log = logging.getLogger(__name__)
RANK_MODULE = "shardmesh_worker.rank"
READY = b"ready"
_FORK_SECONDS = 3
_PR_SET_CHILD_SUBREAPER = 36


def later_imports(source: ModelSource) -> list[str]:
    """Those that need transformers, which takes seconds."""
    model = read_model(json.loads(source.config_json))
    if isinstance(model, Fallback):
        return ["shardmesh_worker.model.fallback.model"]
    return [f"shardmesh_worker.multimodal.{name}" for name in ("inputs", "qwen") if model.vision]


class ForkedProcess:
    """With as much of asyncio's Process as an agent uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._ending = asyncio.create_task(self._reap())

    async def wait(self) -> None:
        await asyncio.wait([self._ending])

    async def _reap(self) -> None:
        # Only the event loop frees the pid, so no signal can reach another process.
        await in_background(lambda: os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT))
        _, status = os.waitpid(self.pid, os.WNOHANG)  # noqa: ASYNC222 (it has ended)
        self.returncode = os.waitstatus_to_exitcode(status)


class Standby:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.modules: Sequence[str] = ()  # that ranks of this model import later
        self._environment = environment
        self._process: asyncio.subprocess.Process | None = None
        self._build: object = None
        self._turn = asyncio.Lock()

    async def start(self) -> None:
        """Unless it runs already."""
        async with self._turn:
            if self._process and self._process.returncode is None:
                return
            self.discard()
            self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._socket.setblocking(False)
            self._is_ready = False
            with theirs:
                self._process = await asyncio.create_subprocess_exec(
                    *lifeline.child_command(RANK_MODULE, "--standby", *self.modules),
                    env=self._environment,
                    stdin=theirs.fileno(),
                    start_new_session=True,
                )

    def expect(self, build: object) -> None:
        """After an install, it would fork ranks of the earlier build."""
        if build != self._build:
            self._build = build
            self.discard()

    def discard(self) -> None:
        if process := self._process:
            self._process = None
            self._socket.close()
            with contextlib.suppress(ProcessLookupError):
                if process.returncode is None:
                    os.kill(process.pid, signal.SIGKILL)

    async def close(self) -> None:
        if process := self._process:
            self.discard()
            await wait_up_to(_FORK_SECONDS, process.wait())

    async def fork(
        self, arguments: Sequence[str], environment: Mapping[str, str], files: Mapping[int, int]
    ) -> ForkedProcess | None:
        """None if it cannot now. `files` has, by the child's numbers, this one's descriptors."""
        request = {"arguments": arguments, "environment": environment, "descriptors": [*files]}
        async with self._turn:
            if not self._process:
                return None
            try:
                self._is_ready = self._is_ready or self._socket.recv(len(READY)) == READY
            except BlockingIOError:  # it is still importing
                return None
            try:
                with _adopting_orphans():
                    socket.send_fds(self._socket, [json.dumps(request).encode()], [*files.values()])
                    pid = await self._read()
                    if await self._read() == READY:
                        return ForkedProcess(int(pid))
            except OSError as error:
                _log.warning("The standby process forked no rank (%r), so one starts anew.", error)
            except asyncio.CancelledError:
                self.discard()  # its answer would be taken for that to the next request
                raise
            self.discard()
            return None

    async def _read(self) -> bytes:
        with self._socket.dup() as own:  # `discard` may close the other meanwhile
            async with asyncio.timeout(_FORK_SECONDS):
                return await asyncio.get_running_loop().sock_recv(own, 32)


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Only for a moment, or the children of killed ranks would become this one's zombies."""
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "this process may not adopt another")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (0, 0, 0, 0)))
