"""What a rank's process shows from outside, even when it is stuck in a library."""

import contextlib
import ipaddress
import os
import re
import signal
import sys
from pathlib import Path

from shardmesh_worker.resources import read_setting

STACK_SIGNAL = signal.SIGUSR1
_TAIL_BYTES = 2**16
_FRAMES = 6
_WARNINGS = 3
_MAJOR_FAULTS, _CHILDREN_USER_TIME = 9, 13  # in /proc/PID/stat, after the name
_REMOTE, _STATE, _RETRANSMISSIONS, _PROBES, _INODE = 2, 3, 6, 8, 9  # in /proc/PID/net/tcp
_ESTABLISHED = "01"
_TRIES = 4  # on a fast network, the fourth comes 3 s after the packet was first sent


def work_done(pid: int) -> tuple[str, ...]:
    """Moves when it reads a disk, grows, or runs a compiler, but not when it spins or waits."""
    folder = Path(f"/proc/{pid}")
    stat = _stat(folder)
    peak = re.findall(r"VmHWM:\s*(\d*)\d{3} kB", read_setting(folder / "status"))
    read = re.findall(r"^read_bytes: (\d+)", read_setting(folder / "io"), re.MULTILINE)
    return *peak, *read, *(stat[i] for i in (_MAJOR_FAULTS, _CHILDREN_USER_TIME) if stat)


def is_stopped(pid: int) -> bool:
    return _stat(Path(f"/proc/{pid}"))[:1] in (["T"], ["t"])


def sleep_of(pid: int) -> tuple[str, ...] | None:
    """Stays the same during one sleep of the main thread. None if any thread is at work.

    One that waits for a processor or for a disk is at work, so a busy host puts none to sleep.
    """
    folder = Path(f"/proc/{pid}")
    if _stat(folder)[:1] != ["S"] or any(
        _stat(one)[:1] != ["S"] for one in _entries(folder / "task")
    ):
        return None
    return tuple(re.findall(r"ctxt_switches:\s*(\d+)", read_setting(folder / "status"))) or None


def unanswering_ips(pid: int) -> list[str]:
    """A peer's kernel acknowledges packets however slow its process is, unless they are lost."""
    folder, found = Path(f"/proc/{pid}"), set()
    tables = (read_setting(folder / "net" / name).splitlines()[1:] for name in ("tcp", "tcp6"))
    unanswered = {
        f"socket:[{row[_INODE]}]": row[_REMOTE].partition(":")[0]
        for row in (line.split() for table in tables for line in table)
        if row[_STATE] == _ESTABLISHED
        and max(int(row[_RETRANSMISSIONS], 16), int(row[_PROBES])) >= _TRIES
    }
    for descriptor in _entries(folder / "fd") if unanswered else ():
        with contextlib.suppress(OSError, KeyError):
            found.add(_ip_of(unanswered[os.readlink(descriptor)]))
    return sorted(found)


def _ip_of(words: str) -> str:
    packed = b"".join(
        int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", words)
    )
    address = ipaddress.ip_address(packed)
    return str(getattr(address, "ipv4_mapped", None) or address)


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:  # the process has just ended
        return []


def _stat(folder: Path) -> list[str]:
    return read_setting(folder / "stat").rpartition(")")[2].split()


def main_stack(descriptor: int) -> str:
    """The innermost frames in what faulthandler wrote, which has the main thread last."""
    thread = re.split(r"hread 0x\w+", _tail(descriptor))[-1]
    frames = re.findall(r'File "(?!<frozen)(.*)", line (\d+) in (.*)', thread)
    return " < ".join(
        f"{function} ({'/'.join(Path(file).parts[-2:])}:{line})"
        for file, line, function in frames[:_FRAMES]
    )


def nccl_warnings(descriptor: int) -> str:
    warnings = dict.fromkeys(re.findall(r"NCCL WARN (.{1,200})", _tail(descriptor)))
    return "; ".join(list(warnings)[-_WARNINGS:])


def _tail(descriptor: int) -> str:
    start = max(0, os.fstat(descriptor).st_size - _TAIL_BYTES)
    return os.pread(descriptor, _TAIL_BYTES, start).decode(errors="replace")
