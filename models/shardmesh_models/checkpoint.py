"""A model's files of weights, checked against its architecture."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from shardmesh_models.architecture import Architecture
from shardmesh_models.errors import ModelError
from shardmesh_models.foreign import Model
from shardmesh_models.headers import FLOATS, StoredTensor, read_header
from shardmesh_models.json_files import read_object
from shardmesh_models.pieces import CROSS_GATES, all_pieces
from shardmesh_models.sharding import Shard
from shardmesh_models.vision import TOWER_PREFIXES

# In the order of preference.
_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
INDEX_FILES = tuple(f"{name}.index.json" for name in _SINGLE_FILES)
# Checkpoints of one family differ in these, by the class and the release that saved them.
_CONTAINERS = re.compile(r"^((model|transformer|decoder|language_model|text_model)\.)+")
# Some checkpoints store these, though they follow from the config.
_DERIVED = re.compile(r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|\.attn\.(masked_)?bias)$")
_INTEGERS = (".qweight", ".qzeros", ".g_idx")

Stored = dict[str, StoredTensor]


def weight_files(folder: Path, names: Collection[str]) -> list[str]:
    """The files to load, among the `names` of a model whose small files are in `folder`."""
    loose = sorted(n for n in names if n.endswith(".safetensors") and not n.startswith("."))
    for single, index in zip(_SINGLE_FILES, INDEX_FILES, strict=True):
        if single in names:
            return [single]
        if index in names:
            files = read_object(folder / index).get("weight_map")
            if not isinstance(files, dict):
                raise ModelError(f"{folder / index} has no weight_map. Copy it again.")
            return sorted({str(file) for file in files.values()})
        if loose:
            return loose
    raise ModelError(
        f"There are no .safetensors files in {folder}, and no pytorch_model.bin. "
        "transformers' save_pretrained converts other checkpoints."
    )


def read_checkpoint(folder: Path, model: Model) -> Stored:
    """Say where each tensor is. A missing, left-over or misshapen one is an error."""
    if not folder.is_dir():
        raise ModelError(
            f"There is no folder {folder} on this host. "
            "Copy the model here, and name the copy with `shardmesh worker --model FOLDER`."
        )
    files = weight_files(folder, [path.name for path in folder.iterdir()])
    tensors = (tensor for file in files for tensor in read_header(folder / file))
    return checked(tensors, model, str(folder))


def dtype_of(stored: Stored, model: Model) -> str:
    if isinstance(model, Architecture):
        return stored[f"{model.family.embedding}.weight"].dtype
    matrices = (one.dtype for one in stored.values() if len(one.shape) > 1)
    return next((dtype for dtype in matrices if dtype in FLOATS), "float32")


def tensor_shapes(model: Architecture, plain: Collection[str] = ()) -> dict[str, tuple[int, ...]]:
    """Every tensor of the decoder. The matrices named in `plain` are left unquantized."""
    shapes: dict[str, tuple[int, ...]] = {}
    for piece in all_pieces(Shard(model, 0, 1)):
        name = f"{piece.module}.weight"
        if model.quantization and piece.kind == "linear" and name not in plain:
            packed = model.quantization.shapes(*piece.shape)
            shapes |= {f"{piece.module}.{end}": shape for end, shape in packed.items()}
        else:
            shapes[name] = piece.shape[::-1] if piece.is_transposed else piece.shape
        if piece.has_bias:
            shapes[f"{piece.module}.bias"] = piece.shape[:1]
    for index, layer in enumerate(model.layers):
        if not layer.attention:
            shapes |= {model.family.layer.format(index) + gate: (1,) for gate in CROSS_GATES}
    return shapes


def checked(found: Iterable[StoredTensor], model: Model, place: str) -> Stored:
    """The tensors to load, if they are those of the model. transformers checks its own."""
    if not isinstance(model, Architecture):
        return {tensor.key: tensor for tensor in found}
    stored: Stored = {}
    for tensor in found:
        if _DERIVED.search(name := _CONTAINERS.sub("", tensor.key)):
            continue
        if name in stored:
            raise ModelError(
                f"{tensor.key} is in both {stored[name].file} and {tensor.file}. Remove one."
            )
        stored[name] = tensor
    if faults := _faults(stored, model):
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ModelError(
            f"The weights in {place} do not match config.json: {'; '.join(faults[:3])}{more}. "
            "Take both from the same model."
        )
    return stored


def _faults(stored: Stored, model: Architecture) -> list[str]:
    head = f"{model.family.head}.weight"
    is_head_packed = f"{model.family.head}.qweight" in stored
    shapes = tensor_shapes(model, stored.keys() if is_head_packed else {*stored, head})
    optional = {head} if model.tied_embeddings else set()
    for name in [name for name in shapes if name.endswith(".qweight")]:
        module = name.removesuffix(".qweight")
        if f"{module}.bias" not in shapes:  # AutoGPTQ wrote zeros for layers that have none
            shapes[f"{module}.bias"] = shapes[f"{module}.scales"][1:]
            optional.add(f"{module}.bias")
        if model.quantization and not model.quantization.reorders:
            optional.add(f"{module}.g_idx")
    faults = [f"{name} is missing" for name in sorted(shapes.keys() - stored.keys() - optional)]
    for name, tensor in stored.items():
        if name.startswith(TOWER_PREFIXES):  # checked by its own class as it loads, if it is used
            continue
        if name not in shapes:
            faults.append(f"{tensor.key} is left over")
        elif tensor.shape != shapes[name]:
            faults.append(f"{tensor.key} has shape {tensor.shape} instead of {shapes[name]}")
        elif tensor.dtype not in (("int32",) if name.endswith(_INTEGERS) else FLOATS):
            faults.append(f"{tensor.key} has the unsupported type {tensor.dtype}")
    return faults
