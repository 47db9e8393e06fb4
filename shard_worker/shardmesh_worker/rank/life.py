"""A rank from start to end: join, connect to its peers, load its slice, run steps."""

import gc
import os
import socket

import torch

from shardmesh_common.addresses import Address
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_worker.backends.choice import runs_cpu_kernels
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.collectives import Group, SingleRank, TorchGroup
from shardmesh_worker.rank.link import SchedulerLink
from shardmesh_worker.rank.preparation import prepare
from shardmesh_worker.rank.serving import serve_steps
from shardmesh_worker.rank_process import RankSpec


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
    progress.advance(Activity.CONNECTING)
    place = first.assignment
    if device.type == "cuda":
        torch.cuda.set_device(device)
    compiled = runs_cpu_kernels(place.settings.backend, device)
    group = _connect(place, listener, device, progress, compiled=compiled)
    if (runner := prepare(spec, place, group, link, progress)) is None:
        return
    gc.freeze()  # or a full collection would walk all of torch's objects in the middle of a step
    progress.mark_serving()
    serve_steps(runner, link, progress)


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
