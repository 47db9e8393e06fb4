"""Reading a rank's slices of a checkpoint."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from shardmesh_models.architecture import Architecture
from shardmesh_models.checkpoint import read_checkpoint
from shardmesh_worker.backends.interface import Weights


class WeightReader:
    def __init__(
        self, folder: Path, model: Architecture, dtype: str, report: Callable[[float], None]
    ) -> None:
        """`report` gets the share of the checkpoint that is done, before each tensor."""
        self._stored = read_checkpoint(folder, model)
        self._report = report
        self._values = sum(math.prod(tensor.shape) for tensor in self._stored.values())
        self._values_done = 0
        self.bytes_read = 0
        if dtype == "auto":
            dtype = self._stored[f"{model.family.embedding}.weight"].dtype
        self.dtype: torch.dtype = getattr(torch, dtype)

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._stored

    def vector(self, module: str) -> Tensor:
        return self._read(f"{module}.weight", slice(None))

    def outputs(self, module: str, share: range) -> Weights:
        """Some outputs of a linear layer, each complete."""
        rows = slice(share.start, share.stop)
        return Weights(
            self._read(f"{module}.weight", rows).to(self.dtype), self._bias(module, rows)
        )

    def inputs(self, module: str, share: range) -> Weights:
        """The part of every output that some inputs give. The parts' sum has the bias once."""
        matrix = self._read(f"{module}.weight", slice(None), slice(share.start, share.stop))
        bias = self._bias(module, slice(None)) if share.start == 0 else None
        return Weights(matrix.to(self.dtype), bias)

    def _bias(self, module: str, rows: slice) -> Tensor | None:
        return self._read(f"{module}.bias", rows) if f"{module}.bias" in self._stored else None

    def _read(self, name: str, *index: slice) -> Tensor:
        self._report(self._values_done / self._values)
        stored = self._stored[name]
        # Opened anew each time, so that pages already read stop counting as this rank's memory.
        with safe_open(stored.file, framework="pt") as file:
            tensor: Tensor = file.get_slice(name)[index]
        self._values_done += math.prod(stored.shape)
        self.bytes_read += tensor.nbytes
        return tensor
