"""A tiny model of each family, with every setting that changes its arithmetic turned on."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import VOCABULARY, byte_level_tokenizer, disturbed

# On three shards, the heads, the MLP and the vocabulary all split unevenly.
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"num_key_value_heads": 2}
_WINDOW = {**_GROUPED, "sliding_window": 19}
_QWEN = {**_WINDOW, "use_sliding_window": True}
_GEMMA = {**_WINDOW, "head_dim": 24, "query_pre_attn_scalar": 11}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LINEAR = {"rope_type": "linear", "factor": 4.0}
_LONG = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0, 3.0],
    "long_factor": [2.0, 4.0, 9.0, 9.0],
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
_ROUTED = {
    **_EXPERTS,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_DEEPSEEK = {**_ROUTED, "first_k_dense_replace": 1, "n_shared_experts": 2}
_LATENT = {
    **_DEEPSEEK,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.8},
}
_INDEXED = {**_LATENT, "index_n_heads": 16, "index_head_dim": 24, "index_topk": 21}
_QWEN_MOE = {**_EXPERTS, "num_experts": 6, "shared_expert_intermediate_size": 50}
_DELTA_NET = {
    **_GROUPED,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
FAMILIES = {
    "deepseek_v3": _LATENT,
    "deepseek_v32": _INDEXED,
    "gemma4_text": {
        **_WINDOW,
        "num_hidden_layers": 5,
        "layer_types": [
            f"{kind}_attention" for kind in ["sliding", "sliding", "full", "sliding", "full"]
        ],
        "head_dim": 16,
        "global_head_dim": 24,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": VOCABULARY,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
    },
    "glm4_moe": {
        **_DEEPSEEK,
        **_GROUPED,
        "head_dim": 24,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "glm_moe_dsa": {**_INDEXED, "indexer_types": ["full", "shared", "full"]},
    "gpt_oss": {**_WINDOW, "head_dim": 16, "num_local_experts": 6, "rope_scaling": _YARN},
    "minimax_m2": {
        **_GROUPED,
        "head_dim": 24,
        "rotary_dim": 12,
        "partial_rotary_factor": 0.5,  # transformers 5.17 reads only this
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
    },
    "nemotron_h": {
        **_ROUTED,
        **_GROUPED,
        "hybrid_override_pattern": "ME*-ME",
        "num_hidden_layers": 6,
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 10,
        "n_groups": 4,
        "ssm_state_size": 12,
        "use_bias": True,
        "moe_shared_expert_intermediate_size": 50,
        "moe_latent_size": 24,
    },
    "qwen2_moe": {**_QWEN, **_QWEN_MOE, "max_window_layers": 2},
    "qwen3_5_moe_text": {**_DELTA_NET, **_QWEN_MOE},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": {**_DELTA_NET, **_QWEN_MOE, "mlp_only_layers": [0]},
    "cohere": {**_GROUPED, "use_qk_norm": True, "attention_bias": True, "logit_scale": 0.5},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": {
        **_GEMMA,
        "sliding_window_pattern": 2,
        "rope_scaling": _LINEAR,
        "rope_local_base_freq": 50.0,
    },
    "gpt2": {"n_inner": 101},
    "llama": {**_GROUPED, "attention_bias": True, "mlp_bias": True, "rope_scaling": _LINEAR},
    "mistral": {**_WINDOW, "head_dim": 20},
    "mixtral": {**_WINDOW, "num_local_experts": 4},
    "opt": {"ffn_dim": 101, "word_embed_proj_dim": 64},
    "phi3": {**_WINDOW, "rope_scaling": _LONG, "original_max_position_embeddings": 128},
    "qwen2": {**_QWEN, "max_window_layers": 1, "rope_scaling": _YARN},
    "qwen3": {**_QWEN, "max_window_layers": 2, "head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {
        **_GROUPED,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "mlp_only_layers": [1],
    },
}


RECURRENT = ("nemotron_h", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")


def save_family(folder, model_type, dtype=torch.float16, seed=1, **changes):
    # With some seeds two experts nearly tie, and the cache's rounding picks the other one.
    torch.manual_seed(seed)
    settings = SHAPE | FAMILIES.get(model_type, {}) | changes
    settings = {k: dict(v) if isinstance(v, dict) else v for k, v in settings.items()}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    disturbed(model).to(dtype).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder
