"""One rank's slice of the model: its stage's layers, with the embedding or the head at the ends.

The embedding and the head are split by vocabulary. An encoder is the same with other blocks.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh_models.pieces import outer_pieces
from shardmesh_models.sharding import StateHeads
from shardmesh_models.specs.attention import CachedLayer
from shardmesh_worker.backends.interface import Backend, Ids, Linear, Rows
from shardmesh_worker.distributed.collectives import Group
from shardmesh_worker.model.adapters import Adapters
from shardmesh_worker.model.block import Block, block_of
from shardmesh_worker.model.cross_attention import CrossAttention
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.model.layer_embeddings import LayerEmbeddings
from shardmesh_worker.model.layer_reader import LayerReader
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.weights.reader import WeightReader

# The logit of a token that the model can only read. Minus infinity would not fit in JSON.
_UNWRITABLE = -1e4


class Model(Protocol[Rows]):
    """What an executor needs, of our decoder or of transformers'."""

    backend: Backend[Rows]
    vocab_size: int
    hidden_size: int  # of the rows that pass between stages
    cached_layers: list[CachedLayer]
    recurrent_layers: list[StateHeads]
    adapters: Adapters[Rows] | None = None
    generates: bool = True  # otherwise it has no logits, and its states are pooled

    def forward(self, inputs: Any, context: ForwardContext[Rows], wanted: Ids | None) -> Rows:
        """From token ids, or the previous stage's rows, to the states of the wanted rows or all."""

    def logits(self, states: Rows) -> Tensor:
        """[rows, whole vocabulary]"""


