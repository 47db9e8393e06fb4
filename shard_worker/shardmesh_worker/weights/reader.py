"""A rank's pieces of the model's weights, from a checkpoint or made up."""

import abc
import math
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import Tensor

from shardmesh_models.checkpoints.headers import StoredTensor
from shardmesh_models.checkpoints.tensors import expected_tensors, fault_of, read_checkpoint
from shardmesh_models.errors import ModelError
from shardmesh_models.pieces import Piece, all_pieces, replicated
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.weight_formats import (
    AwqGptqFormat,
    DenseFormat,
    EightBitFormat,
    FourBitFormat,
    Fp8Format,
    GroupedFormat,
    Int8Format,
    Mxfp4Format,
    WeightFormat,
)
from shardmesh_worker.backends.interface import Norm
from shardmesh_worker.weights.dummy import random_quantized, random_tensor
from shardmesh_worker.weights.eight_bit import EightBit
from shardmesh_worker.weights.files import TensorFiles
from shardmesh_worker.weights.four_bit import FourBit
from shardmesh_worker.weights.fp8 import Fp8
from shardmesh_worker.weights.grouped import Grouped
from shardmesh_worker.weights.matrix import Dense, Int8, Matrix, Weights
from shardmesh_worker.weights.mxfp4 import Mxfp4

Report = Callable[[float], None]
MATRICES: dict[type, type[Matrix]] = {
    DenseFormat: Dense,
    Int8Format: Int8,
    Fp8Format: Fp8,
    EightBitFormat: EightBit,
    FourBitFormat: FourBit,
    AwqGptqFormat: FourBit,
    Mxfp4Format: Mxfp4,
}
_CODES = ("weight", "qweight", "weight_packed")
_SAME_MODEL = "Take the weights and config.json from the same model."


