"""What sets one family of decoders apart from Llama. docs/models.md tells how to add one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# The keys of config.json that every family reads, with their values where they are left out.
COMMON_KEYS: dict[str, Any] = {
    "vocab_size": None,
    "hidden_size": None,
    "intermediate_size": None,
    "num_hidden_layers": None,
    "num_attention_heads": None,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True, eq=False)
class Family:
    """Modules are named without the `model.` or the like before them, and are empty if absent.

    Modules that share a name are stored as one, in the order of these fields.
    """

    embedding: str = "embed_tokens"
    positions: str = ""  # a learned table, in place of rope
    layer: str = "layers.{}."
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str = "self_attn.q_norm"  # with use_qk_norm
    key_norm: str = "self_attn.k_norm"
    attention_out: str = "self_attn.o_proj"
    after_attention_norm: str = ""
    mlp_norm: str = "post_attention_layernorm"  # without it, the MLP runs beside attention
    gate: str = "mlp.gate_proj"  # the layer before the activation
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    after_mlp_norm: str = ""
    router: str = ""
    expert: tuple[str, str, str] = ("", "", "")  # gate, up and down
    final_norm: str = "norm"
    head: str = "lm_head"

    is_transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]
    centers_norms: bool = False  # layer norms, not RMS norms
    norm_offset: float = 0  # added to each norm's weight
    norms_each_head_apart: bool = False
    interleaves_rope: bool = False  # it rotates neighbours, not halves
    scales_embedding: bool = False
    first_position: int = 0  # its row in `positions`
    extra_embeddings: int = 0  # tokens that can be read and not written

    # Further keys that it reads, or other defaults. A key that it does not read has no effect.
    reads: Mapping[str, Any] = field(default_factory=dict)
    spells: Mapping[str, str] = field(default_factory=dict)  # its own name for a key
    implies: Mapping[str, Any] = field(default_factory=dict)  # whatever the config says
    requires: Mapping[str, Any] = field(default_factory=dict)  # or transformers serves it
    # Whether a layer has the sliding window, where the config has no layer_types.
    slides: Callable[[Mapping[str, Any], int], bool] = lambda config, layer: True


def _past_max_window_layers(config: Mapping[str, Any], layer: int) -> bool:
    return bool(config["use_sliding_window"] and layer >= config["max_window_layers"])


def _all_but_every_nth(config: Mapping[str, Any], layer: int) -> bool:
    return bool((layer + 1) % config["sliding_window_pattern"])


_LLAMA = Family(reads={"attention_bias": False, "mlp_bias": False})
_MISTRAL = Family(reads={"num_key_value_heads": 8, "sliding_window": 4096})
_MIXTRAL = Family(
    router="block_sparse_moe.gate",
    expert=(
        "block_sparse_moe.experts.{}.w1",
        "block_sparse_moe.experts.{}.w3",
        "block_sparse_moe.experts.{}.w2",
    ),
    reads={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    implies={"norm_topk_prob": True},
)

_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN2 = Family(
    reads={**_QWEN_WINDOW, "max_window_layers": 28, "layer_types": None},
    implies={"attention_bias": True, "attention_out_bias": False},
    slides=_past_max_window_layers,
)
_QWEN3 = replace(
    _QWEN2,
    reads={**_QWEN2.reads, "head_dim": 128, "attention_bias": False},
    implies={"use_qk_norm": True},
)
_QWEN3_MOE = Family(
    router="mlp.gate",
    expert=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj"),
    reads={
        **_QWEN_WINDOW,
        "attention_bias": False,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    spells={"num_local_experts": "num_experts"},
    implies={"use_qk_norm": True},
    slides=lambda config, layer: config["use_sliding_window"],
)

_COHERE = Family(
    mlp_norm="",
    centers_norms=True,
    norms_each_head_apart=True,
    interleaves_rope=True,
    reads={
        "attention_bias": False,
        "use_qk_norm": False,
        "logit_scale": 0.0625,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000,
        "tie_word_embeddings": True,
    },
    spells={"rms_norm_eps": "layer_norm_eps"},
)

_OPT = Family(
    positions="embed_positions",
    attention_norm="self_attn_layer_norm",
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    gate="fc1",
    up="",
    down="fc2",
    final_norm="final_layer_norm",
    centers_norms=True,
    first_position=2,
    reads={
        "hidden_act": "relu",
        "attention_bias": True,
        "mlp_bias": True,
        "word_embed_proj_dim": None,
        "tie_word_embeddings": True,
    },
    spells={
        "intermediate_size": "ffn_dim",
        "hidden_act": "activation_function",
        "attention_bias": "enable_bias",
        "mlp_bias": "enable_bias",
    },
    implies={"norm_bias": True, "rms_norm_eps": 1e-5},
    requires={
        "do_layer_norm_before": True,
        "_remove_final_layer_norm": False,
        "layer_norm_elementwise_affine": True,
    },
)

_GPT2 = Family(
    embedding="wte",
    positions="wpe",
    layer="h.{}.",
    attention_norm="ln_1",
    query="attn.c_attn",
    key="attn.c_attn",
    value="attn.c_attn",
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    gate="mlp.c_fc",
    up="",
    down="mlp.c_proj",
    final_norm="ln_f",
    is_transposed=True,
    centers_norms=True,
    reads={
        "hidden_act": "gelu_new",
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    },
    spells={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    implies={"attention_bias": True, "mlp_bias": True, "norm_bias": True, "mlp_ratio": 4},
    requires={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
)

_GEMMA2 = Family(
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
    norm_offset=1,
    scales_embedding=True,
    reads={
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "sliding_window": 4096,
        "layer_types": None,
        "tie_word_embeddings": True,
    },
    spells={"hidden_act": "hidden_activation"},
    implies={"sliding_window_pattern": 2},
    requires={"use_bidirectional_attention": False},
    slides=_all_but_every_nth,
)
_GEMMA3 = replace(
    _GEMMA2,
    reads={
        **_GEMMA2.reads,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "final_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000,
    },
    implies={"use_qk_norm": True, "attn_logit_softcapping": None},
)

_PHI3 = Family(
    query="self_attn.qkv_proj",
    key="self_attn.qkv_proj",
    value="self_attn.qkv_proj",
    gate="mlp.gate_up_proj",
    up="mlp.gate_up_proj",
    reads={
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 1,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
)

_MLLAMA = Family(
    extra_embeddings=8,
    reads={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000,
        "cross_attention_layers": list(range(3, 40, 5)),
    },
)

# By the config's model_type.
FAMILIES = {
    "cohere": _COHERE,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "mixtral": _MIXTRAL,
    "mllama_text_model": _MLLAMA,
    "opt": _OPT,
    "phi3": _PHI3,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
}

# Models that hold a decoder beside a vision tower, with the decoder's type where none is named.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "mllama": "mllama_text_model",
    "smolvlm": "llama",
}
