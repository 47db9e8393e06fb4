"""A rank's piece of each module. Loading, the check of a checkpoint and the plan all read this."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shardmesh_models.sharding import Shard

# "values" is a tensor that is used as it is. "widened" is a matrix that is held in floats, even
# if it is stored quantized.
Kind = Literal["norm", "values", "table", "linear", "widened", "head", "router"]


@dataclass(frozen=True)
class Piece:
    module: str  # an expert's has {} for its number. That of "values" is the tensor's name.
    kind: Kind
    shape: tuple[int, ...]  # of the whole module; a matrix's is (outputs, inputs)
    rows: Sequence[int]
    columns: range | None = None  # None: all
    has_bias: bool = False
    is_transposed: bool = False
    experts: range = range(1)  # the numbers of those that this rank has a piece of
    own_inputs: int = 0  # those that this rank computes, if it gathers the rest from the others

    @property
    def name(self) -> str:
        """That of its tensor, where it is stored in floats."""
        return self.module if self.kind == "values" else f"{self.module}.weight"

    @property
    def holds_bias(self) -> bool:
        """Of ranks whose results are summed, only the first adds it."""
        return self.has_bias and not (self.columns and self.columns.start)

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:]) if self.columns is None else len(self.columns)

    def under(self, prefix: str, expert: int = 0) -> "Piece":
        return replace(self, module=prefix + self.module.format(expert), experts=range(1))


def outer_pieces(shard: Shard) -> dict[str, Piece]:
    """Those before and after the layers, by their roles."""
    model, names, pieces = shard.model, shard.model.family, {}

    def table(module: str, rows: int, kind: Kind = "table") -> Piece:
        return Piece(module, kind, (rows, model.hidden_size), shard.part(rows))

    if shard.is_first:
        pieces["embedding"] = table(names.embedding, model.vocab_size)
        if names.positions:
            positions = names.first_position + model.context_length
            pieces["positions"] = table(names.positions, positions)
        if types := model.token_types:
            pieces["token_types"] = replicated(names.token_types, types, model.hidden_size, "table")
        if names.embedding_norm:
            pieces["embedding_norm"] = hidden_norm(shard, names.embedding_norm)
        if model.layer_embeddings:
            pieces |= model.layer_embeddings.outer_pieces(shard)
    if shard.is_last and names.final_norm:
        pieces["final_norm"] = hidden_norm(shard, names.final_norm)
    if shard.is_last and model.pooling:
        pieces |= model.pooling.pieces(shard)
    elif shard.is_last:
        pieces["head"] = table(names.head, model.head_outputs, "head")
        if model.mtp:
            pieces |= model.mtp.pieces(shard)
    return pieces


def layer_pieces(shard: Shard, index: int) -> dict[str, Piece]:
    """By their roles. Their modules' names follow the layer's prefix."""
    model, layer, pieces = shard.model, shard.model.block(index), {}
    parts = {"attention": layer.mixer, "mlp": layer.ffn}
    for place, part in parts.items():
        for role in (f"{place}_norm", f"after_{place}_norm") if part else ():
            if name := getattr(model.family, role):
                pieces[role] = hidden_norm(shard, name)
        pieces |= part.pieces(shard) if part else {}
    if model.layer_embeddings:
        pieces |= model.layer_embeddings.layer_pieces(shard)
    return pieces | {name: values(name, 1) for name in layer.scalars}


def all_pieces(shard: Shard) -> Iterator[Piece]:
    yield from outer_pieces(shard).values()
    for index in shard.loaded_layers:
        prefix = shard.model.prefix(index)
        for piece in layer_pieces(shard, index).values():
            yield from (piece.under(prefix, expert) for expert in piece.experts)


def column_parallel(shard: Shard, has_bias: bool, **shares: tuple[int, range]) -> dict[str, Piece]:
    """Split by outputs. Each role has its number of outputs, and the rank's share of them."""
    names, pieces = shard.model.family, {}
    for role, (_, mine) in shares.items():
        if module := getattr(names, role):
            fused = [other for other in shares if getattr(names, other) == module]
            before = sum(shares[other][0] for other in fused[: fused.index(role)])
            shape = sum(shares[other][0] for other in fused), shard.model.hidden_size
            rows = range(before + mine.start, before + mine.stop)
            pieces[role] = Piece(module, "linear", shape, rows, None, has_bias, names.is_transposed)
    return pieces


def last_linear(shard: Shard, module: str, inputs: int, mine: range, has_bias: bool) -> Piece:
    """That of a mixer or an MLP, of whose inputs this rank computes `mine`."""
    hidden, is_transposed = shard.model.hidden_size, shard.model.family.is_transposed
    whole = replicated(module, hidden, inputs, has_bias=has_bias)
    return split_last(shard, replace(whole, is_transposed=is_transposed), mine)


def split_last(shard: Shard, whole: Piece, mine: range) -> Piece:
    """Column-parallel if the ranks gather its inputs, and otherwise row-parallel."""
    if shard.gathers:
        return replace(whole, rows=shard.outputs(whole.shape[0]), own_inputs=len(mine))
    return replace(whole, columns=mine)


def replicated(
    module: str, outputs: int, inputs: int, kind: Kind = "linear", *, has_bias: bool = False
) -> Piece:
    return Piece(module, kind, (outputs, inputs), range(outputs), has_bias=has_bias)


def norm(module: str, width: int, *, has_bias: bool = False) -> Piece:
    return Piece(module, "norm", (width,), range(width), has_bias=has_bias)


def hidden_norm(shard: Shard, module: str) -> Piece:
    return norm(module, shard.model.hidden_size, has_bias=shard.model.norm_bias)


def values(name: str, count: int, mine: Sequence[int] | None = None) -> Piece:
    return Piece(name, "values", (count,), range(count) if mine is None else mine)


def of_heads(heads: range, stride: int, within: Iterable[int]) -> tuple[int, ...]:
    """The same rows of each head, in a module that has `stride` rows for a head."""
    offsets = list(within)
    return tuple(head * stride + offset for head in heads for offset in offsets)


def in_halves(start: int, size: int) -> list[int]:
    """The even of these dimensions and then the odd, for a rope that rotates neighbours."""
    return [*range(start, start + size, 2), *range(start + 1, start + size, 2)]
