"""The headers of a model's safetensors files, checked against its architecture."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shardmesh_models.architecture import Architecture
from shardmesh_models.errors import ModelError
from shardmesh_models.json_files import read_object

INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, file: Path, dtype: str, shape: Iterable[int]) -> Self:
        """`dtype` is spelled as in a header."""
        return cls(file, _DTYPES.get(dtype, dtype), tuple(shape))


def weight_files(folder: Path, names: Collection[str]) -> list[str]:
    """The files to load, among the `names` of a model whose small files are in `folder`."""
    if _SINGLE_FILE in names:
        return [_SINGLE_FILE]
    if INDEX_FILE in names:
        files = read_object(folder / INDEX_FILE).get("weight_map")
        if not isinstance(files, dict):
            raise ModelError(f"{folder / INDEX_FILE} has no weight_map. Copy it again.")
        return sorted({str(file) for file in files.values()})
    if found := sorted(n for n in names if n.endswith(".safetensors") and not n.startswith(".")):
        return found
    raise ModelError(
        f"There are no .safetensors files in {folder}. Only that format is supported: "
        "transformers' save_pretrained converts other checkpoints to it."
    )


def read_checkpoint(folder: Path, model: Architecture) -> dict[str, StoredTensor]:
    """Say where each tensor is. A missing, left-over or misshapen one is an error."""
    if not folder.is_dir():
        raise ModelError(
            f"There is no folder {folder} on this host. "
            "Copy the model here, and name the copy with `shardmesh worker --model FOLDER`."
        )
    stored: dict[str, StoredTensor] = {}
    for file in weight_files(folder, [path.name for path in folder.iterdir()]):
        for name, tensor in _read_header(folder / file).items():
            if name in stored and not name.endswith(model.family.derived_suffixes):
                raise ModelError(f"{name} is in both {stored[name].file} and {file}. Remove one.")
            stored[name] = tensor
    return checked(stored, model, str(folder))


def dtype_of(stored: dict[str, StoredTensor], model: Architecture) -> str:
    return stored[f"{model.family.embedding}.weight"].dtype


def checked(
    found: dict[str, StoredTensor], model: Architecture, place: str
) -> dict[str, StoredTensor]:
    """The tensors to load, if they are those of the model."""
    derived = model.family.derived_suffixes
    stored = {name: tensor for name, tensor in found.items() if not name.endswith(derived)}
    shapes = model.tensor_shapes()
    optional = {f"{model.family.head}.weight"} if model.tied_embeddings else set()
    faults = [f"{name} is missing" for name in sorted(shapes.keys() - stored.keys() - optional)]
    for name, tensor in stored.items():
        if name not in shapes:
            faults.append(f"{name} is left over")
        elif tensor.shape != shapes[name]:
            faults.append(f"{name} has shape {tensor.shape} instead of {shapes[name]}")
        elif tensor.dtype not in _DTYPES.values():
            faults.append(f"{name} has the unsupported type {tensor.dtype}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ModelError(
            f"The weights in {place} do not match config.json: {'; '.join(faults[:3])}{more}. "
            "Take both from the same model."
        )
    return stored


def _read_header(file: Path) -> dict[str, StoredTensor]:
    try:
        with file.open("rb") as opened:
            header_bytes = int.from_bytes(opened.read(8), "little")
            header = json.loads(
                opened.read(header_bytes if header_bytes < _MAX_HEADER_BYTES else 0)
            )
        header.pop("__metadata__", None)
        tensors = {
            name: StoredTensor.of(file, one["dtype"], one["shape"]) for name, one in header.items()
        }
        data_bytes = max((one["data_offsets"][1] for one in header.values()), default=0)
    except OSError as error:
        raise ModelError(f"Cannot read {file}: {error.strerror}. Copy it again.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ModelError(
            f"{file} is not a safetensors file. Copy it again; in a git clone, run `git lfs pull`."
        ) from None
    size, expected = file.stat().st_size, 8 + header_bytes + data_bytes
    if size != expected:
        raise ModelError(f"{file} has {size} bytes instead of {expected}. Copy it again.")
    return tensors
