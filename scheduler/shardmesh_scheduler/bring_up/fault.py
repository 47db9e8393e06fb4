"""What keeps a group from serving, and who is to blame."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardmesh_common.errors import sentence
from shardmesh_protos.v1.status_pb2 import Diagnosis
from shardmesh_scheduler.members import Agent, Seat


@dataclass(frozen=True)
class Fault:
    code: str
    culprits: Sequence[Agent | Seat]  # a group that has all of them would meet it again
    message: str
    fix: str
    is_final: bool = False  # no retry can help, unless a flag or the model's files change
    other_hosts: Sequence[str] = ()

    @property
    def agents(self) -> list[Agent]:
        found = (one.agent if isinstance(one, Seat) else one for one in self.culprits)
        return list(dict.fromkeys(found))

    @property
    def diagnosis(self) -> Diagnosis:
        hosts = sorted({*self.other_hosts, *(agent.host for agent in self.agents)})
        return Diagnosis(code=self.code, hosts=hosts, message=self.message, fix=self.fix)

    def __str__(self) -> str:
        return sentence(self.diagnosis)

    def would_meet(self, seats: Sequence[Seat]) -> bool:
        return {*self.culprits} <= {*seats, *(seat.agent for seat in seats)}


class Failed(Exception):
    def __init__(self, *faults: Fault) -> None:
        self.faults = list(faults)


def require_none(faults: Sequence[Fault]) -> None:
    if faults:
        raise Failed(*faults)
