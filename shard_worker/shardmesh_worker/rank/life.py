"""A rank from start to end: join, connect to its peers, load its slice, run steps."""

import gc
import json
import logging
import os
import socket
import time
from pathlib import Path
from typing import Any

import torch

from shardmesh_common.addresses import Address
from shardmesh_common.logs import ProgressLog
from shardmesh_models.architecture import Architecture
from shardmesh_models.sharding import Shard
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_worker.backends.choice import choose_backend
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.collectives import Group, SingleRank, TorchGroup
from shardmesh_worker.rank.decoder import Decoder
from shardmesh_worker.rank.kv_budget import kv_blocks
from shardmesh_worker.rank.link import SchedulerLink
from shardmesh_worker.rank.runner import Runner
from shardmesh_worker.rank.weights import WeightReader
from shardmesh_worker.rank_process import RankSpec
from shardmesh_worker.resources import usable_cores

_log = logging.getLogger(__name__)


@torch.inference_mode()
def live(spec: RankSpec, progress: Progress) -> None:
    device = torch.device(spec.device)
    anywhere = Address(spec.ip, 0)
    listener = socket.create_server(anywhere, family=anywhere.family)
    link = SchedulerLink(spec.scheduler)
    link.send(
        hello=pb.RankHello(
            agent_id=spec.agent_id,
            pid=os.getpid(),
            device_type=device.type,
            rendezvous=str(anywhere._replace(port=listener.getsockname()[1])),
        )
    )
    progress.advance(Activity.IDLE)
    if (first := link.receive()) is None:
        return
    runner = _bring_up(spec, first.assignment, listener, link, progress)
    gc.freeze()  # or a full collection would walk all of torch's objects in the middle of a step
    progress.mark_serving()
    progress.advance(Activity.IDLE)
    while message := link.receive():
        progress.advance(Activity.COMPUTING)
        link.send(result=runner.run(message.step))
        progress.advance(Activity.IDLE)


def _bring_up(
    spec: RankSpec,
    place: pb.Assignment,
    listener: socket.socket,
    link: SchedulerLink,
    progress: Progress,
) -> Runner[Any]:
    progress.advance(Activity.CONNECTING)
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
    group = _connect(place, listener, device, progress, compiled=backend.name != "reference")

    decoder = Decoder(shard, reader, backend, group, progress)
    blocks = kv_blocks(shard, place.settings, device, place.cpu_sharers)
    runner = Runner(decoder, decoder.allocate_cache(blocks), backend, group)
    _log.info(
        "%s loaded %.0f MB in %.1f s: %s back end, %d thread(s), collectives: %s",
        *(name, reader.bytes_read / 1e6, time.monotonic() - started),
        *(backend.name, threads, group.transport),
    )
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


def _connect(
    place: pb.Assignment,
    listener: socket.socket,
    device: torch.device,
    progress: Progress,
    *,
    compiled: bool,
) -> Group:
    with listener:
        if place.size == 1:
            return SingleRank()
        group = TorchGroup(place, listener, device, progress)
    if not place.single_host or device.type != "cpu" or not group.all_agree(compiled):
        return group
    from shardmesh_worker.rank.shared_memory import upgrade

    return upgrade(group, progress)
