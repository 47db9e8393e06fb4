"""The agents and ranks that are connected to this scheduler."""

from dataclasses import dataclass, field

from shardmesh_common.tasks import Mailbox
from shardmesh_protos.v1 import membership_pb2 as pb


@dataclass(eq=False)
class Agent:
    hello: pb.AgentHello
    phase: pb.Phase = field(default_factory=lambda: pb.Phase(name="starting"))
    outbox: Mailbox[pb.JoinAgentResponse] = field(default_factory=Mailbox)

    def shares_cpus_with(self, other: "Agent") -> bool:
        mine, theirs = self.hello, other.hello
        return mine.host == theirs.host and not set(mine.cpus).isdisjoint(theirs.cpus)


@dataclass(eq=False)
class Rank:
    hello: pb.RankHello
    agent: Agent
    phase: pb.Phase = field(default_factory=lambda: pb.Phase(name="connecting"))
    has_loaded: bool = False
    ready: pb.RankReady | None = None
    outbox: Mailbox[pb.JoinRankResponse] = field(default_factory=Mailbox)

    @property
    def host(self) -> str:
        return self.agent.hello.host
