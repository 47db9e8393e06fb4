"""The scheduler's group and real ranks, without processes or sockets: the ranks are threads."""

import contextlib
import functools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.dispatch_pb2 import Submission
from shardmesh_protos.v1.hosts_pb2 import WeightsCopy
from shardmesh_protos.v1.tokens_pb2 import GrammarVocabulary, SampledToken
from shardmesh_scheduler.membership.members import Rank
from shardmesh_scheduler.served_model import describe_model
from shardmesh_scheduler.serving.group import Group, limits_of
from shardmesh_scheduler.serving.request import Request
from shardmesh_scheduler.settings import EngineSettings
from shardmesh_worker.agent.rank_process import RankSpec
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.distributed.collectives import SingleRank
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.distributed.stopwatch import Stopwatch
from shardmesh_worker.progress import Progress
from shardmesh_worker.rank.loading import Loader
from shardmesh_worker.rank.preparation import Preparation
from shardmesh_worker.rank.serving import serve_steps
from tests.support.oracle import (
    assert_matches_transformers,
    assert_scored_like_transformers,
    random_prompts,
    tokenizer_of,
)
from tests.support.threads import TIMEOUT, thread_groups


class Logprob(NamedTuple):
    token_id: int
    logprob: float
    rank: int = 0
    top: tuple = ()

    @classmethod
    def of(cls, token):
        top = tuple(map(cls, token.top_token_ids, token.top_logprobs))
        return cls(token.token_id, token.logprob, token.rank, top)


@dataclass
class Reply:
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: int = 0
    pooled: bytes = b""
    cached_tokens: int = field(default=0, compare=False)

    @property
    def token_ids(self):
        return [entry.token_id for entry in self.logprobs]

    def add(self, _, update):
        if isinstance(update, int):
            self.logprobs.append(Logprob.of(SampledToken(token_id=update)))
            return
        assert update.HasField("token") and not update.token.grammar_fault, update
        self.logprobs.append(Logprob.of(update.token))
        self.pooled = update.token.pooled
        self.prompt_logprobs += map(Logprob.of, update.prompt_scores)
        self.finish_reason, self.cached_tokens = update.finish_reason, update.cached_tokens


def ask(prompt, max_tokens, *, images=(), regex="", adapter="", **sampling):
    """Greedy, unless it has a temperature."""
    return Submission(
        token_ids=prompt,
        max_tokens=max_tokens,
        images=images,
        adapter=adapter,
        grammar=regex and f"start: /{regex}/",
        sampling={"top_p": 1, "repetition_penalty": 1} | sampling,
    )


def pooled(running, prompts, **options):
    """The embeddings or scores of these token ids, as the ranks give them."""
    replies = running.generate(*(ask(one, 1, **options) for one in prompts))
    return np.stack([np.frombuffer(one.pooled, np.float32) for one in replies])


