"""One epoch of a group: feeds its ranks the planner's steps."""

import enum
import itertools
import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from shardmesh_common.shares import MAX_BONUS_TOKENS, has_room, prefix_bonus
from shardmesh_models.kv_layout import KvLayout
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.dispatch_pb2 import Interruption
from shardmesh_protos.v1.tokens_pb2 import PromptScores, SampledToken
from shardmesh_scheduler.adapters.slots import AdapterSlots
from shardmesh_scheduler.core.plan import Limits, Plan
from shardmesh_scheduler.core.planner import Planner
from shardmesh_scheduler.membership.members import Rank
from shardmesh_scheduler.served_model import ServedModel
from shardmesh_scheduler.serving.grammars import MAX_GRAMMARS, Grammars
from shardmesh_scheduler.serving.request import Request
from shardmesh_scheduler.settings import EngineSettings
from shardmesh_scheduler.telemetry import metrics
from shardmesh_scheduler.telemetry.rank_timings import RankTime, RankTimings

MAX_WAITING = 4096
# A step's messages take a millisecond or more, of a core that CPU ranks need, or of the time that
# a GPU has for a pass of a small model. So quick passes share a step, for as long as a reader
# would not notice and a new request hardly waits.
_MAX_PASSES = 8
_CPU_STEP_SECONDS, _GPU_STEP_SECONDS = 0.05, 0.008


class Crash(enum.Enum):
    """Whether there is evidence that a rank's failure was no request's doing."""

    EXPLAINED = enum.auto()
    UNEXPLAINED = enum.auto()


@dataclass
class _SentStep:
    number: int
    plan: Plan
    passes: int = 1  # that the ranks made
    times: dict[Rank, RankTime] = field(default_factory=dict)  # of the ranks that have confirmed it
    token_ids: list[int] = field(default_factory=list)
    details: dict[int, SampledToken] = field(default_factory=dict)
    counts: list[int] = field(default_factory=list)
    prompt_scores: dict[int, PromptScores] = field(default_factory=dict)


def limits_of(
    model: ServedModel, settings: EngineSettings, device: str, ready: list[pb.RankReady]
) -> Limits:
    # A GPU has its steps queued ahead and cores to spare, and a pipeline needs steps in flight.
    is_serial = device == "cpu" and ready[0].is_synchronous and settings.pipeline_parallel_size == 1
    architecture = model.architecture
    pooling = architecture and architecture.pooling
    # Pooling all of an input's states needs them computed, and the cache has only keys and values.
    reads_all_states = bool(pooling and pooling.modes != ("lasttoken",))
    return Limits(
        kv_blocks=min(one.kv_blocks for one in ready),
        kv_layout=KvLayout.of_windows(
            model.rank_settings.kv_windows, model.rank_settings.max_length
        ),
        state_slots=min((one.state_slots for one in ready if one.state_slots), default=0),
        sequences=settings.sequences(device),
        step_tokens=settings.step_tokens(device),
        prefix_caching=settings.enable_prefix_caching and not reads_all_states,
        chunks_prompts=not (architecture and architecture.family.is_encoder),
        adapter_slots=model.rank_settings.lora_slots,
        stages=settings.pipeline_parallel_size,
        draft_tokens=model.rank_settings.draft_tokens,
        passes=_MAX_PASSES if settings.pipeline_parallel_size == 1 and not pooling else 1,
        step_seconds=_CPU_STEP_SECONDS if device == "cpu" else _GPU_STEP_SECONDS,
        queues_behind_full_step=not is_serial or bool(pooling),
    )


