"""From a connected rank to one that can run steps: load its slice, then warm up."""

import logging
import time
from typing import TYPE_CHECKING, Any, cast

import torch

from shardmesh_common.telemetry.logs import ProgressLog
from shardmesh_models.kv_layout import KvLayout
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.hosts_pb2 import WeightsCopy
from shardmesh_protos.v1.inference_pb2 import Diagnosis
from shardmesh_worker import numa
from shardmesh_worker.agent.rank_process import RankSpec
from shardmesh_worker.backends.cuda.operations import Operation
from shardmesh_worker.backends.reference_attention import attention_working_bytes
from shardmesh_worker.backends.staging import StepLimits
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.model.decoder import Model
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.gpu_memory import GpuMemory
from shardmesh_worker.rank.kv_budget import CacheSize, cache_size
from shardmesh_worker.rank.link import SchedulerLink
from shardmesh_worker.rank.loading import Loaded, Loader
from shardmesh_worker.rank.retained import Retained, release_memory
from shardmesh_worker.rank.speculation_setup import SpeculationSetup
from shardmesh_worker.resources import rank_threads
from shardmesh_worker.runner.executor import EagerExecutor
from shardmesh_worker.runner.graph_executor import GraphExecutor
from shardmesh_worker.runner.graphs import leave_default_stream
from shardmesh_worker.runner.runner import Runner

if TYPE_CHECKING:  # it needs Triton
    from shardmesh_worker.backends.cuda.backend import CudaBackend

_log = logging.getLogger(__name__)
# An estimate for a step of the reference back end or of transformers' classes, without attention.
_REFERENCE_ACTIVATION_BYTES = 2 * 2**30


