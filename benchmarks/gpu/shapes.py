"""Models to measure: published shapes, with no weights and a tokenizer of made-up words."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast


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


LLAMA_8B = _llama3(4096, 14_336, 32, 8.0, tied=False)
LLAMA_1B = _llama3(2048, 8192, 16, 32.0, tied=True)
TINY = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1
)


def save(config: LlamaConfig, folder: Path) -> Path:
    """Every id has a text, so that the router does all its work for each token."""
    tokenizer = Tokenizer(models.BPE({f"Ġw{n}": n for n in range(config.vocab_size)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config.save_pretrained(folder)
    return folder
