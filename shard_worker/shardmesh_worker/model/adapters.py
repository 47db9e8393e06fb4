"""A rank's slices of the LoRA adapters in its slots."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardmesh_protos.v1.membership_pb2 import AdapterPart, LoraFactors
from shardmesh_worker.backends.interface import AdaptedLinear, Factors, Loras, LoraShape, Rows
from shardmesh_worker.model.kv_cache import SequenceSpan


class ModuleSlice(NamedTuple):
    """The outputs and inputs of a module that a linear layer has on this rank, in its order."""

    module: str
    rows: Tensor
    columns: Tensor


def shape_of(slices: Sequence[ModuleSlice]) -> LoraShape:
    return LoraShape(len(slices[0].columns), tuple(len(one.rows) for one in slices))


class Adapters(Generic[Rows]):
    def __init__(self, loras: Loras[Rows]) -> None:
        self.loras: Loras[Rows] = loras
        self._layers: list[tuple[AdaptedLinear[Rows], Sequence[ModuleSlice]]] = []

    def add(
        self, linear: AdaptedLinear[Rows], slices: Sequence[ModuleSlice]
    ) -> AdaptedLinear[Rows]:
        self._layers.append((linear, slices))
        return linear

    def begin_step(self, spans: Sequence[SequenceSpan], wanted: Sequence[int] | None) -> None:
        slots = np.array([span.adapter_slot for span in spans], np.int64)
        self.loras.begin_step(slots.repeat([span.length for span in spans]), wanted)

    def load(self, part: AdapterPart) -> None:
        given = {one.module: one for one in part.modules}
        for linear, slices in self._layers:
            found = [given.get(one.module) for one in slices]
            if part.is_first or any(found):
                linear.load(part.slot, list(map(_sliced, found, slices)))


def _sliced(whole: LoraFactors | None, own: ModuleSlice) -> Factors | None:
    """The scales come from the whole factors, so that every layout rounds alike."""
    if whole is None:
        return None
    dtype = getattr(torch, whole.dtype)
    a, b = (torch.frombuffer(bytearray(one), dtype=dtype).float() for one in (whole.a, whole.b))
    a_scale, b_scale = (max(float(one.abs().max()), 1e-18) for one in (a, b))
    a = a.view(whole.rank, -1).index_select(1, own.columns).div_(a_scale)
    b = b.view(-1, whole.rank).index_select(0, own.rows).div_(b_scale)
    return Factors(a, b, whole.scale * a_scale * b_scale)
