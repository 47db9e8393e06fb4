"""A mixture of experts in which no size depends on the router's choice, so a graph can hold it.

A token has a row for each expert that it chooses. `kernels/routing.py` describes `chosen`.
"""

import functools
import math
from collections.abc import Callable, Iterable

import torch
import triton
from torch import Tensor

from shardmesh_models.specs.ffns import MoeSpec
from shardmesh_worker.backends.cuda.gpu import GpuProperties
from shardmesh_worker.backends.cuda.kernels import routing as kernels
from shardmesh_worker.backends.cuda.kernels.launching import launch
from shardmesh_worker.backends.cuda.linear import CudaLinear, activation_of, reference_activated
from shardmesh_worker.backends.cuda.matmul import Gate, Matmul
from shardmesh_worker.backends.cuda.operations import LaunchSettings, Operation, Operations, noise
from shardmesh_worker.backends.cuda.packed import PackedMatrices
from shardmesh_worker.backends.interface import Mlp, Router
from shardmesh_worker.backends.moe import choose_experts
from shardmesh_worker.backends.reference_lora import HeldFactors, ReferenceLoras
from shardmesh_worker.weights.matrix import stacked

_SUM_BLOCK = _SORT_BLOCK = 1024
_ROUTER_SINGLE_ROWS = 16  # its matrix is small enough to stay in the cache
# With at most one row for so many experts, few rows share an expert, and sorting would not pay.
_EXPERTS_PER_UNSORTED_ROW = 4
_TILE_HEADROOM = 1.25  # since some experts get more rows than the average
_MOST_EXAMPLE_EXPERTS = 3


