"""One group's state machine. It runs the stages in order, and after a fault from the top again."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from shardmesh_common.tasks import race
from shardmesh_common.telemetry.history import log_event
from shardmesh_models.sharding import Shard
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.tokens_pb2 import GrammarVocabulary
from shardmesh_scheduler.bring_up import layout_advice, memory, weights
from shardmesh_scheduler.bring_up.checks import Checks
from shardmesh_scheduler.bring_up.fault import Failed, Fault, for_clients, require_none
from shardmesh_scheduler.bring_up.group_members import GroupMembers, RankFailed, Stage
from shardmesh_scheduler.bring_up.network import stalls
from shardmesh_scheduler.fingerprint import ModelIdentity
from shardmesh_scheduler.layout.estimates import Problem, Rates
from shardmesh_scheduler.membership.members import DeviceSlot
from shardmesh_scheduler.memory_plan import MemoryPlan, draft_of
from shardmesh_scheduler.served_model import ServedModel
from shardmesh_scheduler.serving.group import Crash, Group, limits_of
from shardmesh_scheduler.settings import EngineSettings
from shardmesh_scheduler.telemetry import metrics

_log = logging.getLogger(__name__)
_RECHECK_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 15
_HOPELESS_AFTER_TRIES = 3
_SHORT_LIFE_SECONDS = 10
_LOOP_AFTER_SHORT_LIVES = 3
# For so long after a group has failed with no request in it, none is blamed for its failures.
_UNRELIABLE_SECONDS = 120
# These may not happen again, so new ranks in the same slots are worth a few tries.
_PASSING = ("rank-crashed", "phase-stalled", "collective-stalled", "collective-wrong")


@dataclass
class CellState:
    """What all groups of a cell have in common."""

    model: ServedModel
    settings: EngineSettings
    identity: ModelIdentity
    grammar_vocabulary: GrammarVocabulary | None = None  # once a router has sent it
    graphs_given_up: Fault | None = None
    comparing_weights: asyncio.Lock = field(default_factory=asyncio.Lock)
    has_served: bool = False
    attempts: int = 0  # of bring-ups that got to their ranks, since a group last began to serve
    stored_dtype: str = ""  # once a worker has read it
    _problems: dict[str, Problem] = field(default_factory=dict)

    def problem(self) -> Problem | None:
        """None where transformers' class runs the model."""
        if not (model := self.model.architecture):
            return None
        dtype = self.stored_dtype or self.model.config_dtype
        if dtype not in self._problems:
            draft = draft_of(json.loads(self.model.source.draft.config_json or "{}"), self.settings)
            self._problems[dtype] = Problem(model, self.settings, dtype, draft)
        return self._problems[dtype]


