"""One of two ranks, which sums through symmetric memory inside a graph. It fails if it cannot."""

import sys

import torch
import torch.distributed as dist

from shardmesh_protos.v1.membership_pb2 import Assignment
from shardmesh_worker.distributed.collectives import TorchGroup
from shardmesh_worker.distributed.stopwatch import Stopwatch
from shardmesh_worker.distributed.symmetric_memory import try_symmetric_memory
from shardmesh_worker.progress import Progress
from shardmesh_worker.runner.graphs import Graphs, leave_default_stream


@torch.inference_mode()
def main(rank, store_file):
    torch.cuda.set_device(device := torch.device("cuda:0"))
    place = Assignment(rank=rank, size=2, connect_seconds=60)
    store = dist.FileStore(store_file, 2)
    group = TorchGroup(place, store, device, Progress.create(), Stopwatch(device))
    try_symmetric_memory(group, device)
    assert group.transport == "nccl+nvlink"
    leave_default_stream(device)
    x, graphs = torch.zeros((3, 4096), dtype=torch.bfloat16, device=device), Graphs(device)
    graphs.capture(3, lambda: [group.small_all_reduce(x) for _ in range(2)])
    for value in (1, 5):
        x.fill_(value + rank)
        graphs.replay(3)
        assert (x == 2 * (2 * value + 1)).all()
    dist.barrier()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
