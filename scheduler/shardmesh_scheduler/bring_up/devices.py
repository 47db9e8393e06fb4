"""GPUs that a rank cannot have. One that others use as well is no fault in itself."""

import shlex
from collections.abc import Iterable, Sequence

from shardmesh_common.wording import listed, size
from shardmesh_scheduler.bring_up.fault import Fault
from shardmesh_scheduler.members import Seat


def taken_twice(seats: Iterable[Seat]) -> dict[Seat, Fault]:
    """The later claims to a GPU. As for NCCL, another NCCL_HOSTID makes it another host's."""
    owners: dict[tuple[str, str], Seat] = {}
    faults = {}
    for seat in (seat for seat in seats if seat.gpu.uuid):
        key = seat.gpu.uuid, seat.agent.facts.variables.get("NCCL_HOSTID", "")
        if (owner := owners.setdefault(key, seat)) is not seat:
            claims = [f"{s.device} of pid {s.agent.hello.pid} on {s.host}" for s in (owner, seat)]
            faults[seat] = Fault(
                "too-few-devices",
                [owner, seat],
                f"{seat.gpu.uuid} is taken twice by workers: as {' and as '.join(claims)}.",
                "Run one worker a host, or give each its own GPUs with CUDA_VISIBLE_DEVICES.",
                is_final=True,
            )
    return faults


def locked(seats: Sequence[Seat]) -> list[Fault]:
    faults = []
    for seat in seats:
        gpu = seat.gpu
        # MPS holds an exclusive GPU on behalf of all. A holder without a name may be MPS.
        rivals = [one for one in gpu.holders if one.name and "nvidia-cuda-mps" not in one.name]
        if gpu.compute_mode == "prohibited":
            fix = f"On {seat.host}, run: sudo nvidia-smi -i {shlex.quote(gpu.uuid)} -c DEFAULT"
            faults.append(Fault("device-busy", [seat], f"{_name(seat)} admits no process.", fix))
        elif gpu.compute_mode == "exclusive" and rivals:
            faults.append(busy(seat, f"{_name(seat)} is in exclusive mode."))
    return faults


def crowded(seat: Seat, needed: int) -> Fault:
    free = f"has {size(seat.gpu.memory_free)} free of {size(seat.gpu.memory)}"
    return busy(seat, f"{_name(seat)} {free}, and its rank needs at least {size(needed)}.")


def busy(seat: Seat, cause: str) -> Fault:
    pids = " ".join(str(holder.pid) for holder in seat.gpu.holders if holder.name)
    command = f"ps -f {pids}" if pids else "nvidia-smi"
    return Fault(
        "device-busy",
        [seat],
        f"{cause} {holders(seat) or 'Its holder cannot be seen from the worker.'}",
        "Stop that process, or give the worker other GPUs with CUDA_VISIBLE_DEVICES. "
        f"To see what it is, run on {seat.host}, outside any container: {command}",
    )


def holders(seat: Seat, but_pid: int = 0) -> str:
    found = [
        f"pid {one.pid} ({one.name or 'outside this container'}"
        + (f", {size(one.memory)})" if one.memory else ")")
        for one in seat.gpu.holders
        if one.pid != but_pid
    ]
    return f"The GPU is held by {listed(found, 4)}." if found else ""


def _name(seat: Seat) -> str:
    return f"{seat.device} on {seat.host} ({seat.gpu.uuid})"
