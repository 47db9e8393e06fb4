"""A LoRA adapter as PEFT writes it, checked against the model and read without torch."""

import hashlib
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from shardmesh_models.checkpoints.adapter_experts import fused_experts, is_parameter
from shardmesh_models.checkpoints.headers import FLOATS, StoredTensor, read_bytes, read_header
from shardmesh_models.checkpoints.names import own_name
from shardmesh_models.errors import ModelError
from shardmesh_models.json_files import read_object
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.architecture import Architecture, LoraLimits
from shardmesh_models.specs.lora import adaptable_pieces, is_routed

_log = logging.getLogger(__name__)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MERGE = "Merge the adapter into the model with PEFT's merge_and_unload, and serve that."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
# The keys of the config that are applied, or whose effect the tensors show, or that only train.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "peft_type", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "target_parameters",
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "init_lora_weights", "runtime_config"),
    *("megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_NOT_APPLIED = (
    *("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# The others also change the base model's weights, each time that PEFT loads the adapter.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
# The highest bytes of numbers that are finite, and below 2^17.
_SOUND_BYTES = {
    dtype: bytes(byte for byte in range(256) if byte & 0x7F < limit)
    for dtype, limit in {"float16": 0x7C, "bfloat16": 0x48, "float32": 0x48}.items()
}


class Factors(NamedTuple):
    """As the message LoraFactors."""

    module: str
    rank: int
    scale: float
    dtype: str
    a: bytes
    b: bytes


class Adapter(NamedTuple):
    digest: str
    groups: list[list[Factors]]  # each has a layer's own modules, or an expert's
    has_experts: bool = False  # routed ones, or their router

    @property
    def rank(self) -> int:
        return max(one.rank for group in self.groups for one in group)

    @property
    def nbytes(self) -> int:
        return sum(len(one.a) + len(one.b) for group in self.groups for one in group)


class _Module(NamedTuple):
    shape: tuple[int, ...]
    group: tuple[int, int]  # its layer, and its expert or -1
    is_routed: bool


class _Pair(NamedTuple):
    path: str  # its module, by PEFT's name
    a: StoredTensor
    b: StoredTensor


def weights_file(names: list[str], place: str) -> str:
    if not (found := [name for name in ADAPTER_WEIGHTS if name in names]):
        raise ModelError(f"{place} has no {ADAPTER_WEIGHTS[0]}. Name a folder that PEFT has saved.")
    return found[0]


def read_adapter(weights: Path, model: Architecture, limits: LoraLimits) -> Adapter:
    """`weights` has the adapter's config beside it."""
    config = _checked_config(weights.with_name(ADAPTER_CONFIG))
    modules, found = _modules(model), dict[str, Factors]()
    for name, pair in _pairs(weights).items():
        for one in _factors(name, pair, config, model, modules, limits.rank):
            found[one.module] = one
    has_experts = any(modules[name].is_routed for name in found)
    if has_experts and not limits.experts:
        raise ModelError(
            f"The adapter in {weights.parent} changes routed experts or their router, for which "
            "ranks must reserve more memory. Start the scheduler with --lora-experts."
        )
    groups, digest = dict[tuple[int, int], list[Factors]](), hashlib.sha256()
    for name in filter(found.__contains__, modules):
        groups.setdefault(modules[name].group, []).append(one := found[name])
        for part in (repr(one[:4]).encode(), one.a, one.b):
            digest.update(part)
    return Adapter(digest.hexdigest()[:32], [*groups.values()], has_experts)


def _modules(model: Architecture) -> dict[str, _Module]:
    whole, found = Shard(replace(model, lora=LoraLimits(experts=True)), 0, 1), {}
    for index in range(len(model.layers)):
        for role, piece in adaptable_pieces(whole, index).items():
            for expert in piece.experts:
                group = index, expert if role.startswith("expert_") else -1
                name = model.prefix(index) + piece.module.format(expert)
                found[name] = _Module(piece.shape, group, is_routed(role))
    return found


def _factors(
    name: str,
    pair: _Pair,
    config: dict[str, Any],
    model: Architecture,
    modules: dict[str, _Module],
    most_rank: int,
) -> Iterator[Factors]:
    (path, a, b), file = pair, pair.a.file.with_name(ADAPTER_CONFIG)
    if name not in modules:  # transformers 5 has renamed Mixtral's block
        name = name.replace(".mlp.", ".block_sparse_moe.")
    fused = fused_experts(name, path, config, model)
    if (fused.modules[0].format(0) if fused else name) not in modules:
        raise ModelError(
            f"{a.file} changes {own_name(path)[:200]}, which is not an attention or MLP matrix "
            f"that this model can adapt. Check that it was trained on this model. If so: {_MERGE}"
        )
    if not fused:
        key = f"{path}.weight" if is_parameter(config, f"{path}.weight") else path
        rank, scale = _rank_and_scale(config, key, file)
        _check_shapes(a, b, rank, modules[name].shape, most_rank)
        yield Factors(name, rank, scale, a.dtype, _numbers(a), _numbers(b))
        return
    rank, scale = _rank_and_scale(config, fused.parameter, file)
    is_swapped = fused.is_swapped(config, a.shape[-1] if a.shape else 0)
    shape = (fused.inputs, fused.outputs) if is_swapped else (fused.outputs, fused.inputs)
    _check_shapes(a, b, rank, shape, most_rank, fused.number)
    for expert in fused.split(_numbers(a), _numbers(b), rank, is_swapped=is_swapped):
        for module, first, second in expert:
            yield Factors(module, rank, scale, a.dtype, first, second)


def _checked_config(file: Path) -> dict[str, Any]:
    config = read_object(file)
    if (kind := str(config.get("peft_type", "LORA"))).upper() != "LORA":
        raise ModelError(f"{file} has the peft_type {kind[:40]}, and only LORA is built in.")
    unapplied = [name for name in _NOT_APPLIED if config.get(name)]
    unapplied += ["bias"] * (config.get("bias") not in (None, "none"))
    unapplied += ["init_lora_weights"] * (config.get("init_lora_weights") not in _PLAIN_STARTS)
    if unapplied:
        name, value = unapplied[0], repr(config[unapplied[0]])[:100]
        what = "DoRA" if name == "use_dora" else "That"
        raise ModelError(f"{file} sets {name} to {value}. {what} is not applied. {_MERGE}")
    if unknown := sorted(name for name in config.keys() - _UNDERSTOOD if config[name]):
        _log.warning("%s sets %.100r, which is not known and is ignored.", file, unknown)
    return config


def _pairs(weights: Path) -> dict[str, _Pair]:
    """By their modules' own names."""
    found: dict[str, dict[str, StoredTensor]] = {}
    for tensor in read_header(weights):
        if not (match := _FACTOR.fullmatch(tensor.key)):
            raise ModelError(f"{weights} has {tensor.key[:200]}, which is not applied. {_MERGE}")
        if found.setdefault(match[1], {}).setdefault(match[2], tensor) is not tensor:
            raise ModelError(f"{weights} has several adapters. Save each in a folder of its own.")
    if not found or any(len(both) < 2 for both in found.values()):
        raise ModelError(f"{weights} lacks a lora_A or a lora_B. Save the adapter again.")
    return {
        own_name(f"{path}.").removesuffix("."): _Pair(path, both["A"], both["B"])
        for path, both in found.items()
    }


def _rank_and_scale(config: dict[str, Any], path: str, file: Path) -> tuple[int, float]:
    def setting(name: str, patterns: str) -> float:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.search(r"\)[*+{]", pattern):  # matching could take for ever
                raise ValueError(f"{patterns} repeats a group")
            if re.fullmatch(rf"(.*\.)?({pattern})", path):
                return float(value)
        return float(config.get(name, 8))

    try:
        rank, alpha = int(setting("r", "rank_pattern")), setting("lora_alpha", "alpha_pattern")
        if not abs(scale := alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)) < 1e6:
            raise ValueError("lora_alpha is out of range")
    except (ArithmeticError, AttributeError, TypeError, ValueError, re.error) as error:
        raise ModelError(
            f"{file} has a wrong r, lora_alpha, rank_pattern or alpha_pattern: {str(error)[:100]}."
        ) from None
    return rank, scale


def _check_shapes(
    a: StoredTensor,
    b: StoredTensor,
    rank: int,
    shape: tuple[int, ...],
    most_rank: int,
    experts: int = 1,
) -> None:
    for tensor, expected in ((a, (experts * rank, shape[1])), (b, (shape[0], experts * rank))):
        if tensor.shape != expected:
            raise ModelError(
                f"{tensor.key} has shape {tensor.shape} instead of {expected}. Check that the "
                f"adapter in {a.file.parent} was trained on this model, with its {ADAPTER_CONFIG}."
            )
        if tensor.dtype not in FLOATS or tensor.dtype != a.dtype:
            raise ModelError(f"{tensor.key} in {a.file} has the unsupported type {tensor.dtype}.")
    if rank > most_rank:
        raise ModelError(
            f"The adapter in {a.file.parent} has rank {rank}, and --max-lora-rank allows "
            f"{most_rank}. Raise that flag of the scheduler."
        )


def _numbers(tensor: StoredTensor) -> bytes:
    data, size = read_bytes(tensor), 4 if tensor.dtype == "float32" else 2
    if data[size - 1 :: size].translate(None, _SOUND_BYTES[tensor.dtype]):
        raise ModelError(
            f"{tensor.key} in {tensor.file} has NaN or huge values, so its training has diverged. "
            "Use an earlier checkpoint."
        )
    return data
