"""How the ranks of a group combine their results."""

from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh_protos.v1.membership_pb2 import Assignment
from shardmesh_worker.backends.interface import Floats
from shardmesh_worker.progress import COLLECTIVE_SECONDS, Activity, Progress
from shardmesh_worker.rank.stopwatch import Stopwatch


class Group(Protocol):
    rank: int
    size: int
    transport: str

    def all_reduce(self, x: Tensor | Floats) -> None:
        """Sum in place. On CPU the order is that of the ranks, whatever the size of `x`."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Stack every rank's `x`, which all have one shape."""


class SingleRank:
    rank = 0
    size = 1
    transport = "none"

    def all_reduce(self, x: Tensor | Floats) -> None:
        pass

    def all_gather(self, x: Tensor) -> Tensor:
        return x[None]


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
        self._progress = progress
        self._stopwatch = stopwatch
        timeout = timedelta(seconds=COLLECTIVE_SECONDS)
        self._gloo = _gloo_on(place, store, timeout) if device.type == "cpu" else None
        if device.type != "cpu":
            dist.init_process_group(
                "nccl",
                store=store,
                rank=place.rank,
                world_size=place.size,
                timeout=timeout,
                device_id=device,
            )

    def all_reduce(self, x: Tensor | Floats) -> None:
        total = torch.as_tensor(x)
        if self.transport == "nccl":
            with self._stopwatch:
                dist.all_reduce(total)
            return
        # The order of gloo's own sum depends on the size, so on the batch.
        first, *others = self.all_gather(total)
        total.copy_(first)
        for part in others:
            total += part

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty((self.size, *x.shape))
        self._progress.advance(Activity.WAITING_FOR_PEERS)
        with self._stopwatch:
            if self._gloo:
                self._gloo.allgather([list(gathered)], [x.contiguous()]).wait()
            else:
                dist.all_gather(list(gathered), x.contiguous())
        self._progress.advance(Activity.COMPUTING)
        return gathered

    def close(self) -> None:
        """End gloo's threads and connections."""
        self._gloo = None

    def all_agree(self, vote: bool) -> bool:
        return bool(self.all_gather(torch.tensor([int(vote)])).all())


def _gloo_on(place: Assignment, store: Any, timeout: timedelta) -> Any:
    """GLOO_SOCKET_IFNAME takes an interface's first address, which need not be the probed one."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=place.ip)]
    options._timeout = timeout
    return gloo(store, place.rank, place.size, options)
