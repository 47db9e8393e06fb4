"""Each layer's mixer and feed-forward part, read from a config."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from shardmesh_models.errors import ModelError, NotNative
from shardmesh_models.families.config import FamilyConfig
from shardmesh_models.sharding import Indexer, StateHeads
from shardmesh_models.specs.attention import Attention, AttentionSpec, CrossAttentionSpec
from shardmesh_models.specs.ffns import Activation, MlpSpec, MoeSpec, ParallelMoeSpec
from shardmesh_models.specs.latent_attention import LatentAttentionSpec
from shardmesh_models.specs.recurrent import DeltaNetSpec, Mamba2Spec
from shardmesh_models.specs.rope import Rope, rope_of, rope_settings, score_gain

Mixer = AttentionSpec | LatentAttentionSpec | DeltaNetSpec | Mamba2Spec
Ffn = MlpSpec | MoeSpec | ParallelMoeSpec

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "clamped_swiglu": "clamped_swiglu",
}
_MAX_LAYERS = 4096
_CROSS_GATES = "cross_attn_attn_gate", "cross_attn_mlp_gate"
_FULL = ("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention")
_RECURRENT = ("linear_attention", "mamba")


class BlockSpec(NamedTuple):
    mixer: Mixer | None
    ffn: Ffn | None
    scalars: tuple[str, ...] = ()  # the names of stored numbers that scale results


def read_layers(config: FamilyConfig, wanted_length: int | None) -> tuple[BlockSpec, ...]:
    types = _layer_types(config)
    crossing = config.listed("cross_attention_layers")
    mixers = {kind: _mixer(config, kind, wanted_length) for kind in dict.fromkeys(types)}
    if not any(isinstance(one, AttentionSpec | LatentAttentionSpec) for one in mixers.values()):
        raise NotNative("it has no layer with attention")
    layers = []
    for index, kind in enumerate(types):
        mixer, scalars = mixers[kind], config.family.scalars
        if config.family.has_one_part_layers:
            ffn = None if mixer else _ffn(config, is_sparse=kind == "moe")
        else:
            ffn = _ffn(config, is_sparse=_is_sparse(config, index))
        if index in crossing and isinstance(mixer, AttentionSpec):
            mixer, scalars = CrossAttentionSpec(**vars(replace(mixer, norms="heads"))), _CROSS_GATES
        layers.append(BlockSpec(mixer, ffn, scalars))
    return _with_shared_indexers(config, _with_shared_kv(config, layers))


def read_mtp_layers(config: FamilyConfig, wanted_length: int | None) -> tuple[BlockSpec, ...]:
    """Only the first head is read. Drafts after its own come from calling it again."""
    mixer = _mixer(config, "full_attention", wanted_length)
    ffn = _ffn(config, is_sparse=bool(config.family.router))
    if config.family.has_one_part_layers:
        return BlockSpec(mixer, None), BlockSpec(None, ffn)
    return (BlockSpec(mixer, ffn),)


def activation_of(config: FamilyConfig) -> Activation:
    if (activation := str(config["hidden_act"])) not in _ACTIVATIONS:
        raise NotNative(f"the activation {activation!r} is not built in")
    return _ACTIVATIONS[activation]


def _layer_types(config: FamilyConfig) -> list[str]:
    count, types = config.integer("num_hidden_layers"), config.listed("layer_types")
    if count > _MAX_LAYERS or 0 < len(types) < count:
        raise ModelError(
            f"config.json: num_hidden_layers is {count}, which is more than "
            f"{'layer_types lists' if types else _MAX_LAYERS}."
        )
    if "sliding_window_pattern" in config:
        config.integer("sliding_window_pattern")
    if not isinstance(config.get("max_window_layers", 0), int):
        raise ModelError("config.json: max_window_layers must be a whole number.")
    if types:
        return list(map(str, types[:count]))
    if "full_attention_interval" in config:
        every = config.integer("full_attention_interval")
        return ["linear_attention" if (i + 1) % every else "full_attention" for i in range(count)]
    slides = config.family.slides
    return ["sliding_attention" if slides(config, i) else "full_attention" for i in range(count)]


def _mixer(config: FamilyConfig, kind: str, wanted_length: int | None) -> Mixer | None:
    if kind in _RECURRENT and "ssm_state_size" in config:
        return _mamba2(config)
    if kind in _RECURRENT and "linear_key_head_dim" in config:
        return _delta_net(config)
    if kind in ("moe", "mlp") and config.family.has_one_part_layers:
        return None
    if kind not in (*_FULL, "sliding_attention"):
        raise NotNative(f"layers of the type {kind!r} are not built in")
    if "kv_lora_rank" in config:
        return _latent_attention(config, wanted_length)
    return _attention(config, wanted_length, slides=kind == "sliding_attention")


def _attention(config: FamilyConfig, wanted_length: int | None, *, slides: bool) -> AttentionSpec:
    family, query_heads = config.family, config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", query_heads)
    head_size = config.integer("head_dim", config.integer("hidden_size") // query_heads)
    values_are_keys = config.switch("attention_k_eq_v") and not slides
    if not slides:
        head_size = config.integer("global_head_dim", head_size)
    if values_are_keys:
        kv_heads = config.integer("num_global_key_value_heads", kv_heads)
    if query_heads % kv_heads or head_size % 2:
        raise ModelError(
            "config.json: num_attention_heads must be a multiple of num_key_value_heads, "
            f"and head_dim even, not {query_heads}, {kv_heads} and {head_size}."
        )
    settings, has_bias = rope_settings(config, slides=slides), config.switch("attention_bias")
    attention = Attention(
        rope_of(settings, head_size, wanted_length) if family.has_rope else Rope(),
        1 / math.sqrt(config.number("query_pre_attn_scalar", head_size)),
        int(config.optional("sliding_window")) if slides else 0,
        config.optional("attn_logit_softcapping"),
        is_causal=not family.is_encoder,
    )
    return AttentionSpec(
        *(query_heads, kv_heads, head_size, attention),
        *(has_bias, config.get("attention_out_bias", has_bias)),
        norms=family.norms_over if config.switch("use_qk_norm") else "",
        norms_values=family.norms_values,
        is_gated=family.gates_attention,
        has_sinks=family.has_sinks,
        values_are_keys=values_are_keys,
    )


def _latent_attention(config: FamilyConfig, wanted_length: int | None) -> LatentAttentionSpec:
    plain, rope = config.integer("qk_nope_head_dim"), config.integer("qk_rope_head_dim")
    settings, indexer = rope_settings(config, slides=False), None
    scale = score_gain(settings) / math.sqrt(plain + rope)
    if "index_topk" in config:
        indexer = Indexer(*map(config.integer, ("index_n_heads", "index_head_dim", "index_topk")))
        config.integer("q_lora_rank")
        if indexer.size < rope:
            raise ModelError("config.json: index_head_dim must be at least qk_rope_head_dim.")
    return LatentAttentionSpec(
        query_heads=config.integer("num_attention_heads"),
        query_rank=config.count("q_lora_rank"),
        latent_size=config.integer("kv_lora_rank"),
        plain_size=plain,
        rope_size=rope,
        value_size=config.integer("v_head_dim"),
        attention=Attention(rope_of(settings, rope, wanted_length), scale),
        has_bias=config.switch("attention_bias"),
        interleaves_rope=config.switch("rope_interleave"),
        indexer=indexer,
        interleaves_index_rope=config.switch("indexer_rope_interleave"),
    )


def _delta_net(config: FamilyConfig) -> DeltaNetSpec:
    keys = "linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"
    groups = _groups(config, "linear_num_key_heads", "linear_num_value_heads")
    key_size, value_size, conv_size = map(config.integer, keys)
    heads = StateHeads(*groups, key_size, value_size, conv_size, is_delta=True)
    return DeltaNetSpec(heads, config.family.fuses_delta_net)


def _mamba2(config: FamilyConfig) -> Mamba2Spec:
    keys = "ssm_state_size", "mamba_head_dim", "conv_kernel"
    groups = _groups(config, "n_groups", "mamba_num_heads")
    key_size, value_size, conv_size = map(config.integer, keys)
    heads = StateHeads(*groups, key_size, value_size, conv_size, is_delta=False)
    return Mamba2Spec(heads, config.switch("use_bias"), config.switch("use_conv_bias"))


def _groups(config: FamilyConfig, groups: str, members: str) -> tuple[int, int]:
    """How many groups there are, and how large one is."""
    count = config.integer(groups, 1)
    if config.integer(members) % count:
        raise ModelError(f"config.json: {members} must be a multiple of {groups}.")
    return count, config.integer(members) // count


def _is_sparse(config: FamilyConfig, index: int) -> bool:
    if "enable_moe_block" in config:
        return config.switch("enable_moe_block")
    if listed := config.listed("mlp_layer_types")[index : index + 1]:
        return listed == ["sparse"]
    is_dense = index < config.count("first_k_dense_replace")
    is_dense |= index in config.listed("mlp_only_layers")
    is_dense |= (index + 1) % config.integer("decoder_sparse_step", 1) > 0
    return bool(config.family.router) and not is_dense


def _ffn(config: FamilyConfig, *, is_sparse: bool) -> Ffn:
    if not is_sparse:
        return _mlp(config)
    return (
        ParallelMoeSpec(_mlp(config), _moe(config))
        if "enable_moe_block" in config
        else _moe(config)
    )


def _mlp(config: FamilyConfig) -> MlpSpec:
    implied = config.integer("hidden_size") * config.get("mlp_ratio", 0)
    size = config.integer("intermediate_size", implied)
    return MlpSpec(size, activation_of(config), config.switch("mlp_bias"))


def _moe(config: FamilyConfig) -> MoeSpec:
    number, chosen = config.integer("num_local_experts"), config.integer("num_experts_per_tok")
    groups, group_size = _groups(config, "n_group", "num_local_experts")
    chosen_groups = min(groups, config.integer("topk_group", 1))
    if chosen > chosen_groups * group_size:
        raise ModelError(
            f"config.json: num_experts_per_tok is {chosen}, "
            f"of {chosen_groups * group_size} experts."
        )
    has_own_size = "moe_intermediate_size" in config
    size = config.integer("moe_intermediate_size" if has_own_size else "intermediate_size")
    shared = config.count("shared_expert_intermediate_size")
    return MoeSpec(
        *(size, activation_of(config), number, chosen, config.switch("norm_topk_prob")),
        scoring="sigmoid" if config.family.choice_bias else "softmax",
        groups=groups,
        chosen_groups=chosen_groups,
        scale=config.number("routed_scaling_factor", 1),
        has_bias=config.switch("moe_bias"),
        shared_size=shared or size * config.count("n_shared_experts"),
        latent_size=config.count("moe_latent_size"),
    )


def _with_shared_kv(config: FamilyConfig, layers: list[Any]) -> list[BlockSpec]:
    """Gemma 4's last layers read the cache of the last earlier layer of their kind."""
    first = max(0, len(layers) - config.count("num_kv_shared_layers"))
    sources = {layer.mixer: index for index, layer in enumerate(layers[:first])}
    for index, (mixer, ffn, scalars) in enumerate(layers[first:], first):
        if mixer not in sources:
            raise ModelError("config.json: num_kv_shared_layers leaves no layer to share from.")
        if config.switch("use_double_wide_mlp"):
            wide = replace(mlp := _mlp(config), size=2 * mlp.size)
            ffn = replace(ffn, mlp=wide) if isinstance(ffn, ParallelMoeSpec) else wide
        layers[index] = BlockSpec(replace(mixer, source=sources[mixer]), ffn, scalars)
    return layers


def _with_shared_indexers(config: FamilyConfig, layers: list[Any]) -> tuple[BlockSpec, ...]:
    """From GLM-5.2 on, some layers attend to the tokens that an earlier layer's indexer chose."""
    given, source = config.get("indexer_types") or config.get("index_topk_pattern") or "", 0
    every, offset = config.integer("index_topk_freq", 1), config.count("index_skip_topk_offset")
    if not isinstance(given, str | list):
        raise ModelError(f"config.json: indexer_types must be a list, not {given!r}.")
    for index, layer in enumerate(layers):
        is_shared = max(index - offset + 1, 0) % every > 0
        if index < len(given):
            is_shared = given[index] in ("shared", "S")
        if is_shared and index:
            layers[index] = layer._replace(mixer=replace(layer.mixer, indexer=None, source=source))
        else:
            source = index
    return tuple(layers)
