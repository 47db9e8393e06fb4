"""The vision encoders of Qwen2.5-VL, Qwen3-VL and Qwen3.5, which take an image at its own size.

An image can have 65,536 patches that all attend to each other. So attention and the MLPs run on
blocks of patches, which bounds their memory and lets a stage's ranks share the work.
"""

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from shardmesh_models.specs.vision import MAX_GRID_TOKENS, grid_processor
from shardmesh_worker.multimodal.encoders import VisionEncoder
from shardmesh_worker.progress import Activity
from shardmesh_worker.runner.encoder_peers import Peers

BLOCK_PATCHES = 1024
_CLASSES = {
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
    "qwen3_vl": "Qwen3VLVisionModel",
    "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
    "qwen3_5": "Qwen3_5VisionModel",
    "qwen3_5_moe": "Qwen3_5MoeVisionModel",
}
_ATTENTION = "shardmesh_blocks"
# For each number of a patch's state, at the peak: rope's are float32, and the others as weights.
_FLOAT_COPIES, _OTHER_COPIES = 7, 7
_HELD_IMAGES = 2  # the one being encoded, and one that another prompt is in the middle of


class QwenEncoder(VisionEncoder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._visual = visual = self._modules.visual
        self._levels = 1 + len(getattr(visual, "deepstack_merger_list", ()))
        for module in visual.modules():  # no checkpoint has the frequencies of rope
            if any(buffer.is_meta for buffer in module.buffers(recurse=False)):
                visual._init_weights(module.to_empty(device=self._like.device, recurse=False))
        self._mlps = [(block.mlp, block.mlp.forward) for block in visual.blocks]

    @property
    def working_bytes(self) -> int:
        """An estimate, for the largest image."""
        config, processor, size = self._visual.config, self._processor, self._like.itemsize
        side = processor.patch_size * processor.merge_size
        tokens = min(MAX_GRID_TOKENS, processor.size["longest_edge"] // side**2)
        states = processor.merge_size**2 * config.hidden_size
        features = _HELD_IMAGES * self._levels * config.out_hidden_size
        return int(tokens * (states * (4 * _FLOAT_COPIES + size * _OTHER_COPIES) + features * size))

    def features(self, data: bytes, peers: Peers) -> Tensor:
        """[level, token, hidden]: the embeddings, and then what deepstack adds to each layer."""
        given = self._pixels(data)
        pixels, grid = given["pixel_values"], given["image_grid_thw"]
        in_blocks = functools.partial(self._in_blocks, peers)
        for mlp, forward in self._mlps:
            mlp.forward = functools.partial(in_blocks, forward)
        with self._computing():
            encoded = self._visual(
                pixels.to(self._like), grid.to(self._like.device), in_blocks=in_blocks
            )
        peers.report()
        return torch.stack([encoded.pooler_output, *encoded.get("deepstack_features", ())])

    def _in_blocks(self, peers: Peers, work: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """`work(rows)`, which keeps their shape. Any number of ranks cuts the same blocks."""
        if len(rows) <= BLOCK_PATCHES:
            return work(rows)
        group, result = peers.group, rows.new_empty(rows.shape)
        step = group.size * BLOCK_PATCHES
        for given, done in zip(rows.split(step), result.split(step), strict=True):
            mine = given[group.rank * BLOCK_PATCHES :][:BLOCK_PATCHES]
            padded = rows.new_zeros(BLOCK_PATCHES, *rows.shape[1:])
            if len(mine):
                padded[: len(mine)] = work(mine)
            self._progress.advance(Activity.COMPUTING)
            done.copy_(group.all_gather(padded).flatten(0, 1)[: len(done)])
            peers.report()
        return result

    def _build(self, config: dict[str, Any]) -> tuple[dict[str, nn.Module], Any]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
            Qwen2VLImageProcessorPil,
        )

        kind = config["model_type"]
        classes = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        whole = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(config))
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        visual = getattr(classes, _CLASSES[kind])._from_config(
            whole.vision_config, attn_implementation=_ATTENTION
        )
        processor = Qwen2VLImageProcessorPil.from_dict(grid_processor(config))
        return {"visual": visual}, processor


def _attention(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scaling: float,
    in_blocks: Callable[..., Tensor],
    **_: Any,
) -> tuple[Tensor, None]:
    """Of one image or window, from [1, head, patch, dimension] to [1, patch, head, dimension]."""
    keys, values = keys.contiguous(), values.contiguous()

    def attend(some: Tensor) -> Tensor:
        by_head = F.scaled_dot_product_attention(
            some.transpose(0, 1)[None], keys, values, scale=scaling
        )
        return by_head[0].transpose(0, 1)

    return in_blocks(attend, queries[0].transpose(0, 1))[None], None
