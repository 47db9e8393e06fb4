"""The agents that are connected to this scheduler, their device slots, and the rank in each."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.trace import NoOpTracer, Tracer

from shardmesh_common.network.addresses import Address
from shardmesh_common.tasks import Mailbox
from shardmesh_common.telemetry.trace_export import tracer_of_rank
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.hosts_pb2 import Gpu, HostFacts
from shardmesh_protos.v1.questions_pb2 import Answer, Question
from shardmesh_scheduler.layout.hardware import Link, Speed


class Agent:
    def __init__(self, hello: pb.AgentHello, seen_ip: str) -> None:
        self.hello = hello
        self.host = hello.host
        self.seen_ip = seen_ip  # where its stream comes from
        self.facts = hello.facts
        self.phase = pb.Phase(name="starting")
        self.approved_stages: frozenset[range] = frozenset()  # whose weights passed the comparison
        self.outbox: Mailbox[pb.JoinAgentResponse] = Mailbox()
        self.gone = asyncio.Event()
        self.given_up = asyncio.Event()  # it has not answered while a step stood still
        self.silent_seconds = 0.0  # before it was lost
        self.joined_at = time.monotonic()
        self.held_until = 0.0  # no serving group pauses for it before then
        self.is_held_back = False  # until then, it is taken only if no group can do without it
        self.links: dict[str, Link | None] = {}  # by network. None: it cannot be reached.
        self.slots = [DeviceSlot(self, index, device) for index, device in enumerate(hello.devices)]
        self._question_ids = itertools.count()
        self._open_questions: dict[int, asyncio.Future[Answer]] = {}
        self.note_facts(hello.facts)

    @property
    def is_local(self) -> bool:
        return Address(self.seen_ip, 0).is_loopback

    @property
    def has_stayed(self) -> bool:
        return time.monotonic() >= self.held_until

    def note_facts(self, facts: HostFacts) -> None:
        self.facts = facts
        is_idle = not any(slot.rank.is_spent for slot in self.slots)
        for slot in self.slots:
            if slot.kind == "cuda" and not slot.rank.is_spent:
                slot.room = slot.gpu.memory_free
            elif is_idle:
                slot.room = facts.memory_available // len(self.slots)

    @property
    def build(self) -> object:
        """What a rank that started now would import."""
        return dict(self.facts.source), self.facts.versions.get("torch")

    def shares_cpus_with(self, other: "Agent") -> bool:
        mine, theirs = self.hello, other.hello
        return mine.cpu_domain == theirs.cpu_domain and not set(mine.cpus).isdisjoint(theirs.cpus)

    def tell(self, **message: Any) -> None:
        self.outbox.put(pb.JoinAgentResponse(**message))

    async def ask(self, **topic: Any) -> Answer:
        """An agent bounds its own work, and one that falls silent is dropped with its group."""
        question = Question(id=next(self._question_ids), **topic)
        answer = self._open_questions[question.id] = asyncio.Future()
        self.tell(question=question)
        try:
            return await answer
        finally:
            del self._open_questions[question.id]

    def receive(self, answer: Answer) -> None:
        if (waiting := self._open_questions.get(answer.id)) and not waiting.done():
            waiting.set_result(answer)


@dataclass(eq=False)
class Rank:
    """It serves one epoch of one group. On a GPU, its process may go on as the next rank."""

    generation: int
    build: object
    pid: int = 0
    hello: pb.RankHello | None = None
    name: str = ""  # such as "Rank 1 of g0", once it is in a group
    is_spent: bool = False  # it cannot join another epoch
    speed: pb.DeviceSpeed | None = None
    rendezvous: str = ""
    phase: pb.Phase | None = None
    trial: pb.TrialPassed | None = None
    has_loaded: bool = False
    ready: pb.RankReady | None = None
    troubled_at: float | None = None
    is_disconnected: bool = False
    has_ended: bool = False
    tracer: Tracer = field(default_factory=NoOpTracer)
    span_attributes: dict[str, str] = field(default_factory=dict)
    on_result: Callable[["Rank", pb.StepResult], None] = lambda *_: None
    on_compiled: Callable[[int], None] = lambda *_: None
    on_adapter_part: Callable[[int], None] = lambda *_: None
    outbox: Mailbox[pb.JoinRankResponse] = field(default_factory=Mailbox)

    def tell(self, **message: Any) -> None:
        self.outbox.put(pb.JoinRankResponse(**message))

    def note_trouble(self) -> None:
        self.troubled_at = self.troubled_at or time.monotonic()


class DeviceSlot:
    """A device of an agent. It outlasts its ranks, so hosts are checked while torch is imported."""

    def __init__(self, agent: Agent, index: int, device: str) -> None:
        self.agent = agent
        self.index = index
        self.device = device
        self.kind = device.partition(":")[0]
        self.host = agent.host
        self.interface = ""
        self.room = 0  # its free memory, when it last had no weights in use
        self.speed: Speed | None = None  # once it is measured
        self.rank = Rank(0, agent.build)

    @property
    def gpu(self) -> Gpu:
        """Empty on a CPU, or where NVML will not tell."""
        gpus, index = self.agent.facts.gpus, self.device.partition(":")[2]
        return gpus[int(index)] if index and int(index) < len(gpus) else Gpu()

    def introduce_rank(self) -> None:
        """Set up the tracer with which the scheduler writes this rank's spans."""
        hello, rank = self.agent.hello, self.rank
        rank.tracer = tracer_of_rank(self.host, rank.pid or hello.pid, hello.resource)
        rank.span_attributes = {"shardmesh.host": self.host, "shardmesh.device": self.device}

    def restart(self) -> None:
        may_reuse = not self.rank.troubled_at and self.rank.build == self.agent.build
        self.rank = Rank(self.rank.generation + 1, self.agent.build)
        order = pb.Restart(slot=self.index, generation=self.rank.generation, may_reuse=may_reuse)
        self.agent.tell(restart=order)
