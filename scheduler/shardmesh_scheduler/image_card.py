"""What routers are told about the images that a model takes."""

import json
import logging
from typing import Any

from shardmesh_common.errors import OperatorError
from shardmesh_models.specs.architecture import Architecture
from shardmesh_models.specs.vision import (
    MAX_GRID_TOKENS,
    MAX_IMAGES,
    PROCESSOR_KEY,
    VISION_TYPES,
    grid_processor,
)
from shardmesh_protos.v1.dispatch_pb2 import VisionCard

_log = logging.getLogger(__name__)


def image_card(
    model: Architecture | None, config: dict[str, Any], limit: int | None = None
) -> VisionCard | None:
    """None for a model that has no vision encoder. Logs why images are off, if they are."""
    if model and model.vision and limit == 0:
        return VisionCard(why_off="the scheduler's --limit-mm-per-prompt allows none")
    if model and (vision := model.vision):
        if (limit or 0) > MAX_IMAGES:
            _log.warning("A request may have %d images at most, whatever its limit.", MAX_IMAGES)
        processor = config[PROCESSOR_KEY]
        if vision.has_mrope:
            processor = grid_processor(config)
            _log.info(
                "Images keep up to %d pixels, and other streams pause while one is encoded. "
                "For shorter pauses, pass --mm-processor-kwargs '{\"max_pixels\": 1048576}'.",
                processor["size"]["longest_edge"],
            )
        return VisionCard(
            is_attended=vision.is_attended,
            token_id=vision.token_id,
            tile_tokens=vision.tile_tokens,
            processor_json=json.dumps(processor),
            most=min(limit or MAX_IMAGES, MAX_IMAGES),
            most_grid_tokens=MAX_GRID_TOKENS if vision.has_mrope else 0,
        )
    if "vision_config" not in config and not (model and model.is_wrapped):
        return None
    if not model:
        why = "the transformers fallback runs no vision encoder"
    elif config.get("model_type") in VISION_TYPES:
        why = "the model has no preprocessor_config.json"
    else:
        why = f"the vision encoder of {config.get('model_type')} models is not built in"
    _log.warning("Images are off, because %s. The model serves text.", why)
    return VisionCard(why_off=why)


def with_pixel_limits(
    model: Architecture | None, config: dict[str, Any], pixels: dict[str, int]
) -> dict[str, Any]:
    if not (model and model.vision and model.vision.has_mrope):
        raise OperatorError(
            "--mm-processor-kwargs is only for Qwen's models that take images. Leave it out."
        )
    return config | {PROCESSOR_KEY: grid_processor(config) | pixels}
