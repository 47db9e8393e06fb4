"""A model's shape, read from its config.json."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from shardmesh_models.errors import ModelError, NotNative
from shardmesh_models.families.config import FamilyConfig
from shardmesh_models.families.family import Family
from shardmesh_models.quantization.methods import read_quantization
from shardmesh_models.quantization.rules import Quantization
from shardmesh_models.specs.ffns import MoeSpec, ParallelMoeSpec
from shardmesh_models.specs.layer_embeddings import LayerEmbeddingsSpec
from shardmesh_models.specs.layers import BlockSpec, activation_of, read_layers, read_mtp_layers
from shardmesh_models.specs.mtp import MtpSpec
from shardmesh_models.specs.pooling import POOLING_KEY, Pooling
from shardmesh_models.specs.rope import context_length, rope_settings
from shardmesh_models.specs.vision import Vision
from shardmesh_models.specs.weight_formats import DenseFormat, Int8Format


class LoraLimits(NamedTuple):
    slots: int = 0  # the adapters that a rank holds at once
    rank: int = 0
    experts: bool = False  # routed ones and their router, which take far more memory


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: tuple[BlockSpec, ...]
    hidden_size: int
    vocab_size: int
    context_length: int
    norm_epsilon: float
    norm_bias: bool
    logit_scale: float
    logit_cap: float
    tied_embeddings: bool
    weight_format: DenseFormat | Quantization
    vision: Vision | None
    is_wrapped: bool  # its checkpoint also holds encoders, for images or sound
    layer_embeddings: LayerEmbeddingsSpec | None
    stored_mtp: MtpSpec | None
    token_types: int
    pooling: Pooling | None  # None for a model that generates
    # What the operator has chosen.
    lora: LoraLimits = LoraLimits()  # noqa: RUF009
    mtp: MtpSpec | None = None
    expert_parallel: bool | None = None  # None: where it is the better split
    kv_value_bytes: int = 2
    # Ranks gather inputs and split outputs, so that no sum depends on the layout.
    splits_only_outputs: bool = False

    @classmethod
    def from_config(cls, whole: dict[str, Any], wanted_length: int | None = None) -> Self:
        """`wanted_length` is --max-model-len, on which one kind of rope depends."""
        weight_format = read_quantization(whole) or DenseFormat()
        config = FamilyConfig(whole)
        hidden_size = config.integer("hidden_size")
        if config.get("word_embed_proj_dim") not in (None, hidden_size):
            raise NotNative("its embedding size differs from its hidden size")
        return cls(
            family=config.family,
            layers=read_layers(config, wanted_length),
            hidden_size=hidden_size,
            vocab_size=config.integer("vocab_size") + config.family.extra_embeddings,
            context_length=context_length(rope_settings(config, slides=False), wanted_length),
            norm_epsilon=config.number("rms_norm_eps", 1e-6),
            norm_bias=config.switch("norm_bias"),
            logit_scale=config.number("logit_scale", 1),
            logit_cap=config.optional("final_logit_softcapping"),
            tied_embeddings=config.switch("tie_word_embeddings"),
            weight_format=weight_format,
            vision=None if POOLING_KEY in whole else Vision.from_config(whole),
            is_wrapped=config.is_wrapped,
            layer_embeddings=_layer_embeddings(config),
            stored_mtp=_mtp(config, wanted_length),
            token_types=config.count("type_vocab_size"),
            pooling=Pooling.from_config(whole),
        )

    def served_with(
        self,
        *,
        int8: bool = False,
        mtp: bool = False,
        expert_parallel: bool | None = None,
        fp8_cache: bool = False,
        lora: LoraLimits = LoraLimits(),  # noqa: B008
    ) -> Self:
        """`int8` leaves a checkpoint that is quantized already as it is."""
        if mtp and not self.stored_mtp:
            raise ModelError(
                "This model's config names no multi-token prediction head. "
                "Use --speculative-method ngram, or a --speculative-model."
            )
        is_rounded = int8 and self.weight_format == DenseFormat()
        return replace(
            self,
            weight_format=Int8Format() if is_rounded else self.weight_format,
            mtp=self.stored_mtp if mtp else None,
            expert_parallel=expert_parallel,
            kv_value_bytes=1 if fp8_cache else 2,
            lora=lora,
        )

    def block(self, index: int) -> BlockSpec:
        """Those of the MTP head follow the model's own."""
        extra = index - len(self.layers)
        return self.mtp.layers[extra] if self.mtp and extra >= 0 else self.layers[index]

    def prefix(self, index: int) -> str:
        """What the names of a layer's modules start with."""
        if self.mtp and (extra := index - len(self.layers)) >= 0:
            return self.mtp.names.layers[extra].format(len(self.layers))
        return self.family.layer.format(index)

    @property
    def default_length(self) -> int:
        """Without --max-model-len."""
        named = self.pooling.max_length if self.pooling else 0
        return min(named or self.context_length, self.context_length)

    @property
    def most_shards(self) -> int:
        return min(layer.mixer.most_shards for layer in self.layers if layer.mixer)

    @property
    def experts(self) -> MoeSpec | None:
        ffns = (one.moe if isinstance(one, ParallelMoeSpec) else one for _, one, _ in self.layers)
        return next((one for one in ffns if isinstance(one, MoeSpec)), None)

    @property
    def head_outputs(self) -> int:
        return self.vocab_size - self.family.extra_embeddings


def _layer_embeddings(config: FamilyConfig) -> LayerEmbeddingsSpec | None:
    if not (size := config.count("hidden_size_per_layer_input")):
        return None
    vocab_size = config.integer("vocab_size_per_layer_input")
    return LayerEmbeddingsSpec(size, vocab_size, activation_of(config))


def _mtp(config: FamilyConfig, wanted_length: int | None) -> MtpSpec | None:
    if not (config.family.mtp and config.count("num_nextn_predict_layers")):
        return None
    return MtpSpec(config.family.mtp, read_mtp_layers(config, wanted_length))