class Preparation:
    def __init__(
        self,
        spec: RankSpec,
        place: pb.Assignment,
        stage: Stage,
        link: SchedulerLink,
        progress: Progress,
        retained: Retained | None = None,
    ) -> None:
        settings = place.settings
        self._retained = retained = retained or Retained()
        self._place = place
        self._stage = stage
        self._link = link
        self._progress = progress
        self._name = f"Rank {place.rank} of {place.group_id}"
        self._device = torch.device(spec.device)
        self._threads = rank_threads(spec.threads, place.cpu_sharers)
        if self._device.type == "cuda":  # weights that were kept must still count as taken
            retained.memory = retained.memory or GpuMemory(self._device)
        self._memory = retained.memory
        self._fits_graphs = True
        self._limits = StepLimits.of(settings)
        self._layout = KvLayout.of_windows(settings.kv_windows, settings.max_length)
        self._speculation = SpeculationSetup(settings, stage, self._layout)
        self._draft_slots = self._speculation.state_slots
        # No warm-up shows this peak, which only a long context reaches.
        self._attention_bytes = attention_working_bytes(settings.sequences, settings.max_length)

    def run(self, weights: WeightsCopy) -> Runner | None:
        """None if the scheduler has gone meanwhile."""
        if self._device.type == "cpu":
            place = self._place
            numa.place_rank(self._name, place.cpu_index, place.cpu_sharers, self._threads)
        loaded = self._load(weights)
        self._link.send(loaded=pb.RankLoaded())
        self._progress.advance(Activity.IDLE)
        if self._link.receive() is None:
            return None

        self._release_memory()
        loaded.probe()
        model, diagnoses = loaded.model, []
        if model.backend.capabilities.compiles_kernels:
            diagnoses = self._check_kernels(loaded)
            # A graph holds the cache's address, so these first graphs serve only to measure memory.
            measured = self._warm_runner(loaded, CacheSize(0))
            self._link.send(phase=pb.Phase(name="warming"))  # a later fault is not the graphs'
            size = self._cache_size(loaded, self._attention_bytes)
            del measured
            self._release_memory()
            runner = self._warm_runner(loaded, size)
        else:
            unmeasured = _REFERENCE_ACTIVATION_BYTES + self._draft_slots * _state_bytes(model)
            size = self._cache_size(loaded, unmeasured + self._attention_bytes)
            executor = self._executor(EagerExecutor, model, size)
            speculation = self._speculation.on_the_host(loaded, size)
            runner = Runner(executor, self._stage, loaded.images, speculation, loaded.pooler)
        ready = pb.RankReady(
            kv_blocks=size.blocks,
            state_slots=size.state_slots,
            kv_block_bytes=self._block_bytes(loaded),
            backend=loaded.name,
            is_synchronous=model.backend.capabilities.is_synchronous,
            transport=self._stage.transport,
            threads=self._threads,
            diagnoses=diagnoses,
            weight_bytes=loaded.weight_bytes,
        )
        self._link.send(ready=ready)
        return runner

    def _load(self, weights: WeightsCopy) -> Loaded:
        started, log = time.monotonic(), ProgressLog(_log, f"{self._name} is loading")

        def report(share: float) -> None:
            self._progress.advance(Activity.LOADING)
            if log.update(share):
                self._link.send(phase=pb.Phase(name="loading", progress=share))

        if self._place.settings.dummy_weights:
            _log.warning("%s has random weights, so its answers mean nothing.", self._name)
        loader = Loader(
            self._place, self._stage, self._device, self._threads, self._progress, self._retained
        )
        loaded = loader.load(weights, report)
        what = "the kept weights" if loaded.was_kept else f"{loaded.weight_bytes / 1e6:.0f} MB"
        _log.info(
            "%s loaded %s in %.1f s: %s back end, %d thread(s), collectives: %s",
            *(self._name, what, time.monotonic() - started),
            *(loaded.model.backend.name, self._threads, self._stage.transport),
        )
        return loaded

    def _block_bytes(self, loaded: Loaded) -> int:
        """The draft model's cache has the same blocks."""
        models = filter(None, (loaded.model, loaded.draft))
        return sum(self._layout.block_bytes(model.cached_layers) for model in models)

    def _cache_size(self, loaded: Loaded, still_needed: int) -> CacheSize:
        settings, memory, sharers = self._place.settings, self._memory, self._place.cpu_sharers
        still_needed += loaded.images.working_bytes if loaded.images else 0
        room = memory.room(settings.gpu_memory_utilization, still_needed) if memory else None
        block_bytes, state_bytes = self._block_bytes(loaded), _state_bytes(loaded.model)
        return cache_size(self._layout, block_bytes, state_bytes, settings, room, sharers)

    def _check_kernels(self, loaded: Loaded) -> list[Diagnosis]:
        from shardmesh_worker.rank.kernel_setup import set_up_kernels  # it needs Triton

        self._link.send(phase=pb.Phase(name="warming"))
        backend = cast("CudaBackend", loaded.model.backend)
        is_eager = self._place.settings.enforce_eager
        diagnoses, self._fits_graphs = set_up_kernels(
            self._name, loaded, self._stage, self._progress, is_eager=is_eager
        )
        if self._place.settings.draft_tokens and not self._fits_graphs:
            _log.warning("%s serves without speculation, which needs its kernels.", self._name)
        if Operation.ATTENTION not in backend.operations.replaced:
            self._attention_bytes = 0
        self._release_memory()
        return diagnoses

    def _executor(
        self, kind: type[EagerExecutor], model: Model[Any], size: CacheSize
    ) -> EagerExecutor:
        slots = size.state_slots + self._draft_slots
        return kind(model, self._stage, self._limits, self._layout, size.blocks, slots)

    def _warm_runner(self, loaded: Loaded, size: CacheSize) -> Runner:
        self._link.send(phase=pb.Phase(name="warming"))
        self._progress.advance(Activity.COMPUTING)
        leave_default_stream(self._device)
        captures = self._fits_graphs and not self._place.settings.enforce_eager
        executor = self._executor(GraphExecutor if captures else EagerExecutor, loaded.model, size)
        executor.warm_up()
        speculation = None
        if self._fits_graphs:
            speculation = self._speculation.on_the_device(loaded, size, executor)
        if isinstance(executor, GraphExecutor):
            self._link.send(phase=pb.Phase(name="capturing"))
            with self._progress.counting_as(Activity.CAPTURING):
                executor.capture()
                if speculation:
                    speculation.verifier.prepare(captures=True)
            if size.blocks:
                decodes, prompts = executor.graphs.sizes, executor.prompt_graphs.sizes
                _log.info(
                    "%s has graphs for %d batch sizes up to %d, and for prompts up to %d tokens",
                    *(self._name, len(decodes), max(decodes, default=0), max(prompts, default=0)),
                )
        elif speculation:
            speculation.verifier.prepare(captures=False)
        return Runner(executor, self._stage, loaded.images, speculation, loaded.pooler)

    def _release_memory(self) -> None:
        self._progress.advance(Activity.COMPUTING)
        if self._memory:
            release_memory()


def _state_bytes(model: Model[Any]) -> int:
    return sum(heads.state_bytes for heads in model.recurrent_layers)
