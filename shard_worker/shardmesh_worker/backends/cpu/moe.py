"""A mixture of experts, in stages between which ranks can gather each other's results."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from shardmesh_models.specs.ffns import MoeSpec
from shardmesh_worker._kernels import Kernels, PackedMoe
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
        kernels, packed = self._kernels, self._packed
        routed = kernels.route(packed, routed_by)
        neurons = all_neurons(kernels.expert_neurons(packed, routed, x))
        results = kernels.expert_results(packed, routed, neurons)
        return kernels.sum_results(routed, self._first and routed.starts[self._first], results)

    def of_all_ranks(
        self, gather: Gather, bounds: Sequence[int], x: Floats, routed_by: Floats
    ) -> Floats:
        """The sum over all ranks' whole experts. `bounds` has each rank's first, and the end."""
        kernels, packed = self._kernels, self._packed
        routed = kernels.route(packed, routed_by)
        results = kernels.expert_results(packed, routed, kernels.expert_neurons(packed, routed, x))
        starts, width = routed.starts, results.shape[1]
        sizes = [(starts[end] - starts[first]) * width for first, end in itertools.pairwise(bounds)]
        gathered = gather(results.reshape(1, -1), sizes)
        return kernels.sum_results(routed, 0, gathered.reshape(-1, width))
