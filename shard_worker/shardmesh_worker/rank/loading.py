"""Builds a rank's slice of the model: our own decoder, or transformers'."""

import json
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

from shardmesh_common.errors import OperatorError
from shardmesh_common.imports import gc_paused
from shardmesh_models.checkpoints.tensors import dtype_of, read_checkpoint
from shardmesh_models.families.config import named_dtype
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.architecture import Architecture
from shardmesh_models.specs.fallback import Fallback, read_model
from shardmesh_models.specs.weight_formats import Int8Format
from shardmesh_models.stages import stage_layers
from shardmesh_protos.v1.hosts_pb2 import WeightsCopy
from shardmesh_protos.v1.membership_pb2 import Assignment, RankSettings
from shardmesh_worker.backends.choice import choose_backend
from shardmesh_worker.backends.interface import Backend
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.model.decoder import Decoder, Model
from shardmesh_worker.model.mtp import MtpHead
from shardmesh_worker.multimodal import image_encoding
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.weights.matrix import Int8
from shardmesh_worker.weights.reader import RandomWeights, StoredWeights, WeightReader

if TYPE_CHECKING:  # it needs transformers, which takes seconds to import
    from shardmesh_worker.multimodal.inputs import ImageEncoding


class Loaded(NamedTuple):
    model: Model[Any]
    name: str  # of what computes it, for operators
    weight_bytes: int
    images: "ImageEncoding | None" = None
    probe: Callable[[], None] = lambda: None  # once every rank has loaded
    draft: Model[Any] | None = None


class Loader:
    def __init__(
        self,
        place: Assignment,
        stage: Stage,
        device: torch.device,
        threads: int,
        progress: Progress,
    ) -> None:
        self._settings = place.settings
        self._config = json.loads(place.config_json)
        self._stage = stage
        self._device = device
        self._threads = threads
        self._progress = progress

    def load(self, weights: WeightsCopy, report: Callable[[float], None]) -> Loaded:
        settings, group = self._settings, self._stage.group
        model = read_model(self._config, settings.max_length)
        dtype = self._dtype(model, self._config, weights)
        if isinstance(model, Fallback):
            return self._fallback(model, weights, dtype)

        model = model.served_with(
            int8=settings.int8,
            mtp=settings.mtp,
            expert_parallel=settings.expert_parallel
            if settings.HasField("expert_parallel")
            else None,
            fp8_cache=settings.fp8_cache,
        )
        counts = settings.stage_layers or [len(model.layers)]
        layers = stage_layers(model, len(counts), counts)[self._stage.index]
        backend = self._backend(settings, dtype)
        model = replace(model, splits_only_outputs=self._computes_alike(backend))
        reader = self._reader(model, layers, weights, dtype, report)
        _check_capabilities(backend, reader.model)
        decoder: Decoder[Any] = Decoder(reader, backend, group, self._progress)
        images = self._image_encoding(decoder, reader) if decoder.shard.sees_images else None
        draft: Model[Any] | None = MtpHead(decoder, reader, group) if settings.mtp else None
        if settings.draft_config_json:
            draft = self._draft(weights.draft_folder, backend)
        return Loaded(decoder, backend.name, reader.bytes_read, images, draft=draft)

    def _computes_alike(self, backend: Backend[Any]) -> bool:
        """Ranks that gather must agree on every bit, or they might choose different experts."""
        if self._device.type != "cpu":
            return False
        names = self._stage.group.all_gather(torch.tensor([zlib.crc32(backend.name.encode())]))
        return backend.capabilities.is_repeatable and bool((names == names[0]).all())

    def _draft(self, folder: str, backend: Backend[Any]) -> Decoder[Any]:
        config, weights = json.loads(self._settings.draft_config_json), WeightsCopy(folder=folder)
        settings, advance = self._settings, self._progress.advance
        model = Architecture.from_config(config)
        model = model.served_with(int8=settings.int8, fp8_cache=settings.fp8_cache)
        dtype = self._dtype(model, config, weights)
        reader = self._reader(model, None, weights, dtype, lambda _: advance(Activity.LOADING))
        return Decoder(reader, backend, self._stage.group, self._progress)

    def _dtype(self, model: Architecture | Fallback, config: Any, weights: WeightsCopy) -> str:
        if self._settings.dtype != "auto":
            return self._settings.dtype
        if self._settings.dummy_weights:
            return weights.dtype or named_dtype(config)
        return weights.dtype or dtype_of(read_checkpoint(Path(weights.folder), model), model)

    def _reader(
        self,
        model: Architecture,
        layers: range | None,
        weights: WeightsCopy,
        dtype: str,
        report: Callable[[float], None],
    ) -> WeightReader:
        group = self._stage.group
        shard = Shard(model, group.rank, group.size, layers)
        if self._settings.dummy_weights:
            return RandomWeights(shard, dtype, self._device, report)
        return StoredWeights(shard, Path(weights.folder), dtype, report, weights.only_files)

    def _image_encoding(self, decoder: Decoder[Any], reader: WeightReader) -> "ImageEncoding":
        return image_encoding(self._config, decoder, reader, self._progress, self._threads)

    def _fallback(self, facts: Fallback, weights: WeightsCopy, dtype: str) -> Loaded:
        with gc_paused():
            from shardmesh_worker.model.fallback.model import FallbackModel

        settings = RankSettings(backend="reference", dtype=self._settings.dtype)
        backend = cast(ReferenceBackend, self._backend(settings, dtype))
        folder = None if self._settings.dummy_weights else Path(weights.folder)
        group = self._stage.group
        model = FallbackModel(facts, self._config, folder, backend, group, self._progress)
        return Loaded(model, "transformers", model.bytes_held, probe=model.probe)

    def _backend(self, settings: RankSettings, dtype: str) -> Backend[Any]:
        def all_agree(vote: bool) -> bool:
            votes = self._stage.everyone.all_gather(torch.tensor([int(vote)], device=self._device))
            return bool(votes.all())

        return choose_backend(
            settings, self._device, getattr(torch, dtype), self._threads, all_agree
        )


def _check_capabilities(backend: Backend[Any], model: Architecture) -> None:
    if model.weight_format == Int8Format() and Int8 not in backend.capabilities.weight_formats:
        raise OperatorError(
            f"--quantization int8 needs the cpu back end, and this rank has {backend.name}. "
            "Leave the flag out, or serve a quantized checkpoint."
        )
