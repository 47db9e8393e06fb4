"""A mixture of experts, in stages between which ranks can gather each other's results."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from shardmesh_models.specs.ffns import MoeSpec
from shardmesh_worker._kernels import Kernels, LoraStack, LoraStep, PackedMoe
from shardmesh_worker.backends.cpu.packing import Pack
from shardmesh_worker.backends.interface import Floats, Mlp, Router

Gather = Callable[[Floats, Sequence[int]], Floats]  # as `Group.gather_columns`


class CpuMoe:
    def __init__(
        self,
        kernels: Kernels,
        pack: Pack,
        spec: MoeSpec,
        router: Router,
        mine: range,
        experts: Iterable[Mlp],
    ) -> None:
        self._kernels = kernels
        self._first = mine.start
        # For so many rows: the adapters, and the step if any row has one.
        self.adapters: Callable[[int], tuple[LoraStack | None, LoraStep | None]] = lambda _: (
            None,
            None,
        )
        self._packed = PackedMoe(
            pack(router.weights),
            router.choice_bias.tolist(),
            router.scales.tolist(),
            spec.chosen,
            spec.groups,
            spec.chosen_groups,
            spec.scoring == "softmax",
            spec.normalizes,
            mine.start,
            [
                (pack(gate, up, spec.activation), pack(down))
                for _, (gate, up, down) in zip(mine, experts, strict=True)
            ],
        )

    def __call__(
        self, x: Floats, routed_by: Floats, all_neurons: Callable[[Floats], Floats] = lambda x: x
    ) -> Floats:
        kernels, packed, loras = self._kernels, self._packed, self.adapters(len(x))
        routed = kernels.route(packed, routed_by, *loras)
        neurons = all_neurons(kernels.expert_neurons(packed, routed, x, *loras))
        results = kernels.expert_results(packed, routed, neurons, *loras)
        return kernels.sum_results(routed, self._first and routed.starts[self._first], results)

    def of_all_ranks(
        self, gather: Gather, bounds: Sequence[int], x: Floats, routed_by: Floats
    ) -> Floats:
        """The sum over all ranks' whole experts. `bounds` has each rank's first, and the end."""
        kernels, packed, loras = self._kernels, self._packed, self.adapters(len(x))
        routed = kernels.route(packed, routed_by, *loras)
        neurons = kernels.expert_neurons(packed, routed, x, *loras)
        results = kernels.expert_results(packed, routed, neurons, *loras)
        starts, width = routed.starts, results.shape[1]
        sizes = [(starts[end] - starts[first]) * width for first, end in itertools.pairwise(bounds)]
        gathered = gather(results.reshape(1, -1), sizes)
        return kernels.sum_results(routed, 0, gathered.reshape(-1, width))
