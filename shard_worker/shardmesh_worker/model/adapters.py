"""A rank's slices of the LoRA adapters in its slots."""

from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardmesh_protos.v1.membership_pb2 import AdapterPart, LoraFactors
from shardmesh_worker.backends.interface import (
    AdaptedLinear,
    Factors,
    LoadFactors,
    Loras,
    LoraShape,
    Rows,
)
from shardmesh_worker.model.kv_cache import SequenceSpan


class ModuleSlice(NamedTuple):
    """The outputs and inputs of a module that a linear layer has on this rank, in its order."""

    module: str
    rows: Tensor
    columns: Tensor
    is_transposed: bool = False  # the layer goes from these rows to these columns


def shape_of(slices: Sequence[ModuleSlice]) -> LoraShape:
    return LoraShape(len(slices[0].columns), tuple(len(one.rows) for one in slices))


class Adapters(Generic[Rows]):
    def __init__(self, loras: Loras[Rows]) -> None:
        self.loras: Loras[Rows] = loras
        self._matrices: list[tuple[LoadFactors, Sequence[ModuleSlice]]] = []
        self._users: dict[str, list[int]] = {}  # the matrices that have a slice of each module

    def add(
        self, linear: AdaptedLinear[Rows], slices: Sequence[ModuleSlice]
    ) -> AdaptedLinear[Rows]:
        self.add_many([linear.load], [slices])
        return linear

    def add_many(
        self, loaders: Iterable[LoadFactors], slices: Iterable[Sequence[ModuleSlice]]
    ) -> None:
        for load, own in zip(loaders, slices, strict=True):
            for one in own:
                self._users.setdefault(one.module, []).append(len(self._matrices))
            self._matrices.append((load, own))

    def begin_step(self, spans: Sequence[SequenceSpan], wanted: Sequence[int] | None) -> None:
        slots = np.array([span.adapter_slot for span in spans], np.int64)
        self.loras.begin_step(slots.repeat([span.length for span in spans]), wanted)

    def load(self, part: AdapterPart) -> None:
        given = {one.module: _whole(one) for one in part.modules if one.module in self._users}
        changed = {number for module in given for number in self._users[module]}
        for number in range(len(self._matrices)) if part.is_first else sorted(changed):
            load, slices = self._matrices[number]
            load(part.slot, [_sliced(given.get(one.module), one) for one in slices])


def _whole(given: LoraFactors) -> Factors:
    """The scales come from the whole factors, so that every layout rounds alike."""
    dtype = getattr(torch, given.dtype)
    a, b = (torch.frombuffer(bytearray(one), dtype=dtype).float() for one in (given.a, given.b))
    a_scale, b_scale = (max(float(one.abs().max()), 1e-18) for one in (a, b))
    a, b = a.view(given.rank, -1).div_(a_scale), b.view(-1, given.rank).div_(b_scale)
    return Factors(a, b, given.scale * a_scale * b_scale)


def _sliced(whole: Factors | None, own: ModuleSlice) -> Factors | None:
    if whole is None:
        return None
    a, b = whole.a.index_select(1, own.columns), whole.b.index_select(0, own.rows)
    if own.is_transposed:
        a, b = b.T.contiguous(), a.T.contiguous()
    return Factors(a, b, whole.scale)
