"""Builds a rank's slice of the model: our own decoder, or transformers'."""

import json
import os
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

from shardmesh_common.errors import OperatorError
from shardmesh_common.imports import gc_paused
from shardmesh_models.checkpoints.tensors import dtype_of, read_checkpoint
from shardmesh_models.families.config import named_dtype
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.architecture import Architecture, LoraLimits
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
from shardmesh_worker.rank.retained import Retained, release_memory
from shardmesh_worker.runner.pooler import Pooler
from shardmesh_worker.weights.matrix import Int8
from shardmesh_worker.weights.reader import RandomWeights, StoredWeights, WeightReader

if TYPE_CHECKING:  # they need the compiled kernels, or transformers, which is slow to import
    from shardmesh_worker.backends.cpu import CpuBackend
    from shardmesh_worker.multimodal.inputs import ImageEncoding


class Loaded(NamedTuple):
    model: Model[Any]
    name: str  # of what computes it, for operators
    weight_bytes: int
    images: "ImageEncoding | None" = None
    probe: Callable[[], None] = lambda: None  # once every rank has loaded
    draft: Model[Any] | None = None
    pooler: Pooler | None = None
    was_kept: bool = False  # an earlier rank has read its matrices


class Loader:
    def __init__(
        self,
        place: Assignment,
        stage: Stage,
        device: torch.device,
        threads: int,
        progress: Progress,
        retained: Retained,
    ) -> None:
        self._retained = retained
        self._place = place
        self._group = retained.group or stage.group
        if retained.group:
            retained.group.attach(stage.group)
        self._settings = place.settings
        self._config = json.loads(place.config_json)
        self._stage = stage
        self._device = device
        self._threads = threads
        self._progress = progress

    def load(self, weights: WeightsCopy, report: Callable[[float], None]) -> Loaded:
        """A slice that the last rank of this device slot has left is not read again."""
        settings = self._settings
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
            lora=LoraLimits(settings.lora_slots, settings.lora_rank, settings.lora_experts),
        )
        counts = settings.stage_layers or [len(model.layers)]
        layers = stage_layers(model, len(counts), counts)[self._stage.index]
        backend = self._backend(settings, dtype)
        model = replace(model, splits_only_outputs=self._computes_alike(backend))
        key = self._key(weights, backend.name, model.splits_only_outputs)
        rank, size = self._place.rank, self._group.size

        def build() -> Loaded:
            with self._packing(backend, key) as is_packed:
                shard = Shard.of_group(model, rank, size, layers, settings.tensor_shares)
                reader = self._reader(shard, weights, dtype, report, is_packed)
                _check_capabilities(backend, model)
                decoder: Decoder[Any] = Decoder(reader, backend, self._group, self._progress)
                images = self._image_encoding(decoder, reader) if shard.sees_images else None
                draft: Model[Any] | None = None
                if settings.mtp:
                    draft = MtpHead(decoder, reader, self._group)
                if settings.draft_config_json:
                    draft = self._draft(weights.draft_folder, backend, is_packed)
            pooler = Pooler(model.pooling, reader, self._device) if model.pooling else None
            loaded = Loaded(decoder, backend.name, reader.bytes_read, images, draft=draft)
            return loaded._replace(pooler=pooler, was_kept=is_packed)

        return self._kept_or(build, key)

    def _key(self, weights: WeightsCopy, *more: object) -> bytes:
        """All on which a loaded slice depends. The processors tell its NUMA node."""
        place, cpus = self._place, sorted(os.sched_getaffinity(0))
        files = weights.identity, weights.dtype, weights.draft_folder
        parts = place.config_json, place.rank, place.size, files, cpus, more
        return repr(parts).encode() + self._settings.SerializeToString(deterministic=True)

    def _kept_or(self, build: Callable[[], Loaded], key: bytes) -> Loaded:
        retained = self._retained
        if not retained.group:
            return build()
        if retained.loaded and retained.key == key:
            if images := retained.loaded.images:
                images.forget()  # a new peer lacks them, and an aborted step may have spoiled them
            return retained.loaded._replace(was_kept=True)
        if retained.loaded:
            retained.loaded = None
            release_memory()
        retained.loaded, retained.key = build(), key
        return retained.loaded

    def _packing(self, backend: Backend[Any], key: bytes) -> AbstractContextManager[bool]:
        if (file := self._retained.file) and hasattr(backend, "packing_into"):
            return cast("CpuBackend", backend).packing_into(file, key)
        if file:
            file.clear()  # what another scheduler's model has left there
        return nullcontext(False)

    def _computes_alike(self, backend: Backend[Any]) -> bool:
        """Ranks that gather must agree on every bit, or they might choose different experts."""
        if self._device.type != "cpu":
            return False
        names = self._stage.group.all_gather(torch.tensor([zlib.crc32(backend.name.encode())]))
        return backend.capabilities.is_repeatable and bool((names == names[0]).all())

    def _draft(self, folder: str, backend: Backend[Any], is_packed: bool) -> Decoder[Any]:
        config, weights = json.loads(self._settings.draft_config_json), WeightsCopy(folder=folder)
        settings, advance = self._settings, self._progress.advance
        model = Architecture.from_config(config)
        model = model.served_with(int8=settings.int8, fp8_cache=settings.fp8_cache)
        dtype = self._dtype(model, config, weights)
        shard = Shard(model, self._group.rank, self._group.size)
        reader = self._reader(shard, weights, dtype, lambda _: advance(Activity.LOADING), is_packed)
        return Decoder(reader, backend, self._group, self._progress)

    def _dtype(self, model: Architecture | Fallback, config: Any, weights: WeightsCopy) -> str:
        if self._settings.dtype != "auto":
            return self._settings.dtype
        if self._settings.dummy_weights:
            return weights.dtype or named_dtype(config)
        return weights.dtype or dtype_of(read_checkpoint(Path(weights.folder), model), model)

    def _reader(
        self,
        shard: Shard,
        weights: WeightsCopy,
        dtype: str,
        report: Callable[[float], None],
        is_packed: bool,
    ) -> WeightReader:
        reader: WeightReader
        if self._settings.dummy_weights:
            reader = RandomWeights(shard, dtype, self._device, report)
        else:
            reader = StoredWeights(shard, Path(weights.folder), dtype, report, weights.only_files)
        reader.skips_matrices = is_packed
        return reader

    def _image_encoding(self, decoder: Decoder[Any], reader: WeightReader) -> "ImageEncoding":
        return image_encoding(self._config, decoder, reader, self._progress, self._threads)

    def _fallback(self, facts: Fallback, weights: WeightsCopy, dtype: str) -> Loaded:
        with gc_paused():
            from shardmesh_worker.model.fallback.model import FallbackModel

        settings = RankSettings(backend="reference", dtype=self._settings.dtype)
        backend = cast(ReferenceBackend, self._backend(settings, dtype))
        folder = None if self._settings.dummy_weights else Path(weights.folder)

        def build() -> Loaded:
            with self._packing(backend, b""):
                model = FallbackModel(
                    facts, self._config, folder, backend, self._group, self._progress
                )
            return Loaded(model, "transformers", model.bytes_held, probe=model.probe)

        return self._kept_or(build, self._key(weights, backend.name))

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
