"""A mixture of experts, for back ends whose host may look at the router's choice."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic

import torch
from torch import Tensor

from shardmesh_models.specs.ffns import MoeSpec
from shardmesh_worker.backends.interface import Backend, Mlp, Router, Rows


def choose_experts(
    logits: Tensor, spec: MoeSpec, choice_bias: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's weights, and the experts that they belong to."""
    scores = logits.float().softmax(-1) if spec.scoring == "softmax" else logits.float().sigmoid()
    ranked = scores + choice_bias
    if spec.chosen_groups < spec.groups:
        by_group = ranked.unflatten(1, (spec.groups, -1))
        merits = by_group.topk(min(2, by_group.shape[2])).values.sum(-1)
        worst = merits.topk(spec.groups - spec.chosen_groups, largest=False).indices
        by_group += torch.zeros_like(merits).scatter_(1, worst, -torch.inf)[..., None]
    chosen = ranked.topk(spec.chosen).indices
    weights = scores.gather(1, chosen)
    if spec.normalizes:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scales[chosen], chosen


class HostMoe(Generic[Rows]):
    """A token's experts are added in the order of their numbers, whatever its batch."""

    def __init__(
        self,
        backend: Backend[Rows],
        spec: MoeSpec,
        router: Router,
        logits: Callable[[Rows], Rows],
        experts: Mapping[int, Callable[[Rows, list[int]], Rows]],
    ) -> None:
        """Each expert takes its rows, and their numbers in the step."""
        self._backend: Backend[Rows] = backend
        self._spec = spec
        self._router: Callable[[Rows], Rows] = logits
        self._adjustments = [one.to(backend.device, copy=True) for one in router[1:]]
        self._experts: Mapping[int, Callable[[Rows, list[int]], Rows]] = experts

    def __call__(self, x: Rows, routed_by: Rows) -> Rows:
        logits = torch.as_tensor(self._router(routed_by))
        weights, chosen = choose_experts(logits, self._spec, *self._adjustments)
        by_expert, order = chosen.flatten().sort(stable=True)
        numbers, counts = (one.tolist() for one in by_expert.unique_consecutive(return_counts=True))
        rows, shares = order // self._spec.chosen, weights.flatten()[order, None]
        total = torch.zeros(x.shape, device=weights.device)
        for number, mine, share in zip(
            numbers, rows.split(counts), shares.split(counts), strict=True
        ):
            if number not in self._experts:
                continue
            results = self._experts[number](x[mine.tolist()], mine.tolist())
            total.index_add_(0, mine, torch.as_tensor(results) * share)
        return self._backend.from_tensor(total)


def host_moe(
    backend: Backend[Rows], spec: MoeSpec, router: Router, mine: range, experts: Iterable[Mlp]
) -> HostMoe[Rows]:
    def expert(mlp: Mlp) -> Callable[[Rows, list[int]], Rows]:
        gate_up = backend.gated_linear(mlp.gate, mlp.up, spec.activation)
        down = backend.linear(mlp.down)
        return lambda x, _: down(gate_up(x))

    own = dict(zip(mine, map(expert, experts), strict=True))
    return HostMoe(backend, spec, router, backend.linear(router.weights), own)