class WeightReader(abc.ABC):
    def __init__(
        self, shard: Shard, shapes: dict[str, tuple[int, ...]], dtype: str, report: Report
    ) -> None:
        """`report` gets the share of the weights that is done, before each tensor."""
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.bytes_read = 0
        self.skips_matrices = False  # the back end has them packed already
        self.shard, self.model = shard, shard.model
        self.shapes = shapes
        self._report = report
        self._values = sum(math.prod(piece.shape) for piece in all_pieces(shard))
        self._values_done = 0

    def has(self, piece: Piece) -> bool:
        return any(f"{piece.module}.{end}" in self.shapes for end in _CODES)

    def are_equal(self, first: Piece, second: Piece) -> bool:
        """Whether two modules have the same rows here. Only a few are mapped at a time."""
        names = [f"{piece.module}.weight" for piece in (first, second)]
        if not all(name in self.shapes for name in names):
            return False
        step = len(first.rows) // 8 + 1
        for start in first.rows[::step]:
            rows = slice(start, min(start + step, first.rows[-1] + 1))
            if not torch.equal(*(self.named(name)[rows] for name in names)):
                return False
        return True

    def whole(self, name: str, shape: torch.Size) -> Tensor:
        """A tensor that belongs to no piece. Only dummy weights have every name."""
        self._report(self._values_done / self._values)
        tensor = self._open(name, tuple(shape))
        if tensor.shape != shape:
            raise ModelError(
                f"{name} has shape {tuple(tensor.shape)} instead of {tuple(shape)}. {_SAME_MODEL}"
            )
        self.bytes_read += tensor.nbytes
        return tensor

    def norm(self, piece: Piece) -> Norm:
        model = self.model
        self._count(piece)
        weight = self.dense(piece).float() + model.family.norm_offset
        bias = self._bias(piece, _rows(piece))
        return Norm(weight, model.norm_epsilon, bias, model.family.centers_norms)

    def values(self, piece: Piece) -> Tensor:
        """In float32, and as they are stored."""
        self._count(piece)
        return self.dense(piece).float()

    def widened(self, piece: Piece) -> Tensor:
        """A matrix in floats, whatever its format."""
        self._count(piece)
        matrix = self._in_floats(piece)
        self.bytes_read += matrix.nbytes
        return matrix

    def cache_scales(self, layer: int) -> tuple[float, float] | None:
        """Those of keys and values in an FP8 cache, if the checkpoint has been calibrated."""
        names = [f"{self.model.prefix(layer)}{part}_scale" for part in "kv"]
        if not all(name in self.shapes for name in names):
            return None
        key, value = (float(self.named(name).float().max()) for name in names)
        return (key, value) if 0 < key < math.inf and 0 < value < math.inf else None

    def stored_format(self, piece: Piece) -> WeightFormat:
        return self.model.weight_format.of(piece, self.shapes)

    def format_of(self, piece: Piece) -> type[Matrix]:
        return MATRICES[type(self.stored_format(piece))]

    def linear(
        self, piece: Piece, rows: Tensor | None = None, columns: Tensor | None = None
    ) -> Weights:
        """`rows` and `columns` are those of `neurons`, in place of the piece's own."""
        self._count(piece)
        if self.skips_matrices:
            return Weights(Dense(torch.empty(0, 0)))
        rows = _rows(piece) if rows is None else rows
        matrix = self.format_of(piece).load(self, piece, rows, columns)
        self.bytes_read += matrix.nbytes
        return Weights(matrix, self._bias(piece, rows))

    def neurons(self, down: Piece, *before: Piece) -> Tensor | None:
        """Any order of an MLP's neurons gives the same result, if all its layers have it."""
        is_alike = all(self.format_of(one) is self.format_of(down) for one in before)
        return self.format_of(down).neurons(self, down) if is_alike else None

    def dense(self, piece: Piece) -> Tensor:
        tensor = self.named(piece.name)
        rows = piece.rows
        index = slice(rows.start, rows.stop) if isinstance(rows, range) else _rows(piece)
        tensor = (tensor.T if piece.is_transposed else tensor)[index]
        if piece.columns is not None:
            tensor = tensor[:, piece.columns.start : piece.columns.stop]
        return tensor

    def _in_floats(self, piece: Piece) -> Tensor:
        matrix = self.format_of(piece).load(self, piece, _rows(piece), None)
        if not isinstance(matrix, Grouped):
            return matrix.weights
        # bfloat16 would round a code times its scale by up to 0.4%.
        dtype = torch.float32 if self.dtype == torch.float32 else torch.float16
        return matrix.in_floats(piece.width).to(dtype)

    def _bias(self, piece: Piece, rows: Tensor) -> Tensor | None:
        return self.named(f"{piece.module}.bias")[rows] if piece.holds_bias else None

    def _count(self, piece: Piece) -> None:
        self._report(self._values_done / self._values)
        self._values_done = min(self._values, self._values_done + math.prod(piece.shape))

    def named(self, name: str) -> Tensor:
        return self._open(name, self.shapes[name])

    @abc.abstractmethod
    def _open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The whole tensor, which takes memory only where it is read."""


class StoredWeights(WeightReader):
    def __init__(
        self,
        shard: Shard,
        folder: Path,
        dtype: str,
        report: Report,
        only_files: Collection[str] = (),
    ) -> None:
        self._stored = read_checkpoint(folder, shard.model, only_files)
        self._files = TensorFiles()
        shapes = {name: one.shape for name, one in self._stored.items()}
        super().__init__(shard, shapes, dtype, report)

    def whole(self, name: str, shape: torch.Size) -> Tensor:
        """An encoder's quantized matrices are widened."""
        if len(shape) == 2 and name.endswith(".weight"):
            piece = replicated(name.removesuffix(".weight"), shape[0], shape[1], "head")
            if isinstance(stored := self.stored_format(piece), GroupedFormat):
                return self._checked_and_widened(piece, stored)
        tensor = super().whole(name, shape)
        if tensor.itemsize == 1:
            raise ModelError(f"{name} is quantized, and has no scales. {_SAME_MODEL}")
        return tensor

    def _checked_and_widened(self, piece: Piece, stored: GroupedFormat) -> Tensor:
        for end, expected in stored.tensors(piece).items():
            name = f"{piece.module}.{end}"
            if expected.is_optional and name not in self._stored:
                continue
            if fault := fault_of(self._find(name), expected):
                raise ModelError(f"{fault}. {_SAME_MODEL}")
        self._report(self._values_done / self._values)
        matrix = self._in_floats(piece)
        self.bytes_read += matrix.nbytes
        return matrix

    def _find(self, name: str) -> StoredTensor:
        if not (stored := self._stored.get(name)):
            raise ModelError(f"The weights lack {name}. Take them and config.json from one model.")
        return stored

    def _open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._files.open(self._find(name))


class RandomWeights(WeightReader):
    """Each tensor is made whole from its name, so that every layout serves the same model."""

    def __init__(self, shard: Shard, dtype: str, device: torch.device, report: Report) -> None:
        self._expected = {
            name: one
            for name, one in expected_tensors(shard.model).items()
            if not (one.is_optional or name.endswith(".g_idx"))
        }
        shapes = {name: one.shape for name, one in self._expected.items()}
        super().__init__(shard, shapes, dtype, report)
        self._formats = {one.module: self.stored_format(one) for one in all_pieces(shard)}
        self._device = device

    def _open(self, name: str, shape: tuple[int, ...]) -> Tensor:
        module, _, end = name.rpartition(".")
        stored = self._formats.get(module)
        if isinstance(stored, GroupedFormat) and end.startswith("weight"):
            dtype = getattr(torch, self._expected[name].dtypes[0])
            return random_quantized(name, shape, dtype, stored, self._device)
        return random_tensor(name, shape, self.dtype, self._device)


def _rows(piece: Piece) -> Tensor:
    rows = piece.rows
    return torch.arange(rows.start, rows.stop) if isinstance(rows, range) else torch.tensor(rows)
