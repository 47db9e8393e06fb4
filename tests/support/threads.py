"""A group's ranks as threads of the test, which spares each the seconds of importing torch."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from shardmesh_models.checkpoints.tensors import dtype_of, read_checkpoint
from shardmesh_models.json_files import read_object
from shardmesh_models.kv_layout import KvLayout
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.architecture import Architecture, LoraLimits
from shardmesh_worker.distributed.collectives import TorchGroup
from shardmesh_worker.model.decoder import Decoder
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.model.kv_cache import KvCache, SequenceSpan
from shardmesh_worker.progress import Progress
from shardmesh_worker.weights.reader import StoredWeights
from tests.support.checkpoints import VOCABULARY
from tests.support.oracle import TOLERANCE, all_logits

TIMEOUT = 120
# Two sequences, each step's tokens of both: chunked prefill, a mixed step, and decoding.
STEPS = [(23, 40), (1, 17), (1, 1), (1, 1)]
TOKENS = [
    np.random.default_rng(n).integers(3, VOCABULARY, sum(x))
    for n, x in enumerate(zip(*STEPS, strict=True))
]


class ThreadGroup:
    transport = "threads"

    def __init__(self, rank, offers, barrier, mail):
        self.rank, self.size = rank, len(offers)
        self._offers, self._barrier, self._mail = offers, barrier, mail

    def all_reduce(self, x):
        torch.as_tensor(x).copy_(sum(self.all_gather(torch.as_tensor(x))))

    def all_gather(self, x):
        self._offers[self.rank] = x
        self._barrier.wait()
        gathered = torch.stack(self._offers)
        self._barrier.wait()
        return gathered

    gather_columns = TorchGroup.gather_columns

    def send(self, x, peer):
        self._mail[peer].put(x)

    def receive(self, x, peer):
        x.copy_(self._mail[self.rank].get(timeout=TIMEOUT))

    def abort(self):
        """Ends every wait with an error."""
        self._barrier.abort()
        self._mail[self.rank].put(None)


def thread_groups(size):
    """Each rank's side of one group."""
    mail = [queue.SimpleQueue() for _ in range(size)]
    shared = [None] * size, threading.Barrier(size, timeout=TIMEOUT), mail
    return [ThreadGroup(rank, *shared) for rank in range(size)]


def on_ranks(size, work):
    """What `work(group)` returns on rank 0."""

    def run(group):
        try:
            with torch.inference_mode():
                return work(group)
        except threading.BrokenBarrierError:
            return None  # another rank's error says why
        except BaseException:
            group.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        return next(iter(list(pool.map(run, thread_groups(size)))))


def decoder_of(folder, backend, group, dtype=None, *, may_gather=True, lora=(0, 0)):
    model = Architecture.from_config(read_object(folder / "config.json"))
    model = replace(model, lora=LoraLimits(*lora))
    model = replace(model, splits_only_outputs=may_gather and backend.capabilities.is_repeatable)
    shard = Shard(model, group.rank, group.size)
    dtype = dtype or dtype_of(read_checkpoint(folder, model), model)
    reader = StoredWeights(shard, folder, dtype, lambda share: None)
    return Decoder(reader, backend, group, Progress.create())


def context_of(model, blocks):
    parts = model.cached_layers, KvLayout(), blocks, model.recurrent_layers, 2
    return ForwardContext(KvCache(model.backend, *parts))


def log_probabilities(model, steps=STEPS):
    """For each of the two sequences, a row for each token."""
    context, computed, rows = context_of(model, 8), [0, 0], [[], []]
    for lengths in steps:
        tables, state_slots = ([[7, 0, 5, 2]], [[1, 6, 3, 4]]), (1, 0)
        spans = list(map(SequenceSpan, computed, lengths, tables, state_slots))
        tokens = [x[s.start : s.start + s.length] for x, s in zip(TOKENS, spans, strict=True)]
        context.cache.begin_step(spans)
        if model.adapters:
            model.adapters.begin_step(spans, None)
        states = model.forward(model.backend.indices(np.concatenate(tokens)), context, None)
        for mine, part in zip(rows, model.logits(states).split(lengths), strict=True):
            mine.append(part.float().log_softmax(-1).cpu())
        computed = [span.start + span.length for span in spans]
    return list(map(torch.cat, rows))


def assert_like_transformers(folder, ours, tolerance=TOLERANCE):
    for tokens, rows in zip(TOKENS, ours, strict=True):
        logits = all_logits(folder, tuple(tokens[: len(rows)].tolist()), 0, tolerance)
        assert (rows - logits.log_softmax(-1)).abs().max() <= tolerance
