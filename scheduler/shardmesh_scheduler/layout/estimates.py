"""How fast a layout would be. It is coarse, and serves only to compare layouts."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from shardmesh_models.memory import weights_per_token
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.architecture import Architecture
from shardmesh_scheduler.layout.hardware import Hardware, HostDevice, Link
from shardmesh_scheduler.memory_plan import Device, MemoryPlan, RankPlan
from shardmesh_scheduler.settings import EngineSettings

# The load for which layouts are compared.
PROMPT_TOKENS, ANSWER_TOKENS = 512, 128
CLIENTS_PER_DEVICE = {"cpu": 8, "cuda": 64}
CACHE_PER_CLIENT = 1024  # tokens
_LAYER_SECONDS = 20e-6  # of launches and calls, which no split makes fewer
_WAITING = 1.05  # the ranks of a stage never finish at quite the same time
_BUBBLES = 1.1  # nor is every stage of a pipeline always busy


class Rates(NamedTuple):
    """In tokens a second."""

    single: float  # of one request that runs alone
    loaded: float  # of all together


def merit(rates: Sequence[Rates]) -> float:
    """Of some replicas. A request that is alone goes to the fastest."""
    return math.sqrt(max((one.single for one in rates), default=0) * sum(r.loaded for r in rates))


@dataclass(frozen=True)
class Problem:
    """A model that is to be laid out, with the operator's settings."""

    model: Architecture
    settings: EngineSettings
    stored_dtype: str
    draft: Architecture | None = None

    def plan(self, settings: EngineSettings, devices: Sequence[Device]) -> MemoryPlan:
        return MemoryPlan(self.model, settings, devices, self.stored_dtype, self.draft)

    def whole(self, device: Device) -> RankPlan:
        """The model on one such device, whether or not it fits."""
        key = replace(device, total=0, free=0, ranks=1, sharers=1)
        if key not in self._wholes:
            self._wholes[key] = self.plan(self.settings.laid_out(1, 1), [key]).ranks[0]
        return self._wholes[key]

    @cached_property
    def values_per_token(self) -> int:
        return weights_per_token(Shard(self.model, 0, 1))

    @cached_property
    def _wholes(self) -> dict[Device, RankPlan]:
        return {}


@dataclass(frozen=True)
class _Stage:
    problem: Problem
    devices: Sequence[HostDevice]
    shares: Sequence[int]
    layers: range
    inside: Link | None
    onward: Link | None  # to the next stage

    def seconds(self, rows: float, sampled: float) -> float:
        model, is_cpu = self.problem.model, self.devices[0].kind == "cpu"
        head, part = model.head_outputs * model.hidden_size, len(self.layers) / len(model.layers)
        weights = self.problem.whole(self.devices[0].memory).weights
        in_layers = max(weights / 2, weights - 2 * head * (1 if model.tied_embeddings else 2))
        if experts := model.experts:
            in_layers *= 1 - (1 - experts.chosen / experts.number) ** rows
        read, flop = part * in_layers, 2 * part * self.problem.values_per_token * rows
        if not self.onward:
            read, flop = read + 2 * head, flop + 2 * head * sampled
        work = max(
            share * max(read / one.speed.bytes_per_second, flop / one.speed.flops)
            for one, share in zip(self.devices, self.shares, strict=True)
        ) / sum(self.shares)
        seconds, value = work + len(self.layers) * _LAYER_SECONDS, 4 if is_cpu else 2
        hidden = rows * model.hidden_size * value
        if self.onward:
            seconds += self.onward.latency + hidden / self.onward.bytes_per_second
        if link := self.inside:
            # In a layer, CPUs gather four times, once the MLP's neurons. GPUs all-reduce twice.
            size = len(self.devices)
            waits, sent = (4, 7 * hidden) if is_cpu else (4 * math.log2(size), 4 * hidden)
            sent = sent * len(self.layers) + (
                0 if self.onward else sampled * model.vocab_size * value
            )
            seconds = _WAITING * seconds + len(self.layers) * waits * link.latency
            seconds += sent * (size - 1) / size / link.bytes_per_second
        return seconds


def rates_of(
    problem: Problem,
    hardware: Hardware,
    devices: Sequence[HostDevice],
    settings: EngineSettings,
    cache_tokens: float = math.inf,
) -> Rates:
    size, shares = settings.tensor_parallel_size, settings.rank_shares() or [1] * len(devices)
    parts = [devices[first : first + size] for first in range(0, len(devices), size)]
    stages = [
        _Stage(
            *(problem, own, shares[index * size :][:size], layers),
            hardware.slowest_link(own) if size > 1 else None,
            hardware.slowest_link([own[0], following[0]]) if following else None,
        )
        for index, (own, following, layers) in enumerate(
            itertools.zip_longest(parts, parts[1:], settings.stages_of(problem.model))
        )
    ]
    kind = devices[0].kind
    wanted = min(CLIENTS_PER_DEVICE[kind] * len(devices), settings.sequences(kind))
    clients = max(1, min(wanted, cache_tokens / CACHE_PER_CLIENT))
    rows = max(1, clients / len(stages))  # of a microbatch
    prefill = max(stage.seconds(PROMPT_TOKENS, 1) for stage in stages)
    decode = len(stages) * max(stage.seconds(rows, rows) for stage in stages) / clients
    single = 1 / sum(stage.seconds(1, 1) for stage in stages)
    request = (prefill + ANSWER_TOKENS * decode) * (_BUBBLES if stages[1:] else 1)
    return Rates(single, ANSWER_TOKENS / request)
