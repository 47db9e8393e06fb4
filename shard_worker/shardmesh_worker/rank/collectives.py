"""How the ranks of a group combine their results."""

import socket
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh_common.addresses import Address
from shardmesh_protos.v1.membership_pb2 import Assignment
from shardmesh_worker.backends.interface import Floats
from shardmesh_worker.progress import COLLECTIVE_SECONDS, RENDEZVOUS_SECONDS, Activity, Progress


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
        self, place: Assignment, listener: socket.socket, device: torch.device, progress: Progress
    ) -> None:
        self.rank, self.size = place.rank, place.size
        self.transport = "gloo" if device.type == "cpu" else "nccl"
        self._progress = progress
        store = dist.TCPStore(  # type: ignore[attr-defined]
            *Address.parse(place.rendezvous, "The rendezvous"),
            world_size=place.size,
            is_master=place.rank == 0,
            timeout=timedelta(seconds=RENDEZVOUS_SECONDS),
            # Left to itself, the store would listen on every interface.
            master_listen_fd=listener.detach() if place.rank == 0 else None,
        )
        dist.init_process_group(
            self.transport,
            store=store,
            rank=place.rank,
            world_size=place.size,
            timeout=timedelta(seconds=COLLECTIVE_SECONDS),
            device_id=None if device.type == "cpu" else device,
        )

    def all_reduce(self, x: Tensor | Floats) -> None:
        total = torch.as_tensor(x)
        if self.transport == "nccl":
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
        dist.all_gather(list(gathered), x.contiguous())
        self._progress.advance(Activity.COMPUTING)
        return gathered

    def close(self) -> None:
        self._progress.advance(Activity.CONNECTING)
        dist.destroy_process_group()

    def all_agree(self, vote: bool) -> bool:
        return bool(self.all_gather(torch.tensor([int(vote)])).all())
