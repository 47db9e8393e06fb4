"""The feed-forward parts of blocks. Each ends as `LayerReader.last_linear` does."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, cast

import torch
from torch import Tensor

from shardmesh_models.specs.ffns import Activation, MlpSpec, MoeSpec
from shardmesh_worker.backends.interface import Mlp, MoeShapes, Router, Rows
from shardmesh_worker.model.adapters import ModuleSlice, shape_of
from shardmesh_worker.model.layer_reader import LayerReader
from shardmesh_worker.weights.matrix import Weights

if TYPE_CHECKING:  # it needs the compiled kernels
    from shardmesh_worker.backends.cpu.moe import CpuMoe


def mlp(spec: MlpSpec, layer: LayerReader[Rows]) -> Callable[[Rows], Rows]:
    return _mlp(layer, spec.activation)


class Moe(Generic[Rows]):
    def __init__(self, spec: MoeSpec, layer: LayerReader[Rows]) -> None:
        self._routed: Callable[[Rows, Rows], Rows] = _routed(spec, layer)
        if layer.shard.gathers:
            self._routed = _gathering(cast("CpuMoe", self._routed), spec, layer)
        self._latent: list[Callable[[Rows], Rows]] = [
            layer.linear(role) for role in ("to_latent", "from_latent") if spec.latent_size
        ]
        self._shared: Callable[[Rows], Rows] | None = None
        self._shared_gate: Callable[[Rows], Rows] | None = None
        if spec.shared_size:
            self._shared = _mlp(layer, spec.activation)
        if layer.has("shared_gate"):
            self._shared_gate = layer.gate("shared_gate", "sigmoid")

    def __call__(self, x: Rows, routed_by: Rows | None = None) -> Rows:
        if self._latent:
            result = self._latent[1](self._routed(self._latent[0](x), x))
        else:
            result = self._routed(x, x if routed_by is None else routed_by)
        if self._shared:
            shared = self._shared(x)
            if self._shared_gate:
                shared *= self._shared_gate(x)
            result += shared
        return result


def _routed(spec: MoeSpec, layer: LayerReader[Rows]) -> Callable[[Rows, Rows], Rows]:
    def expert(number: int) -> Mlp:
        neurons = _neurons(layer, "expert_", number)
        down = layer.reader.linear(layer.piece("expert_down", number), columns=neurons)
        return Mlp(*_gate_up(layer, neurons, "expert_", number), down)

    def values(role: str, default: float) -> Tensor:
        return layer.values(role) if layer.has(role) else torch.full((spec.number,), default)

    scales = spec.scale * values("expert_scales", 1.0)
    mine: range = spec.experts(layer.shard)
    router = Router(layer.weights("router"), values("choice_bias", 0.0), scales)
    if not (adapters := layer.adapters) or not layer.shard.model.lora.experts:
        return layer.backend.moe(spec, router, mine, map(expert, mine))
    slices = [[layer.slice_of("router")], *(one for n in mine for one in _expert_slices(layer, n))]
    shapes = MoeShapes(*map(shape_of, slices[:3]))
    moe, loaders = adapters.loras.moe(spec, router, mine, map(expert, mine), shapes)
    adapters.add_many(loaders, slices)
    return moe


def _expert_slices(layer: LayerReader[Rows], number: int) -> list[list[ModuleSlice]]:
    neurons: Tensor | None = _neurons(layer, "expert_", number)
    gate_up = [*_gate_up_slices(layer, neurons, "expert_", number)]
    return [gate_up, [layer.slice_of("expert_down", None, neurons, number)]]


def _gathering(moe: "CpuMoe", spec: MoeSpec, layer: LayerReader[Any]) -> Callable[[Any, Any], Any]:
    gather = layer.group.gather_columns
    if spec.has_whole_experts(layer.shard):
        bounds = [spec.experts(one).start for one in layer.shard.whole_stage] + [spec.number]
        return functools.partial(moe.of_all_ranks, gather, bounds)
    neurons, outputs = layer.widths("expert_down")
    return lambda x, routed_by: gather(moe(x, routed_by, lambda own: gather(own, neurons)), outputs)


def _mlp(layer: LayerReader[Rows], activation: Activation) -> Callable[[Rows], Rows]:
    # Each is packed before the next is read, which keeps the peak of memory low.
    neurons = _neurons(layer)
    slices = _gate_up_slices(layer, neurons)
    gate_up = layer.gated_linear(*_gate_up(layer, neurons), activation, slices)
    down = layer.last_linear("down", neurons)
    return lambda x: down(gate_up(x))


def _neurons(layer: LayerReader[Rows], kind: str = "", expert: int = 0) -> Tensor | None:
    roles = filter(layer.has, (f"{kind}down", f"{kind}gate", f"{kind}up"))
    return layer.reader.neurons(*(layer.piece(role, expert) for role in roles))


def _gate_up(
    layer: LayerReader[Rows], neurons: Tensor | None, kind: str = "", expert: int = 0
) -> tuple[Weights, Weights | None]:
    def read(role: str) -> Weights:
        piece = layer.piece(kind + role, expert)
        return layer.reader.linear(piece, _rows(layer, neurons, kind, role))

    return read("gate"), read("up") if layer.has(f"{kind}up") else None


def _gate_up_slices(
    layer: LayerReader[Rows], neurons: Tensor | None, kind: str = "", expert: int = 0
) -> Iterator[ModuleSlice]:
    for role in ("gate", "up"):
        if layer.has(kind + role):
            yield layer.slice_of(kind + role, _rows(layer, neurons, kind, role), None, expert)


def _rows(layer: LayerReader[Rows], neurons: Tensor | None, kind: str, role: str) -> Tensor | None:
    """Those of the gate or the up that give these neurons. Its module may be a fused one."""
    share = layer.piece(f"{kind}down").columns
    offset = layer.piece(kind + role).rows[0] - (share.start if share else 0)
    return None if neurons is None else neurons + offset
