"""Chooses tensor, pipeline and data parallelism for some devices."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmesh_common.wording import listed
from shardmesh_models.errors import ModelError
from shardmesh_scheduler.layout import shares
from shardmesh_scheduler.layout.estimates import Problem, Rates, merit, rates_of
from shardmesh_scheduler.layout.hardware import Hardware, HostDevice
from shardmesh_scheduler.settings import EngineSettings

_MOST_SHARDS, _MOST_STAGES = 16, 16
# A fault stops a whole group, so of two layouts that are nearly as fast the smaller groups win.
_SIZE_PENALTY = 0.02
Devices = tuple[HostDevice, ...]


class Shape(NamedTuple):
    shards: int
    stages: int


@dataclass(frozen=True)
class Replica:
    devices: Devices
    settings: EngineSettings
    rates: Rates
    tokens: int  # of its KV cache


@dataclass(frozen=True)
class Bounds:
    most_ranks: int | None = None  # in a group
    most_replicas: int | None = None
    shape: Shape | None = None
    allows: Callable[[Sequence[HostDevice]], bool] = lambda _: True  # these in one group


@dataclass(frozen=True)
class Choice:
    replicas: Sequence[Replica]
    reason: str = ""

    @property
    def merit(self) -> float:
        return merit([one.rates for one in self.replicas])

    @property
    def flags(self) -> str:
        """Replicas with different shares have no flags for those."""
        first, count = self.replicas[0].settings, len(self.replicas)
        if any(one.settings != first for one in self.replicas):
            first = first.laid_out(first.tensor_parallel_size, first.pipeline_parallel_size)
        return f"{first.layout_flags()} -dp {count}"


def choose(problem: Problem, hardware: Hardware, bounds: Bounds = Bounds()) -> Choice | None:
    """None if the model fits in no layout.

    Memory plans take the time, and can only make a layout worse. So layouts are tried in the order
    of their speed with unlimited memory, until none of the rest could win.
    """
    search = _Search(problem, hardware, bounds)
    found: dict[str, Choice] = {}  # by their flags
    ranked: list[Choice] = []
    for hoped in sorted(search.candidates(), key=search.rank, reverse=True):
        if ranked[1:] and search.rank(hoped) <= search.rank(ranked[1]):
            break
        if replicas := [*filter(None, map(search.planned, hoped.replicas))]:
            choice = Choice(replicas)
            found[choice.flags] = max(found.get(choice.flags, choice), choice, key=search.rank)
            ranked = sorted(found.values(), key=search.rank, reverse=True)
    return replace(ranked[0], reason=_reason(problem, hardware, *ranked[:2])) if ranked else None


class _Search:
    def __init__(self, problem: Problem, hardware: Hardware, bounds: Bounds) -> None:
        self._problem, self._hardware, self._bounds = problem, hardware, bounds
        self._planned: dict[object, tuple[EngineSettings, int] | None] = {}

    def rank(self, choice: Choice) -> tuple[int, bool, float]:
        replicas, problem = choice.replicas, self._problem
        enough = min(len(replicas), problem.settings.data_parallel_size)
        holds = max(one.tokens for one in replicas) >= shares.wanted_tokens(problem)
        return enough, holds, choice.merit / len(replicas[0].devices) ** _SIZE_PENALTY

    def candidates(self) -> Iterator[Choice]:
        for kind in dict.fromkeys(one.kind for one in self._hardware.devices):
            devices = [one for one in self._hardware.devices if one.kind == kind]
            for shape in self._shapes(len(devices)):
                for groups in dict.fromkeys(self._placements(devices, shape)):
                    hoped = [*filter(None, (self._hoped(one, shape) for one in groups))]
                    hoped.sort(key=lambda one: -merit([one.rates]))
                    if hoped:
                        yield Choice(hoped[: self._bounds.most_replicas])

    def planned(self, hoped: Replica) -> Replica | None:
        problem, devices = self._problem, hoped.devices
        memories, given = tuple(one.memory for one in devices), hoped.settings
        if (key := (given, memories)) not in self._planned:
            even = given.laid_out(given.tensor_parallel_size, given.pipeline_parallel_size)
            plan = shares.fitted(problem, even, memories, self._shares(devices))
            self._planned[key] = (plan.settings, plan.tokens) if plan else None
        if not (found := self._planned[key]):
            return None
        settings, tokens = found
        rates = rates_of(problem, self._hardware, devices, settings, tokens)
        return Replica(devices, settings, rates, tokens)

    def _hoped(self, devices: Devices, shape: Shape) -> Replica | None:
        problem = self._problem
        room = sum(shares.room(problem, one.memory) for one in devices)
        if room < problem.whole(devices[0].memory).weights:
            return None
        even = problem.settings.laid_out(*shape)
        settings = shares.with_shares(problem, even, self._shares(devices))
        rates = rates_of(problem, self._hardware, devices, settings)
        return Replica(devices, settings, rates, shares.wanted_tokens(problem))

    def _shares(self, devices: Devices) -> list[float]:
        speeds = [one.speed.overall for one in devices]
        return shares.by_speed(self._problem, [one.memory for one in devices], speeds)

    def _shapes(self, count: int) -> Iterator[Shape]:
        problem, bounds = self._problem, self._bounds
        most = min(count, bounds.most_ranks or count)
        shards = min(
            _MOST_SHARDS, *(one.most_shards for one in (problem.model, problem.draft) if one)
        )
        for stages in range(
            1, 2 if problem.settings.speculation() else min(most, _MOST_STAGES) + 1
        ):
            try:
                problem.settings.laid_out(1, stages).stages_of(problem.model)
            except ModelError:
                return
            shapes = (Shape(n, stages) for n in range(1, min(shards, most // stages) + 1))
            yield from (shape for shape in shapes if bounds.shape in (None, shape))

    def _placements(self, devices: list[HostDevice], shape: Shape) -> Iterator[tuple[Devices, ...]]:
        """Stages within hosts, or across them. Either way, the weakest devices are left over."""
        strongest = sorted(devices, key=lambda one: (-one.speed.overall, -one.memory.free >> 30))
        hosts = dict.fromkeys(one.host for one in strongest)
        by_host = [[one for one in strongest if one.host == host] for host in hosts]
        stages = [
            tuple(own[first : first + shape.shards])
            for own in by_host
            for first in range(0, len(own) - shape.shards + 1, shape.shards)
        ]
        yield self._groups(stages, shape.stages)
        for order in (devices, strongest):
            yield self._groups([(one,) for one in order], shape.shards * shape.stages)

    def _groups(self, parts: list[Devices], count: int) -> tuple[Devices, ...]:
        groups, left = [], list(parts)
        while len(left) >= count:
            taken: list[Devices] = []
            for part in left:
                if len(taken) < count and self._gets_on(part, [*itertools.chain(*taken)]):
                    taken.append(part)
            if len(taken) < count:
                left.pop(0)  # it may be the one that gets on with nobody
                continue
            left = [part for part in left if part not in taken]
            groups.append(tuple(sorted(itertools.chain(*taken), key=self._hardware.devices.index)))
        return tuple(groups)

    def _gets_on(self, part: Devices, others: list[HostDevice]) -> bool:
        connects = all(self._hardware.link(part[0], other) for other in others)
        return connects and self._bounds.allows([*others, *part])


def _reason(
    problem: Problem, hardware: Hardware, best: Choice, second: Choice | None = None
) -> str:
    first, sentences = best.replicas[0], []
    weights = problem.whole(first.devices[0].memory).weights
    if all(shares.room(problem, one.memory) < weights for one in hardware.devices):
        sentences.append("No single device holds the model.")
    if (size := first.settings.tensor_parallel_size) > 1:
        sentences.append(
            f"Its shards talk over {hardware.slowest_link(first.devices[:size]).name}."
        )
    if len(first.devices) > size:
        link = hardware.slowest_link(first.devices)
        sentences.append(f"Its stages talk over {link.name}.")
    elif size == 1 and len(best.replicas) > 1:
        sentences.append("Each device holds the whole model, so no token crosses a link.")
    if first.settings.tensor_shares or first.settings.pipeline_layers:
        sentences.append("The shares follow the devices' speed, as far as their memory allows.")
    used = {one for replica in best.replicas for one in replica.devices}
    if unused := [f"{one.name} on {one.host}" for one in hardware.devices if one not in used]:
        sentences.append(f"It leaves {listed(unused, 4)} spare.")
    if not second:
        return " ".join([*sentences, "No other layout fits."])
    single, loaded = (
        total(one.rates[index] for one in second.replicas)
        / total(one.rates[index] for one in best.replicas)
        for index, total in enumerate[Callable[..., float]]((max, sum))
    )
    tokens = max(one.tokens for one in second.replicas)
    short = f", and would hold only {tokens} tokens" * (tokens < shares.wanted_tokens(problem))
    sentences.append(
        f"The next best, {second.flags}, is estimated to reach {single:.0%} of its speed for one "
        f"request and {loaded:.0%} under load{short}."
    )
    return " ".join(sentences)