class Decoder(Model[Rows]):
    def __init__(
        self, reader: WeightReader, backend: Backend[Rows], group: Group, progress: Progress
    ) -> None:
        self.shard = shard = reader.shard
        model, pieces = shard.model, outer_pieces(shard)
        self.vocab_size, self.hidden_size = model.vocab_size, model.hidden_size
        self.cached_layers = shard.cached_layers
        self.recurrent_layers = list(shard.recurrent_layers.values())
        self.backend: Backend[Rows] = backend
        self._group = group
        self._progress = progress
        self.generates = not model.pooling
        if model.lora.slots:
            self.adapters: Adapters[Rows] | None = Adapters(backend.loras(model.lora))
        self._first_rows = {role: piece.rows[0] for role, piece in pieces.items()}
        self._tables: dict[str, Linear[Rows]] = _load_tables(reader, backend)
        if embeddings := model.layer_embeddings:  # they go along from stage to stage
            self.hidden_size += len(model.layers) * embeddings.size
            if shard.is_first:
                self._layer_embeddings = LayerEmbeddings(embeddings, reader, backend, group)
        if "embedding_norm" in pieces:
            self._token_types = backend.vector(reader.widened(pieces["token_types"]))
            self._embedding_norm: Callable[[Rows, Rows], Rows] = backend.add_norm(
                reader.norm(pieces["embedding_norm"])
            )
        self._blocks: list[Block[Rows]] = load_blocks(
            shard.layers, reader, backend, group, self.adapters
        )
        if "final_norm" in pieces:
            self._final_norm: Callable[[Rows, Rows], Rows] = backend.add_norm(
                reader.norm(pieces["final_norm"])
            )
        self._widths = [len(one.part(model.head_outputs)) for one in shard.whole_stage]

    @property
    def cross_layers(self) -> list[CrossAttention[Rows]]:
        return [one.mixer for one in self._blocks if isinstance(one.mixer, CrossAttention)]

    def forward(self, inputs: Any, context: ForwardContext[Rows], wanted: Ids | None) -> Rows:
        x = self._block_inputs(inputs, context)
        residual, deepstack = self.backend.residual(*x.shape), context.images.deepstack
        for index, block in zip(self.shard.layers, self._blocks, strict=True):
            self._progress.advance(Activity.COMPUTING)
            # Until the last block, later mixers read the other rows.
            x, residual = block(x, residual, context, wanted if block is self._blocks[-1] else None)
            for rows, features in deepstack.get(index, ()):
                residual[rows.start : rows.stop] += self.backend.from_tensor(features)
        if self.shard.is_last and self.shard.model.family.is_encoder:
            return x
        if self.shard.is_last and len(x):
            return self._final_norm(x, residual)
        residual += x
        if context.layer_inputs is None or self.shard.is_last:
            return residual
        both, width = self.backend.residual(len(x), self.hidden_size), x.shape[1]
        both[:, :width], both[:, width:] = residual, context.layer_inputs
        return both

    def logits(self, states: Rows) -> Tensor:
        model, own = self.shard.model, self._tables["head"](states)
        logits = torch.as_tensor(self._group.gather_columns(own, self._widths))
        if model.logit_scale != 1:
            logits = logits.float() * model.logit_scale
        if cap := model.logit_cap:
            logits = (logits.float() / cap).tanh_().mul_(cap)
        if extra := model.family.extra_embeddings:
            logits = F.pad(logits, (0, extra), value=_UNWRITABLE)
        return logits

    def _block_inputs(self, inputs: Any, context: ForwardContext[Rows]) -> Rows:
        model = self.shard.model
        if model.family.is_encoder:
            return self._encoder_inputs(inputs, context)
        x: Rows = self.embed(inputs, context) if self.shard.is_first else inputs
        if model.layer_embeddings and self.shard.is_first:
            context.layer_inputs = self._layer_embeddings(inputs, x)
        elif model.layer_embeddings:
            x = self.backend.residual(len(inputs), model.hidden_size)
            x[:], context.layer_inputs = inputs[:, : x.shape[1]], inputs[:, x.shape[1] :]
        return x

    def _encoder_inputs(self, inputs: Any, context: ForwardContext[Rows]) -> Rows:
        if not self.shard.is_first:  # blocks write to their inputs, which a graph keeps
            return self.backend.from_tensor(torch.as_tensor(inputs).clone())
        # An id also holds its token's type.
        types, token_ids = self._token_types[inputs // self.vocab_size], inputs % self.vocab_size
        return self._embedding_norm(self.embed(token_ids, context), types)

    def embed(self, token_ids: Ids, context: ForwardContext[Rows]) -> Rows:
        model = self.shard.model
        x = self._tables["embedding"].lookup(token_ids - self._first_rows["embedding"])
        if model.family.scales_embedding:
            x *= math.sqrt(model.hidden_size)
        for rows, features in context.images.embeddings:
            x[rows.start : rows.stop] = self.backend.from_tensor(features)
        if table := self._tables.get("positions"):
            offset = model.family.first_position - self._first_rows["positions"]
            positions = context.cache.positions(len(x))
            if (padding := model.family.padding_token) is not None:
                positions = _without_padding(positions, token_ids == padding)
            x += table.lookup(positions + offset)
        self._group.all_reduce(x)
        return x  # [tokens, hidden]


def _without_padding(positions: Ids, is_padding: Any) -> Tensor:
    """RoBERTa gives its padding token the position -1 and skips it, even within a text."""
    own, skipped = torch.as_tensor(positions), torch.as_tensor(is_padding)
    before = skipped.cumsum(0) - skipped.long()  # in the whole step
    first_rows = torch.arange(len(own), device=own.device) - own
    return (own - before + before[first_rows]).masked_fill(skipped, -1)


def load_blocks(
    layers: range,
    reader: WeightReader,
    backend: Backend[Rows],
    group: Group,
    adapters: Adapters[Rows] | None = None,
) -> list[Block[Rows]]:
    kinds = reader.shard.caches(layers), reader.shard.recurrent_layers
    places = {layer: place for kind in kinds for place, layer in enumerate(kind)}
    return [
        block_of(LayerReader(index, reader, backend, group, places, adapters)) for index in layers
    ]


def _load_tables(reader: WeightReader, backend: Backend[Rows]) -> dict[str, Linear[Rows]]:
    shard = reader.shard
    pieces, embedding = outer_pieces(shard), shard.model.family.embedding
    tables = {
        role: backend.linear(reader.linear(pieces[role]))
        for role in ("embedding", "positions")
        if role in pieces
    }
    if not (head := pieces.get("head")):
        return tables
    twin = replace(head, module=embedding)
    # As in transformers, a stored head that differs wins over a config that calls it tied.
    if not reader.has(head) or (shard.model.tied_embeddings and reader.are_equal(head, twin)):
        head = twin
    is_alike = shard.is_first and reader.format_of(head) is reader.format_of(pieces["embedding"])
    is_shared = head == twin and is_alike and not shard.model.family.extra_embeddings
    tables["head"] = tables["embedding"] if is_shared else backend.linear(reader.linear(head))
    return tables
