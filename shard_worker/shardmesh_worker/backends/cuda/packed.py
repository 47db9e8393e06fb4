"""Weights on the device, in the layout that the matmul kernels read."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh_models.errors import ModelError
from shardmesh_worker.backends.cuda.kernels.codes import CHUNK_WORDS
from shardmesh_worker.weights.grouped import Grouped, nibbles
from shardmesh_worker.weights.matrix import Weights

# cuBLAS has its fast kernels only for rows of whole 16 bytes, which an uneven split would spoil.
ALIGNMENT = 8
_WIDENED_AT_A_TIME = 2**24  # weights
# A block's scale is the same for 128 outputs. A rank's rows come in shorter runs than that.
_SHARING = 16
_CHUNK_BYTES = 2 * CHUNK_WORDS.value


class PackedMatrices:
    """Matrices of one shape and format: a linear layer, or a rank's experts."""

    def __init__(self, device: torch.device, dtype: torch.dtype, count: int = 1) -> None:
        self.device, self.dtype, self.count = device, dtype, count
        self.parts: dict[str, Tensor] = {}  # a matrix's fields, each with a row for every matrix
        self.sharing = _SHARING  # how many lines have one row of scales

    def set(self, number: int, weights: Weights) -> None:
        given, place = weights.matrix, (self.device, self.dtype)
        bias = None if weights.bias is None else weights.bias.to(*place, copy=True)
        fields = vars(given.to(*place)) | {"bias": bias}
        parts = {name: part for name, part in fields.items() if part is not None}
        layout = type(given), *((name, part.shape) for name, part in parts.items())
        if not number:
            self.layout, self.format, self.lines = layout, type(given), len(given.weights)
        elif layout != self.layout:
            raise ModelError(
                "This checkpoint quantizes the experts of one layer in different ways, which the "
                "cuda back end cannot run. Use one that treats them alike, or --backend reference."
            )
        if isinstance(given, Grouped):
            self.slots, self.group = given.slots, given.group_size
            self.per_word, self._code_type = 2 * given.codes_per_byte, given.weights.dtype
            self._fit_sharing(given.scales)
            parts["scales"] = parts["scales"][:: self.sharing]
            parts["weights"] = _in_words(parts["weights"], given.codes_per_byte)
        else:
            self.slots, self.group, self.per_word = given.weights.shape[1], 0, 1
            parts["weights"] = aligned_rows(parts["weights"])
        if self.count == 1:  # an embedding table is too large to copy again
            self.parts = {name: part.contiguous()[None] for name, part in parts.items()}
            return
        for name, part in parts.items():
            if not number:
                self.parts[name] = part.new_empty((self.count, *part.shape))
            self.parts[name][number] = part

    @property
    def is_quantized(self) -> bool:
        return self.per_word > 1

    @property
    def constants(self) -> dict[str, Any]:
        """Its shape, by the names that the kernels give it."""
        return {
            "FORMAT": self.format.__name__,
            "SLOTS": self.slots,
            "WORDS": self.parts["weights"].shape[2],
            "PER_WORD": self.per_word,
            "GROUP": self.group,
            "SHARING": self.sharing,
        }

    def multiply(self, number: int, x: Tensor) -> Tensor:
        """The format's reference kernel, a few lines at a time."""
        parts = {name: part[number] for name, part in self.parts.items()}
        bias, words = parts.pop("bias", None), parts.pop("weights")
        if self.is_quantized:
            parts["scales"] = self._repeated(parts["scales"])
        out, step = x.new_empty((len(x), self.lines)), max(1, _WIDENED_AT_A_TIME // self.slots)
        for first in range(0, self.lines, step):
            some = slice(first, first + step)
            fields = {name: one if name == "order" else one[some] for name, one in parts.items()}
            matrix = self.format(self._as_stored(words[some]), **fields)
            out[:, some] = matrix.multiply(x if "order" in parts else x[:, : self.slots])
        return out if bias is None else out.add_(bias)

    def _as_stored(self, words: Tensor) -> Tensor:
        if not self.is_quantized:
            return words[:, : self.slots]
        per_byte = self.per_word // 2
        return from_words(words, per_byte)[:, : self.slots // per_byte].view(self._code_type)

    def _fit_sharing(self, scales: Tensor) -> None:
        """If lines cannot share these scales, those of the earlier matrices are repeated."""
        if not torch.equal(self._repeated(scales[:: self.sharing]), scales):
            if "scales" in self.parts:
                self.parts["scales"] = self._repeated(self.parts["scales"]).contiguous()
            self.sharing = 1

    def _repeated(self, scales: Tensor) -> Tensor:
        return scales.repeat_interleave(self.sharing, -2)[..., : self.lines, :]


def aligned_rows(rows: Tensor) -> Tensor:
    missing = -rows.shape[1] % ALIGNMENT
    return F.pad(rows, (0, missing)) if missing else rows


def _in_words(codes: Tensor, per_byte: int) -> Tensor:
    """From a format's bytes to the chunks that `kernels/codes.py` describes."""
    padded = F.pad(codes.view(torch.uint8), (0, -codes.shape[1] % _CHUNK_BYTES))
    return _transposed_chunks(padded, per_byte, 2 * per_byte).view(torch.int16)


def from_words(words: Tensor, per_byte: int) -> Tensor:
    return _transposed_chunks(words.view(torch.uint8), per_byte, CHUNK_WORDS.value)


def _transposed_chunks(data: Tensor, per_byte: int, rows: int) -> Tensor:
    codes = nibbles(data) if per_byte == 2 else data
    codes = codes.view(len(data), -1, rows, _CHUNK_BYTES * per_byte // rows).mT.flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4 if per_byte == 2 else codes
