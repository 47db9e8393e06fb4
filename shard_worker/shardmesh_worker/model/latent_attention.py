"""Multi-head latent attention in the absorbed form.

Queries are projected into the latent's space, and results out of it, so no key or value is ever
expanded. Prompts take the same path, or a token's numbers would depend on how it was computed.
"""

from collections.abc import Callable
from typing import Generic

from shardmesh_models.specs.latent_attention import LatentAttentionSpec
from shardmesh_worker.backends.interface import Ids, Norm, Rows
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.model.layer_reader import LayerReader, plain_norm

_EPSILON = 1e-6  # of the norms in here, whatever the config has for the others


class LatentAttention(Generic[Rows]):
    def __init__(self, spec: LatentAttentionSpec, layer: LayerReader[Rows]) -> None:
        backend, heads = layer.backend, len(spec.heads(layer.shard).queries)

        def leading_norm(role: str) -> Callable[[Rows], None]:
            return backend.head_norm(Norm(layer.norm(role).weight[None], _EPSILON))

        self._place = layer.places[layer.index]
        self._query_down: tuple[Callable[[Rows], Rows], Callable[[Rows], None]] | None = None
        if spec.query_rank:
            self._query_down = layer.linear("query_down"), leading_norm("query_norm")
        self._latent: Callable[[Rows], Rows] = layer.linear("latent")
        self._latent_norm: Callable[[Rows], None] = leading_norm("latent_norm")
        self._indexer: _Indexer[Rows] | None = _Indexer(layer) if spec.indexer else None
        self._query_rope: Callable[[Rows], Rows] = layer.linear("query_rope")
        self._query: Callable[[Rows], Rows] = layer.linear("query")
        self._absorb: Callable[[Rows], Rows] = layer.per_head_linear(
            "key", heads, is_transposed=True
        )
        self._expand: Callable[[Rows], Rows] = layer.per_head_linear("value", heads)
        self._out: Callable[[Rows], Rows] = layer.last_linear("attention_out")

    def __call__(self, x: Rows, context: ForwardContext[Rows], wanted: Ids | None) -> Rows:
        (cache, layer), asking = context.cache.latent[self._place], x
        if self._query_down:
            asking = self._query_down[0](x)
            self._query_down[1](asking)
        latents = self._latent(x)
        self._latent_norm(latents)
        if self._indexer:
            context.selection = cache.select(layer, *self._indexer(x, asking))
        ropes, queries = self._query_rope(asking), self._absorb(self._query(asking))
        mixed = cache(layer, queries, ropes, latents, context.selection)
        if wanted is not None and not len(wanted):
            return x[:0]
        return self._out(self._expand(mixed if wanted is None else mixed[wanted]))


class _Indexer(Generic[Rows]):
    """Its constant factors are left out, since they change no ranking."""

    def __init__(self, layer: LayerReader[Rows]) -> None:
        norm = layer.norm("index_norm")._replace(epsilon=_EPSILON, centered=True)
        self._query: Callable[[Rows], Rows] = layer.linear("index_query")
        self._key: Callable[[Rows], Rows] = layer.linear("index_key")
        self._norm: Callable[[Rows], Rows] = plain_norm(layer.backend, norm)
        self._weights: Callable[[Rows], Rows] = layer.linear("index_weights")

    def __call__(self, x: Rows, asking: Rows) -> tuple[Rows, Rows, Rows]:
        return self._query(asking), self._norm(self._key(x)), self._weights(x)
