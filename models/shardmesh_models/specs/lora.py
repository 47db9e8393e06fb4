"""The modules that a LoRA adapter may change."""

from shardmesh_models.pieces import Piece, layer_pieces
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.attention import CrossAttentionSpec

RANK_UNIT = 16  # kernels pad an adapter's rank to a multiple


def adaptable_pieces(shard: Shard, index: int) -> dict[str, Piece]:
    """A layer's matrices that all of a step's rows go through, by their roles."""
    model = shard.model
    if index >= len(model.layers) or isinstance(model.layers[index].mixer, CrossAttentionSpec):
        return {}
    return {
        role: piece
        for role, piece in layer_pieces(shard, index).items()
        if piece.kind in ("linear", "router") and not role.startswith(("expert_", "router"))
    }


def adapter_bytes(shard: Shard, value_bytes: int) -> int:
    """Of all a rank's slots, if each holds an adapter of the largest rank for every module."""
    slots, rank = shard.model.lora
    if not slots:
        return 0
    pieces = (one for index in shard.layers for one in adaptable_pieces(shard, index).values())
    values = sum(len(piece.rows) + piece.width for piece in pieces)
    return slots * -(-rank // RANK_UNIT) * RANK_UNIT * values * value_bytes
