"""The activations of MLPs, in plain torch."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from shardmesh_models.specs.ffns import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": F.sigmoid,
}


def activated(gate: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    if activation == "clamped_swiglu":
        assert up is not None
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
    return _ACTIVATIONS[activation](gate) if up is None else _ACTIVATIONS[activation](gate) * up
