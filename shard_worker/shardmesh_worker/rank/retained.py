"""What a rank takes over from the one before it in its device slot."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardmesh_worker.backends.interface import Floats, Rows
from shardmesh_worker.distributed.collectives import Group, SingleRank
from shardmesh_worker.kept_weights import KeptWeights
from shardmesh_worker.rank.gpu_memory import GpuMemory

if TYPE_CHECKING:
    from shardmesh_worker.rank.loading import Loaded


class GroupHandle:
    """A model's layers hold this, so that they can go on with the group of a later epoch."""

    def __init__(self) -> None:
        self.attach(SingleRank())

    def attach(self, group: Group) -> None:
        self._group = group
        self.rank, self.size, self.transport = group.rank, group.size, group.transport

    def all_reduce(self, x: Tensor | Floats) -> None:
        self._group.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._group.all_gather(x)

    def gather_columns(self, x: Rows, widths: Sequence[int]) -> Rows:
        return self._group.gather_columns(x, widths)


@dataclass
class Retained:
    file: KeptWeights | None = None  # on a CPU, where each epoch has a new process
    # The rest is for a GPU, where only the process itself can keep the weights.
    group: GroupHandle | None = None
    key: bytes = b""
    loaded: "Loaded | None" = None
    memory: GpuMemory | None = None
    environment: dict[str, str] = field(default_factory=dict)  # that NCCL has read
    # torch counts a process's rendezvous for symmetric memory, so a new peer could not meet it.
    is_last_epoch: bool = False


def release_memory() -> None:
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()
