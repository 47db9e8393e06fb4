"""A decoder's shape, read from its config.json."""

from dataclasses import dataclass
from typing import Any, Self

from shardmesh_models.errors import ModelError
from shardmesh_models.families import FAMILIES, Family
from shardmesh_models.json_files import positive_integer, positive_number, switch
from shardmesh_models.rope import rope_frequencies


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: int
    hidden_size: int
    mlp_size: int
    vocab_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    context_length: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        family = _supported_family(config)
        hidden_size = positive_integer(config, "hidden_size")
        query_heads = positive_integer(config, "num_attention_heads")
        kv_heads = positive_integer(config, "num_key_value_heads", query_heads)
        head_size = positive_integer(config, "head_dim", hidden_size // query_heads)
        if query_heads % kv_heads or head_size % 2:
            raise ModelError(
                "config.json: num_attention_heads must be a multiple of num_key_value_heads, "
                f"and head_dim even, not {query_heads}, {kv_heads} and {head_size}."
            )
        return cls(
            family=family,
            layers=positive_integer(config, "num_hidden_layers"),
            hidden_size=hidden_size,
            mlp_size=positive_integer(config, "intermediate_size"),
            vocab_size=positive_integer(config, "vocab_size"),
            query_heads=query_heads,
            kv_heads=kv_heads,
            head_size=head_size,
            context_length=positive_integer(config, "max_position_embeddings", 2048),
            norm_epsilon=positive_number(config, "rms_norm_eps", 1e-6),
            rope_frequencies=rope_frequencies(config, head_size),
            tied_embeddings=switch(config, "tie_word_embeddings"),
            attention_bias=switch(config, "attention_bias"),
            mlp_bias=switch(config, "mlp_bias"),
        )

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of a checkpoint. With tied embeddings, the head may be left out."""
        names, hidden = self.family, self.hidden_size
        queries, kvs = self.query_heads * self.head_size, self.kv_heads * self.head_size
        modules: list[tuple[str, tuple[int, ...], bool]] = [
            (names.attention_norm, (hidden,), False),
            (names.query, (queries, hidden), self.attention_bias),
            (names.key, (kvs, hidden), self.attention_bias),
            (names.value, (kvs, hidden), self.attention_bias),
            (names.attention_out, (hidden, queries), self.attention_bias),
            (names.mlp_norm, (hidden,), False),
            (names.gate, (self.mlp_size, hidden), self.mlp_bias),
            (names.up, (self.mlp_size, hidden), self.mlp_bias),
            (names.down, (hidden, self.mlp_size), self.mlp_bias),
        ]
        shapes: dict[str, tuple[int, ...]] = {
            f"{names.embedding}.weight": (self.vocab_size, hidden),
            f"{names.final_norm}.weight": (hidden,),
            f"{names.head}.weight": (self.vocab_size, hidden),
        }
        for layer in range(self.layers):
            for module, shape, has_bias in modules:
                shapes[f"{names.layer.format(layer)}{module}.weight"] = shape
                if has_bias:
                    shapes[f"{names.layer.format(layer)}{module}.bias"] = shape[:1]
        return shapes


def _supported_family(config: dict[str, Any]) -> Family:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise ModelError(
            f"Models of type {model_type!r} are not supported. "
            f"Choose one whose config.json has a model_type of: {', '.join(FAMILIES)}."
        )
    if config.get("quantization_config"):
        raise ModelError("Quantized checkpoints are not supported. Use the model's 16-bit one.")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"The activation {activation!r} is not supported, only silu.")
    return FAMILIES[model_type]
