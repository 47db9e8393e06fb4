"""The built-in families, in a module for each publisher."""

from shardmesh_models.families import (
    bert,
    cohere,
    deepseek,
    gemma,
    glm,
    gpt,
    meta,
    minimax,
    mistral,
    nvidia,
    phi,
    qwen,
)

# By the config's model_type.
FAMILIES = {
    "bert": bert.BERT,
    "cohere": cohere.COHERE,
    "deepseek_v3": deepseek.V3,
    "deepseek_v32": deepseek.V32,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma.GEMMA4,
    "glm4_moe": glm.GLM4_MOE,
    "glm_moe_dsa": glm.GLM5,
    "gpt2": gpt.GPT2,
    "gpt_oss": gpt.GPT_OSS,
    "kimi_k2": deepseek.V3,
    "llama": meta.LLAMA,
    "minimax_m2": minimax.M2,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "mllama_text_model": meta.MLLAMA,
    "nemotron_h": nvidia.NEMOTRON_H,
    "opt": meta.OPT,
    "phi3": phi.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen2_5_vl_text": qwen.QWEN2_VL,
    "qwen2_moe": qwen.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen.QWEN3_5_MOE,
    "qwen3_5_text": qwen.QWEN3_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen.QWEN3_NEXT,
    "qwen3_vl_moe_text": qwen.QWEN3_VL_MOE,
    "qwen3_vl_text": qwen.QWEN3_VL,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.ROBERTA,
}

# Models that hold a decoder beside a vision encoder, with the decoder's type where none is named.
# Any other model counts as one if its text_config names a built-in family.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "llava": "llama",
    "mllama": "mllama_text_model",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}
# In these, a prompt's tokens also attend to later ones.
NOT_CAUSAL = ("paligemma", "colpali")