class Group:
    def __init__(
        self, epoch: int, ranks: list[Rank], limits: Limits, *, traces_steps: bool = False
    ) -> None:
        self.epoch = epoch
        self.ranks = ranks
        self.requests: dict[int, Request] = {}
        self.planner = Planner(limits)
        self.capacity = limits.kv_layout.longest(limits.kv_blocks)  # in tokens, of one sequence
        self.speed = 1.0  # as a share of that of the cell's fastest group
        self.timings = RankTimings(ranks)
        self._traces_steps = traces_steps
        self._in_flight: deque[_SentStep] = deque()
        self._steps_sent = 0
        self._passes = 1
        self._by_client: Counter[int] = Counter()
        self._arrivals: set[int] = set()  # the requests that no step has passed over yet
        self.grammars = Grammars(ranks[-len(ranks) // limits.stages])
        self._adapters = AdapterSlots(ranks, limits.adapter_slots, self._plan_if_ready)
        self._stages, self._step_seconds = limits.stages, limits.step_seconds
        for rank in ranks:
            rank.on_result, rank.on_compiled = self.confirm, self._release
            rank.on_adapter_part = self._confirm_adapter_part

    @property
    def waiting(self) -> int:
        return len(self.requests) - len(self.planner.running)

    @property
    def awaited_step(self) -> int:
        """0 while it is idle."""
        return self._in_flight[0].number if self._in_flight else 0

    def cost_of(self, request: Request) -> float:
        shared = self.planner.cache.shared_tokens(request.sequence, MAX_BONUS_TOKENS)
        return (len(self.requests) + 1) / self.speed - prefix_bonus(shared)

    def movable(self) -> list[Request]:
        """Those that have not started and could as well start elsewhere, first in line first."""
        queued = (self.requests[one.id] for one in self.planner.waiting if not one.awaited_block)
        return [request for request in queued if not request.has_started]

    def would_give(self, request: Request, other: "Group") -> bool:
        """One that only waits for the next step stays, if that keeps it with its prefix."""
        if request.sequence.max_length > other.capacity + 1:
            return False
        is_new = request.sequence.id in self._arrivals
        return not is_new or other.cost_of(request) < self.cost_of(request) - 1

    def withdraw(self, request: Request) -> None:
        """Take out a movable request, for another group."""
        self._remove(request)
        self.planner.waiting.discard(request.sequence)
        request.is_resumed, request.grammar_id = True, 0
        request.sequence.too_few_blocks = -math.inf

    def has_room_for(self, request: Request) -> bool:
        if self.waiting < MAX_WAITING or request.is_resumed:
            return True
        held = self._by_client - Counter(one.client for one in self.planner.running.values())
        return has_room(held, request.sequence.client, 1, MAX_WAITING)

    def end(self, failure: str | None, crash: Crash | None) -> None:
        """Unconfirmed steps are dropped: an aborted collective can give wrong numbers quietly."""
        for rank in self.ranks:
            rank.on_result, rank.on_compiled = lambda *_: None, lambda _: None
            rank.on_adapter_part = lambda _: None
        for id, request in self.requests.items():
            interruption = Interruption(reason=failure or "", is_planned=failure is None)
            if crash and (sequence := self.planner.running.get(id)):
                interruption.is_suspect, interruption.is_explained = True, crash is Crash.EXPLAINED
                interruption.computed, interruption.planned = sequence.computed, sequence.planned
            request.hand_back(interruption)

    def add(self, request: Request) -> None:
        if request.grammar and not self.grammars.order(request, self.requests.values()):
            request.refuse(f"{MAX_GRAMMARS} other grammars are in use.")
            return
        self.requests[request.sequence.id] = request
        self._by_client[request.sequence.client] += 1
        self._arrivals.add(request.sequence.id)
        if request.adapter:
            self._adapters.acquire(request, request.adapter)
        else:
            self._plan_if_ready(request)

    def cancel(self, request: Request) -> None:
        if request.sequence.id in self.requests:
            self._remove(request)
            self._arrivals.discard(request.sequence.id)
            self.planner.end(request.sequence)
            request.close()

    def send_steps(self) -> None:
        # One for each stage, and one that waits, so that ranks never idle for a round trip.
        while len(self._in_flight) <= self._stages and (plan := self.planner.plan(self._passes)):
            self._steps_sent += 1
            self._arrivals.clear()
            self._in_flight.append(_SentStep(self._steps_sent, plan))
            message = self._step_message(plan)
            for rank in self.ranks:
                rank.outbox.put(message)

    def confirm(self, rank: Rank, result: pb.StepResult) -> None:
        for step in self._in_flight:
            if (self.epoch, step.number) == (result.epoch, result.number):
                spent = result.compute_seconds, result.wait_seconds
                step.times[rank] = RankTime(*spent, time.time_ns())
                if result.HasField("passes"):
                    step.passes = result.passes
                step.token_ids += result.token_ids
                step.details.update(result.details)
                step.counts += result.counts
                step.prompt_scores.update(result.prompt_scores)
        while self._in_flight and len(self._in_flight[0].times) == len(self.ranks):
            step = self._in_flight.popleft()
            if step.plan.chunks and step.passes:
                self._account_for(step)
            for sequence_id in step.prompt_scores.keys() & self.requests.keys():
                self.requests[sequence_id].add_scores(step.prompt_scores[sequence_id])
            token_ids, details = step.token_ids, step.details
            for sequence, row, finish in self.planner.apply(step.plan, token_ids, step.counts):
                self.requests[sequence.id].deliver(token_ids[row], details.get(row), finish)
                if finish:
                    self._remove(self.requests[sequence.id])
        self.send_steps()

    def _plan_if_ready(self, request: Request) -> None:
        has_grammar = request.grammar_id or not request.grammar
        if has_grammar and (request.adapter_slot or not request.adapter):
            self.planner.add(request.sequence)

    def _remove(self, request: Request) -> None:
        del self.requests[request.sequence.id]
        self._by_client[request.sequence.client] -= 1
        if request.adapter:
            self._adapters.release(request, request.adapter)

    def _confirm_adapter_part(self, slot: int) -> None:
        self._adapters.confirm(slot)
        self.send_steps()

    def _account_for(self, step: _SentStep) -> None:
        for sequence in step.plan.admitted:
            if request := self.requests.get(sequence.id):
                request.trace.first_step_confirmed()
        seconds = max(one.compute + one.wait for one in step.times.values()) / step.passes
        for _ in range(step.passes):  # to an operator, each is a step
            metrics.STEP_SECONDS.observe(seconds)
        self.timings.add(step.times, step.passes)
        self._passes = max(1, int(self._step_seconds / (seconds or self._step_seconds)))
        if self._traces_steps:
            requests = (self.requests.get(chunk.sequence.id) for chunk in step.plan.chunks)
            spans = [request.trace.span for request in requests if request]
            self.timings.write_step(step.number, step.plan, step.passes, step.times, spans)

    def _release(self, grammar_id: int) -> None:
        for request in self.grammars.confirm(grammar_id):
            if not request.sequence.ended:
                self._plan_if_ready(request)
        self.send_steps()

    def _step_message(self, plan: Plan) -> pb.JoinRankResponse:
        message = pb.JoinRankResponse()
        step = message.step
        step.epoch, step.number, step.passes = self.epoch, self._steps_sent, plan.passes
        step.released_ids.extend(plan.released_ids)
        for released in plan.released_ids:
            if preempted := self.requests.get(released):  # one that has ended is gone from there
                metrics.PREEMPTIONS.inc()
                preempted.trace.preempted()
        step.admissions.extend(self.requests[one.id].admit(self.timings) for one in plan.admitted)
        if plan.chunks:
            sequences, lengths, new_blocks, _ = zip(*plan.chunks, strict=True)
            step.chunks.sequence_ids.extend([sequence.id for sequence in sequences])
            step.chunks.counts.extend(lengths)
            step.chunks.block_counts.extend(list(map(len, new_blocks)))
            step.chunks.new_blocks.extend(list(itertools.chain.from_iterable(new_blocks)))
            if self._stages > 1:
                step.chunks.last_tokens.extend([one.tokens[-1] for one in sequences])
        return message
