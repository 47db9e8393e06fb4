"""Reads a layer's modules by their roles, and hands them to the back end."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic

import torch
from torch import Tensor

from shardmesh_models.pieces import Piece, layer_pieces
from shardmesh_models.specs.attention import AttentionSpec
from shardmesh_models.specs.ffns import Activation
from shardmesh_models.specs.lora import adaptable_pieces
from shardmesh_worker.backends.interface import Backend, Norm, Rows
from shardmesh_worker.distributed.collectives import Group
from shardmesh_worker.model.adapters import Adapters, ModuleSlice, shape_of
from shardmesh_worker.weights.matrix import Weights, stacked
from shardmesh_worker.weights.reader import WeightReader


class LayerReader(Generic[Rows]):
    def __init__(
        self,
        index: int,
        reader: WeightReader,
        backend: Backend[Rows],
        group: Group,
        places: Mapping[int, int],
        adapters: Adapters[Rows] | None = None,
    ) -> None:
        """`places` has each layer's number among those with a KV cache, or with a state."""
        self.index = index
        self.shard = shard = reader.shard
        self.spec = shard.model.block(index)
        self.backend: Backend[Rows] = backend
        self.reader = reader
        self.group = group
        self.places = places
        self._prefix = shard.model.prefix(index)
        self._pieces = layer_pieces(shard, index)
        self.adapters: Adapters[Rows] | None = (
            adapters if adapters and adaptable_pieces(shard, index) else None
        )

    def has(self, role: str) -> bool:
        return role in self._pieces

    def piece(self, role: str, expert: int = 0) -> Piece:
        return self._pieces[role].under(self._prefix, expert)

    def values(self, role: str) -> Tensor:
        return self.reader.values(self.piece(role))

    def vector(self, role: str) -> Any:
        """None if the layer has no such role."""
        return self.backend.vector(self.values(role).flatten()) if self.has(role) else None

    def weights(self, role: str) -> Weights:
        return self.reader.linear(self._ordered(role))

    def linear(self, *roles: str) -> Callable[[Rows], Rows]:
        """It gives the outputs of all these roles that the layer has."""
        weights = stacked([*map(self.weights, filter(self.has, roles))])
        return self._linear(weights, map(self.slice_of, filter(self.has, roles)))

    def gated_linear(
        self,
        gate: Weights,
        up: Weights | None,
        activation: Activation,
        slices: Iterable[ModuleSlice],
    ) -> Callable[[Rows], Rows]:
        if not (adapters := self.adapters):
            return self.backend.gated_linear(gate, up, activation)
        own = [*slices]
        return adapters.add(adapters.loras.gated_linear(gate, up, activation, shape_of(own)), own)

    def per_head_linear(
        self, role: str, heads: int, *, is_transposed: bool = False
    ) -> Callable[[Rows], Rows]:
        """Each head has its own of the module's outputs, or if it is transposed, of its inputs."""
        matrices = self.reader.widened(self.piece(role)).unflatten(0, (heads, -1))
        matrices = matrices.mT if is_transposed else matrices
        if not (adapters := self.adapters):
            return self.backend.per_head_linear(matrices)
        linear, loaders = adapters.loras.per_head_linear(matrices)
        whole = self.slice_of(role)._replace(is_transposed=is_transposed)
        adapters.add_many(loaders, ([whole._replace(rows=own)] for own in whole.rows.chunk(heads)))
        return linear

    def slice_of(
        self, role: str, rows: Tensor | None = None, columns: Tensor | None = None, expert: int = 0
    ) -> ModuleSlice:
        """`rows` and `columns` are as for `WeightReader.linear`."""
        piece = self._ordered(role, expert)
        inputs = piece.columns or range(piece.shape[1])
        return ModuleSlice(
            piece.module,
            _indices(piece.rows) if rows is None else rows,
            _indices(inputs) if columns is None else columns,
        )

    def last_linear(self, role: str, neurons: Tensor | None = None) -> Callable[[Rows], Rows]:
        """From this rank's inputs to its share of the sum, or if ranks gather, to the whole."""
        weights = self.reader.linear(self.piece(role), columns=neurons)
        linear = self._linear(weights, map(self.slice_of, [role], [None], [neurons]))
        if not self.shard.gathers:
            return linear
        gather, (inputs, outputs) = self.group.gather_columns, self.widths(role)
        return lambda x: gather(linear(gather(x, inputs)), outputs)

    def widths(self, role: str) -> tuple[list[int], list[int]]:
        """How many of a last layer's inputs each rank computes, and how many of its outputs."""
        pieces = [layer_pieces(one, self.index)[role] for one in self.shard.whole_stage]
        return [one.own_inputs for one in pieces], [len(one.rows) for one in pieces]

    def gate(self, role: str, activation: Activation) -> Callable[[Rows], Rows]:
        """x -> activation(linear(x)), to multiply other rows by"""
        gate = self.gated_linear(self.weights(role), None, activation, map(self.slice_of, [role]))
        width = len(self._pieces[role].rows)
        return lambda x: gate(x)[:, :width]

    def norm(self, role: str) -> Norm:
        return self.reader.norm(self.piece(role))

    def add_norm(self, role: str) -> Callable[[Rows, Rows], Rows]:
        return self.backend.add_norm(self.norm(role))

    def post_norm(self, role: str) -> Callable[[Rows], Rows]:
        return plain_norm(self.backend, self.norm(role)) if self.has(role) else lambda x: x

    def head_norm(self, weightless: int = 0, **counts: int) -> Callable[[Rows], None]:
        """For rows that start with so many heads of each role, and then some without weights."""
        norms = [(self.norm(role), count) for role, count in counts.items() if self.has(role)]
        weight = torch.cat([one.weight.expand(count, -1) for one, count in norms])
        if self.shard.model.family.interleaves_rope:
            weight = self._in_halves(weight).view(weight.shape)
        weight = torch.cat([weight, weight.new_ones(weightless, weight.shape[1])])
        return self.backend.head_norm(norms[0][0]._replace(weight=weight))

    def _linear(self, weights: Weights, slices: Iterable[ModuleSlice]) -> Callable[[Rows], Rows]:
        if not (adapters := self.adapters):
            return self.backend.linear(weights)
        own = [*slices]
        return adapters.add(adapters.loras.linear(weights, shape_of(own)), own)

    def _ordered(self, role: str, expert: int = 0) -> Piece:
        piece = self.piece(role, expert)
        if role in ("query", "key") and self.shard.model.family.interleaves_rope:
            return replace(piece, rows=tuple(self._in_halves(torch.tensor(piece.rows)).tolist()))
        return piece

    def _in_halves(self, values: Tensor) -> Tensor:
        """Moves each head's even dimensions before its odd ones, as the kernels' rope has them."""
        assert isinstance(self.spec.mixer, AttentionSpec)
        return values.reshape(-1, self.spec.mixer.head_size // 2, 2).mT.flatten()


@functools.lru_cache(32)  # thousands of experts have the same
def _indices(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers)


def plain_norm(backend: Backend[Rows], norm: Norm) -> Callable[[Rows], Rows]:
    add_norm, zeros = backend.add_norm(norm), backend.residual
    return lambda x: add_norm(x, zeros(*x.shape))
