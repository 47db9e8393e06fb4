"""The mixers that keep keys and values. Each kind declares its weights, split and cache."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardmesh_models.pieces import Piece, column_parallel, last_linear, of_heads, values
from shardmesh_models.sharding import Heads, LatentHeads, Shard
from shardmesh_models.specs.cache import CacheSpec, cache_spec
from shardmesh_models.specs.rope import Rope


class Attention(NamedTuple):
    """How queries are scored against keys."""

    rope: Rope
    scale: float
    window: int = 0  # the tokens that one sees, itself included; 0 is all
    cap: float = 0  # scores become cap * tanh(score / cap)
    is_causal: bool = True  # otherwise a token sees its whole chunk


class CachedLayer(NamedTuple):
    """A layer's KV cache on one rank."""

    heads: Heads | LatentHeads
    attention: Attention

    @property
    def spec(self) -> CacheSpec:
        return cache_spec(self.attention.window)


@dataclass(frozen=True)
class AttentionSpec:
    """It is split by query heads."""

    query_heads: int
    kv_heads: int
    head_size: int
    attention: Attention
    has_bias: bool
    has_out_bias: bool
    # The norms of queries and keys are over each head, or over all heads together.
    norms: Literal["", "heads", "layer"] = ""
    norms_values: bool = False  # over each head, without a weight
    is_gated: bool = False  # each head's queries are followed by a gate for its result
    has_sinks: bool = False
    values_are_keys: bool = False  # before their norms and rope
    source: int | None = None  # the layer whose keys and values it reads, having none itself

    @property
    def most_shards(self) -> int:
        return self.query_heads

    def heads(self, shard: Shard) -> Heads:
        unit = math.lcm(shard.model.weight_format.input_unit, self.head_size) // self.head_size
        queries = shard.part(self.query_heads, unit)
        group_size = self.query_heads // self.kv_heads
        return Heads(queries, group_size, self.head_size, shard.model.kv_value_bytes)

    def cache(self, shard: Shard) -> CachedLayer | None:
        return CachedLayer(self.heads(shard), self.attention) if self.source is None else None

    def pieces(self, shard: Shard) -> dict[str, Piece]:
        names, heads, size = shard.model.family, self.heads(shard), self.head_size
        queries = self.query_heads * size, heads.columns(heads.queries)
        shares = {"query": queries}
        if self.source is None:
            shares["key"] = shares["value"] = self.kv_heads * size, heads.columns(heads.kvs)
        pieces = column_parallel(shard, self.has_bias, **shares)
        if self.values_are_keys and "key" in pieces:
            pieces["value"] = pieces["key"]
        if self.is_gated:
            both = replace(pieces["query"], shape=(2 * queries[0], shard.model.hidden_size))
            for role, part in (("query", range(size)), ("attention_gate", range(size, 2 * size))):
                pieces[role] = replace(both, rows=of_heads(heads.queries, 2 * size, part))
        for role in ("query", "key") if self.norms else ():
            if role in shares:
                pieces[f"{role}_norm"] = self._norm(shard, f"{role}_norm", *shares[role])
        if self.has_sinks:
            pieces["sinks"] = values("self_attn.sinks", self.query_heads, heads.queries)
        out = last_linear(shard, names.attention_out, *queries, self.has_out_bias)
        return pieces | {"attention_out": out}

    def _norm(self, shard: Shard, role: str, width: int, mine: range) -> Piece:
        names, size = shard.model.family, self.head_size
        if self.norms == "layer":
            return Piece(getattr(names, role), "norm", (width,), mine)
        if names.norms_each_head_apart:
            heads = range(mine.start // size, mine.stop // size)
            return Piece(getattr(names, role), "norm", (width // size, size), heads)
        return Piece(getattr(names, role), "norm", (size,), range(size))


@dataclass(frozen=True)
class CrossAttentionSpec(AttentionSpec):
    """Mllama's, over images. Their keys and values are kept outside the KV cache."""

    def cache(self, shard: Shard) -> None:
        return None

    def pieces(self, shard: Shard) -> dict[str, Piece]:
        return {
            role: replace(piece, module=piece.module.replace("self_attn", "cross_attn"))
            for role, piece in super().pieces(shard).items()
        }
