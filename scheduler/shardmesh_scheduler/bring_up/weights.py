"""Every host must hold the same weights: a group of mixed ones would answer nonsense quietly."""

import shlex
import socket
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from shardmesh_common.source import differing_files
from shardmesh_common.tasks import race, together
from shardmesh_common.wording import listed
from shardmesh_protos.v1.hosts_pb2 import WeightsCopy
from shardmesh_protos.v1.questions_pb2 import Layers, WeightsQuestion
from shardmesh_scheduler.bring_up.fault import Failed, Fault, require_none
from shardmesh_scheduler.membership.members import Agent, DeviceSlot

Copies = dict[Agent, WeightsCopy]
Stages = Mapping[Agent, Collection[range]]


def stages_by_agent(slots: Sequence[DeviceSlot], layers: Sequence[range]) -> Stages:
    """With those that an agent runs in other groups, whose files this group's must match."""
    stages = {slot.agent: {*slot.agent.approved_stages} for slot in slots}
    for rank, slot in enumerate(slots):
        stages[slot.agent].add(layers[rank * len(layers) // len(slots)])
    return stages


async def inspect(stages: Stages, pinned: WeightsCopy | None) -> Copies:
    """`pinned` are the weights that the cell has served. Files that were there may come back."""

    async def copy_of(agent: Agent) -> WeightsCopy:
        copy = await _ask(agent, stages[agent])
        if copy.refusal:
            fix = "Serve another model, or update transformers on every host."
            raise Failed(Fault("model-unsupported", [agent], copy.refusal, fix, is_final=True))
        if copy.error:
            message = f"{agent.host} has no usable copy of the weights."
            raise Failed(Fault("weights-differ", [agent], message, copy.error, is_final=not pinned))
        return copy

    return dict(zip(stages, await together(*map(copy_of, stages)), strict=True))


async def compare(
    copies: Copies, mesh: Iterable[Agent], location: str, pinned: WeightsCopy | None
) -> None:
    """Compare the copies with each other, and with those that another group has loaded."""
    others = [agent for agent in mesh if agent not in copies]
    # One host for each stage, since it may have only that stage's files.
    approved = {*{stage: a for a in others for stage in a.approved_stages}.values()}
    theirs = await _unless_gone(approved)
    if pinned:  # only an unchanged copy can serve as the reference
        theirs = {a: c for a, c in (theirs | copies).items() if not _differing_files(c, pinned)}
    require_none([_damaged(agent, copy) for agent, copy in copies.items() if copy.damaged])
    if theirs or not pinned:
        require_none(differences(copies, theirs, location))
    require_none(changes(copies, pinned))


def changes(copies: Copies, pinned: WeightsCopy | None) -> list[Fault]:
    return [
        Fault(
            "weights-changed",
            [agent],
            f"{listed(names, 3)} in {copy.folder} on {agent.host} is not what this cell served.",
            "Put the earlier weights back, and the cell resumes by itself. To serve the new ones, "
            "start another cell, or stop and start this one.",
        )
        for agent, copy in copies.items()
        if pinned and (names := _differing_files(copy, pinned))
    ]


async def require_untouched(stages: Stages, copies: Copies, pinned: WeightsCopy | None) -> None:
    """After loading: what the ranks have read must be what was hashed."""
    for agent, copy in (await inspect(stages, pinned)).items():
        if copy.identity != copies[agent].identity:
            message = f"The files in {copy.folder} on {agent.host} changed while they were loaded."
            raise Failed(Fault("weights-changed", [agent], message, "They are loaded again."))


def differences(copies: Copies, approved: Copies, location: str) -> list[Fault]:
    def trust(agent: Agent) -> tuple[bool, int, bool, bool]:
        copy = copies[agent]
        is_here = agent.host == socket.gethostname()
        votes = sum(not _differing_files(copy, other) for other in copies.values())
        return bool(agent.approved_stages), votes, copy.folder == location, is_here

    right, faults = dict(approved), []
    for agent in sorted(copies, key=trust, reverse=True):
        copy = copies[agent]
        if reference := next((one for one in right if _differing_files(copy, right[one])), None):
            faults.append(_differing(agent, copy, reference, right[reference]))
        else:
            right[agent] = copy
    return faults


def _differing_files(*pair: WeightsCopy) -> list[str]:
    """A copy of only some files is not faulted for lacking the others."""
    names = differing_files(*(copy.hashes for copy in pair))
    return [n for n in names if all(n in copy.hashes or not copy.only_files for copy in pair)]


def stalled(agent: Agent) -> Fault | None:
    phase = agent.phase
    if not phase.stalled_seconds:
        return None
    suspect = "link to the hub and free disk space" if phase.name == "downloading" else "disk"
    return Fault(
        "phase-stalled",
        [agent],
        f"The worker on {agent.host} has made no progress for {phase.stalled_seconds} s "
        f"while {phase.name} the weights, at {phase.progress:.0%}.",
        f"Check that host's {suspect}. The worker resumes as soon as data arrives.",
    )


async def _ask(agent: Agent, stages: Collection[range]) -> WeightsCopy:
    wanted = [Layers(start=one.start, stop=one.stop) for one in stages if one]
    return (await agent.ask(weights=WeightsQuestion(stages=wanted))).weights


async def _unless_gone(agents: Iterable[Agent]) -> Copies:
    """They are not of this group, so may leave, or have had their files removed since loading."""
    found: Copies = {}

    async def ask(agent: Agent) -> None:
        copy = await _ask(agent, agent.approved_stages)
        if not copy.error and not copy.damaged:
            found[agent] = copy

    await together(*(race(ask(agent), agent.gone.wait()) for agent in agents))
    return found


def _damaged(agent: Agent, copy: WeightsCopy) -> Fault:
    paths = " ".join(_quoted(copy.folder, name) for name in copy.damaged)
    return Fault(
        "weights-differ",
        [agent],
        f"On {agent.host}, {listed(copy.damaged, 3)} is not what the hub published.",
        f"To have it downloaded again, run there: realpath -z {paths} | xargs -0 rm -f",
    )


def _differing(agent: Agent, copy: WeightsCopy, reference: Agent, right: WeightsCopy) -> Fault:
    names = _differing_files(copy, right)
    sources = [name for name in names if name in right.hashes]
    if extra := [name for name in names if name not in right.hashes]:
        fix = f"Replace {copy.folder} on {agent.host} with {right.folder} of {reference.host}."
    else:
        paths = " ".join(shlex.quote(f"{reference.host}:{right.folder}/{name}") for name in sources)
        fix = (
            f"If the copy on {reference.host} is the right one, run on {agent.host}: "
            f"scp -- {paths} {_quoted(copy.folder)}"
        )
    return Fault(
        "weights-differ",
        [agent],
        f"{listed(sources or extra, 3)} in {copy.folder} on {agent.host} "
        f"differs from the copy on {reference.host}.",
        fix,
    )


def _quoted(*parts: str) -> str:
    return shlex.quote(str(PurePosixPath(*parts)))
