"""Hands weights of each format to the kernels, which keep them in a layout of their own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_worker._kernels import (
    PANEL_PAIR_OUTPUTS,
    Activation,
    Kernels,
    PackedMatrix,
    WeightType,
)
from shardmesh_worker.backends.interface import Floats
from shardmesh_worker.weights.eight_bit import EightBit
from shardmesh_worker.weights.four_bit import FourBit
from shardmesh_worker.weights.fp8 import Fp8
from shardmesh_worker.weights.grouped import Grouped
from shardmesh_worker.weights.matrix import Dense, Int8, Matrix, Weights, aligned
from shardmesh_worker.weights.mxfp4 import Mxfp4

_FLOAT_TYPES = {
    torch.bfloat16: WeightType.bfloat16,
    torch.float16: WeightType.float16,
    torch.float32: WeightType.float32,
}
_GROUPED_TYPES: dict[type[Matrix], WeightType] = {
    FourBit: WeightType.four_bit,
    Fp8: WeightType.fp8,
    EightBit: WeightType.scaled_int8,
    Mxfp4: WeightType.mxfp4,
}
WEIGHT_FORMATS: tuple[type[Matrix], ...] = (Dense, Int8, *_GROUPED_TYPES)
Pack = Callable[..., PackedMatrix]  # `pack`, with its kernels


def pack(
    kernels: Kernels, gate: Weights, up: Weights | None = None, activation: str = "none"
) -> PackedMatrix:
    parts = aligned([gate, up]) if up else [gate]
    first, order = parts[0].matrix, []
    kind = _GROUPED_TYPES.get(type(first)) or _FLOAT_TYPES[first.weights.dtype]
    if isinstance(first, Grouped) and first.order is not None:
        order = first.order.tolist()
    arrays = [
        (
            matrix.weights.contiguous().view(torch.uint8).numpy(),
            None if bias is None else floats(bias),
            _field(matrix, "scales"),
            _field(matrix, "zeros"),
        )
        for matrix, bias in parts
    ]
    return kernels.pack(kind, isinstance(first, Int8), Activation[activation], arrays, order)


def floats(tensor: Tensor) -> Floats:
    return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format).numpy()


def _field(matrix: Matrix, name: str) -> NDArray[Any] | None:
    tensor = matrix.by_output.get(name)
    return None if tensor is None else np.ascontiguousarray(tensor.numpy())


def pack_heads(packer: Pack, matrices: Tensor) -> PackedMatrix:
    """From [head, output, input], for `matmul_per_head`."""
    padded = F.pad(matrices, (0, 0, 0, -matrices.shape[1] % PANEL_PAIR_OUTPUTS))
    return packer(Weights(Dense(padded.flatten(0, 1))))
