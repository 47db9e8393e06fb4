"""Every host must hold the same weights: a group of mixed ones would answer nonsense quietly."""

import shlex
import socket
from collections.abc import Sequence
from pathlib import PurePosixPath

from shardmesh_common.source import differing_files
from shardmesh_common.tasks import race, together
from shardmesh_common.wording import listed
from shardmesh_protos.v1.hosts_pb2 import WeightsCopy
from shardmesh_protos.v1.questions_pb2 import WeightsQuestion
from shardmesh_scheduler.bring_up.fault import Failed, Fault, require_none
from shardmesh_scheduler.members import Agent

Copies = dict[Agent, WeightsCopy]


async def inspect(agents: Sequence[Agent], *, with_hashes: bool = False) -> Copies:
    async def copy_of(agent: Agent) -> WeightsCopy:
        copy = (await agent.ask(weights=WeightsQuestion(with_hashes=with_hashes))).weights
        if copy.refusal:
            fix = "Serve another model, or update transformers on every host."
            raise Failed(Fault("model-unsupported", [agent], copy.refusal, fix, is_final=True))
        if copy.error:
            message = f"{agent.host} has no usable copy of the weights."
            raise Failed(Fault("weights-differ", [agent], message, copy.error, is_final=True))
        return copy

    return dict(zip(agents, await together(*map(copy_of, agents)), strict=True))


async def compare(copies: Copies, approved: Agent | None, location: str) -> Copies:
    """Hold the copies against each other, and against one that another group has loaded."""
    theirs = await _unless_gone(approved, with_hashes=False)
    if len({copy.identity for copy in (copies | theirs).values()}) == 1:
        return copies  # the very same files, so there is nothing to read
    copies, theirs = await together(
        inspect(list(copies), with_hashes=True), _unless_gone(approved, with_hashes=True)
    )
    require_none(differences(copies, theirs, location))
    return copies


def differences(copies: Copies, approved: Copies, location: str) -> list[Fault]:
    if damaged := [_damaged(agent, copy) for agent, copy in copies.items() if copy.damaged]:
        return damaged
    hashes = [dict(copy.hashes) for copy in copies.values()]

    def trust(agent: Agent) -> tuple[bool, int, bool, bool]:
        copy = copies[agent]
        is_here = agent.host == socket.gethostname()
        votes = hashes.count(dict(copy.hashes))
        return agent.has_right_weights, votes, copy.folder == location, is_here

    model = next(iter(approved), None) or max(copies, key=trust)
    right = (copies | approved)[model]
    return [
        _differing(agent, copy, model, right)
        for agent, copy in copies.items()
        if dict(copy.hashes) != dict(right.hashes)
    ]


def stalled(agent: Agent) -> Fault | None:
    phase = agent.phase
    if not phase.stalled_seconds:
        return None
    suspect = "its way to the hub and its free space" if phase.name == "downloading" else "its disk"
    return Fault(
        "phase-stalled",
        [agent],
        f"The worker on {agent.host} has made no progress for {phase.stalled_seconds} s "
        f"while {phase.name} the weights, at {phase.progress:.0%}.",
        f"Check {suspect}. It goes on as soon as data arrives.",
    )


async def _unless_gone(agent: Agent | None, *, with_hashes: bool) -> Copies:
    """It is not of this group, so it may leave, or have had its files removed since it loaded."""
    found: Copies = {}

    async def ask(agent: Agent) -> None:
        copy = (await agent.ask(weights=WeightsQuestion(with_hashes=with_hashes))).weights
        if not copy.error and not copy.damaged:
            found[agent] = copy

    if agent:
        await race(ask(agent), agent.gone.wait())
    return found


def _damaged(agent: Agent, copy: WeightsCopy) -> Fault:
    paths = " ".join(_quoted(copy.folder, name) for name in copy.damaged)
    return Fault(
        "weights-differ",
        [agent],
        f"On {agent.host}, {listed(copy.damaged, 3)} is not what the hub published.",
        f"To have it downloaded again, run there: realpath -z {paths} | xargs -0 rm",
    )


def _differing(agent: Agent, copy: WeightsCopy, model: Agent, right: WeightsCopy) -> Fault:
    names = differing_files(copy.hashes, right.hashes)
    sources = [name for name in names if name in right.hashes]
    if extra := [name for name in names if name not in right.hashes]:
        fix = f"Replace {copy.folder} on {agent.host} with {right.folder} of {model.host}."
    else:
        paths = " ".join(shlex.quote(f"{model.host}:{right.folder}/{name}") for name in sources)
        fix = (
            f"If that is the right one, run on {agent.host}: scp -- {paths} {_quoted(copy.folder)}"
        )
    return Fault(
        "weights-differ",
        [agent],
        f"{listed(sources or extra, 3)} in {copy.folder} on {agent.host} "
        f"differs from the copy on {model.host}.",
        fix,
    )


def _quoted(*parts: str) -> str:
    return shlex.quote(str(PurePosixPath(*parts)))
