"""Continuous batching for one group: plan a step, then apply its result.

A step may be planned while earlier ones are in flight. Results are applied in order.
"""

import math
from collections.abc import Collection, Iterable

from shardmesh_models.sharding import BLOCK_TOKENS
from shardmesh_scheduler.core.admission import admissible, victim
from shardmesh_scheduler.core.cache_manager import CacheManager
from shardmesh_scheduler.core.pipeline import next_microbatch
from shardmesh_scheduler.core.plan import Chunk, Limits, Plan
from shardmesh_scheduler.core.quarantine import Quarantine
from shardmesh_scheduler.core.queue import Queue
from shardmesh_scheduler.core.sequence import Finish, Sequence

Output = tuple[Sequence, int, Finish | None]  # with its place among the step's sampled tokens


class Planner:
    def __init__(self, limits: Limits) -> None:
        self.cache = CacheManager(limits)
        self.waiting = Queue()
        self.quarantine = Quarantine()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.preemptions = 0
        self._limits = limits
        self._steps_in_flight = 0
        self._was_full = False  # the last step
        self._released_ids: list[int] = []

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. At its longest, it must fit the pool by itself."""
        if sequence.runs_alone:
            self.quarantine.waiting[sequence.id] = sequence
        else:
            self.waiting.add(sequence)

    def end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self.waiting.discard(sequence)
        self.quarantine.waiting.pop(sequence.id, None)
        if sequence.id in self.running:
            self._stop_running(sequence)

    def plan(self, passes: int = 1) -> Plan | None:
        """The next step, or None until a request or a result arrives.

        If all requests are decoding, the step may take them further `passes` times.
        """
        limits, running = self._limits, self.running.values()
        if self._steps_in_flight and self._was_full and not limits.queues_behind_full_step:
            return None
        admits, isolates = not self.quarantine.is_occupied(running), self.quarantine.is_due(running)
        if isolates or not self._has_room_to_grow():
            if self._steps_in_flight:  # they may free blocks, and they still write to a victim's
                return None
            while (isolates and running) or not self._has_room_to_grow():
                self._preempt(victim(running))

        plan = Plan(released_ids=self._released_ids)
        ready, budget = next_microbatch(running, self.waiting, limits, self._steps_in_flight)
        passes = 1 if self.waiting or self.quarantine.waiting else min(passes, limits.passes)
        budget, prefilling = self._decode(plan, ready, budget, passes)
        has_prompts = bool(prefilling or self.waiting or isolates)
        if prefilling:
            budget = self._prefill(plan, prefilling, budget, admits=admits)
        if isolates:
            budget -= self._start(plan, self.quarantine.pop(), 0, budget)
        elif admits:
            budget = self._admit(plan, budget)
        self._was_full = not budget and has_prompts

        if not plan.chunks and not plan.released_ids:
            return None
        if passes > 1 and all(chunk.length == 1 and chunk.samples for chunk in plan.chunks):
            plan.passes = passes
        self._released_ids = []
        self._steps_in_flight += 1
        return plan

    def apply(self, plan: Plan, tokens: list[int], counts: Iterable[int] = ()) -> list[Output]:
        """Confirm the oldest step in flight. Each chunk that samples has a token, or its count."""
        self._steps_in_flight -= 1
        outputs, end, counted = list[Output](), 0, iter(counts)
        boundaries = self.cache.boundaries
        for sequence, length, _, samples in plan.chunks:
            start, finish = sequence.computed, None
            sequence.computed += length
            if samples:
                row, end = end, end + next(counted, 1)
                if extra := end - row - 1:
                    sequence.computed += extra
                    sequence.planned += extra
                while row < end and not sequence.ended and not finish:
                    finish = sequence.append(tokens[row])
                    outputs.append((sequence, row, finish))
                    row += 1
            if sequence.computed - start > 1 or sequence.computed % BLOCK_TOKENS in boundaries:
                self.cache.confirm(sequence, start)
            if sequence.ended:
                self._free_once_confirmed(sequence)
            elif finish:
                self.end(sequence)
        return outputs

    def _decode(
        self, plan: Plan, ready: Iterable[Sequence], budget: int, passes: int
    ) -> tuple[int, list[Sequence]]:
        """Decoding goes first. Returns the budget that is left, and the prompts."""
        reach = 2 * passes * (1 + self._limits.draft_tokens)  # in this step and the one before it
        prefilling = []
        for sequence in ready:
            if (unplanned := sequence.unplanned) > 1:
                prefilling.append(sequence)
            elif unplanned and budget:
                may_grow = reach > 2 or sequence.planned >= sequence.allocated
                new_blocks = self._grow(sequence, reach) if may_grow else []
                plan.chunks.append(Chunk(sequence, 1, new_blocks, True))
                sequence.planned += 1
                budget -= 1
        if self._limits.adapter_slots:  # neighbours share one pass over their adapter
            plan.chunks.sort(key=lambda chunk: chunk.sequence.adapter)
        return budget, prefilling

    def _grow(self, sequence: Sequence, reach: int) -> list[int]:
        """Blocks beyond its next token come only from spare ones. A rank stops at their end."""
        end = min(sequence.planned + (reach if reach > 2 else 1), sequence.max_length - 1)
        spare = self.cache.available - 2 * len(self.running)
        return self.cache.grow(sequence, end, max(spare, sequence.needs_block))

    def _prefill(self, plan: Plan, prefilling: list[Sequence], budget: int, *, admits: bool) -> int:
        """Share the budget among prompts, and return what is left.

        Half is for the oldest. The rest goes to much shorter or more urgent ones if there are any.
        Prompts of similar length go one after another, which gives them their first tokens soonest.
        """
        oldest, *others = prefilling
        reserved = min(oldest.unplanned, math.ceil(budget / 2))
        spare = budget - reserved
        unfinished = []
        for sequence in sorted(others, key=lambda one: (one.priority, one.unplanned)):
            if sequence.unplanned <= spare:
                spare -= self._add_chunk(plan, sequence, spare, [])
            else:
                unfinished.append(sequence)
        if admits:
            spare = self._admit(plan, spare, [oldest, *unfinished])
        if unfinished:
            spare -= self._add_chunk(plan, unfinished[0], spare, [])
        return reserved + spare - self._add_chunk(plan, oldest, reserved + spare, [])

    def _admit(self, plan: Plan, budget: int, prefilling: Collection[Sequence] = ()) -> int:
        running = self.running.values()
        if not (self.waiting and budget and len(running) < self._limits.sequences):
            return budget
        for one in admissible(self.waiting, running, self.cache, self._limits, plan, prefilling):
            if not (budget := budget - self._start(plan, *one, budget)):
                break
        return budget

    def _start(self, plan: Plan, sequence: Sequence, cached: int, budget: int) -> int:
        self.cache.start(sequence, cached)
        sequence.awaited_block, sequence.too_few_blocks = b"", -math.inf
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        self.running[sequence.id] = sequence
        plan.admitted.append(sequence)
        return self._add_chunk(plan, sequence, budget, list(sequence.blocks))

    def _add_chunk(self, plan: Plan, sequence: Sequence, budget: int, blocks: list[int]) -> int:
        """As much of a prompt as the budget and the free blocks allow. Returns its length."""
        wanted = sequence.unplanned
        end = sequence.planned + min(wanted, budget)
        blocks += self.cache.grow(sequence, end, self.cache.available)
        if length := min(end, sequence.allocated) - sequence.planned:
            plan.chunks.append(Chunk(sequence, length, blocks, length == wanted))
            sequence.planned += length
        return length

    def _has_room_to_grow(self) -> bool:
        available, running = self.cache.available, self.running.values()
        return available >= len(running) or available >= sum(one.needs_block for one in running)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self.add(sequence)
        self.preemptions += 1

    def _stop_running(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self._released_ids.append(sequence.id)
        self.cache.withdraw_promises(sequence)
        self._free_once_confirmed(sequence)

    def _free_once_confirmed(self, sequence: Sequence) -> None:
        if sequence.computed == sequence.planned:
            self.cache.free(sequence)
