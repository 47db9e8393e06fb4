"""How much of the model each device of a group gets: by its speed, as far as its memory allows."""

from collections.abc import Sequence
from dataclasses import replace

from shardmesh_common.wording import size
from shardmesh_models.sharding import BLOCK_TOKENS
from shardmesh_models.stages import stage_layers
from shardmesh_scheduler.layout.estimates import CACHE_PER_CLIENT, CLIENTS_PER_DEVICE, Problem
from shardmesh_scheduler.memory_plan import Device, MemoryPlan, RankPlan
from shardmesh_scheduler.settings import EngineSettings

# A layout whose cache holds no request of this length is chosen only if no other does.
_LONG_REQUEST = 8192
_TRIES, _STEP = 16, 0.93
_ALIKE = 0.97


def wanted_tokens(problem: Problem) -> int:
    return problem.settings.max_model_len or min(problem.model.context_length, _LONG_REQUEST)


def room(problem: Problem, device: Device) -> int:
    """Its bytes for weights and cache."""
    if device.kind == "cpu":
        return device.free // device.ranks
    share = 1 if problem.settings.kv_cache_memory else problem.settings.gpu_memory_utilization
    return max(0, min(device.free, int(share * device.total)) - problem.whole(device).working)


def shortfall(problem: Problem, devices: Sequence[Device]) -> str:
    """Why the model fits no layout on them, as a sentence."""
    whole, have = problem.whole(devices[0]), sum(room(problem, one) for one in devices)
    needed = whole.weights + _cache_bytes(problem, whole, problem.settings.max_model_len or 0)
    if needed <= have:
        return f"No split of the model, which needs {size(needed)}, fits their {size(have)}."
    return (
        f"The model needs {size(needed)}, which is {size(needed - have)} more than the "
        f"{size(have)} that they have for it."
    )


def by_speed(problem: Problem, devices: Sequence[Device], speeds: Sequence[float]) -> list[float]:
    """Shares that add up to one. A device whose memory is too small for its speed is filled."""
    whole = problem.whole(devices[0])
    load = CLIENTS_PER_DEVICE[devices[0].kind] * len(devices) * CACHE_PER_CLIENT
    needed = whole.weights + _cache_bytes(problem, whole, max(load, wanted_tokens(problem)))
    limits = [max(1, room(problem, one)) / needed for one in devices]
    if sum(limits) <= 1:
        return _evened([limit / sum(limits) for limit in limits])
    shares, left, open_speed = [0.0] * len(devices), 1.0, sum(speeds)
    for index in sorted(range(len(devices)), key=lambda i: limits[i] / speeds[i]):
        shares[index] = min(limits[index], left * speeds[index] / open_speed)
        left, open_speed = left - shares[index], open_speed - speeds[index]
    return _evened(shares)


def with_shares(
    problem: Problem, settings: EngineSettings, shares: Sequence[float]
) -> EngineSettings:
    """It leaves alone the layers or the tensor shares that the operator has set."""
    width = settings.tensor_parallel_size
    stages = [shares[first : first + width] for first in range(0, len(shares), width)]
    totals = _evened([sum(own) for own in stages])
    if len({*totals}) > 1 and not settings.pipeline_layers:
        layers = stage_layers(problem.model, len(stages), shares=totals)
        settings = replace(settings, pipeline_layers=",".join(str(len(one)) for one in layers))
    if any(len({*own}) > 1 for own in stages) and not settings.tensor_shares:
        percent = (max(1, round(100 * one / sum(own))) for own in stages for one in own)
        settings = replace(settings, tensor_shares=",".join(map(str, percent)))
    return settings


def fitted(
    problem: Problem, settings: EngineSettings, devices: Sequence[Device], shares: Sequence[float]
) -> MemoryPlan | None:
    """The rank with the least room gives up some of its share, until a long request fits."""
    rooms, shares, best = [room(problem, one) for one in devices], list(shares), None
    if sum(rooms) < problem.whole(devices[0]).weights:
        return None
    for _ in range(1 if len({*_evened(rooms)}) == 1 else _TRIES):
        plan = problem.plan(with_shares(problem, settings, shares), devices)
        if plan.fits and (not best or plan.tokens > best.tokens):
            best = plan
        if best and best.tokens >= wanted_tokens(problem):
            break
        spare = [
            (space - rank.weights) / rank.block_bytes
            for space, rank in zip(rooms, plan.ranks, strict=True)
        ]
        shares[spare.index(min(spare))] *= _STEP
    return best


def unequal_if_needed(problem: Problem, devices: Sequence[Device]) -> EngineSettings:
    """For a layout that the operator has chosen."""
    settings = problem.settings
    if len(devices) == 1 or problem.plan(settings, devices).fits:
        return settings
    shares = by_speed(problem, devices, [1] * len(devices))
    plan = fitted(problem, settings, devices, shares)
    return plan.settings if plan else settings


def _cache_bytes(problem: Problem, whole: RankPlan, tokens: int) -> int:
    blocks = problem.settings.laid_out(1, 1).kv_layout(problem.model).blocks_needed
    asked = problem.settings.kv_cache_bytes()
    return asked or whole.block_bytes * blocks(tokens or BLOCK_TOKENS) + whole.shard.state_bytes


def _evened(values: Sequence[float]) -> list[float]:
    return [max(values)] * len(values) if min(values) >= _ALIKE * max(values) else list(values)