class Moe:
    def __init__(
        self,
        operations: Operations,
        gpu: GpuProperties,
        device: torch.device,
        dtype: torch.dtype,
        spec: MoeSpec,
        router: Router,
        mine: range,
        experts: Iterable[Mlp],
        adapters: tuple[ReferenceLoras, HeldFactors, HeldFactors, HeldFactors] | None = None,
    ) -> None:
        """`adapters` has the factors for the router, for gate and up, and for down."""
        self._spec, self._mine, self._adapters = spec, mine, adapters
        # In 16 bits, many experts' logits would be equal.
        (matrix := PackedMatrices(device, torch.float32)).set(0, router.weights)
        single_rows = min(_ROUTER_SINGLE_ROWS, gpu.multiprocessors)
        self._logits = CudaLinear(operations, gpu, matrix, single_rows=single_rows)
        self._adjustments = [one.to(device, torch.float32, copy=True) for one in router[1:]]
        gate_ups, downs = (PackedMatrices(device, dtype, len(mine)) for _ in range(2))
        for number, (gate, up, down) in enumerate(experts):
            gate_ups.set(number, stacked([gate, up] if up else [gate]))
            downs.set(number, down)
        activation = Gate(spec.activation, up is not None)
        self._activate = activation_of(operations, activation)  # after an adapter's share
        fused = Gate() if adapters else activation
        self._gate_up = _Experts(operations, gpu, gate_ups, fused, spec.number)
        self._down = _Experts(operations, gpu, downs, Gate(), spec.number)
        self._unsorted_rows = max(spec.chosen, spec.number // _EXPERTS_PER_UNSORTED_ROW)
        self._unsorted_rows *= self._gate_up.takes_single_rows and self._down.takes_single_rows

        switch = functools.partial(operations.switch, Operation.ROUTING)
        self._choose: Callable[..., Tensor] = switch(
            (spec, mine), self._launch_choice, self._reference_choice, _choice_examples
        )
        self._sort: Callable[..., Tensor] = switch("sort", _sort, _reference_sort, _sort_examples)
        self._sum: Callable[..., Tensor] = switch("sum", _sum, _reference_sum, _sum_examples)
        self._operations = operations

    def __call__(self, x: Tensor, routed_by: Tensor) -> Tensor:
        chosen = x.new_empty((len(x), self._spec.chosen), dtype=torch.int32)
        logits = self._logits(routed_by)
        if self._adapters:
            self._adapters[0].add(self._adapters[1], routed_by.contiguous(), logits, [0])
        weights, routing = self._choose(logits, chosen), [chosen]
        # The kernel check sees only one token, and must meet the sort too.
        if chosen.numel() > self._unsorted_rows or self._operations.before_call:
            starts = chosen.new_empty(len(self._mine) + 1)
            routing += [starts, self._sort(chosen, starts)]
        return self._sum(self._results(x.contiguous(), routing), chosen, weights)

    def _results(self, x: Tensor, routing: list[Tensor]) -> Tensor:
        if not self._adapters:
            return self._down(self._gate_up(x, *routing), *routing)
        loras, _, gate_ups, downs = self._adapters
        tiled, widths = loras.route(routing[0], len(self._mine)), gate_ups.shape.outputs
        loras.add(gate_ups, x, both := self._gate_up(x, *routing), [0, *widths[:-1]], tiled)
        neurons = self._activate(both)
        loras.add(downs, neurons, results := self._down(neurons, *routing), [0], tiled)
        return results

    def _launch_choice(self, logits: Tensor, chosen: Tensor) -> Tensor:
        spec, weights = self._spec, torch.empty_like(chosen, dtype=torch.float32)
        groups = spec.groups if spec.chosen_groups < spec.groups else 1
        sizes = groups, spec.number // groups, spec.chosen
        launch(kernels.route, len(logits))(
            *(logits, *self._adjustments, chosen, weights, spec.scoring, spec.normalizes),
            *(self._mine.start, self._mine.stop, groups, spec.chosen_groups, *sizes[1:]),
            *map(triton.next_power_of_2, sizes),
            num_warps=1,
        )
        return weights

    def _reference_choice(self, logits: Tensor, chosen: Tensor) -> Tensor:
        weights, experts = choose_experts(logits, self._spec, *self._adjustments)
        own = experts - self._mine.start
        chosen.copy_(own.masked_fill_((own < 0) | (own >= len(self._mine)), -1))
        return weights


class _Experts:
    """One matmul of each of a rank's experts."""

    def __init__(
        self,
        operations: Operations,
        gpu: GpuProperties,
        matrices: PackedMatrices,
        gate: Gate,
        all_experts: int,
    ) -> None:
        """A step's rows spread over `all_experts`, of which this rank may hold only some."""
        self._all_experts = all_experts
        self._matrices, self._gate, self._matmul = matrices, gate, Matmul(matrices, gate, gpu)
        self.takes_single_rows = self._matmul.takes_single_rows and "order" not in matrices.parts
        self._run: Callable[..., Tensor] = operations.switch(
            Operation.MOE_MATMUL,
            (matrices.count, matrices.layout, matrices.sharing, gate),
            *(self._launch, self._reference, self._examples),
        )

    def __call__(self, x: Tensor, chosen: Tensor, *sorting: Tensor) -> Tensor:
        """`x` has a row for each token, or for each of `chosen`. Other ranks' rows give junk."""
        return self._run(x, chosen, *sorting)

    def _launch(self, x: Tensor, chosen: Tensor, *sorting: Tensor) -> Tensor:
        if not sorting:
            return self._matmul.by_rows(x, LaunchSettings(), chosen)
        starts, members = sorting
        usual_rows = math.ceil(_TILE_HEADROOM * len(members) / self._all_experts)
        return self._matmul.by_experts(x, starts, members, usual_rows)

    def _reference(self, x: Tensor, chosen: Tensor, *_: Tensor) -> Tensor:
        out, experts = x.new_empty((chosen.numel(), self._matmul.outputs)), chosen.flatten().cpu()
        for number in set(experts.tolist()) - {-1}:
            rows = (experts == number).nonzero()[:, 0].to(x.device)
            results = self._matrices.multiply(number, x[rows // (len(out) // len(x))])
            out[rows] = reference_activated(results, self._gate)
        return out

    def _examples(self, x: Tensor, chosen: Tensor, *_: Tensor) -> Iterable[tuple[Tensor, ...]]:
        """Enough rows for each tiling, in runs of unlike lengths, on the last few experts."""
        count, uses = self._matrices.count, chosen.numel() // len(x)
        heights = [0, *(one.ROWS for one in self._matmul.tilings[:-1])]
        for height in heights:
            tokens = int(height * self._all_experts / _TILE_HEADROOM) // chosen.shape[1] + 2
            rows = torch.arange(tokens * chosen.shape[1])
            experts = (count - 1 - rows**2 % 7 % _MOST_EXAMPLE_EXPERTS).clamp(min=0)
            example = (
                noise(len(rows) // uses, x.shape[1]).to(x),
                experts.view(tokens, -1).to(chosen),
            )
            if not height and self.takes_single_rows:
                yield example
            starts = chosen.new_empty(count + 1)
            yield *example, starts, _reference_sort(example[1], starts)


def _choice_examples(logits: Tensor, chosen: Tensor) -> Iterable[tuple[Tensor, ...]]:
    yield noise(3, logits.shape[1]).to(logits), chosen.new_zeros((3, chosen.shape[1]))


def _sort(chosen: Tensor, starts: Tensor) -> Tensor:
    """The rows by expert. It writes where each expert's begin, and where the last one's end."""
    members = chosen.new_empty(chosen.numel())
    launch(kernels.sort_rows, len(starts))(chosen, len(members), starts, members, _SORT_BLOCK)
    return members


def _reference_sort(chosen: Tensor, starts: Tensor) -> Tensor:
    experts, members = chosen.flatten().sort(stable=True)
    numbers = torch.arange(len(starts), dtype=experts.dtype, device=experts.device)
    starts.copy_(torch.searchsorted(experts, numbers))
    return members.int()


def _sort_examples(chosen: Tensor, starts: Tensor) -> Iterable[tuple[Tensor, ...]]:
    rows = torch.arange((_SORT_BLOCK // chosen.shape[1] + 2) * chosen.shape[1])
    experts = rows**2 % 1009 % len(starts) - 1
    yield experts.view(-1, chosen.shape[1]).to(chosen), torch.zeros_like(starts)


def _sum(results: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    (tokens, count), width = chosen.shape, results.shape[1]
    out = results.new_empty((tokens, width))
    launch(kernels.sum_experts, tokens, math.ceil(width / _SUM_BLOCK))(
        results, chosen, weights, out, count, width, _SUM_BLOCK
    )
    return out


def _reference_sum(results: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    mine = results.view(*chosen.shape, -1).masked_fill(chosen[..., None] < 0, 0)
    return (mine * weights[..., None]).sum(1).to(results.dtype)


def _sum_examples(results: Tensor, chosen: Tensor, weights: Tensor) -> Iterable[tuple[Tensor, ...]]:
    rows = 3 * chosen.shape[1]
    yield (
        noise(rows, results.shape[1]).to(results),
        (torch.arange(rows).flip(0) - 1).view(3, -1).to(chosen),
        noise(3, chosen.shape[1], seed=1).to(weights),
    )