class Engine:
    def __init__(self, folder, settings, device, kept):
        self._kept = kept
        self.folder, self.runners, self._device = folder, {}, torch.device(device)
        self.model = describe_model(str(folder), settings)
        self._settings = self.model.settings
        self._adapters = {one.entry.name: one.content for one in self.model.adapters}
        self._inbox = queue.SimpleQueue()
        self._queues = [queue.SimpleQueue() for _ in range(settings.group_size)]
        self._ranks = [Rank(0, None) for _ in self._queues]
        for rank, messages in zip(self._ranks, self._queues, strict=True):
            rank.outbox.put = messages.put
            messages.put(pb.JoinRankResponse(warm_up={}))

    def start(self, pool):
        size = self._settings.tensor_parallel_size
        everyone = thread_groups(self._settings.group_size)
        stages = [one for _ in everyone[::size] for one in thread_groups(size)]
        self._groups = everyone + stages
        for number, groups in enumerate(zip(stages, everyone, strict=True)):
            stage = Stage(*groups) if len(everyone) > 1 else Stage(SingleRank())
            pool.submit(self._run_rank, number, stage)
        while len(self.runners) < len(self._ranks):
            self._receive()
        self.ready = [rank.ready for rank in self._ranks]
        limits = limits_of(self.model, self._settings, self._device.type, self.ready)
        self.group = Group(1, self._ranks, limits)

    def stop(self):
        for messages in self._queues:
            messages.put(None)
        for group in self._groups:
            group.abort()

    def generate(self, *submissions):
        """They arrive together. Returns when all have ended, and no block is held."""
        replies, tokenizer = [Reply() for _ in submissions], tokenizer_of(self.folder)
        for given, reply in zip(submissions, replies, strict=True):
            submission = Submission()
            submission.CopyFrom(given)
            if len(tokenizer) < self.model.card.vocab_size:
                submission.sampling.first_padding = len(tokenizer)
            if submission.grammar:
                self.group.grammars.load(self._vocabulary)
            adapter = self._adapters[submission.adapter] if submission.adapter else None
            submission.adapter = adapter.digest if adapter else ""
            self.group.add(Request(submission, reply.add, adapter))
        self.group.send_steps()
        while self.group.requests or self.group.awaited_step:
            self._receive()
        cache = self.group.planner.cache
        assert not (cache.pool.used or (cache.states and cache.states.pool.used))
        return replies

    @property
    def passes(self):
        return self.group.timings.snapshot.steps

    @functools.cached_property
    def _vocabulary(self):
        text, card = tokenizer_of(self.folder).backend_tokenizer.to_str(), self.model.card
        return GrammarVocabulary(
            tokenizer_json=text, size=card.vocab_size, eos_token_ids=card.eos_token_ids
        )

    def _receive(self):
        rank, message = self._inbox.get(timeout=TIMEOUT)
        if isinstance(message, Exception):
            raise message
        rank.ready = message.get("ready", rank.ready)
        if "runner" in message:
            self.runners[self._ranks.index(rank)] = message["runner"]
        if "result" in message:
            rank.on_result(rank, message["result"])
        if "adapter_slot" in message:
            rank.on_adapter_part(message["adapter_slot"])
        if "compiled_grammar_id" in message:
            rank.on_compiled(message["compiled_grammar_id"])

    @torch.inference_mode()
    def _run_rank(self, number, stage):
        rank, source, progress = self._ranks[number], self.model.source, Progress.create()
        link = SimpleNamespace(
            send=lambda **message: self._inbox.put((rank, message)),
            receive=self._queues[number].get,
            close=lambda: self._queues[number].put(None),
        )
        place = pb.Assignment(
            rank=number,
            size=len(self._ranks),
            cpu_sharers=1,
            config_json=source.config_json,
            settings=self.model.rank_settings,
        )
        place.settings.step_tokens = self._settings.step_tokens(self._device.type)
        place.settings.sequences = self._settings.sequences(self._device.type)
        weights = WeightsCopy(folder=source.location, draft_folder=source.draft.location)
        try:
            preparation = Preparation(
                RankSpec("", "", 0, 0, str(self._device), 1),
                place,
                stage,
                link,
                progress,
                self._kept[number] if self._kept else None,
            )
            link.send(runner=(runner := preparation.run(weights)))
            serve_steps(runner, link, progress, Stopwatch(self._device))
        except Exception as error:
            self._inbox.put((rank, error))


def _one_at_a_time(method, lock):
    def locked(*arguments):
        with lock:
            return method(*arguments)

    return locked


@contextlib.contextmanager
def engine(folder, tp=1, pp=1, *, device="cpu", like_a_gpu=False, kept=(), **flags):
    """`like_a_gpu` gives plain torch the warm-up, padded graphs and late tokens of a GPU.

    The arithmetic is float32 unless a `dtype` is named, since only that is within TOLERANCE.
    `kept` has what each rank takes over from an earlier one.
    """
    flags = {"dtype": "float32"} | flags
    with contextlib.ExitStack() as exits:
        lock = threading.Lock()  # transformers changes global settings while it builds a model
        for name in ("_fallback", "_image_encoding"):
            locked = _one_at_a_time(getattr(Loader, name), lock)
            exits.enter_context(mock.patch.object(Loader, name, locked))
        if like_a_gpu:
            flags = {"backend": "reference", "max_num_seqs": 6, "max_model_len": 500} | flags
            declared = ReferenceBackend.capabilities._replace(
                is_synchronous=False, compiles_kernels=True, logit_rows=0
            )
            exits.enter_context(mock.patch.object(ReferenceBackend, "capabilities", declared))
            exits.enter_context(mock.patch.object(Preparation, "_check_kernels", lambda *_: []))
        settings = EngineSettings(tensor_parallel_size=tp, pipeline_parallel_size=pp, **flags)
        settings.check()
        exits.callback(torch.set_num_threads, torch.get_num_threads())
        running, pool = (
            Engine(folder, settings, device, kept),
            exits.enter_context(ThreadPoolExecutor(tp * pp)),
        )
        exits.callback(running.stop)
        running.start(pool)
        yield running


def assert_serves_like_transformers(running, **prompts):
    prompts = random_prompts(**prompts)
    replies = running.generate(*(ask(one, 24, logprobs=20, prompt_logprobs=2) for one in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_matches_transformers(running.folder, prompt, reply)
        assert_scored_like_transformers(running.folder, prompt, reply.prompt_logprobs)


def seeded_replies(folder, *layout, **flags):
    sampling = {"temperature": 1, "seed": 3, "logprobs": 5, "prompt_logprobs": 2}
    with engine(folder, *layout, **{"dtype": "auto"} | flags) as running:
        prompts = [7], range(3, 280, 7)
        return running.generate(*(ask(one, 6, **sampling) for one in prompts))
