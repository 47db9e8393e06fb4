"""What routers need to know of a model that embeds or scores."""

from typing import Any

from shardmesh_models.specs.architecture import Architecture
from shardmesh_protos.v1.dispatch_pb2 import PoolingCard
from shardmesh_scheduler.settings import EngineSettings


def pooling_card(
    model: Architecture | None, config: dict[str, Any], settings: EngineSettings
) -> PoolingCard | None:
    if not model or not (pooling := model.pooling):
        return None
    card = PoolingCard(
        task=pooling.task,
        dimensions=model.hidden_size * len(pooling.modes),
        has_activation=pooling.has_activation,
        prompts=dict(pooling.prompts),
        default_prompt=pooling.default_prompt,
        excludes_prompt=pooling.excludes_prompt,
        lowers_case=pooling.lowers_case,
        has_token_types=model.token_types > 1,
        template_variables=pooling.template_variables,
    )
    if pooling.task == "embed":
        return card
    if settings.chat_template:  # as in vLLM, it then writes the pair
        card.template_variables = card.template_variables or "{}"
    is_classified = not model.family.is_encoder and not pooling.score_tokens
    if is_classified and type(padding := config.get("pad_token_id")) is int and padding >= 0:
        card.padding_token_id = padding
    return card
