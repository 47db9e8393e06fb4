"""PEFT keeps the factors of all experts of a layer in one pair of tensors. Here each gets its own.

`a` is [expert, rank, inputs] and `b` is [outputs, rank, expert].
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardmesh_models.specs.architecture import Architecture

# With two targets in one module, PEFT wraps the second around the first.
_MODULE = re.compile(r"(layers\.\d+\.)(?:\w+\.)?experts(\.base_layer)?")


class FusedExperts(NamedTuple):
    parameter: str  # by PEFT's name
    modules: tuple[str, ...]  # of an expert, with {} for its number
    number: int
    outputs: int  # of all these modules together
    inputs: int
    is_interleaved: bool

    def is_swapped(self, config: dict[str, Any], a_width: int) -> bool:
        """Until 0.19.1, PEFT took the inputs of some experts for their outputs."""
        if self.inputs != self.outputs:
            return a_width == self.outputs
        version = str(config.get("peft_version"))
        return version == "0.19.0" or (version.startswith("0.18") and not self.is_interleaved)

    def split(
        self, a: bytes, b: bytes, rank: int, *, is_swapped: bool
    ) -> Iterator[list[tuple[str, bytes, bytes]]]:
        """For each expert, its modules with their factors."""
        is_wide = len(a) + len(b) == 4 * self.number * rank * (self.inputs + self.outputs)
        all_a, all_b = (memoryview(one).cast("I" if is_wide else "H") for one in (a, b))
        size = len(all_a) // self.number
        for expert in range(self.number):
            own = all_a[expert * size :][:size], all_b[expert :: self.number]
            if is_swapped:
                own = _transposed(own[1], rank), _transposed(own[0], self.outputs)
            first, second = (one.tobytes() for one in own)
            yield [
                (module.format(expert), first, self._rows(second, place))
                for place, module in enumerate(self.modules)
            ]

    def _rows(self, b: bytes, place: int) -> bytes:
        count, row = len(self.modules), len(b) // self.outputs
        if self.is_interleaved and count > 1:
            return b"".join(b[at : at + row] for at in range(place * row, len(b), count * row))
        return b[place * len(b) // count :][: len(b) // count]


def fused_experts(
    name: str, path: str, config: dict[str, Any], model: Architecture
) -> FusedExperts | None:
    """`name` is the own name of the module that PEFT calls `path`."""
    if not (match := _MODULE.fullmatch(name)) or not (experts := model.experts):
        return None
    (gate, up, down), path = model.family.expert, path.removesuffix(".base_layer")
    outer = experts.latent_size or model.hidden_size
    if not match[2] and is_parameter(config, f"{path}.down_proj"):
        parameter, modules, shape = "down_proj", [down], (outer, experts.size)
    else:
        parameter, modules = "gate_up_proj" if up else "up_proj", [*filter(None, (gate, up))]
        shape = len(modules) * experts.size, outer
    return FusedExperts(
        *(f"{path}.{parameter}", tuple(match[1] + one for one in modules), experts.number),
        *(*shape, model.family.interleaves_experts),
    )


def is_parameter(config: dict[str, Any], key: str) -> bool:
    targets = config.get("target_parameters")
    return isinstance(targets, list) and any(f".{key}".endswith(f".{one}") for one in targets)


def _transposed(values: memoryview, width: int) -> memoryview:
    columns = b"".join(values[column::width].tobytes() for column in range(width))
    return memoryview(columns).cast(values.format)  # type: ignore[call-overload,no-any-return]
