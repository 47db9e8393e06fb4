"""LoRA in plain torch, with a matmul for each adapter of a step."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_models.specs.ffns import Activation, MoeSpec
from shardmesh_models.specs.lora import RANK_UNIT
from shardmesh_worker.backends.activations import activated
from shardmesh_worker.backends.interface import (
    Backend,
    Factors,
    LoadFactors,
    LoraShape,
    Mlp,
    MoeShapes,
    Router,
)
from shardmesh_worker.backends.moe import HostMoe
from shardmesh_worker.backends.staging import start_upload
from shardmesh_worker.weights.matrix import Weights


class HeldFactors:
    """Those of every slot for one matrix, or for `count` alike ones, at fixed addresses.

    Slot 1 comes first, with each of its matrices in turn.
    """

    def __init__(
        self,
        shape: LoraShape,
        limits: LoraLimits,
        device: torch.device,
        dtype: torch.dtype,
        count: int = 1,
    ) -> None:
        slots, modules, rank = limits.slots * count, len(shape.outputs), _padded(limits.rank)
        self.count = count
        self.shape = shape
        self.shrinkage = shape.inputs**-0.5  # keeps x times `a` within the range of x's type
        self.a = torch.zeros((slots, modules, rank, shape.inputs), device=device, dtype=dtype)
        self.b = torch.zeros((slots, sum(shape.outputs), rank), device=device, dtype=dtype)
        self.ranks = torch.zeros((slots, modules), device=device, dtype=torch.int32)
        self.scales = torch.zeros((slots, modules), device=device)
        self.host_ranks = [[0] * modules] * slots

    @property
    def loaders(self) -> list[LoadFactors]:
        return [functools.partial(self.load, matrix=number) for number in range(self.count)]

    def load(self, slot: int, modules: Sequence[Factors | None], matrix: int = 0) -> None:
        ranks = [len(one.a) if one else 0 for one in modules]
        index, device = (slot - 1) * self.count + matrix, self.a.device
        had_any, self.host_ranks[index] = any(self.host_ranks[index]), ranks
        if not any(ranks):
            if had_any:
                self.ranks[index].zero_()
            return
        self.ranks[index] = start_upload(torch.tensor(ranks), device)
        scales = [one.scale / self.shrinkage if one else 0.0 for one in modules]
        self.scales[index] = start_upload(torch.tensor(scales), device)
        targets = self.a[index].zero_(), self.b[index].zero_().split(self.shape.outputs)
        for a, b, factors in zip(*targets, modules, strict=True):
            if factors:
                a[: len(factors.a)] = start_upload(factors.a, device)
                b[:, : len(factors.a)] = start_upload(factors.b, device)


class Routing(NamedTuple):
    chosen: Tensor
    tiles: Tensor | None  # for the kernels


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

    def per_head_linear(
        self, matrices: Tensor
    ) -> tuple[Callable[[Tensor], Tensor], Sequence[LoadFactors]]:
        (heads, outputs, inputs), linear = matrices.shape, self._backend.per_head_linear(matrices)
        held = self.hold(LoraShape(inputs, (outputs,)), heads)
        numbers = torch.arange(heads, dtype=torch.int32, device=self._backend.device)

        def per_head_linear(x: Tensor) -> Tensor:
            y, chosen = linear(x).contiguous(), numbers.repeat(len(x), 1)
            self.add(
                held, x.reshape(-1, inputs), y.view(-1, outputs), [0], self.route(chosen, heads)
            )
            return y

        return per_head_linear, held.loaders

    def moe(
        self, spec: MoeSpec, router: Router, mine: range, experts: Iterable[Mlp], shapes: MoeShapes
    ) -> tuple[Callable[[Tensor, Tensor], Tensor], Sequence[LoadFactors]]:
        routed = ReferenceLoras(self._backend, self._limits, self._dtype)  # for one expert's rows
        logits = self.linear(router.weights, shapes.router)
        loaders: list[LoadFactors] = [logits.load]

        def expert(mlp: Mlp) -> Callable[[Tensor, list[int]], Tensor]:
            gate_up = routed.gated_linear(mlp.gate, mlp.up, spec.activation, shapes.gate_up)
            down = routed.linear(mlp.down, shapes.down)
            loaders.extend([gate_up.load, down.load])

            def run(x: Tensor, rows: list[int]) -> Tensor:
                routed.begin_step(step_slots[rows], None)
                return down(gate_up(x))

            return run

        own = dict(zip(mine, map(expert, experts), strict=True))
        host, step_slots = HostMoe(self._backend, spec, router, logits, own), np.zeros(0, np.int64)

        def moe(x: Tensor, routed_by: Tensor) -> Tensor:
            nonlocal step_slots
            step_slots = self._slots[len(x)]
            return host(x, routed_by)

        return moe, loaders

    def hold(self, shape: LoraShape, count: int = 1) -> HeldFactors:
        return HeldFactors(shape, self._limits, self._backend.device, self._dtype, count)

    def route(self, chosen: Tensor, count: int) -> Routing:
        """`chosen` has the matrices of each of the step's rows, out of `count`, or -1."""
        return Routing(chosen, None)

    def add(
        self,
        held: HeldFactors,
        x: Tensor,
        y: Tensor,
        columns: Sequence[int],
        routing: Routing | None = None,
    ) -> None:
        """`columns` has where each module's outputs start in `y`.

        With `routing`, `y` has a row for each choice, and `x` has that or one for each token.
        """
        slots = self._slots[len(routing.chosen if routing else x)]
        if routing and slots.any():
            chosen = routing.chosen.cpu().numpy()
            is_adapted = (chosen >= 0) & (slots[:, None] > 0)
            slots = np.where(
                is_adapted, (slots[:, None] - 1) * held.count + chosen + 1, 0
            ).flatten()
        for slot in {*slots.tolist()} - {0}:
            rows = start_upload(torch.from_numpy(np.flatnonzero(slots == slot)), x.device)
            own = x[rows // (len(y) // len(x)), : held.shape.inputs].float()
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
        return AdaptedLinear(self, linear, self.hold(shape), activate, is_gated)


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
