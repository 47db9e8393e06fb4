"""What a file of weights holds, read without torch and without running anything in it."""

import collections
import contextlib
import json
import math
import pickle
import re
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from shardmesh_models.errors import ModelError

FLOATS = ("bfloat16", "float16", "float32")
DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
}
_BYTES = {name: int(re.findall(r"\d+", name)[0]) // 8 for name in DTYPES.values()}
_STORAGES = {
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
    "FloatStorage": "float32",
    "IntStorage": "int32",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
}
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_COPY_AGAIN = "Copy it again; in a git clone, run `git lfs pull`."


class ExpertView(NamedTuple):
    """One expert's part of a tensor that has them all."""

    whole: tuple[int, ...]  # that tensor's shape
    expert: int
    rows: range | None = None  # None: all
    is_transposed: bool = False
    repeat: int = 1  # `rows` counts each stored row so many times


class StoredTensor(NamedTuple):
    file: Path
    key: str  # its name in the file
    dtype: str  # empty if only an index has named it
    shape: tuple[int, ...]
    place: range | None = None  # its bytes in a safetensors file
    view: ExpertView | None = None
    storage: tuple[str, int] | None = None  # in a pickled one, if it is contiguous: and its offset

    @property
    def is_read(self) -> bool:
        return bool(self.dtype)


def read_header(file: Path) -> list[StoredTensor]:
    try:
        return _safetensors(file) if file.suffix == ".safetensors" else _pickled(file)
    except OSError as error:
        raise ModelError(f"Cannot read {file}: {error.strerror}. Copy it again.") from None


def read_bytes(tensor: StoredTensor) -> bytes:
    size = math.prod(tensor.shape) * _BYTES[tensor.dtype]
    with (
        contextlib.suppress(OSError, zipfile.BadZipFile, ValueError),
        contextlib.ExitStack() as stack,
    ):
        opened: IO[bytes] = stack.enter_context(tensor.file.open("rb"))
        if tensor.place is not None:
            opened.seek(tensor.place.start)
        else:
            (key, offset), archive = tensor.storage or ("", 0), zipfile.ZipFile(opened)
            (name,) = (one for one in archive.namelist() if one.endswith(f"/data/{key}"))
            (opened := stack.enter_context(archive.open(name))).seek(offset * _BYTES[tensor.dtype])
        if len(data := opened.read(size)) == size:
            return data
    raise ModelError(f"Cannot read {tensor.key} in {tensor.file}. Save it as safetensors again.")


def _safetensors(file: Path) -> list[StoredTensor]:
    try:
        with file.open("rb") as opened:
            header_bytes = int.from_bytes(opened.read(8), "little")
            header = json.loads(
                opened.read(header_bytes if header_bytes < _MAX_HEADER_BYTES else 0)
            )
        header.pop("__metadata__", None)
        tensors = [_described(file, key, one, 8 + header_bytes) for key, one in header.items()]
        data_bytes = max((one["data_offsets"][1] for one in header.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ModelError(f"{file} is not a safetensors file. {_COPY_AGAIN}") from None
    size, expected = file.stat().st_size, 8 + header_bytes + data_bytes
    if size != expected:
        raise ModelError(f"{file} has {size} bytes instead of {expected}. Copy it again.")
    return tensors


def _described(file: Path, key: str, entry: dict[str, Any], start: int) -> StoredTensor:
    dtype, shape = DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
    first, end = entry["data_offsets"]
    if first < 0 or (dtype in _BYTES and end - first != math.prod(shape) * _BYTES[dtype]):
        raise ValueError(key)
    return StoredTensor(file, key, dtype, shape, range(start + first, start + end))


def _pickled(file: Path) -> list[StoredTensor]:
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                (name,) = (one for one in archive.namelist() if one.endswith("/data.pkl"))
                with archive.open(name) as opened:
                    tensors = _ShapesOnly(opened, file).load()
        else:  # before torch 1.6: a magic number, a version and the system's facts come first
            with file.open("rb") as opened:
                *_, tensors = (_ShapesOnly(opened, file).load() for _ in range(4))
        return [one._replace(file=file, key=key) for key, one in tensors.items()]
    except (OSError, ModelError):
        raise
    except Exception:  # a broken pickle can raise anything
        raise ModelError(f"{file} is not a whole PyTorch checkpoint. {_COPY_AGAIN}") from None


class _ShapesOnly(pickle.Unpickler):
    """Gives a StoredTensor in each tensor's place. It imports nothing that a file names."""

    def __init__(self, opened: IO[bytes], file: Path) -> None:
        super().__init__(opened)
        self._file = file

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return self._tensor
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name.endswith("Storage"):
                return _STORAGES.get(name, name)
        raise ModelError(
            f"{self._file} holds more than weights: it names {f'{module}.{name}'[:80]!r}, and "
            "loading that could run code. Use a checkpoint in safetensors files."
        )

    def persistent_load(self, pid: Any) -> Any:
        return pid[1:3]  # the storage's class and its name

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *_: Any) -> StoredTensor:
        steps = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        is_contiguous = all(n == 1 or a == b for n, a, b in zip(shape, strides, steps, strict=True))
        place = (storage[1], offset) if is_contiguous else None
        return StoredTensor(self._file, "", storage[0], tuple(shape), storage=place)
