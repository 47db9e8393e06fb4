"""The modules that a LoRA adapter may change."""

from shardmesh_models.pieces import Piece, layer_pieces
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.attention import CrossAttentionSpec

RANK_UNIT = 16  # kernels pad an adapter's rank to a multiple


def adaptable_pieces(shard: Shard, index: int) -> dict[str, Piece]:
    """A layer's matrices, by their roles."""
    model = shard.model
    if index >= len(model.layers) or isinstance(model.layers[index].mixer, CrossAttentionSpec):
        return {}
    return {
        role: piece
        for role, piece in layer_pieces(shard, index).items()
        if piece.kind in ("linear", "router", "widened")
        and (model.lora.experts or not is_routed(role))
    }


def is_routed(role: str) -> bool:
    return role.startswith(("expert_", "router"))


def adapter_bytes(shard: Shard, value_bytes: int) -> int:
    """Of all a rank's slots, if each holds an adapter of the largest rank for every module."""
    slots, rank, _ = shard.model.lora
    values = 0
    for index in shard.layers if slots else ():
        for piece in adaptable_pieces(shard, index).values():
            # Latent attention multiplies each head by a matrix of its own.
            copies = _heads(shard, index) if piece.kind == "widened" else 1
            values += len(piece.experts) * (len(piece.rows) + copies * piece.width)
    return slots * -(-rank // RANK_UNIT) * RANK_UNIT * values * value_bytes


def _heads(shard: Shard, index: int) -> int:
    return len(shard.caches(range(index, index + 1))[index][0].queries)
