"""What sets one family of models apart from Llama. docs/models.md tells how to add one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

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


class MtpNames(NamedTuple):
    """The modules of a multi-token prediction head. {} is the number of the model's layers."""

    layers: tuple[str, ...]
    token_norm: str
    state_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True, eq=False)
class Family:
    """Modules are named without the `model.` or the like before them, and are empty if absent.

    Modules that share a name are stored as one, in the order of these fields.
    """

    embedding: str = "embed_tokens"
    positions: str = ""  # a learned table
    token_types: str = ""  # a learned table, which tells the two texts of a pair apart
    embedding_norm: str = ""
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
    choice_bias: str = ""  # with it, the router's scores are sigmoids
    expert: tuple[str, str, str] = (
        "mlp.experts.{}.gate_proj",
        "mlp.experts.{}.up_proj",
        "mlp.experts.{}.down_proj",
    )
    shared_expert: tuple[str, str, str] = ("", "", "")
    shared_gate: str = ""  # scales the shared expert's result
    scalars: tuple[str, ...] = ()  # that scale each layer's result
    final_norm: str = "norm"
    head: str = "lm_head"
    classifier: tuple[str, str] = ("", "score")  # a layer with a tanh, and the one that scores
    mtp: MtpNames | None = None

    is_encoder: bool = False  # tokens also see later ones, and norms follow the residual's sums
    is_transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]
    centers_norms: bool = False  # layer norms, not RMS norms
    norm_offset: float = 0  # added to each norm's weight
    norms_over: Literal["heads", "layer"] = "heads"  # with use_qk_norm
    norms_each_head_apart: bool = False
    norms_values: bool = False
    gates_attention: bool = False
    has_sinks: bool = False
    fuses_delta_net: bool = False
    has_one_part_layers: bool = False  # each has a mixer or a feed-forward part
    # Stored together, experts are [expert, inputs, outputs], and gates and ups take turns.
    interleaves_experts: bool = False
    has_rope: bool = True
    interleaves_rope: bool = False  # it rotates neighbours, not halves
    scales_embedding: bool = False
    first_position: int = 0  # its row in `positions`
    padding_token: int | None = None  # it has the row before that, and later tokens do not count it
    extra_embeddings: int = 0  # tokens that can be read and not written

    # Rewrites a config that the mappings below cannot describe.
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = lambda config: config
    # Further keys that it reads, or other defaults. A key that it does not read has no effect.
    reads: Mapping[str, Any] = field(default_factory=dict)
    spells: Mapping[str, str] = field(default_factory=dict)  # its own name for a key
    implies: Mapping[str, Any] = field(default_factory=dict)  # whatever the config says
    requires: Mapping[str, Any] = field(default_factory=dict)  # or transformers serves it
    # Whether a layer has the sliding window, where the config has no layer_types.
    slides: Callable[[Mapping[str, Any], int], bool] = lambda config, layer: True
