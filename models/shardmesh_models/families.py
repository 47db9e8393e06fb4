"""What sets one family of decoders apart from another."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """The names of a family's modules. Those inside a layer follow `layer`."""

    embedding: str
    layer: str
    attention_norm: str
    query: str
    key: str
    value: str
    attention_out: str
    mlp_norm: str
    gate: str
    up: str
    down: str
    final_norm: str
    head: str
    # Some checkpoints store these, though they follow from the config.
    derived_suffixes: tuple[str, ...]


# By the config's model_type.
FAMILIES = {
    "llama": Family(
        embedding="model.embed_tokens",
        layer="model.layers.{}.",
        attention_norm="input_layernorm",
        query="self_attn.q_proj",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        attention_out="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        gate="mlp.gate_proj",
        up="mlp.up_proj",
        down="mlp.down_proj",
        final_norm="model.norm",
        head="lm_head",
        derived_suffixes=("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"),
    ),
}
