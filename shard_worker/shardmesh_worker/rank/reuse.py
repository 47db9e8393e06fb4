"""Runs one epoch after another in a GPU rank's process, which keeps its weights meanwhile.

Its agent writes an empty line to end an epoch, and then a line with the next rank's spec. It
kills a process that has not become idle in time, so none of the waits here needs a deadline.
"""

import json
import queue
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from shardmesh_worker.agent.rank_process import RankSpec
from shardmesh_worker.distributed.collectives import SingleRank
from shardmesh_worker.progress import Progress
from shardmesh_worker.rank.link import SchedulerLink
from shardmesh_worker.rank.retained import GroupHandle, Retained, release_memory

RunRank = Callable[[RankSpec, Progress, SchedulerLink, Retained], None]


class ReusedProcess:
    def __init__(self, spec: RankSpec, progress: Progress, orders: int) -> None:
        self._spec, self._progress = spec, progress
        self._link = SchedulerLink(spec.scheduler)
        self._is_ending, self._has_aborted = threading.Event(), threading.Event()
        self._specs: queue.SimpleQueue[RankSpec] = queue.SimpleQueue()
        threading.Thread(target=self._obey, args=(orders,), daemon=True).start()

    def run(self, run_rank: RunRank) -> None:
        retained = Retained(group=(group := GroupHandle()))
        while True:
            try:
                run_rank(self._spec, self._progress, self._link, retained)
            except Exception:
                if not self._is_ending.is_set():  # or the abort has caused it
                    raise
            if not self._progress.has_served or retained.is_last_epoch:
                return
            group.attach(SingleRank())
            release_memory()  # NCCL's abort waits for the graphs that hold its collectives
            self._has_aborted.wait()
            self._progress.mark_reusable(_reserved_bytes())
            self._spec = self._specs.get()
            self._is_ending.clear()
            self._has_aborted.clear()
            self._link = SchedulerLink(self._spec.scheduler)

    def _obey(self, orders: int) -> None:
        """In a thread of its own, since the main one may be waiting for a lost peer."""
        with open(orders) as lines:
            for line in lines:
                if line.strip():
                    self._specs.put(RankSpec(**json.loads(line)))
                    continue
                self._is_ending.set()
                self._link.close()
                if dist.is_initialized():
                    dist.distributed_c10d._abort_process_group()
                self._has_aborted.set()


def _reserved_bytes() -> int:
    """It raises if the GPU has met an error, after which only a new process can use it."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return torch.cuda.memory_reserved()
