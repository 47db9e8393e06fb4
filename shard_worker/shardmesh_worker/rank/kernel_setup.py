"""Checks a GPU rank's kernels, and tunes them. All ranks of a group do it together."""

import logging
import time
from typing import cast

from torch import Tensor

from shardmesh_protos.v1.inference_pb2 import Diagnosis
from shardmesh_worker.backends.cuda import kernel_check
from shardmesh_worker.backends.cuda.backend import CudaBackend
from shardmesh_worker.backends.cuda.tuning import Tuner
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.model.decoder import Decoder
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.gpu_access import warn_without_tensor_cores
from shardmesh_worker.rank.loading import Loaded
from shardmesh_worker.runner.graphs import leave_default_stream

_log = logging.getLogger(__name__)
# A narrower model's step is mostly launches, which no setting shortens.
LEAST_TUNED_WIDTH = 2048


def set_up_kernels(
    name: str, loaded: Loaded, stage: Stage, progress: Progress, *, is_eager: bool
) -> tuple[list[Diagnosis], bool]:
    """Returns what is wrong, and whether the group can capture graphs."""
    started, decoder = time.monotonic(), cast(Decoder[Tensor], loaded.model)
    backend = cast(CudaBackend, decoder.backend)
    warn_without_tensor_cores(backend.device)
    diagnoses = kernel_check.check_kernels(decoder, backend, progress, loaded.draft)
    _log.info("%s checked its kernels in %.1f s", name, time.monotonic() - started)
    fits_graphs = kernel_check.agree_on_replacements(backend, stage)
    is_wide = decoder.shard.model.hidden_size >= LEAST_TUNED_WIDTH and decoder.generates
    if is_wide and fits_graphs and not is_eager and backend.device.type == "cuda":
        started = time.monotonic()
        leave_default_stream(backend.device)
        calls = kernel_check.linear_calls(decoder, backend)
        with progress.counting_as(Activity.CAPTURING):  # after a fault, new ranks are eager
            Tuner(backend, calls, stage.everyone, progress).run()
        _log.info("%s tuned its kernels in %.1f s", name, time.monotonic() - started)
    return diagnoses, fits_graphs
