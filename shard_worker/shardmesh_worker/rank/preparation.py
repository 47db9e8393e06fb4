"""From a connected rank to one that can run steps: load its slice, then warm up."""

import gc
import json
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shardmesh_common.logs import ProgressLog
from shardmesh_models.architecture import Architecture
from shardmesh_models.sharding import Shard
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_worker.backends.choice import choose_backend
from shardmesh_worker.backends.interface import HostBackend
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.collectives import Group
from shardmesh_worker.rank.decoder import Decoder
from shardmesh_worker.rank.gpu_memory import GpuMemory
from shardmesh_worker.rank.kv_budget import kv_blocks
from shardmesh_worker.rank.link import SchedulerLink
from shardmesh_worker.rank.runner import Runner
from shardmesh_worker.rank.weights import RandomWeights, StoredWeights, WeightReader
from shardmesh_worker.rank_process import RankSpec
from shardmesh_worker.resources import usable_cores

if TYPE_CHECKING:  # they need Triton
    from shardmesh_worker.backends.cuda.backend import CudaBackend
    from shardmesh_worker.rank.device_runner import DeviceRunner

_log = logging.getLogger(__name__)
# The reference back end's attention grows with the context, so no one step shows its peak.
_REFERENCE_ACTIVATION_BYTES = 2 * 2**30


def prepare(
    spec: RankSpec, place: pb.Assignment, group: Group, link: SchedulerLink, progress: Progress
) -> "Runner[Any] | DeviceRunner | None":
    """None if the scheduler has gone meanwhile."""
    return _Preparation(spec, place, group, link, progress).run()


class _Preparation:
    def __init__(
        self,
        spec: RankSpec,
        place: pb.Assignment,
        group: Group,
        link: SchedulerLink,
        progress: Progress,
    ) -> None:
        self._spec = spec
        self._place = place
        self._group = group
        self._link = link
        self._progress = progress
        self._name = f"Rank {place.rank} of {place.group_id}"
        self._device = torch.device(spec.device)
        self._config = json.loads(place.config_json)
        self._shard = Shard(Architecture.from_config(self._config), place.rank, place.size)
        self._memory = GpuMemory(self._device) if self._device.type == "cuda" else None

    def run(self) -> "Runner[Any] | DeviceRunner | None":
        started, group = time.monotonic(), self._group
        reader = self._weights()
        threads = self._spec.threads or max(1, usable_cores() // self._place.cpu_sharers)
        backend = choose_backend(
            self._place.settings, self._device, reader.dtype, threads, self._all_agree
        )
        decoder: Decoder[Any] = Decoder(self._shard, reader, backend, group, self._progress)
        _log.info(
            "%s loaded %.0f MB in %.1f s: %s back end, %d thread(s), collectives: %s",
            *(self._name, reader.bytes_read / 1e6, time.monotonic() - started),
            *(backend.name, threads, group.transport),
        )
        self._link.send(loaded=pb.RankLoaded())
        self._progress.advance(Activity.IDLE)
        if self._link.receive() is None:
            return None

        self._release_memory()
        runner: Runner[Any] | DeviceRunner
        if isinstance(backend, HostBackend):
            blocks = self._kv_blocks(_REFERENCE_ACTIVATION_BYTES)
            runner = Runner(decoder, decoder.allocate_cache(blocks), backend, group)
        else:
            blocks = self._measured_kv_blocks(decoder, backend)
            runner = self._warm_runner(decoder, backend, blocks)
        ready = pb.RankReady(
            kv_blocks=blocks,
            kv_block_bytes=self._shard.kv_block_bytes,
            backend=backend.name,
            transport=group.transport,
            threads=threads,
        )
        self._link.send(ready=ready)
        return runner

    def _weights(self) -> WeightReader:
        log = ProgressLog(_log, f"{self._name} is loading")

        def report(share: float) -> None:
            self._progress.advance(Activity.LOADING)
            if log.update(share):
                self._link.send(phase=pb.Phase(name="loading", progress=share))

        model, dtype = self._shard.model, self._place.settings.dtype
        if not self._place.settings.dummy_weights:
            return StoredWeights(Path(self._spec.weights_folder), model, dtype, report)
        if dtype == "auto":
            named = self._config.get("dtype") or self._config.get("torch_dtype")
            dtype = named if named in ("float16", "float32") else "bfloat16"
        _log.warning("%s has random weights, so its answers mean nothing.", self._name)
        return RandomWeights(model, dtype, self._device, report)

    def _all_agree(self, vote: bool) -> bool:
        return bool(self._group.all_gather(torch.tensor([int(vote)], device=self._device)).all())

    def _kv_blocks(self, still_needed: int = 0) -> int:
        settings, memory = self._place.settings, self._memory
        room = memory.room(settings.gpu_memory_utilization, still_needed) if memory else None
        return kv_blocks(self._shard, settings, room, self._place.cpu_sharers)

    def _measured_kv_blocks(self, decoder: Decoder[torch.Tensor], backend: "CudaBackend") -> int:
        """A graph holds the cache's address, so the rehearsal's graphs cannot be kept."""
        rehearsal = self._warm_runner(decoder, backend, blocks=0)
        self._link.send(phase=pb.Phase(name="warming"))  # a fault from here on is not the graphs'
        blocks = self._kv_blocks()
        del rehearsal
        self._release_memory()
        return blocks

    def _warm_runner(
        self, decoder: Decoder[torch.Tensor], backend: "CudaBackend", blocks: int
    ) -> "DeviceRunner":
        from shardmesh_worker.rank.device_model import DeviceModel
        from shardmesh_worker.rank.device_runner import DeviceRunner

        self._link.send(phase=pb.Phase(name="warming"))
        self._progress.advance(Activity.COMPUTING)
        model = DeviceModel(decoder, backend, self._group, blocks)
        runner = DeviceRunner(model, self._group)
        runner.warm_up()
        if not self._place.settings.enforce_eager:
            self._link.send(phase=pb.Phase(name="capturing"))
            with self._progress.counting_as(Activity.CAPTURING):
                model.capture()
            if blocks:
                sizes = model.graphs.sizes
                _log.info(
                    "%s has graphs for %d batch sizes up to %d", self._name, len(sizes), sizes[-1]
                )
        return runner

    def _release_memory(self) -> None:
        self._progress.advance(Activity.COMPUTING)
        if self._memory:
            gc.collect()
            torch.cuda.empty_cache()
