"""`shardmesh plan`: what each rank would hold, without loading anything."""

import json
from collections.abc import Callable
from typing import Any, Literal

from shardmesh_cli import flags, output
from shardmesh_cli.extras import require_extra
from shardmesh_common.errors import OperatorError
from shardmesh_common.wording import size
from shardmesh_models.families.config import named_dtype
from shardmesh_models.specs.fallback import Fallback
from shardmesh_models.specs.vision import PROCESSOR_KEY
from shardmesh_scheduler.memory_plan import Device, MemoryPlan, RankPlan, draft_of, span
from shardmesh_scheduler.settings import EngineSettings, parse_size


def plan(
    model: flags.Model,
    *,
    engine: flags.Engine = EngineSettings(),
    device: Literal["auto", "cpu", "cuda"] = "auto",
    device_memory: str | None = None,
    as_json: flags.Json = False,
    config: flags.Config = None,
) -> None:
    """Show how a model would be split and what would fit. Reads only its config and headers.

    Parameters
    ----------
    device
        What ranks run on. auto takes this host's GPUs, or cuda if --device-memory is given.
    device_memory
        The memory of each rank's device, such as 80GiB. Default: read from this host.
    """
    require_extra("scheduler")
    from shardmesh_models.checkpoints.sources import stored_dtype
    from shardmesh_scheduler.served_model import checked_model, draft_source, find_model

    engine.check()
    count, each = engine.data_parallel_size * engine.group_size, engine.group_size
    devices = _devices(device, device_memory, count)
    source, model_config = find_model(model, engine)
    if source.file_names and all(name.endswith("config.json") for name in source.file_names):
        model_config.setdefault(PROCESSOR_KEY, {})  # the whole model will take images
    if isinstance(architecture := checked_model(model_config, engine), Fallback):
        raise OperatorError(
            f"Only the built-in decoder can be planned, and {architecture.why}. "
            f"`shardmesh serve` finds out whether transformers can run {architecture.name}."
        )
    dtype = None if engine.load_format == "dummy" else stored_dtype(source, architecture)
    dtype, draft = dtype or named_dtype(model_config), None
    if (speculation := engine.speculation()) and speculation.model:
        draft_config = draft_source(speculation.model, architecture, engine).config_json
        draft = draft_of(json.loads(draft_config), engine)
    placed = [devices[i % len(devices)] for i in range(count)]
    groups = dict.fromkeys(tuple(placed[first : first + each]) for first in range(0, count, each))
    plans = [MemoryPlan(architecture, engine, group, dtype, draft) for group in groups]
    # Replicas differ only in what is free on their GPUs. The one with the least room is shown.
    found = min(plans, key=lambda one: (all(rank.fits for rank in one.ranks), one.tokens))

    report = _report(model, found)
    if as_json:
        print(json.dumps(report))
    else:
        is_this_host = device_memory is None and devices[0].kind == "cpu"
        advice = _numa_advice(count) if is_this_host else []
        output.show(_render(model, found) + advice, output.diagnoses(report["diagnoses"]))
    if not report["fits"]:
        raise SystemExit(1)


def _devices(kind: str, memory: str | None, ranks: int) -> list[Device]:
    """Ranks beyond this host's GPUs are taken to be on hosts like it."""
    if memory is not None:
        given = parse_size(memory, "--device-memory")
        return [Device("cpu" if kind == "cpu" else "cuda", given, given)]
    require_extra("worker")
    from shardmesh_worker.agent.devices import choose_devices
    from shardmesh_worker.agent.facts import host_facts

    is_cpu = kind == "cpu" or choose_devices("auto", None) == ["cpu"]
    if is_cpu and kind == "cuda":
        raise OperatorError("torch can use no GPU here. To plan for one, pass --device-memory.")
    facts = host_facts(None, with_gpus=not is_cpu)
    if is_cpu:
        free = facts.memory_available
        return [Device("cpu", free, free, ranks, ranks, facts.has_cpu_kernels)]
    if not all(gpu.memory for gpu in facts.gpus):
        raise OperatorError("The driver does not report the GPUs' memory. Pass --device-memory.")
    return [Device("cuda", gpu.memory, gpu.memory_free) for gpu in facts.gpus]


