"""A rank from start to end: join, connect to its peers, try them, load its slice, run steps."""

import gc
import os
import socket

import torch

from shardmesh_common.network.addresses import Address
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_worker.agent.rank_process import RankSpec
from shardmesh_worker.backends.choice import runs_cpu_kernels
from shardmesh_worker.distributed import trial
from shardmesh_worker.distributed.collectives import SingleRank, TorchGroup
from shardmesh_worker.distributed.rendezvous import open_store
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.distributed.stopwatch import Stopwatch
from shardmesh_worker.distributed.symmetric_memory import try_symmetric_memory
from shardmesh_worker.kept_weights import KeptWeights
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank import gpu_access
from shardmesh_worker.rank.kv_budget import explaining_out_of_memory
from shardmesh_worker.rank.link import SchedulerLink
from shardmesh_worker.rank.preparation import Preparation
from shardmesh_worker.rank.retained import Retained
from shardmesh_worker.rank.reuse import ReusedProcess
from shardmesh_worker.rank.serving import serve_steps
from shardmesh_worker.rank.speed import measure_speed
from shardmesh_worker.resources import rank_threads


def run_process(spec: RankSpec, progress: Progress, weights: int, orders: int) -> None:
    if spec.device == "cpu":
        run_rank(spec, progress, SchedulerLink(spec.scheduler), Retained(KeptWeights(weights)))
    else:
        ReusedProcess(spec, progress, orders).run(run_rank)


@torch.inference_mode()
def run_rank(spec: RankSpec, progress: Progress, link: SchedulerLink, retained: Retained) -> None:
    device = torch.device(spec.device)
    if (place := _await_assignment(spec, progress, link, retained)) is None:
        return
    os.environ.update(place.environment)  # NCCL reads them when it is first used
    retained.environment |= place.environment
    progress.allow_connecting(place.connect_seconds)
    stopwatch = Stopwatch(device)
    stage = _connect(place, device, link, progress, stopwatch)
    link.send(phase=pb.Phase(name="trial"))
    with progress.counting_as(Activity.CONNECTING):
        trial.verify(stage, device, progress)
        if place.symmetric_memory and isinstance(stage.group, TorchGroup):
            retained.is_last_epoch = True
            try_symmetric_memory(stage.group, device)
        figures = {}
        if place.measure and place.size > 1:
            figures = trial.measure(stage.group, device)
        elif not place.single_host:
            figures = trial.measure_token_costs(stage.group, device)
    link.send(trial=pb.TrialPassed(transport=stage.transport, **figures))
    progress.advance(Activity.IDLE)
    if (second := link.receive()) is None:
        return

    progress.advance(Activity.LOADING)
    with explaining_out_of_memory(place):
        preparation = Preparation(spec, place, stage, link, progress, retained)
        if (runner := preparation.run(second.load)) is None:
            return
    gc.freeze()  # or a full collection would walk all of torch's objects in the middle of a step
    progress.mark_serving()
    serve_steps(runner, link, progress, stopwatch)


def _await_assignment(
    spec: RankSpec, progress: Progress, link: SchedulerLink, retained: Retained
) -> pb.Assignment | None:
    device = torch.device(spec.device)
    hello = pb.RankHello(
        agent_id=spec.agent_id,
        slot=spec.slot,
        generation=spec.generation,
        nccl=gpu_access.nccl_version() if device.type == "cuda" else "",
        fixed_environment=retained.environment,
    )
    link.send(hello=hello)
    progress.advance(Activity.IDLE)
    while (message := link.receive()) and message.HasField("measure_speed"):
        if device.type == "cuda":
            gpu_access.claim(device)
        asked = message.measure_speed
        threads = rank_threads(spec.threads, asked.cpu_sharers)
        speed = measure_speed(asked.backend, device, threads, progress)
        torch.cuda.empty_cache()
        link.send(speed=speed)
        progress.advance(Activity.IDLE)
    return message.assignment if message else None


def _connect(
    place: pb.Assignment,
    device: torch.device,
    link: SchedulerLink,
    progress: Progress,
    stopwatch: Stopwatch,
) -> Stage:
    progress.advance(Activity.COMPUTING)
    listener = None
    if place.size > 1 and place.rank == 0:
        here = Address(place.ip, 0)
        listener = socket.create_server(here, family=here.family)
        place.rendezvous = str(here._replace(port=listener.getsockname()[1]))
        link.send(rendezvous=place.rendezvous)
    if device.type == "cuda":
        gpu_access.claim(device)
    if place.size == 1:
        return Stage(SingleRank())

    with progress.counting_as(Activity.CONNECTING):
        store = open_store(place, listener)
        progress.advance(Activity.CONNECTING)
        group = TorchGroup(place, store, device, progress, stopwatch)
        pipeline = None
        if (stages := len(place.settings.stage_layers)) > 1:
            if stages == place.size:
                return Stage(SingleRank(), group)
            pipeline, group = group, group.part(place.size // stages)
        compiled = runs_cpu_kernels(place.settings.backend, device)
        if device.type != "cpu" or not group.all_agree(compiled):
            return Stage(group, pipeline)
        from shardmesh_worker.distributed.exchange import upgrade

        return Stage(upgrade(group, place, progress, stopwatch), pipeline)
