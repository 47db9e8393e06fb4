"""One name for each tensor, however the program that saved it has spelled it."""

import re

# Checkpoints of one family differ in these, by the class and the release that saved them.
_CONTAINERS = "model|transformer|backbone|decoder|language_model|text_model|bert|roberta"
USUAL_PREFIXES = (
    *("", "model.", "backbone.", "transformer.", "model.decoder.", "model.text_model."),
    *("language_model.", "language_model.model.", "model.language_model."),
)
# What DDP, TRL and PEFT put around a model.
_OUTER_WRAPPERS = "module|pretrained_model|base_model"
# What torch.compile, FSDP, activation checkpointing and Lightning put around any module.
_WRAPPERS = "_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module"
_PREFIX = re.compile(rf"(?:(?:{_CONTAINERS}|{_OUTER_WRAPPERS}|{_WRAPPERS})\.)*")
_INNER_WRAPPER = re.compile(rf"\.(?:{_WRAPPERS})(?=\.)")
# ModelOpt puts an expert's number after its projection, and Gemma 4's experts under `moe`.
_LATE_NUMBER = re.compile(r"\.experts\.(\w+_proj)\.(\d+)\.")
_ENDS = {"weight_scale_inv": "weight_scale", "weight_g_idx": "g_idx"}
_CACHE_SCALE = re.compile(
    r"(.*\.)(?:self_attn|mixer)\.(?:(?:[kv]_proj\.|attn\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)"
)
# Activations are never quantized, and a symmetric format's zero points are all zero.
_UNUSED = re.compile(
    r"\.((input|activation|output|q|prob)_scale|(input|output|weight|[qkv])_zero_point|weight_shape)$"
)


def own_name(key: str) -> str:
    name = _PREFIX.sub("", key, count=1)
    if name.startswith("blocks."):  # transformers saves the layers of Kimi K2.5 so
        name = name.replace("blocks", "layers", 1)
    if "._" in name:
        name = _INNER_WRAPPER.sub("", name)
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")  # from BERT's first release
    name = name.replace("LayerNorm.beta", "LayerNorm.bias")
    name = _LATE_NUMBER.sub(r".experts.\2.\1.", name.replace(".moe.experts.", ".experts."))
    module, dot, end = name.rpartition(".")
    return module + dot + _ENDS.get(end, end)


def cache_scale_names(name: str) -> list[str]:
    """If it scales a layer's keys or values in an FP8 cache, its names after the layer's prefix."""
    match = name.endswith("_scale") and _CACHE_SCALE.fullmatch(name)
    return [f"{match[1]}{part}_scale" for part in match[2] or match[3]] if match else []


def is_unused_by_quantized(name: str, dtype: str) -> bool:
    """Only the zero points of asymmetric weights are packed into words."""
    return bool(_UNUSED.search(name)) and (dtype != "int32" or name.endswith("_shape"))
