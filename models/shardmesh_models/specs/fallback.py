"""A model that transformers' own class will run. A worker makes sure that it can."""

from dataclasses import dataclass
from typing import Any, Self

from shardmesh_models.errors import ModelError, NotNative
from shardmesh_models.json_files import positive_integer
from shardmesh_models.quantization.methods import quantization_settings
from shardmesh_models.specs.architecture import Architecture
from shardmesh_models.specs.pooling import POOLING_KEY

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")


@dataclass(frozen=True)
class Fallback:
    name: str
    why: str  # it is not native
    vocab_size: int
    context_length: int

    @classmethod
    def from_config(cls, config: dict[str, Any], why: str) -> Self:
        name = architecture_name(config)
        if config.get("is_encoder_decoder"):
            raise refusal(name, "it has an encoder, but Shardmesh serves decoder-only models")
        if quantization_settings(config):
            raise refusal(name, f"it is quantized, which needs the built-in decoder, and {why}")
        if isinstance(text := config.get("text_config"), dict):
            config = config | text
        if "vocab_size" not in config:
            raise refusal(name, f"{why}, and its config does not describe a text decoder")
        length_key = next((key for key in _LENGTH_KEYS if config.get(key)), _LENGTH_KEYS[0])
        length = positive_integer(config, length_key, 2048)
        rope = config.get("rope_scaling") or config.get("rope_parameters")
        # Past this, transformers would switch the rope of a whole step, for all its requests.
        if isinstance(rope, dict) and "long_factor" in rope:
            length = positive_integer(rope | config, "original_max_position_embeddings", length)
        return cls(name, why, positive_integer(config, "vocab_size"), length)


Model = Architecture | Fallback


def read_model(config: dict[str, Any], wanted_length: int | None = None) -> Model:
    if config.get("model_type") == "deepseek_v4":
        why = "the compressed attention of DeepSeek V4 is not built in"
        raise refusal(architecture_name(config), why)
    try:
        return Architecture.from_config(config, wanted_length)
    except NotNative as error:
        if POOLING_KEY in config:
            why = f"embedding and scoring need a built-in family, and {error}"
            raise refusal(architecture_name(config), why) from None
        return Fallback.from_config(config, str(error))


def architecture_name(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0] if names and isinstance(names, list) else config.get("model_type"))


def refusal(name: str, why: str) -> ModelError:
    return ModelError(f"{name} cannot be served: {why}. docs/models.md lists what can.")
