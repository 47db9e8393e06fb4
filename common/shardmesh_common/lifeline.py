"""Ties a child process to its parent, even one that dies of SIGKILL.

The child's standard input is a pipe that only the parent holds open.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Mapping

_VARIABLE = "_SHARDMESH_LIFELINE"
_GRACE_SECONDS = 5
_following = threading.Event()


def child_command(module: str, *arguments: str) -> list[str]:
    # -P keeps files in the working folder from shadowing imports.
    return [sys.executable, "-P", "-m", module, *arguments]


def child_environment(base: Mapping[str, str]) -> dict[str, str]:
    """The environment for a child that is started with a pipe as its standard input."""
    return {**base, _VARIABLE: "1"}


def follow_parent() -> None:
    """If this process is such a child, stop it when its parent is gone."""
    if os.environ.pop(_VARIABLE, None):
        _following.set()
        threading.Thread(target=_stop_when_orphaned, daemon=True).start()


def has_parent() -> bool:
    return _following.is_set()


def _stop_when_orphaned() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    if returncode == -signal.SIGKILL:
        return "was killed by SIGKILL, which the kernel also sends when memory runs out"
    return f"was ended by signal {-returncode} ({signal.strsignal(-returncode)})"
