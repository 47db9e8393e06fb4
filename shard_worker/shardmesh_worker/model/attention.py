"""The mixer that attends to the keys and values of a sequence's earlier tokens."""

from collections.abc import Callable
from typing import Any, Generic

import torch

from shardmesh_models.specs.attention import AttentionSpec
from shardmesh_worker.backends.interface import Ids, Rows
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.model.layer_reader import LayerReader


class Attention(Generic[Rows]):
    def __init__(self, spec: AttentionSpec, layer: LayerReader[Rows]) -> None:
        heads, owner = spec.heads(layer.shard), layer.index if spec.source is None else spec.source
        kvs = len(heads.kvs) if layer.has("key") else 0
        self._place = 0 if layer.shard.model.family.is_encoder else layer.places[owner]
        self._qkv: Callable[[Rows], Rows] = layer.linear("query", "key", "value")
        self._norm: Callable[[Rows], None] | None = None
        if spec.norms == "layer":
            self._norm = _NormOverHeads(spec, layer)
        elif spec.norms:
            counts = {"query_norm": len(heads.queries), "key_norm": kvs}
            self._norm = layer.head_norm(kvs * spec.norms_values, **counts)
        self._gate: Callable[[Rows], Rows] | None = None
        if spec.is_gated:
            self._gate = layer.gate("attention_gate", "sigmoid")
        self._sinks = layer.vector("sinks")
        # An FP8 cache holds keys and values divided by the checkpoint's calibrated scales.
        self._to_cache, self._from_cache = None, 1.0
        if heads.value_bytes == 1 and (scales := layer.reader.cache_scales(owner)):
            key, self._from_cache = scales
            factors = [key] * len(heads.queries) + [1 / key] * kvs + [1 / self._from_cache] * kvs
            self._to_cache = layer.backend.vector(
                torch.tensor(factors).repeat_interleave(heads.size)
            )
        self._out: Callable[[Rows], Rows] = layer.last_linear("attention_out")

    def __call__(self, x: Rows, context: ForwardContext[Rows], wanted: Ids | None) -> Rows:
        qkv = self._qkv(x)
        if self._norm:
            self._norm(qkv)
        if self._to_cache is not None:
            qkv *= self._to_cache
        mixed = context.cache.attend[self._place](qkv, self._sinks)
        if wanted is not None:
            if not len(wanted):
                return x[:0]
            x, mixed = x[wanted], mixed[wanted]
        if self._to_cache is not None:
            mixed *= self._from_cache
        if self._gate:
            mixed *= self._gate(x)
        return self._out(mixed)


class _NormOverHeads:
    """MiniMax norms all heads' queries as one vector, and all keys, so ranks add their squares."""

    def __init__(self, spec: AttentionSpec, layer: LayerReader[Any]) -> None:
        heads, self._backend, self._group = spec.heads(layer.shard), layer.backend, layer.group
        norms = layer.norm("query_norm"), layer.norm("key_norm")
        self._epsilon = norms[0].epsilon
        self._weight = layer.backend.vector(torch.cat([one.weight for one in norms]))
        self._size, self._counts = heads.size, (spec.query_heads, spec.kv_heads)
        self._queries = heads.queries
        # A KV head that the rank before has too is counted there.
        self._own_kvs = heads.kvs[heads.queries.start % heads.group_size > 0 :]

    def __call__(self, qkv: Any) -> None:
        queries, kvs, size = self._queries, self._own_kvs, self._size
        rows, width, keys, first_kv = (
            len(qkv),
            len(self._weight),
            len(queries) * size,
            self._counts[0],
        )
        normed = self._backend.residual(rows, width)
        normed += qkv[:, :width]
        # Each head has a column, so that the sum over heads has one order in every layout.
        own = (normed * normed).reshape(rows, -1, size).sum(2)
        squares = self._backend.residual(rows, sum(self._counts))
        squares[:, queries.start : queries.stop] = own[:, : len(queries)]
        squares[:, first_kv + kvs.start : first_kv + kvs.stop] = own[:, width // size - len(kvs) :]
        self._group.all_reduce(squares)
        normed[:, :keys] /= (squares[:, :first_kv].mean(1)[:, None] / size + self._epsilon) ** 0.5
        normed[:, keys:] /= (squares[:, first_kv:].mean(1)[:, None] / size + self._epsilon) ** 0.5
        qkv[:, :width] = normed * self._weight
