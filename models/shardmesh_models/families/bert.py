"""The encoders BERT, RoBERTa and XLM-RoBERTa."""

from dataclasses import replace
from typing import Any

from shardmesh_models.families.family import Family
from shardmesh_models.json_files import positive_integer

BERT = Family(
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
    layer="encoder.layer.{}.",
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    gate="intermediate.dense",
    up="",
    down="output.dense",
    mlp_norm="output.LayerNorm",
    final_norm="",
    classifier=("pooler.dense", "classifier"),
    is_encoder=True,
    centers_norms=True,
    has_rope=False,
    reads={
        "hidden_act": "gelu",
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-12,
        "type_vocab_size": 2,
    },
    spells={"rms_norm_eps": "layer_norm_eps"},
    implies={
        "attention_bias": True,
        "mlp_bias": True,
        "norm_bias": True,
        "tie_word_embeddings": False,
    },
    requires={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    },
)


def _without_padding_positions(config: dict[str, Any]) -> dict[str, Any]:
    rows = positive_integer(config, "max_position_embeddings", 512)
    return config | {"max_position_embeddings": rows - ROBERTA.first_position}


ROBERTA: Family = replace(
    BERT,
    classifier=("classifier.dense", "classifier.out_proj"),
    first_position=2,
    padding_token=1,
    adapt=_without_padding_positions,
    requires={**BERT.requires, "pad_token_id": 1},
)
