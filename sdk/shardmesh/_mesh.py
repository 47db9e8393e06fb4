"""A whole mesh on this host, as child processes that end with their parent."""

import collections
import contextlib
import logging
import os
import secrets
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from shardmesh._errors import ShardmeshError
from shardmesh_common import lifeline
from shardmesh_common.errors import OperatorError
from shardmesh_common.instruction_set import INSTRUCTION_SET_VARIABLE
from shardmesh_common.network.addresses import LOOPBACK, Address, free_ports
from shardmesh_common.network.credentials import API_KEY_VARIABLE

_log = logging.getLogger("shardmesh_cli.commands.serve")
_POLL_SECONDS = 0.25
_PORT_FLAGS = "--port", "--grpc-port", "--scheduler-port"
_STOP_SECONDS = 7  # by then a child's lifeline has killed it
_FROZEN_SECONDS = 8
_MAX_RESTARTS, _RESTARTS_WITHIN_SECONDS = 5, 60


class Services:
    def __init__(
        self,
        commands: Mapping[str, Sequence[str]],
        variables: Mapping[str, str],
        *,
        stderr: int | None = None,
        on_poll: Callable[[], None] = lambda: None,
    ) -> None:
        """`commands` has each one's arguments. They start in order, and stop in reverse.

        Every wait calls `on_poll` a few times a second, and ends with its error.
        """
        self._commands = commands
        # The arguments are complete, and a variable may mean something else to a child.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("SHARDMESH_") or name == INSTRUCTION_SET_VARIABLE
        }
        self._variables = {**inherited, **variables}
        self._stderr = stderr
        self._on_poll = on_poll
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._ready_pipe = os.pipe()
        self._state_files = {name: os.memfd_create(f"shardmesh-{name}") for name in self._commands}
        for name in self._commands:
            self._start(name)
        return self

    def wait_until_ready(self) -> None:
        """Has no deadline of its own: each child bounds its waits, and exits if it gives up."""
        with contextlib.closing(select.epoll()) as poller:
            poller.register(self._ready_pipe[0], select.EPOLLIN)
            while not poller.poll(_POLL_SECONDS):
                for name, child in self._children.items():
                    if child.poll() is not None:
                        raise OperatorError(self._ending(name))
                self._on_poll()

    def keep_running(self) -> None:
        """Start anew a child that is killed or stays frozen. One that gives up ends them all."""
        restarts: collections.deque[float] = collections.deque(maxlen=_MAX_RESTARTS)
        ran_at = dict.fromkeys(self._children, time.monotonic())
        while True:
            time.sleep(_POLL_SECONDS)
            for name, child in self._children.items():
                now = time.monotonic()
                if child.poll() is None and _is_stopped(child):
                    if now - ran_at[name] > _FROZEN_SECONDS:
                        _log.warning("The %s has been frozen for %d s.", name, _FROZEN_SECONDS)
                        child.kill()
                    continue
                ran_at[name] = now
                if child.returncode is None:
                    continue
                if child.returncode > 0:
                    raise OperatorError(self._ending(name))
                if len(restarts) == _MAX_RESTARTS and now - restarts[0] < _RESTARTS_WITHIN_SECONDS:
                    loop = f"{_MAX_RESTARTS} restarts in {_RESTARTS_WITHIN_SECONDS} s did not help."
                    raise OperatorError(f"{self._ending(name)} {loop} Look for the cause in dmesg.")
                _log.warning("%s It is started again.", self._ending(name))
                restarts.append(now)
                lifeline.cut(child)
                self._start(name)
            self._on_poll()

    def drain(self, name: str, seconds: float) -> None:
        self._children[name].terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._children[name].wait(seconds + _STOP_SECONDS)

    def __exit__(self, *_: object) -> None:
        for child in reversed(self._children.values()):
            lifeline.cut(child)
            try:
                child.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait(_STOP_SECONDS)
        for descriptor in (*self._ready_pipe, *self._state_files.values()):
            os.close(descriptor)

    def _start(self, name: str) -> None:
        passed = self._ready_pipe[1], self._state_files[name]
        self._children[name] = subprocess.Popen(
            lifeline.child_command("shardmesh_cli", name, *self._commands[name]),
            env=lifeline.child_environment(self._variables, *passed),
            pass_fds=passed,
            stdin=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,  # Ctrl-C reaches only the parent, which stops them in order
        )

    def _ending(self, name: str) -> str:
        returncode = self._children[name].returncode
        hint = " Its own message is above." if returncode > 0 else ""
        return f"The {name} {lifeline.describe_exit(returncode)}.{hint}"


def _is_stopped(child: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(ChildProcessError):  # it has just ended
        return bool(os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    return False


class LogRelay:
    """Copies what children write to `pipe` into sys.stderr, which is all that a notebook shows."""

    def __init__(self) -> None:
        self._last_lines: collections.deque[str] = collections.deque(maxlen=10)
        self.error = ""  # the first, since later ones only point to it
        log, self.pipe = os.pipe()
        self._thread = threading.Thread(target=self._relay, args=(log,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.close(self.pipe)
        self._thread.join(2 * _STOP_SECONDS)  # the pipe ends with the last process that holds it

    def cause(self) -> str:
        """Once closed: why the children ended, in their own words."""
        return (self.error or "".join(self._last_lines)).strip()

    def _relay(self, log: int) -> None:
        with open(log, errors="replace") as lines:
            is_in_error = False
            for line in lines:
                self._last_lines.append(line)
                if line.startswith("Error: ") and not self.error:
                    self.error, is_in_error = line.removeprefix("Error: "), True
                elif is_in_error := is_in_error and line.startswith(" " * len("Error: ")):
                    self.error += line.lstrip()
                with contextlib.suppress(AttributeError, OSError, ValueError):  # closed, or None
                    sys.stderr.write(line)


class PrivateMesh:
    """`shardmesh serve` or `ray` on free ports, with a key that only this process knows."""

    def __init__(
        self,
        arguments: Sequence[str],
        command: str = "serve",
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """Return once it serves. The `arguments` may choose the host, the ports and the keys."""
        free = map(str, free_ports(3))
        own = {"--host": LOOPBACK, **{flag: next(free) for flag in _PORT_FLAGS}}
        own["--api-key"] = secrets.token_urlsafe(32)
        given = [argument.partition("=") for argument in arguments]
        own |= {flag: value for flag, _, value in given if flag in own}
        keys = own.pop("--api-key")  # anyone can read a command line
        arguments = ["".join(one) for one in given if one[0] not in (*own, "--api-key")]
        relay = LogRelay()
        services = Services(
            {command: [*arguments, *map("=".join, own.items())]},
            {**(variables or {}), API_KEY_VARIABLE: keys},
            stderr=relay.pipe,
        )
        try:
            with contextlib.ExitStack() as exits:
                exits.callback(relay.close)
                exits.enter_context(services).wait_until_ready()
                self._exits = exits.pop_all()
        except OperatorError as error:
            raise ShardmeshError(f"The mesh did not start: {relay.cause() or error}") from None
        host = LOOPBACK if own["--host"] in ("0.0.0.0", "::") else own["--host"]
        self.http, self.grpc = (Address(host, int(own[flag])) for flag in _PORT_FLAGS[:2])
        self.api_key = keys.partition(",")[0].strip()

    def close(self) -> None:
        self._exits.close()
