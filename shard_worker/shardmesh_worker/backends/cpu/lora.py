"""LoRA in the CPU kernels, which add it to a matmul's sums before its activation."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_models.specs.ffns import Activation, MoeSpec
from shardmesh_worker._kernels import Kernels, LoraStack, LoraStep, PackedLoras, PackedMatrix
from shardmesh_worker.backends.cpu.moe import CpuMoe
from shardmesh_worker.backends.cpu.packing import Pack, pack_heads
from shardmesh_worker.backends.cpu.pages import HUGE_PAGE_BYTES, untouched
from shardmesh_worker.backends.interface import (
    Factors,
    Floats,
    LoadFactors,
    LoraShape,
    Mlp,
    MoeShapes,
    Router,
)
from shardmesh_worker.weights.matrix import Weights

_LINE_BYTES = 64


class CpuLoras:
    def __init__(self, kernels: Kernels, pack: Pack) -> None:
        self.kernels, self._pack = kernels, pack
        self.steps: dict[int, LoraStep] = {}  # by the number of rows, if any has an adapter
        self._unused: dict[int, NDArray[np.uint8]] = {}  # of each slot's newest memory

    def begin_step(self, slots: NDArray[np.int64], wanted: Sequence[int] | None) -> None:
        self.steps = {}
        for some in (slots[list(wanted or ())], slots):
            if some.any():
                self.steps[len(some)] = LoraStep(some.tolist())

    def hold(self, slot: int, values: NDArray[Any]) -> NDArray[Any]:
        """A copy in huge pages, because each step reads all of it."""
        room = -(-values.nbytes // _LINE_BYTES) * _LINE_BYTES
        if len(self._unused.get(slot, ())) < room:
            memory = untouched(max(room, 4 * HUGE_PAGE_BYTES), small_pages=0)
            self._unused[slot] = np.frombuffer(memory, np.uint8)
        held, self._unused[slot] = np.split(self._unused[slot], [room])
        (copy := held[: values.nbytes].view(values.dtype).reshape(values.shape))[:] = values
        return copy

    def linear(self, weights: Weights, shape: LoraShape) -> "_AdaptedLinear":
        return _AdaptedLinear(self, self._pack(weights), shape, is_gated=False)

    def gated_linear(
        self, gate: Weights, up: Weights | None, activation: Activation, shape: LoraShape
    ) -> "_AdaptedLinear":
        return _AdaptedLinear(self, self._pack(gate, up, activation), shape, is_gated=bool(up))

    def per_head_linear(
        self, matrices: Tensor
    ) -> tuple[Callable[[Floats], Floats], Sequence[LoadFactors]]:
        (heads, outputs, inputs), stack = matrices.shape, LoraStack(len(matrices))
        packed, shape = pack_heads(self._pack, matrices), LoraShape(inputs, (outputs,))
        multiply = functools.partial(self.kernels.matmul_per_head, packed, heads, outputs)
        loaders = [_HeldFactors(self, stack[one], shape, False).load for one in range(heads)]
        return lambda x: multiply(x, stack, self.steps.get(len(x))), loaders

    def moe(
        self, spec: MoeSpec, router: Router, mine: range, experts: Iterable[Mlp], shapes: MoeShapes
    ) -> tuple[CpuMoe, Sequence[LoadFactors]]:
        each = [shapes.router, *[shapes.gate_up, shapes.down] * len(mine)]
        moe, stack = (
            CpuMoe(self.kernels, self._pack, spec, router, mine, experts),
            LoraStack(len(each)),
        )
        moe.adapters = lambda rows: (stack, self.steps.get(rows))
        return moe, [
            _HeldFactors(self, stack[number], shape, len(shape.outputs) > 1).load
            for number, shape in enumerate(each)
        ]


class _AdaptedLinear:
    def __init__(
        self, loras: CpuLoras, matrix: PackedMatrix, shape: LoraShape, *, is_gated: bool
    ) -> None:
        self._loras, self._kernels, self._matrix = loras, loras.kernels, matrix
        self._packed = PackedLoras()
        self._held = _HeldFactors(loras, self._packed, shape, is_gated)

    def __call__(self, x: Floats, /) -> Floats:
        if step := self._loras.steps.get(len(x)):
            return self._kernels.matmul_with_loras(self._matrix, self._packed, step, x)
        return self._kernels.matmul(self._matrix, x)

    def load(self, slot: int, modules: Sequence[Factors | None]) -> None:
        self._held.load(slot, modules)


class _HeldFactors:
    """Packs adapters for one matrix."""

    def __init__(
        self, loras: CpuLoras, packed: PackedLoras, shape: LoraShape, is_gated: bool
    ) -> None:
        self._loras, self._kernels, self._packed = loras, loras.kernels, packed
        self._shape, self._is_gated = shape, is_gated

    def load(self, slot: int, modules: Sequence[Factors | None]) -> None:
        if not (given := [one for one in modules if one]):
            self._packed.clear(slot)
            return
        lanes = self._kernels.lanes
        a = _padded(np.concatenate([one.a.half().numpy() for one in given]), lanes)
        scales = np.repeat([one.scale for one in given], [len(one.a) for one in given])
        by_block = a.reshape(-1, lanes, self._shape.inputs).transpose(0, 2, 1)
        b, firsts = self._second_factors(modules, len(a))
        scales = _padded(scales.astype(np.float32), lanes)
        hold = functools.partial(self._loras.hold, slot)
        # In the order in which a step reads them.
        scales, by_block, firsts, b = map(hold, (scales, by_block, firsts, b))
        self._packed.set(slot, by_block.view(np.uint16), scales, b.view(np.uint16), firsts)

    def _second_factors(
        self, modules: Sequence[Factors | None], rank: int
    ) -> tuple[NDArray[np.float16], NDArray[np.int32]]:
        """For each vector of the matrix's panels: the ranks of its modules, and the first one."""
        blocks, spans, first = [], [], 0
        for factors, outputs in zip(modules, self._shape.outputs, strict=True):
            end = first + (len(factors.a) if factors else 0)
            blocks.append(np.zeros((outputs, rank), np.float16))
            if factors:
                blocks[-1][:, first:end] = factors.b.half().numpy()
            # Counted so that the largest values win where a vector has rows of two modules.
            spans.append(np.tile([rank - first, end] if factors else [0, 0], (outputs, 1)))
            first = end
        b, reach = self._by_vector(blocks), self._by_vector(spans).max(1)
        firsts, ends = rank - reach[:, 0], reach[:, 1]
        depth = int((ends - firsts).max())
        firsts = np.minimum(firsts, rank - depth)
        wanted = firsts[:, None] + np.arange(depth)
        return b[np.arange(len(b))[:, None], :, wanted], firsts.astype(np.int32)

    def _by_vector(self, parts: list[NDArray[Any]]) -> NDArray[Any]:
        """From each module's [output, ...] to [vector, lane, ...]. Gate and up take turns."""
        lanes, width = self._kernels.lanes, parts[0].shape[1]
        if not self._is_gated:
            return _padded(np.concatenate(parts), 2 * lanes).reshape(-1, lanes, width)
        halves = [_padded(part, lanes).reshape(-1, lanes, width) for part in parts]
        return np.stack(halves, axis=1).reshape(-1, lanes, width)


def _padded(rows: NDArray[Any], unit: int) -> NDArray[Any]:
    return np.concatenate([rows, np.zeros((-len(rows) % unit, *rows.shape[1:]), rows.dtype)])
