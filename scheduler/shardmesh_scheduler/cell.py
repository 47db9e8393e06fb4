"""Forms groups from the ranks that have joined, ends them when one leaves, and places requests."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable

from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.dispatch_pb2 import Readiness
from shardmesh_protos.v1.status_pb2 import Diagnosis
from shardmesh_scheduler import diagnoses
from shardmesh_scheduler.core.planner import Limits
from shardmesh_scheduler.group import Group
from shardmesh_scheduler.members import Agent, Rank
from shardmesh_scheduler.request import Request
from shardmesh_scheduler.served_model import ServedModel
from shardmesh_scheduler.settings import EngineSettings

_log = logging.getLogger(__name__)
MAX_WAITING_PER_GROUP = 4096


class Cell:
    def __init__(self, model: ServedModel, settings: EngineSettings, address: str) -> None:
        self.model = model
        self.agents: dict[str, Agent] = {}
        self.groups: list[Group] = []
        self.spare_ranks: list[Rank] = []
        self.watchers: set[Callable[[Readiness], None]] = set()
        self._settings = settings
        self._address = address
        self._epochs = itertools.count(1)
        self._group_of: dict[Rank, Group] = {}
        self._fault: Diagnosis | None = None  # what last ended a group, until one comes up again
        self._failed_capture: Diagnosis | None = None
        self.readiness = self._assess()

    def add_agent(self, agent: Agent) -> None:
        _log.info("A worker on %s joined with %d rank(s)", agent.hello.host, agent.hello.ranks)
        self.agents[agent.hello.agent_id] = agent
        agent.outbox.put(pb.JoinAgentResponse(model=self.model.source))
        self.announce()

    def remove_agent(self, agent: Agent) -> None:
        _log.info("The worker on %s left", agent.hello.host)
        del self.agents[agent.hello.agent_id]
        for rank in self.ranks_of(agent):
            self.remove_rank(rank, "left with its worker")
        self.announce()

    def ranks_of(self, agent: Agent) -> list[Rank]:
        return [rank for rank in (*self.spare_ranks, *self._group_of) if rank.agent is agent]

    def add_rank(self, rank: Rank) -> None:
        self.spare_ranks.append(rank)
        alike = [r for r in self.spare_ranks if r.hello.device_type == rank.hello.device_type]
        size = self._settings.tensor_parallel_size
        if len(alike) >= size:
            on_host = Counter(spare.host for spare in alike)
            self._form_group(sorted(alike, key=lambda r: (-on_host[r.host], r.host))[:size])
        self.announce()

    def remove_rank(self, rank: Rank, cause: str, *, stalled: bool = False) -> None:
        if rank in self.spare_ranks:
            self.spare_ranks.remove(rank)
            _replace(rank)
        elif group := self._group_of.get(rank):
            self._fault = diagnoses.rank_lost(rank, cause, stalled=stalled)
            if rank.phase.name == "capturing" and rank.agent.hello.agent_id in self.agents:
                self._fault = self._failed_capture = diagnoses.graphs_given_up(self._fault)
            self._end_group(group, self._fault)
        self.announce()

    def rank_exited(self, agent: Agent, report: pb.RankExit) -> None:
        for rank in self.ranks_of(agent):
            if rank.hello.pid == report.pid:
                self.remove_rank(rank, report.cause, stalled=report.stalled)

    def rank_loaded(self, rank: Rank) -> None:
        rank.has_loaded = True
        group = self._group_of.get(rank)
        if group and all(member.has_loaded for member in group.ranks):
            for member in group.ranks:
                member.outbox.put(pb.JoinRankResponse(warm_up=pb.WarmUp()))

    def rank_ready(self, rank: Rank, ready: pb.RankReady) -> None:
        rank.ready, rank.phase = ready, pb.Phase(name="serving")
        group = self._group_of.get(rank)
        if group and all(member.ready for member in group.ranks):
            self._start_serving(group)
        self.announce()

    def confirm(self, rank: Rank, result: pb.StepResult) -> None:
        if group := self._group_of.get(rank):
            group.confirm(rank, result)

    def submit(self, request: Request) -> None:
        fitting = [g for g in self.groups if g.capacity >= request.sequence.max_length]
        if not fitting:
            request.fail(self.readiness.reason or "The group that had room for it has ended.")
            return
        group = min(fitting, key=lambda group: len(group.requests))
        if len(group.planner.waiting) < MAX_WAITING_PER_GROUP:
            group.add(request)
        else:
            full = f"{MAX_WAITING_PER_GROUP} requests are already waiting. Try again later."
            request.fail(full, overloaded=True)

    def cancel(self, request: Request) -> None:
        for group in self.groups:
            group.cancel(request)

    def send_steps(self) -> None:
        for group in self.groups:
            group.send_steps()

    def diagnoses(self) -> list[Diagnosis]:
        needed = self._settings.tensor_parallel_size
        if sum(agent.hello.ranks for agent in self.agents.values()) < needed:
            return [diagnoses.rank_missing(self.agents.values(), needed, self._address)]
        fault = self._fault or self._failed_capture
        return [fault] if fault else []

    def announce(self) -> None:
        """Tell routers if the cell's readiness has changed."""
        if (readiness := self._assess()) != self.readiness:
            self.readiness = readiness
            for watcher in self.watchers:
                watcher(readiness)

    def _assess(self) -> Readiness:
        if capacity := max((group.capacity for group in self.groups), default=0):
            return Readiness(ready=True, max_model_len=min(self.model.max_length, capacity))
        members: list[Agent | Rank] = [*self._group_of] or [*self.agents.values()]
        phases = ", ".join(sorted({member.phase.name for member in members} - {"serving"}))
        starting = f"The mesh is not up yet: its workers are {phases}. Try again shortly."
        reason = " ".join(map(diagnoses.sentence, self.diagnoses())) or starting
        return Readiness(reason=reason, max_model_len=self.model.max_length)

    def _form_group(self, ranks: list[Rank]) -> None:
        taken = {group.id for group in self.groups}
        name = next(f"g{n}" for n in itertools.count() if f"g{n}" not in taken)
        group = Group(name, next(self._epochs), ranks)
        self.groups.append(group)
        hosts = sorted({rank.host for rank in ranks})
        _log.info("Forming %s from %d rank(s) on %s", name, len(ranks), ", ".join(hosts))
        for index, rank in enumerate(ranks):
            self.spare_ranks.remove(rank)
            self._group_of[rank] = group
            neighbours = filter(rank.agent.shares_cpus_with, self.agents.values())
            assignment = pb.Assignment(
                group_id=name,
                epoch=group.epoch,
                rank=index,
                size=len(ranks),
                rendezvous=ranks[0].hello.rendezvous,
                single_host=len(hosts) == 1,
                cpu_sharers=sum(agent.hello.ranks for agent in neighbours),
                config_json=self.model.source.config_json,
                settings=self._rank_settings(rank.hello.device_type),
            )
            rank.outbox.put(pb.JoinRankResponse(assignment=assignment))

    def _rank_settings(self, device_type: str) -> pb.RankSettings:
        settings = pb.RankSettings(
            step_tokens=self._settings.step_tokens(device_type),
            sequences=self._settings.sequences(device_type),
            enforce_eager=self._failed_capture is not None,
        )
        settings.MergeFrom(self.model.rank_settings)
        return settings

    def _start_serving(self, group: Group) -> None:
        device_type = group.ranks[0].hello.device_type
        limits = Limits(
            kv_blocks=min(rank.ready.kv_blocks for rank in group.ranks if rank.ready),
            sequences=self._settings.sequences(device_type),
            step_tokens=self._settings.step_tokens(device_type),
            prefix_caching=self._settings.enable_prefix_caching,
        )
        group.start_serving(limits)
        self._fault = None
        _log.info("%s is serving, with a KV cache of %d tokens", group.id, group.capacity)
        if group.capacity < self.model.max_length:
            _log.warning(
                "That is less than the model's context of %d tokens, so longer requests are "
                "refused. A larger --kv-cache-memory admits them.",
                self.model.max_length,
            )

    def _end_group(self, group: Group, diagnosis: Diagnosis) -> None:
        self.groups.remove(group)
        reason = diagnoses.sentence(diagnosis)
        if group.requests or all(r.agent.hello.agent_id in self.agents for r in group.ranks):
            _log.error("%s ended. %s", group.id, reason)
        for request in group.requests.values():
            request.fail(reason)
        for rank in group.ranks:
            del self._group_of[rank]
            _replace(rank)


def _replace(rank: Rank) -> None:
    """It may be frozen, or stuck in a collective, so its agent ends it."""
    rank.agent.outbox.put(pb.JoinAgentResponse(replace_pid=rank.hello.pid))
