"""What every back end implements.

Activations are [tokens, width], in the back end's own kind of array: a torch call costs several
times a numpy one, which would show between the CPU's short kernels.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_models.sharding import Heads

Floats = NDArray[np.float32]
Ids = NDArray[np.int64] | Tensor
Mask = NDArray[np.uint8]  # a bit for each token that may be sampled, the lowest first
Rows = TypeVar("Rows", Tensor, Floats)


class Weights(NamedTuple):
    matrix: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class Span(NamedTuple):
    """Consecutive tokens of a sequence, and the KV blocks of all its tokens."""

    start: int
    length: int
    blocks: Sequence[int]


class Draw(NamedTuple):
    """How to pick a token from one row of logits."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    noise_key: int  # 64 bits, and the only source of chance


class Penalties(NamedTuple):
    repetition: float = 1
    presence: float = 0
    frequency: float = 0


class Bias(NamedTuple):
    token_ids: Tensor
    values: Tensor


def cache_dtype(activations: torch.dtype) -> torch.dtype:
    """Keys and values take two bytes, and float16 has the more exact ones."""
    return torch.float16 if activations == torch.float32 else activations


class Linear(Protocol[Rows]):
    def __call__(self, x: Rows, /) -> Rows: ...

    def lookup(self, ids: Ids) -> Rows:
        """Rows of the matrix, and zeros for ids outside it."""


class PagedAttention(Protocol[Rows]):
    """Owns the KV cache of all layers."""

    def begin_step(self, spans: Sequence[Span]) -> None: ...

    def __call__(self, layer: int, qkv: Rows, /) -> Rows:
        """Rotate q and k, cache k and v, and attend causally. May overwrite `qkv`."""


class Backend(Protocol[Rows]):
    name: str

    def linear(self, weights: Weights) -> Linear[Rows]: ...

    def gated_linear(self, gate: Weights, up: Weights) -> Callable[[Rows], Rows]:
        """x -> silu(gate(x)) * up(x)"""

    def add_norm(self, weight: Tensor, epsilon: float) -> Callable[[Rows, Rows], Rows]:
        """(x, residual) -> the RMS norm of the residual, after adding x to it in place"""

    def paged_attention(
        self, heads: Heads, frequencies: Sequence[float], layers: int, blocks: int
    ) -> PagedAttention[Rows]: ...

    def zeros_like(self, x: Rows) -> Rows:
        """A residual to add `x` to."""


@runtime_checkable
class HostBackend(Backend[Rows], Protocol[Rows]):
    """Gives its tokens to the host. The `cuda` back end's sampler keeps them on the device."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """Pick a token from each row of float32 logits."""
