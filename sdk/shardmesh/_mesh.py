"""A whole mesh on this host, as child processes that end with their parent."""

import contextlib
import os
import secrets
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Self

from shardmesh._client import Client
from shardmesh._errors import DeadlineExceededError, UnavailableError
from shardmesh_common import lifeline
from shardmesh_common.credentials import TOKEN_VARIABLE
from shardmesh_common.errors import OperatorError

_POLL_SECONDS = 0.25
_STOP_SECONDS = 5


class LocalMesh:
    def __init__(self, services: Mapping[str, Sequence[str]], token: str) -> None:
        """`services` has each command's arguments. They start in order, and stop in reverse."""
        self._services = services
        self._token = token or secrets.token_urlsafe(32)
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        # The arguments are complete, and a variable may mean something else to a child.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SHARDMESH_")}
        for name, arguments in self._services.items():
            self._children[name] = subprocess.Popen(
                lifeline.child_command("shardmesh_cli", name, *arguments),
                env=lifeline.child_environment(inherited | {TOKEN_VARIABLE: self._token}),
                stdin=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops them in order
            )
        return self

    def wait_until_ready(self, router: str) -> None:
        """Has no deadline of its own: each child bounds its waits, and exits if it gives up."""
        with Client(router) as client:
            while True:
                self._require_running()
                with contextlib.suppress(DeadlineExceededError, UnavailableError):
                    return client.wait_until_ready(timeout=_POLL_SECONDS)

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
                child.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait(_STOP_SECONDS)
