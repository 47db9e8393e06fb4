"""A rank's place in a pipeline, and the rows that pass between stages."""

import math

import torch.nn.functional as F
from torch import Tensor

from shardmesh_worker.distributed.collectives import Group, TorchGroup


class Stage:
    """The ranks that share some layers. Without a pipeline, those are all ranks and all layers.

    Each has all of a step's rows. So each sends only its share to the same rank of the next
    stage, where they are joined again: a row crosses the slow link once.
    """

    def __init__(self, group: Group, pipeline: TorchGroup | None = None) -> None:
        self.group = group
        self.everyone = pipeline or group
        self.index = self.everyone.rank // group.size
        self.is_first = self.index == 0
        self.is_last = self.index == self.everyone.size // group.size - 1
        # One rank samples, so that ranks cannot disagree.
        self.samples = self.is_last and group.rank == 0
        self._pipeline = pipeline

    @property
    def transport(self) -> str:
        return (self.group if self.group.size > 1 else self.everyone).transport

    def send(self, rows: Tensor) -> None:
        """Returns while they are still on their way."""
        assert self._pipeline
        size = self._share(rows)
        mine = rows.flatten()[self.group.rank * size :][:size]
        copy = F.pad(mine, (0, size - len(mine))).clone()
        self._pipeline.send(copy, self._pipeline.rank + self.group.size)

    def receive(self, rows: Tensor) -> None:
        assert self._pipeline
        mine = rows.new_empty(self._share(rows))
        self._pipeline.receive(mine, self._pipeline.rank - self.group.size)
        rows.view(-1).copy_(self.group.all_gather(mine).flatten()[: rows.numel()])

    def _share(self, rows: Tensor) -> int:
        return math.ceil(rows.numel() / self.group.size)
