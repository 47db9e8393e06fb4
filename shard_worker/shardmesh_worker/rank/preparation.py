"""From a connected rank to one that can run steps: load its slice, then warm up."""

import json
import logging
import time
from pathlib import Path
from typing import Any

import torch

from shardmesh_common.logs import ProgressLog
from shardmesh_models.architecture import Architecture
from shardmesh_models.sharding import Shard
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_worker.backends.choice import choose_backend
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.collectives import Group
from shardmesh_worker.rank.decoder import Decoder
from shardmesh_worker.rank.kv_budget import kv_blocks
from shardmesh_worker.rank.link import SchedulerLink
from shardmesh_worker.rank.runner import Runner
from shardmesh_worker.rank.weights import WeightReader
from shardmesh_worker.rank_process import RankSpec
from shardmesh_worker.resources import usable_cores

_log = logging.getLogger(__name__)


def prepare(
    spec: RankSpec, place: pb.Assignment, group: Group, link: SchedulerLink, progress: Progress
) -> Runner[Any] | None:
    """None if the scheduler has gone meanwhile."""
    started = time.monotonic()
    name = f"Rank {place.rank} of {place.group_id}"
    device = torch.device(spec.device)
    shard = Shard(Architecture.from_config(json.loads(place.config_json)), place.rank, place.size)
    log = ProgressLog(_log, f"{name} is loading")

    def report(share: float) -> None:
        progress.advance(Activity.LOADING)
        if log.update(share):
            link.send(phase=pb.Phase(name="loading", progress=share))

    reader = WeightReader(Path(spec.weights_folder), shard.model, place.settings.dtype, report)
    threads = spec.threads or max(1, usable_cores() // place.cpu_sharers)
    backend = choose_backend(place.settings.backend, device, reader.dtype, threads)
    decoder = Decoder(shard, reader, backend, group, progress)
    _log.info(
        "%s loaded %.0f MB in %.1f s: %s back end, %d thread(s), collectives: %s",
        *(name, reader.bytes_read / 1e6, time.monotonic() - started),
        *(backend.name, threads, group.transport),
    )
    link.send(loaded=pb.RankLoaded())
    progress.advance(Activity.IDLE)
    if link.receive() is None:
        return None

    progress.advance(Activity.COMPUTING)
    blocks = kv_blocks(shard, place.settings, None, place.cpu_sharers)
    runner = Runner(decoder, decoder.allocate_cache(blocks), backend, group)
    link.send(
        ready=pb.RankReady(
            kv_blocks=blocks,
            kv_block_bytes=shard.kv_block_bytes,
            backend=backend.name,
            transport=group.transport,
            threads=threads,
        )
    )
    return runner
