"""Gemma 4's per-layer embeddings: a small further input that each layer has for each token."""

from dataclasses import dataclass

from shardmesh_models.pieces import Piece, hidden_norm, norm, replicated
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.ffns import Activation


@dataclass(frozen=True)
class LayerEmbeddingsSpec:
    size: int  # for one layer
    vocab_size: int
    activation: Activation

    def outer_pieces(self, shard: Shard) -> dict[str, Piece]:
        hidden, width = shard.model.hidden_size, len(shard.model.layers) * self.size
        shape, rows = (self.vocab_size, width), shard.part(self.vocab_size)
        return {
            "layer_embedding": Piece("embed_tokens_per_layer", "table", shape, rows),
            "layer_projection": replicated("per_layer_model_projection", width, hidden),
            "layer_projection_norm": norm("per_layer_projection_norm", self.size),
        }

    def layer_pieces(self, shard: Shard) -> dict[str, Piece]:
        """They are small, so every rank has them whole and needs no all-reduce."""
        hidden = shard.model.hidden_size
        return {
            "input_gate": replicated("per_layer_input_gate", self.size, hidden),
            "input_projection": replicated("per_layer_projection", hidden, self.size),
            "after_input_norm": hidden_norm(shard, "post_per_layer_input_norm"),
        }
