"""`shardmesh plan`: what each rank would hold, without loading anything."""

import json
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from shardmesh_cli import flags, output
from shardmesh_cli.commands.plan_devices import hardware_to_plan, planned
from shardmesh_cli.extras import require_extra
from shardmesh_common.errors import OperatorError
from shardmesh_common.wording import size
from shardmesh_models.families.config import named_dtype
from shardmesh_models.specs.fallback import Fallback
from shardmesh_models.specs.vision import PROCESSOR_KEY
from shardmesh_scheduler.layout.estimates import Problem
from shardmesh_scheduler.layout.shares import shortfall
from shardmesh_scheduler.memory_plan import MemoryPlan, RankPlan, draft_of, span
from shardmesh_scheduler.settings import EngineSettings


def plan(
    model: flags.Model,
    *,
    engine: flags.Engine = EngineSettings(),
    device: Literal["auto", "cpu", "cuda"] = "auto",
    device_memory: str | None = None,
    host_devices: str | None = None,
    network: str = "10Gbit",
    as_json: flags.Json = False,
    config: flags.Config = None,
) -> None:
    """Show how a model would be split and what would fit. Reads only its config and headers.

    Parameters
    ----------
    device
        What ranks run on. auto takes this host's GPUs, or cuda for devices that are described.
    device_memory
        The memory of each rank's device, such as 80GiB. Default: read from this host.
    host_devices
        Each host's devices, such as 4x24GB,4x24GB or 80GB+2x24GB or 8x80GB+nvlink. A device that
        is twice as fast as the others is written 80GB@2.
    network
        The link between those hosts, such as 25Gbit, or 1Gbit,5ms with its round trip, or rdma.
    """
    require_extra("scheduler")
    from shardmesh_models.checkpoints.sources import stored_dtype
    from shardmesh_scheduler.served_model import checked_model, draft_source, find_model

    engine.check()
    hosts = host_devices
    count, is_auto = engine.data_parallel_size * engine.group_size, bool(engine.layout)
    hardware = hardware_to_plan(device, device_memory, hosts, network, count, is_auto=is_auto)
    if hosts and not is_auto and (described := len(hardware.devices)) < count:
        raise OperatorError(
            f"--host-devices describes {described} device(s), and this layout needs {count}."
        )
    source, model_config, _ = find_model(model, engine)
    if source.file_names and all(name.endswith("config.json") for name in source.file_names):
        model_config.setdefault(PROCESSOR_KEY, {})  # the whole model will take images
    if isinstance(architecture := checked_model(model_config, engine), Fallback):
        raise OperatorError(
            f"Only the built-in decoder can be planned, and {architecture.why}. "
            f"`shardmesh serve` finds out whether transformers can run {architecture.name}."
        )
    engine = engine.for_model(architecture)
    dtype = None if engine.load_format == "dummy" else stored_dtype(source, architecture)
    dtype, draft = dtype or named_dtype(model_config), None
    if (speculation := engine.speculation()) and speculation.model:
        draft_config = draft_source(speculation.model, architecture, engine).config_json
        draft = draft_of(json.loads(draft_config), engine)
    problem = Problem(architecture, engine, dtype, draft)
    if not (found := planned(problem, hardware)):
        _show_no_fit(model, shortfall(problem, [one.memory for one in hardware.devices]), as_json)

    report = _report(model, found.plan)
    report.update(layout=found.flags, reason=found.reason)
    for rank, one in zip(report["ranks"], found.devices, strict=True):
        rank["host"] = one.host
    if as_json:
        print(json.dumps(report))
    else:
        parts = _render(model, found.plan, [one.host for one in found.devices if hosts])
        if found.reason:
            parts.insert(0, output.line(f"The layout is {found.flags}. {found.reason}"))
        if not (device_memory or hosts) and found.devices[0].kind == "cpu":
            parts += _numa_advice(count)
        output.show(parts, output.diagnoses(report["diagnoses"]))
    if not report["fits"]:
        raise SystemExit(1)


def _show_no_fit(model: str, why: str, as_json: bool) -> NoReturn:
    fix = "Add devices, or use a quantized checkpoint or a smaller model."
    message = f"No layout fits these devices. {why}"
    diagnoses = [{"code": "out-of-memory", "hosts": [], "message": message, "fix": fix}]
    if as_json:
        empty = {"replicas": 0, "ranks": [], "kv_cache_tokens": 0, "requests": []}
        unchosen = {"layout": "", "reason": "", "diagnoses": diagnoses}
        print(json.dumps({"model": model, "fits": False, **empty, **unchosen}))
    else:
        output.show(output.diagnoses(diagnoses))
    raise SystemExit(1)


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


def _render(model: str, plan: MemoryPlan, hosts: list[str]) -> list[output.Part]:
    ranks, is_gpu = plan.ranks, plan.devices[0].kind == "cuda"
    first, replicas = ranks[0], plan.settings.data_parallel_size
    cache = "latent cache" if first.has_latents else "KV cache"
    columns: list[tuple[str, object, Callable[[RankPlan], str]]] = [
        ("Host", hosts, lambda rank: hosts[ranks.index(rank)]),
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
    if plan.fits:
        holds = f"{'Each replica' if replicas > 1 else 'It'} holds {plan.tokens} tokens"
        if slots := plan.state_slots:
            holds += f", and {slots} recurrent states for running requests and cached prefixes"
        parts.append(output.line(f"{holds}."))
        parts.append(
            output.table(["Tokens a request", "Requests at once"], plan.requests().items())
        )
    return parts