class GroupLifecycle:
    def __init__(
        self,
        members: GroupMembers,
        state: CellState,
        settings: EngineSettings,
        on_stop: Callable[[], None],
        spare_slots: Callable[[], list[DeviceSlot]],
    ) -> None:
        """`on_stop` is called when the group no longer serves, before its requests move."""
        self.members = members
        self.settings = settings  # the cell's, with this group's layout
        self.rates: Rates | None = None  # as estimated
        self.is_degraded = len(members.slots) < state.settings.group_size
        self._model = state.model.laid_out(settings)
        self._spare_slots = spare_slots
        self._stuck_since: float | None = None
        self.checks = Checks(members, state.settings.distributed_timeout_seconds)
        self.group: Group | None = None  # while it serves
        self._state = state
        self._on_stop = on_stop
        self._faults: list[Fault] = []
        self._failed_in = Stage.COMPARING
        self._failed_starts = 0
        self._short_lives = 0  # in a row
        self._serving_since = 0.0
        self._unreliable_until = 0.0
        self._weights: asyncio.Task[weights.Copies] | None = None
        self._weights_faults: list[Fault] = []
        self._stages: weights.Stages = {}  # whose files were last inspected
        self._logged_plan = False

    @property
    def faults(self) -> list[Fault]:
        """Each stands until the stage that found it has been passed."""
        is_passed = self.members.furthest > self._failed_in
        return ([] if is_passed else self._faults) + self._weights_faults

    @property
    def notes(self) -> list[Fault]:
        """What it waits for or works around."""
        checks, members = self.checks, self.members
        notes = [checks.waiting, None if self.faults else checks.workaround, checks.nccl_only]
        for slot in members.slots:
            for one in slot.rank.ready.diagnoses if slot.rank.ready else ():
                message = f"{slot.rank.name} on {slot.host}: {one.message}"
                notes.append(Fault(one.code, [slot], message, one.fix))
        return [note for note in notes if note]

    @property
    def may_be_regrouped(self) -> bool:
        """Little would be lost by it."""
        has_begun = self.members.stage > Stage.STARTING or self.checks.workaround
        return not has_begun or any(f.is_final or f.code not in _PASSING for f in self.faults)

    @property
    def stuck_seconds(self) -> float:
        """For how long it has failed to start in a way that new ranks will not cure."""
        return time.monotonic() - self._stuck_since if self._stuck_since and self.faults else 0

    @property
    def is_advancing(self) -> bool:
        """Its progress is no mere repetition of a start that fails."""
        return not (self.group or self._weights_faults or self.stuck_seconds)

    def needs_ranks_to_find(self, fault: Fault) -> bool:
        """`check_hosts` would pass although it stands."""
        by_ranks = (
            fault in self._faults and self._failed_in > Stage.PROBING and not fault.is_external
        )
        return by_ranks and fault.code in (*_PASSING, "too-few-devices", "gpu-unsupported")

    async def check_hosts(self) -> None:
        """All of bring-up that leaves the ranks alone, which may still serve in other groups."""
        self.members.is_quiet = True
        await self.checks.compare()
        self._plan_memory("bfloat16", idle=True)
        await self.checks.probe()
        await self._compared_weights()

    async def run(self) -> None:
        while True:
            try:
                await self._bring_up()
                await self._serve()
            except Failed as failed:
                await asyncio.sleep(self._after(failed))

    def end(self, failure: str | None) -> None:
        if self._weights:
            self._weights.cancel()
        self._stop_serving(failure)
        for slot in self.members.slots:
            slot.interface = ""
        self.members.renew()

    async def _bring_up(self) -> None:
        members = self.members
        # Downloads and hashes can take an hour, which no other check should wait for.
        if not self._weights or self._weights.done():
            self._weights = asyncio.create_task(self._right_weights())
            self._weights.add_done_callback(lambda _: members.roster.changed.fire())
        await self.checks.compare()
        self._plan_memory("bfloat16")  # no checkpoint is narrower
        await self.checks.probe()
        self._state.attempts += 1
        await self.checks.trial(self._assignment)
        self._advise()

        members.enter(Stage.LOADING)
        for rank in members.ranks:
            rank.phase = None
        await members.until(self._weights.done)
        copies = self._weights.result()
        dtype = copies[members.agents[0]].dtype or self._state.model.config_dtype
        self._state.stored_dtype = dtype
        self._log_plan(self._plan_memory(dtype))
        for spare in self._spare_slots():
            if spare.agent in members.agents:  # the plan has counted that memory as free
                spare.agent.tell(drop_weights=spare.index)
        for slot in members.slots:
            copies[slot.agent].dtype = dtype  # a later stage may lack the file that tells it
            slot.rank.phase = pb.Phase(name="loading")
            slot.rank.tell(load=copies[slot.agent])
        await members.until_all(lambda rank: rank.has_loaded)
        identity = self._state.identity
        await weights.require_untouched(self._stages, copies, identity.weights)

        members.enter(Stage.WARMING)
        for rank in members.ranks:
            rank.phase = pb.Phase(name="warming")
            rank.tell(warm_up=pb.WarmUp())
        await members.until_all(lambda rank: rank.ready)
        # Another group may have served first.
        require_none(weights.changes(copies, identity.weights))
        identity.freeze(copies.values())

    async def _serve(self) -> None:
        members, settings, model = self.members, self.settings, self._model
        ready = [rank.ready for rank in members.ranks if rank.ready]
        limits = limits_of(model, settings, members.kind, ready)
        for slot in members.slots:
            slot.introduce_rank()
        group = Group(members.epoch, members.ranks, limits, traces_steps=settings.trace_steps)
        self.group = group
        if vocabulary := self._state.grammar_vocabulary:
            group.grammars.load(
                vocabulary, later=self._state.has_served or members.roster.carries_on
            )
        self._faults, self._failed_starts, self._stuck_since = [], 0, None
        self._state.has_served, self._state.attempts = True, 0
        news = f"{members.id} is serving, with a KV cache of {group.capacity} tokens"
        fields = {"fingerprint": self._state.identity.fingerprint, **members.end_attempt()}
        log_event(_log, logging.INFO, news, **fields)
        if group.capacity < model.max_length:
            _log.warning(
                "That is less than the model's context of %d tokens, so longer requests are "
                "refused. A larger --kv-cache-memory admits them.",
                model.max_length,
            )
        members.enter(Stage.SERVING)
        self._serving_since = time.monotonic()
        links = stalls.watch(members, group, self.checks.endpoints)
        await race(members.until(lambda: False), links)

    def _after(self, failed: Failed) -> float:
        """Note the faults and clear up. Returns the time to wait before the next try."""
        members, faults = self.members, failed.faults
        members.end_attempt(faults)
        was_capturing = isinstance(failed, RankFailed) and "capturing" in failed.phases
        if was_capturing and not self._state.graphs_given_up:
            self._state.graphs_given_up, faults = _without_graphs(faults[0]), []
        pause: float = _RECHECK_SECONDS
        if members.renew():
            pause = min(2**self._failed_starts - 1, _LONGEST_PAUSE_SECONDS)
            self._failed_starts += bool(faults) and members.stage != Stage.SERVING
        if members.stage == Stage.SERVING:
            is_short = time.monotonic() - self._serving_since < _SHORT_LIFE_SECONDS
            self._short_lives = self._short_lives + 1 if is_short else 0
            if (beyond := self._short_lives - _LOOP_AFTER_SHORT_LIVES) >= 0:
                pause = min(2 ** min(beyond, 10), _LONGEST_PAUSE_SECONDS)
                faults = [_in_loop(fault, self._short_lives, pause) for fault in faults]
        if self._state.identity.weights and members.stage == Stage.LOADING:  # a file may come back
            faults = [replace(f, is_final=f.is_final and f.code != "rank-crashed") for f in faults]
        if self._failed_starts >= _HOPELESS_AFTER_TRIES:
            faults = [replace(f, is_final=f.is_final or f.code in _PASSING) for f in faults]
        self._faults, self._failed_in, members.furthest = faults, members.stage, Stage.COMPARING
        if members.stage == Stage.SERVING:
            members.stage = Stage.COMPARING
        elif any(fault.is_final or fault.code not in _PASSING for fault in faults):
            self._stuck_since = self._stuck_since or time.monotonic()
        else:
            self._stuck_since = None
        crash = self._crash(failed) if isinstance(failed, RankFailed) else None
        self._stop_serving(for_clients(failed.faults), crash)
        members.roster.announce()
        return pause

    def _crash(self, failed: RankFailed) -> Crash:
        if failed.faults[0].is_external:
            return Crash.EXPLAINED
        if not (self.group and self.group.planner.running):
            self._unreliable_until = time.monotonic() + _UNRELIABLE_SECONDS
        return Crash.EXPLAINED if time.monotonic() < self._unreliable_until else Crash.UNEXPLAINED

    def _stop_serving(self, failure: str | None, crash: Crash | None = None) -> None:
        group, self.group = self.group, None
        if group:
            metrics.GROUP_FAILURES.inc(failure is not None)
            self._on_stop()
            group.end(failure, crash)

    async def _right_weights(self) -> weights.Copies:
        members, pause = self.members, _RECHECK_SECONDS
        while True:
            try:
                copies = await self._compared_weights()
                self._weights_faults = []
                return copies
            except Failed as failed:
                self._weights_faults = failed.faults
                self._stuck_since = self._stuck_since or time.monotonic()
                members.end_attempt(failed.faults)
                for agent in (agent for fault in failed.faults for agent in fault.agents):
                    agent.approved_stages = frozenset()
            finally:
                members.roster.announce()
            await asyncio.sleep(pause)
            pause = min(pause + 1, _LONGEST_PAUSE_SECONDS)

    async def _compared_weights(self) -> weights.Copies:
        members, identity, model = self.members, self._state.identity, self._model.architecture
        layers = self.settings.stages_of(model) if model else [range(0)]
        stages = self._stages = weights.stages_by_agent(members.slots, layers)
        copies = await weights.inspect(stages, identity.weights)
        # One at a time, so that the second group is held against the first.
        async with self._state.comparing_weights:
            mesh, location = members.roster.agents, self._model.source.location
            await weights.compare(copies, mesh.values(), location, identity.weights)
            for agent in members.agents:
                agent.approved_stages |= {*stages[agent]}
        return copies

    def _plan_memory(self, dtype: str, *, idle: bool = False) -> MemoryPlan | None:
        problem, slots = self._state.problem(), self.members.slots
        if not problem or not (devices := memory.devices_of(slots, self.members.roster, idle=idle)):
            return None
        plan = replace(problem.plan(self.settings, devices), stored_dtype=dtype)
        require_none(memory.shortfalls(plan, slots))
        return plan

    def _advise(self) -> None:
        model, settings = self._model.architecture, self.settings
        if not model or self._logged_plan or self.rates:  # the latter: nobody has asked for it
            return
        size, hosts = settings.tensor_parallel_size, [slot.host for slot in self.members.slots]
        for layers, rank in zip(settings.stages_of(model), self.members.ranks[::size], strict=True):
            shard = Shard(model, 0, size, layers)
            if rank.trial and (words := layout_advice.advice(shard, rank.trial, hosts)):
                _log.warning("%s", words)
                return

    def _log_plan(self, plan: MemoryPlan | None) -> None:
        if not plan or self._logged_plan:
            return
        self._logged_plan = True
        for number, (slot, rank) in enumerate(zip(self.members.slots, plan.ranks, strict=True)):
            _log.info("Plan for rank %d on %s, %s: %s", number, slot.host, slot.device, rank)
        if plan.tokens:
            _log.info("Plan for %s: %s", self.members.id, plan.capacity())

    def _assignment(self, slot: DeviceSlot) -> pb.Assignment:
        state = self._state
        settings = pb.RankSettings(
            step_tokens=state.settings.step_tokens(slot.kind),
            sequences=state.settings.sequences(slot.kind),
            enforce_eager=state.graphs_given_up is not None,
        )
        settings.MergeFrom(self._model.rank_settings)
        sharers = self.members.roster.cpu_sharers(slot.agent)
        return pb.Assignment(
            cpu_sharers=len(sharers),
            cpu_index=sharers.index(slot)
            if slot in sharers
            else 0,  # its worker may just have left
            config_json=state.model.source.config_json,
            settings=settings,
            symmetric_memory=not state.settings.disable_custom_all_reduce,
        )


def _in_loop(fault: Fault, lives: int, pause: float) -> Fault:
    loop = (
        f"A group has now failed {lives} times in a row within {_SHORT_LIFE_SECONDS} s of "
        f"serving, and starts again in {pause:.0f} s."
    )
    return replace(fault, message=f"{loop} {fault.message}")


def _without_graphs(fault: Fault) -> Fault:
    return Fault(
        fault.code,
        fault.culprits,
        f"{fault.message} Groups now run without CUDA graphs, so they decode more slowly.",
        "Update the GPU's driver and restart the scheduler, or pass --enforce-eager.",
    )
