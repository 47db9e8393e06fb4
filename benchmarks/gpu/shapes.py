"""Models to measure: published shapes, with no weights and a tokenizer of made-up words."""

import copy
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PretrainedConfig, PreTrainedTokenizerFast, Qwen3MoeConfig


def _llama3(hidden: int, mlp: int, layers: int, stretch: float, *, tied: bool) -> LlamaConfig:
    rope = {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": stretch,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    return LlamaConfig(
        vocab_size=128_256,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_parameters=rope,
        tie_word_embeddings=tied,
    )


def _quantized(config: LlamaConfig, **settings: object) -> LlamaConfig:
    quantized = copy.deepcopy(config)
    quantized.quantization_config = settings
    return quantized


LLAMA_8B = _llama3(4096, 14_336, 32, 8.0, tied=False)
LLAMA_1B = _llama3(2048, 8192, 16, 32.0, tied=True)
LLAMA_8B_FP8 = _quantized(LLAMA_8B, quant_method="fp8", weight_block_size=[128, 128])
# With zero points, as AWQ has them.
_FOUR_BITS = {
    "num_bits": 4,
    "type": "int",
    "symmetric": False,
    "strategy": "group",
    "group_size": 128,
}
LLAMA_8B_4_BITS = _quantized(
    LLAMA_8B,
    quant_method="compressed-tensors",
    format="pack-quantized",
    config_groups={"all": {"targets": ["Linear"], "weights": _FOUR_BITS}},
    ignore=["lm_head"],
)
QWEN_30B_A3B = Qwen3MoeConfig(
    vocab_size=151_936,
    hidden_size=2048,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
    max_position_embeddings=40_960,
    rope_parameters={"rope_type": "default", "rope_theta": 1_000_000.0},
)
BY_NAME = {
    "1B": LLAMA_1B,
    "8B": LLAMA_8B,
    "8B-FP8": LLAMA_8B_FP8,
    "8B-4bit": LLAMA_8B_4_BITS,
    "30B-A3B": QWEN_30B_A3B,
}
TINY = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1
)


def save(config: PretrainedConfig, folder: Path) -> Path:
    """Every id has a text, so that the router does all its work for each token."""
    tokenizer = Tokenizer(models.BPE({f"Ġw{n}": n for n in range(config.vocab_size)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config.save_pretrained(folder)
    return folder
