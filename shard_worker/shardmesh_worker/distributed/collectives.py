"""How the ranks of a group combine their results."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardmesh_protos.v1.membership_pb2 import Assignment
from shardmesh_worker.backends.interface import Floats, Rows
from shardmesh_worker.distributed.stopwatch import Stopwatch
from shardmesh_worker.progress import Activity, Progress, library_timeout


class Group(Protocol):
    rank: int
    size: int
    transport: str

    def all_reduce(self, x: Tensor | Floats) -> None:
        """Sum in place. On CPU the order is that of the ranks, whatever the size of `x`."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Stack every rank's `x`, which all have one shape."""

    def gather_columns(self, x: Rows, widths: Sequence[int]) -> Rows:
        """Every rank's `x`, side by side. `widths` has each rank's."""


class SingleRank:
    rank = 0
    size = 1
    transport = "none"

    def all_reduce(self, x: Tensor | Floats) -> None:
        pass

    def all_gather(self, x: Tensor) -> Tensor:
        return x[None]

    def gather_columns(self, x: Rows, widths: Sequence[int]) -> Rows:
        return x


class TorchGroup:
    """gloo between CPUs, NCCL between GPUs."""

    def __init__(
        self,
        place: Assignment,
        store: Any,
        device: torch.device,
        progress: Progress,
        stopwatch: Stopwatch,
    ) -> None:
        self.rank, self.size = place.rank, place.size
        self.transport = "gloo" if device.type == "cpu" else "nccl"
        self.small_all_reduce: Callable[[Tensor], bool] = lambda _: False  # if it has done it
        self._progress = progress
        self._stopwatch = stopwatch
        timeout = library_timeout(place.connect_seconds)
        self._meeting = place.ip, store, timeout
        self._gloo = _gloo_on(self, *self._meeting) if device.type == "cpu" else None
        self._nccl: Any = None  # all ranks
        self._sending: Any = None
        if device.type != "cpu":
            dist.init_process_group(
                "nccl",
                store=store,
                rank=place.rank,
                world_size=place.size,
                timeout=timeout,
                device_id=device,
            )

    @property
    def nccl_name(self) -> Any:
        group: Any = self._nccl or dist.group.WORLD
        return group.group_name

    def all_reduce(self, x: Tensor | Floats) -> None:
        total = torch.as_tensor(x)
        if self.transport != "gloo":
            with self._stopwatch:
                if not self.small_all_reduce(total):
                    dist.all_reduce(total, group=self._nccl)
            return
        # The order of gloo's own sum depends on the size, so on the batch.
        first, *others = self.all_gather(total)
        total.copy_(first)
        for part in others:
            total += part

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty((self.size, *x.shape))
        with self._waiting():
            if self._gloo:
                self._gloo.allgather([list(gathered)], [x.contiguous()]).wait()
            else:
                dist.all_gather(list(gathered), x.contiguous(), self._nccl)
        return gathered

    def gather_columns(self, x: Rows, widths: Sequence[int]) -> Rows:
        shares = self.all_gather(F.pad(torch.as_tensor(x), (0, max(widths) - x.shape[1])))
        joined = torch.cat([shares[rank, :, :width] for rank, width in enumerate(widths)], dim=1)
        return joined if isinstance(x, Tensor) else joined.numpy()

    def send(self, x: Tensor, peer: int) -> None:
        """Waits only for the one before. `x` must not change meanwhile."""
        with self._waiting():
            if self._sending:
                self._sending.wait()
            self._sending = self._gloo.send([x], peer, 0) if self._gloo else dist.isend(x, peer)

    def receive(self, x: Tensor, peer: int) -> None:
        with self._waiting():
            if self._gloo:
                self._gloo.recv([x], peer, 0).wait()
            else:
                dist.recv(x, peer)

    def part(self, size: int) -> "TorchGroup":
        """This rank's, when all ranks divide into groups of so many neighbours."""
        part, (ip, store, timeout) = copy.copy(self), self._meeting
        part.rank, part.size = self.rank % size, size
        if self._gloo:
            own_store = dist.PrefixStore(f"part {self.rank // size}", store)  # type: ignore[attr-defined]
            part._gloo = _gloo_on(part, ip, own_store, timeout)
        else:
            members = [list(range(first, first + size)) for first in range(0, self.size, size)]
            part._nccl = dist.new_subgroups_by_enumeration(members, timeout)[0]
        return part

    def close(self) -> None:
        """End gloo's threads and connections."""
        self._gloo = None

    def all_agree(self, vote: bool) -> bool:
        return bool(self.all_gather(torch.tensor([int(vote)])).all())

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._progress.advance(Activity.WAITING_FOR_PEERS)
        with self._stopwatch:
            yield
        self._progress.advance(Activity.COMPUTING)


def _gloo_on(group: Group, ip: str, store: Any, timeout: timedelta) -> Any:
    """GLOO_SOCKET_IFNAME takes an interface's first address, which need not be the probed one."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=ip)]
    options._timeout = timeout
    return gloo(store, group.rank, group.size, options)
