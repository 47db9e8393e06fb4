"""One rank's slice of a layer: a mixer, and then a feed-forward part.

Unless the ranks gather, each of the two gives only this rank's share of its result, and needs one
all-reduce.
"""

from collections.abc import Callable
from typing import Any, Generic

import torch

from shardmesh_models.specs.attention import AttentionSpec, CrossAttentionSpec
from shardmesh_models.specs.ffns import MlpSpec, MoeSpec, ParallelMoeSpec
from shardmesh_models.specs.latent_attention import LatentAttentionSpec
from shardmesh_models.specs.recurrent import DeltaNetSpec, Mamba2Spec
from shardmesh_worker.backends.interface import Ids, Norm, Rows
from shardmesh_worker.distributed.collectives import SingleRank
from shardmesh_worker.model import ffns
from shardmesh_worker.model.attention import Attention
from shardmesh_worker.model.cross_attention import CrossAttention
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.model.latent_attention import LatentAttention
from shardmesh_worker.model.layer_reader import LayerReader, plain_norm
from shardmesh_worker.model.recurrent import RecurrentMixer

_MIXERS: dict[type, Any] = {
    AttentionSpec: Attention,
    CrossAttentionSpec: CrossAttention,
    LatentAttentionSpec: LatentAttention,
    DeltaNetSpec: RecurrentMixer,
    Mamba2Spec: RecurrentMixer,
}
_FFNS: dict[type, Any] = {
    MlpSpec: ffns.mlp,
    MoeSpec: ffns.Moe,
    ParallelMoeSpec: lambda spec, layer: ffns.mlp(spec.mlp, layer),  # ScaledBlock adds the MoE
}


def block_of(layer: LayerReader[Rows]) -> "Block[Rows]":
    if isinstance(layer.spec.mixer, CrossAttentionSpec):
        return GatedBlock(layer)
    if layer.shard.model.family.is_encoder:
        return PostNormBlock(layer)
    return ScaledBlock(layer) if layer.spec.scalars else Block(layer)


class Block(Generic[Rows]):
    """Nemotron's layers have only one of the two parts."""

    def __init__(self, layer: LayerReader[Rows]) -> None:
        mixer, ffn, _ = layer.spec
        self._all_reduce = (SingleRank() if layer.shard.gathers else layer.group).all_reduce
        self._first_norm: Callable[[Rows, Rows], Rows] = layer.add_norm(
            "attention_norm" if mixer else "mlp_norm"
        )
        self.mixer = _MIXERS[type(mixer)](mixer, layer) if mixer else None
        self._after_mixer: Callable[[Rows], Rows] = layer.post_norm("after_attention_norm")
        self._ffn_norm: Callable[[Rows, Rows], Rows] | None = (
            layer.add_norm("mlp_norm") if mixer and layer.has("mlp_norm") else None
        )
        self._ffn: Callable[[Rows], Rows] | None = _FFNS[type(ffn)](ffn, layer) if ffn else None
        self._after_ffn: Callable[[Rows], Rows] = layer.post_norm("after_mlp_norm")

    def __call__(
        self, x: Rows, residual: Rows, context: ForwardContext[Rows], wanted: Ids | None
    ) -> tuple[Rows, Rows]:
        """Takes and gives a residual and what is still to be added to it. Gives the wanted rows."""
        normed = self._first_norm(x, residual)
        if self.mixer:
            x = self.mixer(normed, context, wanted)
        if wanted is not None:
            normed, residual = normed[wanted], residual[wanted]
            if not len(wanted):
                return normed, residual
        if self._ffn and self._ffn_norm:
            self._all_reduce(x)
            x = self._ffn(self._ffn_norm(self._after_mixer(x), residual))
        elif self._ffn and self.mixer:  # both read the same input, so one all-reduce serves both
            x += self._ffn(normed)
        elif self._ffn:
            x = self._ffn(normed)
        self._all_reduce(x)
        return self._after_ffn(x), residual


class PostNormBlock(Block[Any]):
    """An encoder's. Each part is added to its own input, so the residual stays zero."""

    def __call__(
        self, x: Any, residual: Any, context: ForwardContext[Any], wanted: Ids | None
    ) -> tuple[Any, Any]:
        assert self.mixer and self._ffn and self._ffn_norm
        self._all_reduce(mixed := self.mixer(x, context, wanted))
        x = self._first_norm(mixed, x if wanted is None else x[wanted])
        self._all_reduce(result := self._ffn(x))
        return self._ffn_norm(result, x), residual


class GatedBlock(Block[Any]):
    """Mllama's block around cross-attention. Rows without images pass it by."""

    def __init__(self, layer: LayerReader[Any]) -> None:
        super().__init__(layer)
        first, second = (float(layer.values(name).tanh()) for name in layer.spec.scalars)
        self._after_mixer, self._after_ffn = (lambda x: x * first), (lambda x: x * second)

    def __call__(
        self, x: Any, residual: Any, context: ForwardContext[Any], wanted: Ids | None
    ) -> tuple[Any, Any]:
        if parts := context.images.cross_rows:
            rows = [row for part in parts for row in part.rows]
            result, total = super().__call__(x[rows], residual[rows], context, None)
            result[[part.is_early for part in parts for _ in part.rows]] = 0
            total += result
            residual[rows], x[rows] = total, 0
        return (x, residual) if wanted is None else (x[wanted], residual[wanted])


class ScaledBlock(Block[Any]):
    """Gemma 4's block. It may add a MoE and a per-layer embedding, and then scales the residual."""

    def __init__(self, layer: LayerReader[Any]) -> None:
        super().__init__(layer)
        model, self._backend = layer.shard.model, layer.backend
        self._scale = float(layer.values(*layer.spec.scalars))
        self._last_norm, self._moe = self._after_ffn, None
        self._after_ffn = layer.post_norm("after_dense_norm")
        if isinstance(ffn := layer.spec.ffn, ParallelMoeSpec):
            self._moe = ffns.Moe(ffn.moe, layer)
            self._moe_norms = layer.post_norm("moe_norm"), layer.post_norm("after_moe_norm")
            weight = layer.values("router_scale") * model.hidden_size**-0.5
            self._router_norm = plain_norm(layer.backend, Norm(weight, model.norm_epsilon))
        if embeddings := model.layer_embeddings:
            self._inputs = slice(layer.index * embeddings.size, (layer.index + 1) * embeddings.size)
            self._input_gate = layer.gate("input_gate", embeddings.activation)
            self._input_projection = layer.linear("input_projection")
            self._input_norm = layer.post_norm("after_input_norm")

    def __call__(
        self, x: Any, residual: Any, context: ForwardContext[Any], wanted: Ids | None
    ) -> tuple[Any, Any]:
        x, residual = super().__call__(x, residual, context, wanted)
        if not len(x):
            return x, residual
        if self._moe:
            routed = self._moe(self._moe_norms[0](residual), self._router_norm(residual))
            self._all_reduce(routed)
            x += self._moe_norms[1](routed)
        residual += self._last_norm(x)
        if context.layer_inputs is not None:
            inputs = context.layer_inputs[:, self._inputs]
            gated = self._input_gate(self._backend.from_tensor(torch.as_tensor(residual)))
            gated *= inputs if wanted is None else inputs[wanted]
            residual += self._input_norm(self._input_projection(gated))
        residual *= self._scale
        x[:] = 0
        return x, residual
