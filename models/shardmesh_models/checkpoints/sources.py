"""Finding a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import functools
import io
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    hf_hub_download,
    model_info,
    parse_safetensors_file_metadata,
    try_to_load_from_cache,
)
from huggingface_hub.utils import disable_progress_bars, validate_repo_id  # type: ignore[attr-defined]
from tqdm import tqdm

from shardmesh_models.checkpoints.adapters import ADAPTER_CONFIG
from shardmesh_models.checkpoints.files import (
    INDEX_FILES,
    NoWeights,
    checkpoint_files,
    refuse_gguf,
    weight_files,
)
from shardmesh_models.checkpoints.headers import DTYPES, StoredTensor
from shardmesh_models.checkpoints.hub_requests import RETRY_SECONDS, explained, retrying, summary
from shardmesh_models.checkpoints.pooling_files import POOLING_FILES
from shardmesh_models.checkpoints.tensors import checked, dtype_of, read_checkpoint
from shardmesh_models.errors import ModelError
from shardmesh_models.specs.architecture import Architecture

_log = logging.getLogger(__name__)
_HUB_TIMEOUT_SECONDS = 10
_USUAL_CACHE = constants.HF_HUB_CACHE
_RETRY_SECONDS_WITH_CACHE = 10
# At the hub's own 10 MB, a slow link would seem to stand still for minutes.
constants.DOWNLOAD_CHUNK_SIZE = 2**18

TOKENIZER_FILES = (
    "config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
# An encoder's tokenizer is made from one of these, where it has no tokenizer.json.
VOCABULARY_FILES = ("vocab.txt", "sentencepiece.bpe.model")
_SMALL_FILES = (
    *TOKENIZER_FILES,
    *VOCABULARY_FILES,
    *POOLING_FILES,
    ADAPTER_CONFIG,
    *INDEX_FILES,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
)


@dataclass(frozen=True)
class Source:
    location: str  # a hub name or an absolute path
    commit: str  # empty for a folder
    folder: Path  # holds at least the small files
    # Also those that are not downloaded. None if only the cache could be asked.
    file_names: list[str] | None


def use_cache(folder: str | None) -> None:
    """Where this process keeps the hub's files from now on. None is the hub's own choice."""
    constants.HF_HUB_CACHE = os.path.expanduser(folder) if folder else _USUAL_CACHE


def find_small_files(name: str, revision: str | None, main_file: str = "config.json") -> Source:
    """Get everything but the weights, from one commit. A cache counts if it has `main_file`."""
    main_files = main_file, ADAPTER_CONFIG
    folder = Path(name).expanduser().absolute()
    if folder.is_dir():
        return Source(str(folder), "", folder, os.listdir(folder))
    if folder.exists():
        refuse_gguf([name])
        raise ModelError(f"{name} is a file. Give the folder that holds the model's config.json.")
    try:
        validate_repo_id(name)
    except ValueError:
        raise ModelError(f"There is no folder {name}, and it is not a hub name either.") from None

    found = (try_to_load_from_cache(name, one, revision=revision) for one in main_files)
    cached = next((Path(one).parent for one in found if isinstance(one, str)), None)
    try:
        return _from_hub(name, revision, _RETRY_SECONDS_WITH_CACHE if cached else RETRY_SECONDS)
    except ModelError:
        raise
    except Exception as error:  # the hub's HTTP library differs between releases
        if not cached:
            fix = "Check the name and the network; a gated model needs HF_TOKEN."
            raise ModelError(
                f"{name} is not a folder, not in the cache, and could not be downloaded: "
                + explained(error, fix)
            ) from None
        if not constants.HF_HUB_OFFLINE:
            _log.warning("Using the cached copy of %s. The hub said: %s", name, summary(error))
        return Source(name, cached.name, cached, None)


def _from_hub(name: str, revision: str | None, retry_seconds: float) -> Source:
    names = _listing(name, revision, retry_seconds)
    # The configs come last, so that an interrupted download does not pass for a cached copy.
    small = [file for file in reversed(_SMALL_FILES) if file in names]
    if not small:
        refuse_gguf(names)
        raise ModelError(f"{name} has neither a config.json nor a tokenizer. Choose another model.")
    for file in small:
        # Asking first by the revision's name lets the cache answer for it when the hub cannot.
        path = retrying(functools.partial(_download, name, revision, file), retry_seconds)
        folder = path.parents[file.count("/")]
        revision = folder.name
    return Source(name, folder.name, folder, names)


def _listing(name: str, revision: str | None, retry_seconds: float) -> list[str]:
    info = retrying(
        lambda: model_info(name, revision=revision, timeout=_HUB_TIMEOUT_SECONDS), retry_seconds
    )
    names = [file.rfilename for file in info.siblings or []]
    return [name for name in names if "/" not in name or name in _SMALL_FILES]


def find_checkpoint(name: str, commit: str) -> list[str]:
    """The `checkpoint_files` of a commit, for a worker whose scheduler could not list them."""
    cached = []
    with contextlib.suppress(ModelError, OSError):
        cached = checkpoint_files(os.listdir(_repository(name) / "snapshots" / commit), name)
    try:
        names = _listing(name, commit, _RETRY_SECONDS_WITH_CACHE if cached else RETRY_SECONDS)
    except Exception as error:
        if cached:
            return cached
        fix = "Check the network; a gated model needs HF_TOKEN."
        raise ModelError(
            f"The weights of {name} are not in the cache, and could not be listed: "
            + explained(error, fix)
        ) from None
    return checkpoint_files(names, name)


def download_weights(
    name: str, commit: str, files: Sequence[str], report: Callable[[float], None]
) -> Path:
    """Return the folder that holds the files. `report` gets the share that is done."""
    try:
        os.makedirs(constants.HF_XET_CACHE, exist_ok=True)
    except OSError:  # it is under HF_HOME, even where HF_HUB_CACHE puts the cache elsewhere
        os.environ["HF_XET_CACHE"] = str(Path(constants.HF_HUB_CACHE, ".locks", "xet"))
    for done, file in enumerate(files):

        def report_file(share: float, done: int = done) -> None:
            report((done + share) / len(files))

        try:
            path = retrying(functools.partial(_download, name, commit, file, report_file))
        except Exception as error:
            fix = "Check the network and the free disk space; a gated model needs HF_TOKEN."
            raise ModelError(f"Cannot download {file} of {name}: {explained(error, fix)}") from None
    return path.parent


def bytes_under_way(name: str) -> int:
    """Also counts the downloads of other processes that share the cache."""
    try:
        return sum(file.stat().st_size for file in _repository(name).glob("blobs/*.incomplete"))
    except OSError:  # one has just been completed
        return 0


def _repository(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def stored_dtype(source: Source, model: Architecture) -> str | None:
    """The checkpoint's type, from headers that are read in place.

    None if there are no weights, or only .bin files on the hub, which reads none of their headers.
    """
    if source.file_names is None:
        with contextlib.suppress(ModelError):  # the cache need not have the weights
            return dtype_of(read_checkpoint(source.folder, model), model)
        return None
    try:
        files = weight_files(source.folder, source.file_names)
    except NoWeights:
        return None
    are_here = [(source.folder / file).exists() for file in files]
    if not (source.commit or any(are_here)):
        return None
    if not source.commit or all(are_here):
        return dtype_of(read_checkpoint(source.folder, model), model)
    if not files[0].endswith(".safetensors"):
        return None
    read = functools.partial(parse_safetensors_file_metadata, revision=source.commit)
    stored = []
    for file in files:
        try:
            header = retrying(functools.partial(read, source.location, file))
        except Exception as error:
            fix = "Check the network, or pass --load-format dummy to go by the config alone."
            raise ModelError(
                f"Cannot read the header of {file} of {source.location}: {explained(error, fix)}"
            ) from None
        for name, tensor in header.tensors.items():
            dtype = DTYPES.get(tensor.dtype, tensor.dtype)
            stored.append(StoredTensor(Path(file), name, dtype, tuple(tensor.shape)))
    return dtype_of(checked(stored, model, source.location), model)


def _download(
    name: str, revision: str | None, file: str, report: Callable[[float], None] = lambda _: None
) -> Path:
    class Progress(tqdm):  # type: ignore[type-arg]
        """A Xet download has two, for the bytes that have arrived and those that are written."""

        def __init__(self, **settings: Any) -> None:
            total, initial = settings.get("total"), settings.get("initial", 0)
            super().__init__(total=total, initial=initial, file=io.StringIO(), disable=False)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self.total:
                report(self.n / self.total)

    disable_progress_bars()
    return Path(hf_hub_download(name, file, revision=revision, tqdm_class=Progress))
