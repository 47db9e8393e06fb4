"""The standby process: it has imported torch, and forks a rank whenever its agent asks."""

import contextlib
import fcntl
import json
import os
import socket
import sys
from typing import Any

from shardmesh_worker.agent.standby import READY

_MOST_BYTES, _MOST_DESCRIPTORS = 2**20, 16


def become_rank() -> None:
    """Returns only in a new process, which has a rank's arguments, variables and descriptors."""
    with socket.socket(fileno=os.dup(0)) as agent:
        request, descriptors = _fork_on_request(agent)
    os.setsid()
    numbers = request["descriptors"]
    moved = [fcntl.fcntl(one, fcntl.F_DUPFD, max(numbers) + 1) for one in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.argv[1:] = request["arguments"]
    os.environ.update(request["environment"])


def _fork_on_request(agent: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """It forks twice, so that the agent adopts the rank and learns how it ends."""
    with contextlib.suppress(ConnectionError):
        agent.send(READY)
        while (received := socket.recv_fds(agent, _MOST_BYTES, _MOST_DESCRIPTORS))[0]:
            message, descriptors, _, _ = received
            if not (middle := os.fork()):
                if not (pid := os.fork()):
                    return json.loads(message), descriptors
                agent.send(str(pid).encode())
                os._exit(0)
            os.waitpid(middle, 0)
            for descriptor in descriptors:
                os.close(descriptor)
            agent.send(READY)
    os._exit(0)
