"""transformers' image processors and vision encoders: from encoded bytes to features.

Each processor comes from its own module. At the top of the package, transformers 5.17 has only
stand-ins that ask for torchvision.
"""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardmesh_common.images import decode_image
from shardmesh_common.imports import gc_paused
from shardmesh_models.errors import ModelError
from shardmesh_models.specs.vision import PROCESSOR_KEY
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.weights.reader import WeightReader

_MLLAMA_SHAPE = ("aspect_ratio_ids", "aspect_ratio_mask")


class VisionEncoder(abc.ABC):
    """Every rank that needs it holds all of it."""

    def __init__(
        self,
        config: dict[str, Any],
        reader: WeightReader,
        like: Tensor,
        progress: Progress,
        threads: int,
    ) -> None:
        """Its weights take the device and the type of `like`."""
        transformers.logging.set_verbosity_error()
        self._like = like
        self._progress = progress
        self._threads = threads
        with gc_paused(), torch.device("meta"):  # transformers imports the classes here
            modules, self._processor = self._build(config)
        self._modules: Any = nn.ModuleDict(modules).eval()
        try:
            weights = {
                name: reader.whole(name, empty.shape).to(like, copy=True)
                for name, empty in self._modules.state_dict().items()
            }
        except ModelError as error:
            raise ModelError(
                f"{error} To serve text alone, use a folder without preprocessor_config.json and "
                "processor_config.json."
            ) from None
        self._modules.load_state_dict(weights, assign=True)
        for module in self._modules.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(lambda *_: progress.advance(Activity.COMPUTING))

    @abc.abstractmethod
    def _build(self, config: dict[str, Any]) -> tuple[dict[str, nn.Module], Any]:
        """The modules, by their names in a checkpoint, and the processor."""

    def _pixels(self, data: bytes) -> Any:
        return self._processor(images=[[decode_image(data)]], return_tensors="pt")

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """Beside the compiled kernels, torch otherwise has one thread."""
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)


class TileEncoder(VisionEncoder):
    """Idefics3's and SmolVLM's, which encodes each tile of an image by itself."""

    def tiles(self, data: bytes) -> Tensor:
        """[tile, colour, height, width]"""
        pixels: Tensor = self._pixels(data)["pixel_values"][0]
        return pixels

    def features(self, tile: Tensor) -> Tensor:
        """[token, hidden]"""
        with self._computing():
            patches = self._modules.vision_model(tile[None].to(self._like)).last_hidden_state
            features: Tensor = self._modules.connector(patches)[0]
        return features

    def _build(self, config: dict[str, Any]) -> tuple[dict[str, nn.Module], Any]:
        from transformers.models.idefics3 import modeling_idefics3 as classes
        from transformers.models.idefics3.image_processing_pil_idefics3 import (
            Idefics3ImageProcessorPil,
        )

        whole = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config)
        modules: dict[str, nn.Module] = {
            "vision_model": classes.Idefics3VisionTransformer._from_config(whole.vision_config),
            "connector": classes.Idefics3Connector(whole),
        }
        return modules, Idefics3ImageProcessorPil.from_dict(config[PROCESSOR_KEY])


class MllamaEncoder(VisionEncoder):
    @property
    def bytes_per_width(self) -> int:
        """What one number for each of an image's patches takes."""
        encoder = self._modules.vision_model
        return int(encoder.max_num_tiles * encoder.num_patches * self._like.itemsize)

    def features(self, data: bytes) -> tuple[Tensor, int]:
        """[patch, hidden], and how many of the patches are not padding."""
        given = self._pixels(data)
        shape = {key: given[key].to(self._like.device) for key in _MLLAMA_SHAPE}
        with self._computing():
            encoded = self._modules.vision_model(given["pixel_values"].to(self._like), **shape)
            tiles = self._modules.multi_modal_projector(encoded.last_hidden_state)[0, 0]
        return tiles.flatten(0, 1), int(given["aspect_ratio_mask"].sum()) * tiles.shape[1]

    def _build(self, config: dict[str, Any]) -> tuple[dict[str, nn.Module], Any]:
        from transformers.models.mllama.image_processing_pil_mllama import MllamaImageProcessorPil

        whole: Any = transformers.MllamaConfig.from_dict(config)
        widths = whole.vision_config.vision_output_dim, whole.text_config.hidden_size
        modules = {
            "vision_model": transformers.MllamaVisionModel._from_config(whole.vision_config),
            "multi_modal_projector": nn.Linear(*widths),
        }
        return modules, MllamaImageProcessorPil.from_dict(config[PROCESSOR_KEY])
