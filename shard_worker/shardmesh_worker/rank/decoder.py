"""One rank's slice of the model, over any back end.

Attention and MLP each start with a layer that is split by outputs and end with one that is split
by inputs, so each needs one all-reduce. The embedding and the head are split by vocabulary.
"""

from collections.abc import Callable
from typing import Generic

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh_models.sharding import Shard, split
from shardmesh_worker.backends.interface import Backend, Ids, Linear, PagedAttention, Rows, Weights
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.collectives import Group
from shardmesh_worker.rank.weights import WeightReader


class _Layer(Generic[Rows]):
    def __init__(
        self, index: int, shard: Shard, reader: WeightReader, backend: Backend[Rows]
    ) -> None:
        names, heads, epsilon = shard.model.family, shard.heads, shard.model.norm_epsilon
        prefix = names.layer.format(index)
        queries, kvs = heads.columns(heads.queries), heads.columns(heads.kvs)
        self.attention_norm: Callable[[Rows, Rows], Rows] = backend.add_norm(
            reader.vector(prefix + names.attention_norm), epsilon
        )
        self.qkv: Linear[Rows] = backend.linear(
            _stack(
                reader.outputs(prefix + names.query, queries),
                reader.outputs(prefix + names.key, kvs),
                reader.outputs(prefix + names.value, kvs),
            )
        )
        self.attention_out: Linear[Rows] = backend.linear(
            reader.inputs(prefix + names.attention_out, queries)
        )
        self.mlp_norm: Callable[[Rows, Rows], Rows] = backend.add_norm(
            reader.vector(prefix + names.mlp_norm), epsilon
        )
        self.gate_up: Callable[[Rows], Rows] = backend.gated_linear(
            reader.outputs(prefix + names.gate, shard.mlp),
            reader.outputs(prefix + names.up, shard.mlp),
        )
        self.down: Linear[Rows] = backend.linear(reader.inputs(prefix + names.down, shard.mlp))


class Decoder(Generic[Rows]):
    def __init__(
        self,
        shard: Shard,
        reader: WeightReader,
        backend: Backend[Rows],
        group: Group,
        progress: Progress,
    ) -> None:
        model = shard.model
        self.vocab_size = model.vocab_size
        self._shard = shard
        self._backend: Backend[Rows] = backend
        self._group = group
        self._progress = progress
        embedding, head = _embedding_and_head(shard, reader, backend)
        self._embedding: Linear[Rows] = embedding
        self._head: Linear[Rows] = head
        self._layers: list[_Layer[Rows]] = [
            _Layer(index, shard, reader, backend) for index in range(model.layers)
        ]
        self._final_norm: Callable[[Rows, Rows], Rows] = backend.add_norm(
            reader.vector(model.family.final_norm), model.norm_epsilon
        )
        self._widths = [len(split(model.vocab_size, shard.size, r)) for r in range(shard.size)]

    def allocate_cache(self, blocks: int) -> PagedAttention[Rows]:
        heads, model = self._shard.heads, self._shard.model
        return self._backend.paged_attention(heads, model.rope_frequencies, model.layers, blocks)

    def forward(
        self, token_ids: Ids, attend: PagedAttention[Rows], wanted: list[int] | Tensor | None
    ) -> Rows:
        """Cache every token's keys and values, and return the final states of the wanted rows.

        None wants every row.
        """
        all_reduce = self._group.all_reduce
        x = self._embedding.lookup(token_ids - self._shard.vocabulary.start)  # [tokens, hidden]
        all_reduce(x)
        residual = self._backend.zeros_like(x)
        for index, layer in enumerate(self._layers):
            self._progress.advance(Activity.COMPUTING)
            x = attend(index, layer.qkv(layer.attention_norm(x, residual)))
            # No later attention reads the other rows.
            if layer is self._layers[-1] and wanted is not None:
                if not len(wanted):
                    return residual[:0]
                x, residual = x[wanted], residual[wanted]
            x = layer.attention_out(x)
            all_reduce(x)
            x = layer.down(layer.gate_up(layer.mlp_norm(x, residual)))
            all_reduce(x)
        return self._final_norm(x, residual)

    def logits(self, states: Rows) -> Tensor:
        """[rows, whole vocabulary]"""
        mine = torch.as_tensor(self._head(states))
        if self._group.size == 1:
            return mine
        shares = self._group.all_gather(F.pad(mine, (0, self._widths[0] - mine.shape[1])))
        return torch.cat([shares[r, :, :width] for r, width in enumerate(self._widths)], dim=1)


def _stack(*parts: Weights) -> Weights:
    biases = [part.bias for part in parts if part.bias is not None]
    return Weights(
        torch.cat([part.matrix for part in parts]), torch.cat(biases) if biases else None
    )


def _embedding_and_head(
    shard: Shard, reader: WeightReader, backend: Backend[Rows]
) -> tuple[Linear[Rows], Linear[Rows]]:
    names = shard.model.family
    table = reader.outputs(names.embedding, shard.vocabulary)
    embedding = backend.linear(table)
    if not reader.has(names.head):
        return embedding, embedding
    head = reader.outputs(names.head, shard.vocabulary)
    # As in transformers, a stored head that differs wins over a config that calls it tied.
    if shard.model.tied_embeddings and torch.equal(head.matrix, table.matrix):
        return embedding, embedding
    del table
    return embedding, backend.linear(head)
