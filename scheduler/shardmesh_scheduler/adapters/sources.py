"""Finds and reads an adapter, in a folder or on the hub."""

import contextlib
import fnmatch
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardmesh_models.checkpoints.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Adapter,
    read_adapter,
    weights_file,
)
from shardmesh_models.checkpoints.files import NoWeights, checkpoint_files
from shardmesh_models.checkpoints.sources import Source, download_weights, find_small_files
from shardmesh_models.errors import ModelError
from shardmesh_models.json_files import read_object
from shardmesh_models.specs.architecture import Architecture, LoraLimits
from shardmesh_protos.v1.dispatch_pb2 import AdapterEntry, ModelCard
from shardmesh_scheduler.settings import MOST_LORA_RANK, EngineSettings

_log = logging.getLogger(__name__)
ANY_SOURCE = "*"


class NamedAdapter(NamedTuple):
    entry: AdapterEntry
    content: Adapter


def fetch(asked: AdapterEntry, model: Architecture, limits: LoraLimits) -> NamedAdapter:
    source = find_small_files(asked.location, asked.commit or None, ADAPTER_CONFIG)
    names = source.file_names or os.listdir(source.folder)
    if ADAPTER_CONFIG not in names:
        raise ModelError(
            f"{source.location} has no {ADAPTER_CONFIG}. Name a folder that PEFT has saved."
        )
    file = weights_file(names, source.location)
    if source.commit:
        download_weights(source.location, source.commit, [file], lambda _: None)
    content = read_adapter(source.folder / file, model, limits)
    if asked.digest not in ("", content.digest):
        raise ModelError(
            f"The files in {source.location} have changed since {asked.name} was loaded. Put the "
            "old ones back, or load it again with load_inplace."
        )
    found = {"location": source.location, "commit": source.commit, "digest": content.digest}
    return NamedAdapter(AdapterEntry(name=asked.name, stamp=asked.stamp, **found), content)


def of_flags(
    card: ModelCard, model: Architecture, settings: EngineSettings, *, may_lack: bool
) -> tuple[NamedAdapter, ...]:
    """With `may_lack`, one that cannot be read does not keep the others from being served."""
    if taken := settings.adapters().keys() & {card.name, *card.aliases}:
        raise ModelError(f"--lora-modules: {min(taken)} is the model's own name. Choose another.")
    asked = [AdapterEntry(name=name, location=at) for name, at in settings.adapters().items()]
    limits, found = LoraLimits(rank=settings.max_lora_rank or MOST_LORA_RANK, experts=True), []
    for entry in asked + [card.own_adapter] * card.HasField("own_adapter"):
        try:
            found.append(fetch(entry, model, limits))
        except ModelError as error:
            if not may_lack or entry.name == card.name:
                raise ModelError(f"The adapter {entry.name} cannot be served. {error}") from None
            _log.warning("The adapter %s is not served any more. %s", entry.name, error)
    return tuple(found)


def base_model_of(source: Source) -> Source | None:
    """If the source is an adapter, the model that its config names."""
    if not (file := source.folder / ADAPTER_CONFIG).exists():
        return None
    names = source.file_names or os.listdir(source.folder)
    with contextlib.suppress(NoWeights):
        checkpoint_files([name for name in names if name not in ADAPTER_WEIGHTS], source.location)
        _log.warning(
            "%s has an adapter beside full weights. Only the weights are served. Unless they "
            "include it already, add --lora-modules NAME=%s.",
            *(source.location, source.location),
        )
        return None
    config = read_object(file)
    fix = "Serve the base model with --lora-modules NAME=ADAPTER instead."
    if not (name := config.get("base_model_name_or_path")) or not isinstance(name, str):
        raise ModelError(f"{file} names no base_model_name_or_path. {fix}")
    _log.info("%s is an adapter, and is served on %s", source.location, name)
    try:
        return find_small_files(name, str(config.get("revision") or "") or None)
    except ModelError as error:
        raise ModelError(f"{file} names the base model {name}. {error} {fix}") from None


def allowed_location(location: str, sources: Sequence[str]) -> str:
    """A refusal is the same whether or not the place exists, so that it tells a client nothing."""
    if ANY_SOURCE in sources:
        return location
    roots = [Path(os.path.realpath(os.path.expanduser(one))) for one in sources if _is_path(one)]
    folder = Path(os.path.realpath(location))
    files = (Path(os.path.realpath(folder / name)) for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS))
    if all(any(map(file.is_relative_to, roots)) for file in (folder, *files)):
        return str(folder)
    names = [one for one in sources if not _is_path(one)]
    is_hub_name = location.count("/") <= 1 and ".." not in location and not _is_path(location)
    if is_hub_name and any(fnmatch.fnmatchcase(location, name) for name in names):
        return location
    raise ModelError(
        "It is not among the scheduler's --allowed-lora-sources, or it links to a file that is not."
    )


def _is_path(location: str) -> bool:
    return location.startswith(("/", ".", "~")) or os.path.exists(location)
