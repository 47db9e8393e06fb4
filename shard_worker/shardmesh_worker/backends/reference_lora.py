"""LoRA in plain torch, with a matmul for each adapter of a step."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_models.specs.ffns import Activation
from shardmesh_models.specs.lora import RANK_UNIT
from shardmesh_worker.backends.activations import activated
from shardmesh_worker.backends.interface import Backend, Factors, LoraShape
from shardmesh_worker.backends.staging import start_upload
from shardmesh_worker.weights.matrix import Weights


class HeldFactors:
    """Those of every slot for one linear layer, at fixed addresses. Slot 1 comes first."""

    def __init__(
        self, shape: LoraShape, limits: LoraLimits, device: torch.device, dtype: torch.dtype
    ) -> None:
        slots, modules, rank = limits.slots, len(shape.outputs), _padded(limits.rank)
        self.shape = shape
        self.shrinkage = shape.inputs**-0.5  # keeps x times `a` within the range of x's type
        self.a = torch.zeros((slots, modules, rank, shape.inputs), device=device, dtype=dtype)
        self.b = torch.zeros((slots, sum(shape.outputs), rank), device=device, dtype=dtype)
        self.ranks = torch.zeros((slots, modules), device=device, dtype=torch.int32)
        self.scales = torch.zeros((slots, modules), device=device)
        self.host_ranks = [[0] * modules] * slots

    def load(self, slot: int, modules: Sequence[Factors | None]) -> None:
        ranks = [len(one.a) if one else 0 for one in modules]
        if not any(ranks + self.host_ranks[slot - 1]):
            return
        self.host_ranks[slot - 1], device = ranks, self.a.device
        self.ranks[slot - 1] = start_upload(torch.tensor(ranks), device)
        scales = [one.scale / self.shrinkage if one else 0.0 for one in modules]
        self.scales[slot - 1] = start_upload(torch.tensor(scales), device)
        targets = self.a[slot - 1].zero_(), self.b[slot - 1].zero_().split(self.shape.outputs)
        for a, b, factors in zip(*targets, modules, strict=True):
            if factors:
                a[: len(factors.a)] = start_upload(factors.a, device)
                b[:, : len(factors.a)] = start_upload(factors.b, device)


class ReferenceLoras:
    def __init__(self, backend: Backend[Tensor], limits: LoraLimits, dtype: torch.dtype) -> None:
        self._backend, self._limits, self._dtype = backend, limits, dtype
        self._slots: dict[int, NDArray[np.int64]] = {}  # of each row, by the number of rows

    def begin_step(self, slots: NDArray[np.int64], wanted: Sequence[int] | None) -> None:
        self._slots = {len(some): some for some in (slots[list(wanted or ())], slots)}

    def linear(self, weights: Weights, shape: LoraShape) -> "AdaptedLinear":
        return self._adapted(self._backend.linear(weights), shape, lambda y: y, is_gated=False)

    def gated_linear(
        self, gate: Weights, up: Weights | None, activation: Activation, shape: LoraShape
    ) -> "AdaptedLinear":
        parts = [self._backend.linear(one) for one in (gate, up) if one]

        def activate(y: Tensor) -> Tensor:
            first, *others = y.chunk(len(parts), dim=1)
            return activated(first, activation, *others)

        def both(x: Tensor) -> Tensor:
            return torch.cat([one(x) for one in parts], dim=1)

        return self._adapted(both, shape, activate, is_gated=True)

    def add(self, held: HeldFactors, x: Tensor, y: Tensor, columns: Sequence[int]) -> None:
        """`columns` has where each module's outputs start in `y`."""
        slots = self._slots[len(x)]
        for slot in {*slots.tolist()} - {0}:
            rows = start_upload(torch.from_numpy(np.flatnonzero(slots == slot)), x.device)
            own = x[rows, : held.shape.inputs].float()
            parts = held.a[slot - 1], held.b[slot - 1].split(held.shape.outputs)
            for module, (a, b) in enumerate(zip(*parts, strict=True)):
                if held.host_ranks[slot - 1][module]:
                    scale = held.scales[slot - 1, module] * held.shrinkage
                    outputs = slice(columns[module], columns[module] + len(b))
                    y[rows, outputs] += (scale * own @ a.T.float() @ b.T.float()).to(y.dtype)

    def _adapted(
        self,
        linear: Callable[[Tensor], Tensor],
        shape: LoraShape,
        activate: Callable[[Tensor], Tensor],
        *,
        is_gated: bool,
    ) -> "AdaptedLinear":
        held = HeldFactors(shape, self._limits, self._backend.device, self._dtype)
        return AdaptedLinear(self, linear, held, activate, is_gated)


class AdaptedLinear:
    def __init__(
        self,
        loras: ReferenceLoras,
        linear: Callable[[Tensor], Tensor],
        held: HeldFactors,
        activate: Callable[[Tensor], Tensor],
        is_gated: bool,
    ) -> None:
        self._loras, self._linear, self._held, self._activate = loras, linear, held, activate
        self._is_gated = is_gated

    def load(self, slot: int, modules: Sequence[Factors | None]) -> None:
        self._held.load(slot, modules)

    def __call__(self, x: Tensor, /) -> Tensor:
        y, widths = self._linear(x), self._held.shape.outputs
        if self._is_gated:  # a GPU pads both halves
            widths = (y.shape[1] // len(widths),) * len(widths)
        self._loras.add(self._held, x, y, [0, *itertools.accumulate(widths[:-1])])
        return self._activate(y)


def _padded(rank: int) -> int:
    return -(-rank // RANK_UNIT) * RANK_UNIT
