"""Which workers have joined, and which of their device slots can be used."""

import asyncio
import itertools
import logging
import shlex
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection

from shardmesh_common.network.addresses import Address
from shardmesh_common.source import source_digests
from shardmesh_common.tasks import Signal
from shardmesh_common.telemetry.history import log_event
from shardmesh_common.wording import listed
from shardmesh_protos.v1.membership_pb2 import ModelSource, Welcome
from shardmesh_scheduler.bring_up import devices, skew
from shardmesh_scheduler.bring_up.fault import Fault
from shardmesh_scheduler.membership.flapping import LossHistory
from shardmesh_scheduler.membership.members import Agent, DeviceSlot

_log = logging.getLogger(__name__)


class Roster:
    def __init__(self, address: Address, model: ModelSource | None, cell_key: str = "") -> None:
        """Without a model, it is that of `shardmesh doctor`."""
        self.address = address
        self.model = model
        self._cell_key = cell_key
        self.agents: dict[str, Agent] = {}
        self.epochs = itertools.count(1)
        self.changed = Signal()
        self.stopping = asyncio.Event()  # the scheduler was told to stop
        self.on_change: Callable[[], None] = lambda: None
        self.on_leave: Callable[[Agent, Fault], None] = lambda *_: None
        self.on_progress: Callable[[Agent], None] = lambda _: None  # in a phase of bring-up
        self.loss: Fault | None = None  # how a worker was last lost, until it is replaced
        self._source = source_digests()
        self._skews: dict[Agent, Fault] = {}
        self._losses = LossHistory()

    def announce(self) -> None:
        self.changed.fire()
        self.on_change()

    def add(self, agent: Agent) -> None:
        news = f"A worker on {agent.host} joined with {agent.hello.ranks} rank(s)"
        log_event(_log, logging.INFO, news)
        self.agents[agent.hello.agent_id], self.loss = agent, None
        if fault := skew.against_scheduler(agent, self._source):
            self._skews[agent] = fault
        # If no worker has outlasted its loss, there is no smaller layout to keep to.
        if any(one.joined_at < self._losses.last(agent.host) for one in self.agents.values()):
            self._hold(agent)
        agent.tell(welcome=Welcome(model=self.model, source=self._source, cell_key=self._cell_key))
        self.announce()

    def hold_back(self, agents: Collection[Agent]) -> None:
        """They have failed a group, which counts like a loss."""
        for agent in agents:
            self._losses.note(agent.host)
            self._hold(agent)

    def _hold(self, agent: Agent) -> None:
        agent.held_until = time.monotonic() + self._losses.hold_seconds(agent.host)
        agent.is_held_back = self._losses.flaps(agent.host)

    def remove(self, agent: Agent, loss: tuple[str, str] | None) -> None:
        """`loss` says how it was lost and what to check, unless it was told to stop."""
        log_event(_log, logging.INFO, f"The worker on {agent.host} left")
        del self.agents[agent.hello.agent_id]
        self._skews.pop(agent, None)
        agent.gone.set()
        self._losses.note(agent.host)
        how, fix = loss or ("was stopped.", "Start it again.")
        message = f"The worker with pid {agent.hello.pid} on {agent.host} {how}"
        fault = Fault("rank-missing", [], message, fix, other_hosts=[agent.host])
        is_back = any(
            (a.host, a.hello.pid) == (agent.host, agent.hello.pid) for a in self.agents.values()
        )
        self.loss = fault if loss and not is_back else self.loss
        self.on_leave(agent, fault)
        self.announce()

    @property
    def carries_on(self) -> bool:
        return any(map(self.has_served_before, self.agents.values()))

    def has_served_before(self, agent: Agent) -> bool:
        """Whether the worker had served this cell when it joined, as for an earlier scheduler."""
        return agent.hello.served_key == self._cell_key

    def usable_slots(self) -> list[DeviceSlot]:
        slots = self._unskewed_slots()
        doubles = devices.taken_twice(slots)
        return [slot for slot in slots if slot not in doubles]

    def exclusions(self) -> list[Fault]:
        """Why slots that have joined cannot be used. One fault speaks for all of a worker's."""
        doubles = {s.agent: f for s, f in devices.taken_twice(self._unskewed_slots()).items()}
        return [*self._skews.values(), *doubles.values()]

    def cpu_sharers(self, agent: Agent) -> list[DeviceSlot]:
        sharing = [one for one in self.agents.values() if agent.shares_cpus_with(one)]
        return [slot for one in sharing for slot in one.slots]

    def too_few(self, slots: list[DeviceSlot], needed: int) -> Fault:
        kinds = Counter(slot.kind for slot in slots)
        joined = max(kinds.values(), default=0)
        origins = listed(f"{n} from {host}" for host, n in Counter(s.host for s in slots).items())
        message = f"{joined} of the {needed} ranks that a group needs have joined"
        message += f": {origins}." if slots else "."
        if len(kinds) > 1:
            message += " CPUs and GPUs cannot be mixed in a group."
        fix = self.how_to_add(needed - joined)
        return self.with_loss(Fault("rank-missing", slots, message, fix))

    def how_to_add(self, ranks: int | None) -> str:
        command = f"shardmesh worker --scheduler {self.advertised()}" + f" --ranks {ranks}" * bool(
            ranks
        )
        if self.address.is_loopback:
            return f"--listen is on loopback, so only this host can join. Here, run: {command}"
        return f"On a host with a free device and the mesh token, run: {command}"

    def with_loss(self, fault: Fault) -> Fault:
        if not (loss := self.loss):
            return fault
        message, fix = f"{loss.message} {fault.message}", f"{loss.fix} {fault.fix}"
        return Fault(fault.code, fault.culprits, message, fix, other_hosts=loss.other_hosts)

    def advertised(self) -> str:
        """Where another host can join, to paste. What a worker dialled is known to work."""
        if self.address == self.address.dialable():
            return shlex.quote(str(self.address))
        remote = (a for a in self.agents.values() if not a.is_local)
        fallback = str(self.address._replace(host=socket.gethostname()))
        return shlex.quote(next((a.hello.dialled for a in remote if a.hello.dialled), fallback))

    def _unskewed_slots(self) -> list[DeviceSlot]:
        return [slot for a in self.agents.values() if a not in self._skews for slot in a.slots]
