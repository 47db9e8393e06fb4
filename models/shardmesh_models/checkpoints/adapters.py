"""A LoRA adapter as PEFT writes it, checked against the model and read without torch."""

import hashlib
import logging
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from shardmesh_models.checkpoints.headers import FLOATS, StoredTensor, read_bytes, read_header
from shardmesh_models.checkpoints.names import own_name
from shardmesh_models.errors import ModelError
from shardmesh_models.json_files import read_object
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.architecture import Architecture
from shardmesh_models.specs.lora import adaptable_pieces

_log = logging.getLogger(__name__)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MERGE = "Merge the adapter into the model with PEFT's merge_and_unload, and serve that."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
# The keys of the config that are applied, or whose effect the tensors show, or that only train.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "peft_type", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "init_lora_weights", "runtime_config"),
    *("megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_NOT_APPLIED = (
    *("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
_BETTER_KNOWN_AS = {"use_dora": "DoRA", "target_parameters": "LoRA on routed experts"}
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
    layers: list[list[Factors]]  # those that it changes

    @property
    def rank(self) -> int:
        return max(one.rank for layer in self.layers for one in layer)

    @property
    def nbytes(self) -> int:
        return sum(len(one.a) + len(one.b) for layer in self.layers for one in layer)


def weights_file(names: list[str], place: str) -> str:
    if not (found := [name for name in ADAPTER_WEIGHTS if name in names]):
        raise ModelError(f"{place} has no {ADAPTER_WEIGHTS[0]}. Name a folder that PEFT has saved.")
    return found[0]


def read_adapter(weights: Path, model: Architecture, most_rank: int) -> Adapter:
    """`weights` has the adapter's config beside it."""
    config = _checked_config(file := weights.with_name(ADAPTER_CONFIG))
    pairs, layers, digest = _pairs(weights), [], hashlib.sha256()
    shapes = [_shapes(model, index) for index in range(len(model.layers))]
    if others := pairs.keys() - {module for layer in shapes for module in layer}:
        raise ModelError(
            f"{weights} changes {min(others)[:200]}, which is not an attention or MLP matrix that "
            f"this model can adapt. Check that it was trained on this model. If so: {_MERGE}"
        )
    for layer in shapes:
        found = []
        for module in filter(pairs.__contains__, layer):
            path, a, b = pairs[module]
            rank, scale = _rank_and_scale(config, path, file)
            _check_shapes(a, b, rank, layer[module], most_rank)
            found.append(one := Factors(module, rank, scale, a.dtype, _numbers(a), _numbers(b)))
            for part in (repr(one[:4]).encode(), one.a, one.b):
                digest.update(part)
        layers += [found] if found else []
    return Adapter(digest.hexdigest()[:32], layers)


def _shapes(model: Architecture, index: int) -> dict[str, tuple[int, ...]]:
    pieces = adaptable_pieces(Shard(model, 0, 1), index).values()
    return {model.prefix(index) + piece.module: piece.shape for piece in pieces}


def _checked_config(file: Path) -> dict[str, Any]:
    config = read_object(file)
    if (kind := str(config.get("peft_type", "LORA"))).upper() != "LORA":
        raise ModelError(f"{file} has the peft_type {kind[:40]}, and only LORA is built in.")
    unapplied = [name for name in _NOT_APPLIED if config.get(name)]
    unapplied += ["bias"] * (config.get("bias") not in (None, "none"))
    unapplied += ["init_lora_weights"] * (config.get("init_lora_weights") not in _PLAIN_STARTS)
    if unapplied:
        name, value = unapplied[0], repr(config[unapplied[0]])[:100]
        what = _BETTER_KNOWN_AS.get(name, "That")
        raise ModelError(f"{file} sets {name} to {value}. {what} is not applied. {_MERGE}")
    if unknown := sorted(name for name in config.keys() - _UNDERSTOOD if config[name]):
        _log.warning("%s sets %.100r, which is not known and is ignored.", file, unknown)
    return config


def _pairs(weights: Path) -> dict[str, tuple[str, StoredTensor, StoredTensor]]:
    """By module: its name for PEFT, and its two factors."""
    found: dict[str, dict[str, StoredTensor]] = {}
    for tensor in read_header(weights):
        if not (match := _FACTOR.fullmatch(tensor.key)):
            raise ModelError(f"{weights} has {tensor.key[:200]}, which is not applied. {_MERGE}")
        if found.setdefault(match[1], {}).setdefault(match[2], tensor) is not tensor:
            raise ModelError(f"{weights} has several adapters. Save each in a folder of its own.")
    if not found or any(len(both) < 2 for both in found.values()):
        raise ModelError(f"{weights} lacks a lora_A or a lora_B. Save the adapter again.")
    return {
        own_name(f"{path}.").removesuffix("."): (path, both["A"], both["B"])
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
    a: StoredTensor, b: StoredTensor, rank: int, shape: tuple[int, ...], most_rank: int
) -> None:
    for tensor, expected in ((a, (rank, shape[1])), (b, (shape[0], rank))):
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
