"""Finding a model's files, in a folder or on the Hugging Face hub."""

import io
import logging
import re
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

from shardmesh_models.architecture import Architecture
from shardmesh_models.checkpoint import (
    INDEX_FILES,
    checked,
    dtype_of,
    read_checkpoint,
    weight_files,
)
from shardmesh_models.errors import ModelError
from shardmesh_models.headers import DTYPES, StoredTensor

_log = logging.getLogger(__name__)
_HUB_TIMEOUT_SECONDS = 10
# At the hub's own 10 MB, a slow link would seem to stand still for minutes.
constants.DOWNLOAD_CHUNK_SIZE = 2**18

TOKENIZER_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
_SMALL_FILES = (
    *TOKENIZER_FILES,
    *INDEX_FILES,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
)


@dataclass(frozen=True)
class Source:
    location: str  # a hub name or an absolute path
    commit: str  # empty for a folder
    folder: Path  # holds at least the small files
    file_names: list[str]  # also those that are not downloaded


def find_small_files(name: str, revision: str | None) -> Source:
    """Get everything but the weights, from one commit."""
    folder = Path(name).expanduser().absolute()
    if folder.is_dir():
        return Source(str(folder), "", folder, [path.name for path in folder.iterdir()])
    if folder.exists():
        raise ModelError(f"{name} is a file. Give the folder that holds the model's config.json.")
    try:
        validate_repo_id(name)
    except ValueError:
        raise ModelError(f"There is no folder {name}, and it is not a hub name either.") from None

    try:
        listing = model_info(name, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
    except Exception as error:  # the hub's HTTP library differs between releases
        return _from_cache(name, revision, error)
    names = [file.rfilename for file in listing.siblings or [] if "/" not in file.rfilename]
    small = [file for file in _SMALL_FILES if file in names]
    if not small:
        raise ModelError(f"{name} has neither a config.json nor a tokenizer. Choose another model.")
    # Asking by the revision's name lets the cache answer for it when the hub cannot.
    folder = _download(name, revision, small[0]).parent
    for file in small[1:]:
        _download(name, folder.name, file)
    return Source(name, folder.name, folder, names)


def _from_cache(name: str, revision: str | None, error: Exception) -> Source:
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(cached, str):
        raise ModelError(
            f"{name} is not a folder, not in the cache, and the hub did not give it: "
            f"{_summary(error)} Check the name and the network; a gated model needs HF_TOKEN."
        ) from None
    if not constants.HF_HUB_OFFLINE:
        _log.warning("Using the cached copy of %s. The hub said: %s", name, _summary(error))
    folder = Path(cached).parent
    return Source(name, folder.name, folder, [path.name for path in folder.iterdir()])


def download_weights(
    name: str, commit: str, files: Sequence[str], report: Callable[[float], None]
) -> Path:
    """Return the folder that holds the files. `report` gets the share that is done."""
    for done, file in enumerate(files):

        def report_file(share: float, done: int = done) -> None:
            report((done + share) / len(files))

        path = _download(name, commit, file, report_file)
    return path.parent


def bytes_under_way(name: str) -> int:
    """Also counts the downloads of other processes that share the cache."""
    blobs = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs")
    try:
        return sum(file.stat().st_size for file in blobs.glob("*.incomplete"))
    except OSError:  # one has just been completed
        return 0


def stored_dtype(source: Source, model: Architecture) -> str | None:
    """The checkpoint's type, from headers that are read in place. The hub reads no .bin's."""
    files = weight_files(source.folder, source.file_names)
    if not source.commit or all((source.folder / file).exists() for file in files):
        return dtype_of(read_checkpoint(source.folder, model), model)
    if not files[0].endswith(".safetensors"):
        return None
    stored = []
    for file in files:
        try:
            header = parse_safetensors_file_metadata(source.location, file, revision=source.commit)
        except Exception as error:
            raise ModelError(
                f"Cannot read the header of {file} of {source.location}: {_summary(error)} "
                "Check the network, or pass --load-format dummy to go by the config alone."
            ) from None
        for name, tensor in header.tensors.items():
            dtype = DTYPES.get(tensor.dtype, tensor.dtype)
            stored.append(StoredTensor(Path(file), name, dtype, tuple(tensor.shape)))
    return dtype_of(checked(stored, model, source.location), model)


def _download(
    name: str, revision: str | None, file: str, report: Callable[[float], None] = lambda _: None
) -> Path:
    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, **settings: Any) -> None:
            total, initial = settings.get("total"), settings.get("initial", 0)
            super().__init__(total=total, initial=initial, file=io.StringIO())

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self.total:
                report(self.n / self.total)

    disable_progress_bars()
    try:
        return Path(hf_hub_download(name, file, revision=revision, tqdm_class=Progress))
    except Exception as error:
        raise ModelError(
            f"Cannot download {file} of {name}: {_summary(error)} "
            "Check the network and the free disk space; a gated model needs HF_TOKEN."
        ) from None


def _summary(error: Exception) -> str:
    """It reaches logs and clients, so its URLs lose their passwords and signatures."""
    words = re.sub(r"(?<=://)[^/\s]*@", "", str(error))
    words = re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", words)
    return " ".join(words.split())[:300].rstrip(".") + "."
