"""Multi-head latent attention, and the indexer that makes it sparse."""

import math
from dataclasses import dataclass, replace

from shardmesh_models.pieces import Piece, in_halves, last_linear, norm, of_heads, replicated
from shardmesh_models.sharding import Indexer, LatentHeads, Shard
from shardmesh_models.specs.attention import Attention, CachedLayer


@dataclass(frozen=True)
class LatentAttentionSpec:
    """It is split by heads. They all read the same latent, so every rank caches all of it."""

    query_heads: int
    query_rank: int  # 0: queries come straight from the hidden state
    latent_size: int
    plain_size: int  # of a query's dimensions, those without rope
    rope_size: int
    value_size: int
    attention: Attention
    has_bias: bool
    interleaves_rope: bool
    indexer: Indexer | None = None
    interleaves_index_rope: bool = False
    source: int | None = None  # the layer whose indexer chooses its tokens, having none itself

    @property
    def most_shards(self) -> int:
        return self.query_heads

    def heads(self, shard: Shard) -> LatentHeads:
        unit = math.lcm(shard.model.weight_format.input_unit, self.value_size) // self.value_size
        queries = shard.part(self.query_heads, unit)
        value_bytes = shard.model.kv_value_bytes
        return LatentHeads(queries, self.latent_size, self.rope_size, self.indexer, value_bytes)

    def cache(self, shard: Shard) -> CachedLayer:
        return CachedLayer(self.heads(shard), self.attention)

    def pieces(self, shard: Shard) -> dict[str, Piece]:
        hidden, mine = shard.model.hidden_size, self.heads(shard).queries
        latent, plain, value = self.latent_size, self.plain_size, self.value_size
        size, name = plain + self.rope_size, "q_b_proj" if self.query_rank else "q_proj"
        query = replicated(name, self.query_heads * size, self.query_rank or hidden)
        down = replicated(
            "kv_a_proj_with_mqa", latent + self.rope_size, hidden, has_bias=self.has_bias
        )
        # The absorbed form uses its keys' part transposed, across the groups of a quantized one.
        up = replicated("kv_b_proj", self.query_heads * (plain + value), latent, "widened")
        columns = range(mine.start * value, mine.stop * value)
        pieces = {
            "query": replace(query, rows=of_heads(mine, size, range(plain))),
            "query_rope": replace(query, rows=of_heads(mine, size, self._rope_rows(plain))),
            "latent": replace(down, rows=(*range(latent), *self._rope_rows(latent))),
            "latent_norm": norm("kv_a_layernorm", latent),
            "key": replace(up, rows=of_heads(mine, plain + value, range(plain))),
            "value": replace(up, rows=of_heads(mine, plain + value, range(plain, plain + value))),
            "attention_out": last_linear(
                shard, "o_proj", self.query_heads * value, columns, self.has_bias
            ),
        }
        if rank := self.query_rank:
            pieces["query_down"] = replicated("q_a_proj", rank, hidden, has_bias=self.has_bias)
            pieces["query_norm"] = norm("q_a_layernorm", rank)
        if self.indexer:
            pieces |= self._index_pieces(self.indexer, hidden)
        return {role: piece.under("self_attn.") for role, piece in pieces.items()}

    def _index_pieces(self, indexer: Indexer, hidden: int) -> dict[str, Piece]:
        heads, size, _ = indexer
        order = tuple(range(size))
        if self.interleaves_index_rope:
            order = (*in_halves(0, self.rope_size), *order[self.rope_size :])
        query = replicated("indexer.wq_b", heads * size, self.query_rank)
        return {
            "index_query": replace(query, rows=of_heads(range(heads), size, order)),
            "index_key": replace(replicated("indexer.wk", size, hidden), rows=order),
            "index_norm": replace(norm("indexer.k_norm", size, has_bias=True), rows=order),
            "index_weights": replicated("indexer.weights_proj", heads, hidden, "router"),
        }

    def _rope_rows(self, start: int) -> list[int]:
        if self.interleaves_rope:
            return in_halves(start, self.rope_size)
        return list(range(start, start + self.rope_size))
