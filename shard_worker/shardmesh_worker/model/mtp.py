"""A checkpoint's multi-token prediction head, as a small model of its own."""

from typing import Any

import torch
from torch import Tensor

from shardmesh_models.pieces import outer_pieces
from shardmesh_models.sharding import StateHeads
from shardmesh_worker.backends.interface import Ids
from shardmesh_worker.distributed.collectives import Group
from shardmesh_worker.model.decoder import Decoder, Model, load_blocks
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.model.layer_reader import plain_norm
from shardmesh_worker.weights.reader import WeightReader


class MtpHead(Model[Any]):
    def __init__(self, decoder: Decoder[Any], reader: WeightReader, group: Group) -> None:
        shard, backend, pieces = decoder.shard, decoder.backend, outer_pieces(decoder.shard)
        self.backend = backend
        self.vocab_size, self.hidden_size = decoder.vocab_size, decoder.hidden_size
        self.cached_layers = list(shard.caches(shard.mtp_layers).values())
        self.recurrent_layers: list[StateHeads] = []
        self._decoder = decoder
        self._token_norm = plain_norm(backend, reader.norm(pieces["mtp_token_norm"]))
        self._state_norm = plain_norm(backend, reader.norm(pieces["mtp_state_norm"]))
        self._projection = backend.linear(reader.linear(pieces["mtp_projection"]))
        self._blocks = load_blocks(shard.mtp_layers, reader, backend, group)
        self._final_norm = backend.add_norm(reader.norm(pieces["mtp_final_norm"]))

    def forward(self, inputs: Any, context: ForwardContext[Any], wanted: Ids | None) -> Any:
        """`inputs` are each row's next token, and its own last state."""
        token_ids, states = inputs
        parts = self._token_norm(self._decoder.embed(token_ids, context)), self._state_norm(states)
        x = self._projection(self.backend.from_tensor(torch.cat([*map(torch.as_tensor, parts)], 1)))
        residual = self.backend.residual(*x.shape)
        for block in self._blocks:
            x, residual = block(x, residual, context, wanted if block is self._blocks[-1] else None)
        return self._final_norm(x, residual)

    def logits(self, states: Any) -> Tensor:
        return self._decoder.logits(states)
