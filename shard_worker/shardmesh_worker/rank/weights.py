"""A rank's slices of the model's weights, from a checkpoint or made up."""

import abc
import math
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from shardmesh_models.architecture import Architecture
from shardmesh_models.checkpoint import read_checkpoint
from shardmesh_worker.backends.interface import Weights

Report = Callable[[float], None]


class WeightReader(abc.ABC):
    def __init__(self, shapes: dict[str, tuple[int, ...]], dtype: str, report: Report) -> None:
        """`report` gets the share of the weights that is done, before each tensor."""
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.bytes_read = 0
        self._shapes = shapes
        self._report = report
        self._values = sum(map(math.prod, shapes.values()))
        self._values_done = 0

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._shapes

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
        return self._read(f"{module}.bias", rows) if f"{module}.bias" in self._shapes else None

    def _read(self, name: str, *index: slice) -> Tensor:
        self._report(self._values_done / self._values)
        tensor = self._slice(name, index)
        self._values_done += math.prod(self._shapes[name])
        self.bytes_read += tensor.nbytes
        return tensor

    @abc.abstractmethod
    def _slice(self, name: str, index: tuple[slice, ...]) -> Tensor: ...


class StoredWeights(WeightReader):
    def __init__(self, folder: Path, model: Architecture, dtype: str, report: Report) -> None:
        self._stored = read_checkpoint(folder, model)
        if dtype == "auto":
            dtype = self._stored[f"{model.family.embedding}.weight"].dtype
        super().__init__({name: one.shape for name, one in self._stored.items()}, dtype, report)

    def _slice(self, name: str, index: tuple[slice, ...]) -> Tensor:
        # Opened anew each time, so that pages already read stop counting as this rank's memory.
        with safe_open(self._stored[name].file, framework="pt") as file:
            tensor: Tensor = file.get_slice(name)[index]
        return tensor


class RandomWeights(WeightReader):
    """Each tensor is made whole from its name, so that every layout serves the same model."""

    def __init__(
        self, model: Architecture, dtype: str, device: torch.device, report: Report
    ) -> None:
        shapes = model.tensor_shapes()
        if model.tied_embeddings:
            del shapes[f"{model.family.head}.weight"]
        super().__init__(shapes, dtype, report)
        self._device = device

    def _slice(self, name: str, index: tuple[slice, ...]) -> Tensor:
        whole = torch.empty(self._shapes[name], dtype=self.dtype, device=self._device)
        is_norm = whole.ndim == 1 and name.endswith(".weight")
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return whole.normal_(float(is_norm), 0.02, generator=generator)[index]
