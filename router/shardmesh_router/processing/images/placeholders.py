"""The tokens that stand for an image in a prompt, as the model's processor would write them."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from shardmesh_common.errors import OperatorError
from shardmesh_protos.v1 import tokens_pb2 as pb
from shardmesh_protos.v1.dispatch_pb2 import VisionCard
from shardmesh_router.errors import Invalid
from shardmesh_router.processing.images.sources import LoadedImage

_AROUND, _TOKEN = "<fake_token_around_image>", "<image>"
_Grid = Callable[[LoadedImage], tuple[int, int]]  # rows and columns


class ImagePlaceholders:
    def __init__(self, card: VisionCard, tokenizer: Any) -> None:
        self._card = card
        self._tokenizer = tokenizer
        self._grid: _Grid | None = None
        if not card.is_attended:
            grid_of = _token_grid if card.most_grid_tokens else _tile_grid
            self._grid = grid_of(json.loads(card.processor_json))

    def fill(
        self, token_ids: list[int], images: Sequence[LoadedImage]
    ) -> tuple[list[int], list[pb.ImageInput]]:
        """The template has written one token for each image."""
        card, filled, placed = self._card, list[int](), []
        if (found := token_ids.count(card.token_id)) != len(images):
            placeholder = self._tokenizer.convert_ids_to_tokens(card.token_id)
            raise Invalid(
                f"The prompt has {placeholder} {found} times, for {len(images)} image(s). "
                f"Take {placeholder} out of the text, or give the scheduler a --chat-template "
                "that writes it once for each image.",
                "messages",
            )
        waiting = iter(images)
        for token in token_ids:
            if token != card.token_id:
                filled.append(token)
                continue
            tokens, image = self._expand(next(waiting), len(filled))
            placed.append(image)
            filled += tokens
        return filled, placed

    def _expand(self, image: LoadedImage, start: int) -> tuple[list[int], pb.ImageInput]:
        card = self._card
        placed = pb.ImageInput(
            data=image.data,
            digest=image.digest,
            tile_tokens=card.tile_tokens,
            is_attended=card.is_attended,
        )
        if not self._grid:
            tokens = [card.token_id]
        elif not card.most_grid_tokens:
            tokens = self._tiles(*self._grid(image))
        else:
            rows, columns = self._grid(image)
            if rows * columns > card.most_grid_tokens:
                raise Invalid(
                    f"An image of {image.width} by {image.height} pixels would take "
                    f"{rows * columns} tokens, over {card.most_grid_tokens}. Scale it down.",
                    "messages",
                )
            placed.tile_tokens, placed.columns = rows * columns, columns
            tokens = [card.token_id] * placed.tile_tokens
        positions = [at for at, one in enumerate(tokens, start) if one == card.token_id]
        placed.starts.extend(positions[:: placed.tile_tokens])
        return tokens, placed

    def _tiles(self, rows: int, columns: int) -> list[int]:
        """Idefics3's: the tiles row by row, and then the whole image as one more."""
        tile, text = _TOKEN * self._card.tile_tokens, ""
        for row in range(1, rows + 1):
            text += "".join(f"{_AROUND}<row_{row}_col_{c + 1}>{tile}" for c in range(columns))
            text += "\n\n" if row == rows else "\n"
        text += f"{_AROUND}<global-img>{tile}{_AROUND}"
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _token_grid(settings: dict[str, Any]) -> _Grid:
    """Qwen's processor scales an image to whole tokens, within a range of pixels."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    side, size = settings["patch_size"] * settings["merge_size"], settings["size"]

    def grid(image: LoadedImage) -> tuple[int, int]:
        pixels = size["shortest_edge"], size["longest_edge"]
        height, width = smart_resize(image.height, image.width, side, *pixels)
        return height // side, width // side

    return grid


def _tile_grid(settings: dict[str, Any]) -> _Grid:
    # At the top of the package, transformers 5.17 has only a stand-in that asks for torch.
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    processor: Any = Idefics3ImageProcessorPil.from_dict(settings)
    side, tile = processor.size["longest_edge"], processor.max_image_size["longest_edge"]
    # Otherwise the processor's count of tiles can differ from the tiles that it makes.
    if processor.do_image_splitting and (not processor.do_resize or side % tile):
        raise OperatorError(
            "The model's preprocessor_config.json must have do_resize, and a size that is a "
            f"multiple of max_image_size, not {side} and {tile}."
        )
    return lambda one: tuple(processor.get_number_of_image_patches(one.height, one.width, {})[1:])
