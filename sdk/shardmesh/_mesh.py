"""A whole mesh on this host, as child processes that end with their parent."""

import collections
import contextlib
import http.client
import os
import secrets
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Self

from shardmesh._errors import ShardmeshError
from shardmesh_common import lifeline
from shardmesh_common.addresses import LOOPBACK, Address, free_ports
from shardmesh_common.credentials import API_KEY_VARIABLE
from shardmesh_common.errors import OperatorError

_POLL_SECONDS = 0.25
_READY_POLL_SECONDS = 0.1
_STOP_SECONDS = 5


class Services:
    def __init__(
        self,
        commands: Mapping[str, Sequence[str]],
        secret_variables: Mapping[str, str],
        *,
        stderr: int | None = None,
        stop_seconds: float = _STOP_SECONDS,
    ) -> None:
        """`commands` has each one's arguments. They start in order, and stop in reverse."""
        self._commands = commands
        self._secrets = secret_variables
        self._stderr = stderr
        self._stop_seconds = stop_seconds
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        # The arguments are complete, and a variable may mean something else to a child.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SHARDMESH_")}
        for name, arguments in self._commands.items():
            self._children[name] = subprocess.Popen(
                lifeline.child_command("shardmesh_cli", name, *arguments),
                env=lifeline.child_environment({**inherited, **self._secrets}),
                stdin=subprocess.PIPE,
                stderr=self._stderr,
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops them in order
            )
        return self

    def wait_until_ready(self, router: Address, *, tls: bool = False) -> None:
        """Has no deadline of its own: each child bounds its waits, and exits if it gives up."""
        while not _is_healthy(router, tls):
            self._require_running()
            time.sleep(_READY_POLL_SECONDS)

    def watch(self) -> None:
        """Block while every service runs."""
        while True:
            self._require_running()
            time.sleep(_POLL_SECONDS)

    def _require_running(self) -> None:
        for name, child in self._children.items():
            if (returncode := child.poll()) is not None:
                hint = " Its own message is above." if returncode > 0 else ""
                raise OperatorError(f"The {name} {lifeline.describe_exit(returncode)}.{hint}")

    def __exit__(self, *_: object) -> None:
        for child in reversed(self._children.values()):
            child.terminate()
            try:
                child.wait(self._stop_seconds)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait(_STOP_SECONDS)
            assert child.stdin
            child.stdin.close()


def _is_healthy(router: Address, tls: bool) -> bool:
    connection = http.client.HTTPConnection(*router, timeout=1)
    if tls:  # the certificate is for a public name, and nothing secret is sent
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(*router, timeout=1, context=trusting)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


class PrivateMesh:
    """`shardmesh serve` on free loopback ports, with a key that only this process knows."""

    def __init__(self, arguments: Sequence[str]) -> None:
        """Return once it serves."""
        self.http, self.grpc, scheduler = (Address(LOOPBACK, port) for port in free_ports(3))
        self.api_key = secrets.token_urlsafe(32)
        ports = [f"--port={self.http.port}", f"--grpc-port={self.grpc.port}"]
        self._last_lines: collections.deque[str] = collections.deque(maxlen=10)
        log, childs_end = os.pipe()
        self._relay = threading.Thread(target=self._relay_log, args=(log,), daemon=True)
        self._relay.start()
        self._services = Services(
            {"serve": [*arguments, *ports, f"--scheduler-port={scheduler.port}"]},
            {API_KEY_VARIABLE: self.api_key},
            stderr=childs_end,
            stop_seconds=4 * _STOP_SECONDS,
        )
        try:
            with open(childs_end, "wb"):
                self._services.__enter__()
            self._services.wait_until_ready(self.http)
        except OperatorError as error:
            self.close()
            errors = [line[7:] for line in self._last_lines if line.startswith("Error: ")]
            cause = "".join(errors[:1] or self._last_lines).strip() or error
            raise ShardmeshError(f"The mesh did not start: {cause}") from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._services.__exit__()
        self._relay.join(2 * _STOP_SECONDS)  # the pipe ends with the mesh's last process

    def _relay_log(self, log: int) -> None:
        """A notebook shows only what is written to sys.stderr."""
        with open(log, errors="replace") as lines:
            for line in lines:
                self._last_lines.append(line)
                with contextlib.suppress(AttributeError, OSError, ValueError):  # closed, or None
                    sys.stderr.write(line)
