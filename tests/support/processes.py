"""The `shardmesh` command, run as users run it."""

import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.warm_start import SERVER_NAME

SHARDMESH = str(Path(sys.executable).with_name("shardmesh"))
FROM_SOURCE = (sys.executable, "-m", "shardmesh_cli")  # also where the package is not installed
PATIENCE = 120  # only a failing test waits this long
_RUNNER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_RUNNERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
_FIRST_PORT = random.SystemRandom().randrange(10_000, 28_000)
_PORTS = itertools.cycle(p for p in range(_FIRST_PORT, 32_768) if p % _RUNNERS == _RUNNER)


def environment(extra=None):
    """Without settings of the developer's that would reach the services, or that users lack.

    A value of None in `extra` removes the variable.
    """
    extra = extra or {}
    dropped = ("SHARDMESH_", "OTEL_", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
    if "HF_ENDPOINT" in extra:  # a hub of the tests gets the library's defaults, and no token
        kept = {k: v for k, v in kept.items() if not k.startswith("HF_")}
    merged = kept | {"CUDA_VISIBLE_DEVICES": ""} | extra
    return {name: value for name, value in merged.items() if value is not None}


def free_ports(count):
    """Below the ports that the kernel hands out, and apart from those of tests that run beside."""
    ports = []
    for port in itertools.islice(_PORTS, 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise AssertionError("No ports are free")


def eventually(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.05)
    return result


def run(*arguments, env=None, input="", command=(SHARDMESH,), timeout=PATIENCE):
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=environment(env),
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def refusal(*arguments, **options):
    """The message of a command that must fail, as one line."""
    result = run(*arguments, **options)
    assert result.returncode > 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return " ".join(result.stderr.replace("│", " ").split())


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def peak_memory(pid):
    """The most bytes that the process has ever had resident."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def descendants(process):
    return [child for child in process.children(recursive=True) if not _is_fork_server(child)]


def _is_fork_server(process):
    try:
        return process.name() == SERVER_NAME
    except psutil.NoSuchProcess:
        return False


class Service:
    """A command in the background. Leaving its `with` block ends it and its children."""

    def __init__(self, *arguments, env=None, command=(SHARDMESH,), cwd=None, echo=False):
        """With `echo`, it writes to this process's own output, and `log` stays empty."""
        handle, self._log_file = tempfile.mkstemp(prefix="shardmesh-test-")
        self.process = psutil.Popen(
            [*command, *map(str, arguments)],
            env=environment(env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=None if echo else handle,
            stderr=None if echo else handle,
            start_new_session=True,
        )
        os.close(handle)

    @property
    def log(self):
        return Path(self._log_file).read_text(errors="replace")

    def family(self):
        return [self.process, *descendants(self.process)]

    def wait_for_log(self, text):
        eventually(lambda: text in self.log or self.process.poll() is not None, repr(text))
        assert text in self.log, self.log

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            family = self.family()
            self.process.terminate()
            try:
                self.process.wait(30)
            finally:
                for survivor in filter(is_running, family):
                    survivor.kill()
        if os.path.exists(self._log_file):  # a test may end it before its mesh does
            print(self.log, end="")  # pytest shows it beside a failure
            os.unlink(self._log_file)
