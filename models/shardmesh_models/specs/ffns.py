"""The feed-forward part of a block. Each kind declares its weights and their split."""

from dataclasses import dataclass, replace
from typing import Literal

from shardmesh_models.pieces import (
    Piece,
    column_parallel,
    hidden_norm,
    last_linear,
    replicated,
    split_last,
    values,
)
from shardmesh_models.sharding import Shard

# "clamped_swiglu" is gpt-oss's: g * sigmoid(1.702 g) * (u + 1), with g at most 7 and u within ±7.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "clamped_swiglu"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
# From so many experts on, whole ones spread evenly over the ranks.
_MANY_EXPERTS = 64
_NARROW_SHARE = 256  # of an expert's neurons, below which matmuls are slow


@dataclass(frozen=True)
class MlpSpec:
    size: int
    activation: Activation
    has_bias: bool

    def pieces(self, shard: Shard) -> dict[str, Piece]:
        share = self.size, shard.mlp(self.size)
        down = last_linear(shard, shard.model.family.down, *share, self.has_bias)
        return column_parallel(shard, self.has_bias, gate=share, up=share) | {"down": down}

    def token_width(self, shard: Shard) -> int:
        """The activations that a token takes on this rank."""
        return 3 * len(shard.mlp(self.size))


@dataclass(frozen=True)
class MoeSpec:
    """A rank has a share of each expert, or with expert parallelism some whole ones."""

    size: int  # of one expert
    activation: Activation
    number: int
    chosen: int  # for each token
    normalizes: bool  # the chosen ones' weights add up to one
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    # Experts are chosen from the best groups only. A group counts by its two best experts.
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1  # of the weights
    has_bias: bool = False  # in the router and the experts
    shared_size: int = 0  # of an MLP that every token goes through
    latent_size: int = 0  # of the experts' inputs and outputs, unless they are the hidden state

    def has_whole_experts(self, shard: Shard) -> bool:
        if shard.size == 1 or self.number < shard.size:
            return False
        if (asked := shard.model.expert_parallel) is not None:
            return asked
        if shard.gathers:  # no matmul gets a narrow share of its inputs
            return False
        unit, share = shard.model.weight_format.input_unit, self.size // shard.size
        is_awkward = share < _NARROW_SHARE or (unit > 1 and self.size % (unit * shard.size) > 0)
        return share < unit or (self.number >= _MANY_EXPERTS and is_awkward)

    def experts(self, shard: Shard) -> range:
        if self.has_whole_experts(shard):
            return shard.part(self.number)
        return range(self.number)

    def pieces(self, shard: Shard) -> dict[str, Piece]:
        names, hidden = shard.model.family, shard.model.hidden_size
        outer, sharing = self.latent_size or hidden, self._sharing(shard)
        experts = _mlp_pieces(sharing, names.expert, outer, self.size, self.has_bias)
        pieces = {
            f"expert_{role}": replace(piece, experts=self.experts(shard))
            for role, piece in experts.items()
        }
        pieces["router"] = replicated(
            names.router, self.number, hidden, "router", has_bias=self.has_bias
        )
        if names.choice_bias:
            pieces["choice_bias"] = values(names.choice_bias, self.number)
        if size := self.shared_size:
            pieces |= _mlp_pieces(shard, names.shared_expert, hidden, size, False)
            if names.shared_gate:
                pieces["shared_gate"] = replicated(names.shared_gate, 1, hidden, "router")
        if self.latent_size:
            pieces["to_latent"] = replicated("mixer.fc1_latent_proj", outer, hidden)
            pieces["from_latent"] = replicated("mixer.fc2_latent_proj", hidden, outer)
        return pieces

    def token_width(self, shard: Shard) -> int:
        routed = self.chosen * (
            shard.model.hidden_size + 3 * len(self._sharing(shard).mlp(self.size))
        )
        return routed + 3 * len(shard.mlp(self.shared_size))

    def _sharing(self, shard: Shard) -> Shard:
        """This rank, among those that share one expert."""
        return replace(shard, rank=0, size=1, shares=()) if self.has_whole_experts(shard) else shard


@dataclass(frozen=True)
class ParallelMoeSpec:
    """Gemma 4's: an MLP and a MoE side by side, each between norms of its own."""

    mlp: MlpSpec
    moe: MoeSpec

    def pieces(self, shard: Shard) -> dict[str, Piece]:
        return {
            **self.mlp.pieces(shard),
            **self.moe.pieces(shard),
            "after_dense_norm": hidden_norm(shard, "post_feedforward_layernorm_1"),
            "moe_norm": hidden_norm(shard, "pre_feedforward_layernorm_2"),
            "after_moe_norm": hidden_norm(shard, "post_feedforward_layernorm_2"),
            "router_scale": values("router.scale", shard.model.hidden_size),
            "expert_scales": values("router.per_expert_scale", self.moe.number),
        }

    def token_width(self, shard: Shard) -> int:
        return self.mlp.token_width(shard) + self.moe.token_width(shard)


def _mlp_pieces(
    shard: Shard, modules: tuple[str, str, str], outer: int, size: int, has_bias: bool
) -> dict[str, Piece]:
    (gate, up, down), mine = modules, shard.mlp(size)
    pieces = {
        role: Piece(module, "linear", (size, outer), mine, None, has_bias)
        for role, module in (("gate", gate), ("up", up))
        if module
    }
    whole = replicated(down, outer, size, has_bias=has_bias)
    return pieces | {"down": split_last(shard, whole, mine)}