def _numa_advice(ranks: int) -> list[output.Part]:
    from shardmesh_worker import numa

    words = numa.advice(numa.usable_nodes(), ranks)
    return [output.line(words)] if words else []


def _report(model: str, plan: MemoryPlan) -> dict[str, Any]:
    ranks, diagnoses = plan.ranks, []
    if short := next((rank for rank in ranks if not rank.fits), None):
        cause, fix = plan.shortfall(short)
        message = f"Rank {ranks.index(short)} {cause}"
        diagnoses.append({"code": "out-of-memory", "hosts": [], "message": message, "fix": fix})
    requests = {} if short else plan.requests()
    return {
        "model": model,
        "fits": not short,
        "replicas": plan.settings.data_parallel_size,
        "ranks": [
            {
                "rank": number,
                "layers": list(rank.shard.layers),
                "device": rank.device.kind,
                "query_heads": list(rank.shard.heads.queries),
                "kv_heads": list(rank.shard.heads.kvs),
                "budget_bytes": rank.budget,
                "weight_bytes": rank.weights,
                "working_bytes": rank.working,
                "kv_cache_bytes": rank.kv_cache,
                "kv_cache_is_latent": rank.has_latents,
                "state_bytes": rank.states,
                "state_slots": rank.state_slots,
                "whole_experts": list(rank.experts or ()),
            }
            for number, rank in enumerate(ranks)
        ],
        "kv_cache_tokens": 0 if short else plan.tokens,
        "requests": [{"length": length, "count": count} for length, count in requests.items()],
        "diagnoses": diagnoses,
    }


def _render(model: str, plan: MemoryPlan) -> list[output.Part]:
    ranks, is_gpu = plan.ranks, plan.devices[0].kind == "cuda"
    first, replicas = ranks[0], plan.settings.data_parallel_size
    cache = "latent cache" if first.has_latents else "KV cache"
    columns: list[tuple[str, object, Callable[[RankPlan], str]]] = [
        ("Layers", not first.shard.is_last, lambda rank: span(rank.shard.layers)),
        ("Query heads", True, lambda rank: span(rank.shard.heads.queries)),
        ("KV heads", not first.has_latents, lambda rank: span(rank.shard.heads.kvs)),
        ("Experts", first.experts, lambda rank: span(rank.experts or range(1))),
        ("May take", True, lambda rank: size(rank.budget)),
        ("Weights", True, lambda rank: size(rank.weights)),
        (cache[0].upper() + cache[1:], True, lambda rank: size(rank.kv_cache)),
        ("States", plan.state_slots, lambda rank: size(rank.states)),
        ("Working", is_gpu, lambda rank: size(rank.working)),
    ]
    shown = {head: cell for head, is_shown, cell in columns if is_shown}
    rows = [[number, *(cell(rank) for cell in shown.values())] for number, rank in enumerate(ranks)]
    where = f"{len(ranks)} {'GPU' if is_gpu else 'CPU'} rank(s)"
    parts: list[output.Part] = [
        output.line(f"{model} on {where}{f', in each of {replicas} replicas' * (replicas > 1)}"),
        output.table(["Rank", *shown], rows),
        output.line(
            f"The {cache} is reserved at start. Working memory is an estimate; ranks measure it."
            if is_gpu
            else f"The {cache} takes memory only as it fills."
        ),
    ]
    if plan.draft or plan.model.mtp:
        drafter = "draft model" if plan.draft else "multi-token prediction head"
        parts.append(output.line(f"The weights and the cache include the {drafter}."))
    if all(rank.fits for rank in ranks):
        holds = f"{'Each replica' if replicas > 1 else 'It'} holds {plan.tokens} tokens"
        if slots := plan.state_slots:
            holds += f", and {slots} recurrent states for running requests and cached prefixes"
        parts.append(output.line(f"{holds}."))
        parts.append(
            output.table(["Tokens a request", "Requests at once"], plan.requests().items())
        )
    return parts
