"""A checkpoint's tensors, checked against the model's architecture."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from shardmesh_models.checkpoints.files import checkpoint_files, weight_files, weight_map
from shardmesh_models.checkpoints.fused_experts import Named, unfused
from shardmesh_models.checkpoints.headers import FLOATS, StoredTensor, read_header
from shardmesh_models.checkpoints.names import cache_scale_names, is_unused_by_quantized, own_name
from shardmesh_models.errors import ModelError
from shardmesh_models.pieces import all_pieces, outer_pieces
from shardmesh_models.quantization.rules import Quantization
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.architecture import Architecture
from shardmesh_models.specs.attention import AttentionSpec
from shardmesh_models.specs.fallback import Fallback, Model, refusal
from shardmesh_models.specs.vision import ENCODER_PREFIXES
from shardmesh_models.specs.weight_formats import Expected

# Some checkpoints store these, though they follow from the config.
_DERIVED = (
    *(f"rotary_emb.{end}" for end in ("inv_freq", "cos_cached", "sin_cached")),
    *(".attn.bias", ".attn.masked_bias", "embeddings.position_ids", "embeddings.token_type_ids"),
)
_VALUE_HEADS = ("v_head.", "value_head.", "score.")
_OTHER_HEADS = (*_VALUE_HEADS, "lm_head.", "cls.", "pooler.", "classifier.", "qa_outputs.")
_QUANTIZED_ENDS = (".weight_scale", ".weight_packed", ".qweight", ".SCB", ".absmax")
_MTP_COPY = re.compile(r"\.(embed_tokens|shared_head\.head)\.")  # of the model's own
_LAYER = re.compile(r"layers\.(\d+)\.")

Stored = dict[str, StoredTensor]
Notify = Callable[[str], None]


def read_checkpoint(
    folder: Path, model: Model, only_files: Collection[str] = (), notify: Notify = lambda _: None
) -> Stored:
    """Say where each tensor is. A missing, left-over or misshapen one is an error.

    With `only_files`, the index is believed about the tensors of the other files.
    """
    if not folder.is_dir():
        raise ModelError(
            f"There is no folder {folder} on this host. "
            "Copy the model here, and name the copy with `shardmesh worker --model FOLDER`."
        )
    names, found = [path.name for path in folder.iterdir()], []
    for file in only_files or weight_files(folder, names):
        found += read_header(folder / file)
    if only_files:
        found += listed_in(folder / checkpoint_files(names, str(folder))[0], but=only_files)
    return checked(found, model, str(folder), notify)


def listed_in(index: Path, but: Collection[str] = ()) -> list[StoredTensor]:
    """The tensors of an index, `but` those of some files. Their headers are not read."""
    skipped = frozenset(but)
    keys = (key for key, file in weight_map(index).items() if file not in skipped)
    return [StoredTensor(index, key, "", ()) for key in keys]


def dtype_of(stored: Stored, model: Model) -> str:
    """Empty if the embedding, which decides it, is in a file that was not read."""
    if isinstance(model, Architecture):
        embedding = stored.get(f"{model.family.embedding}.weight")
        return embedding.dtype if embedding else ""
    matrices = (one.dtype for one in stored.values() if len(one.shape) > 1)
    return next((dtype for dtype in matrices if dtype in FLOATS), "float32")


def expected_tensors(model: Architecture, stored: Collection[str] = ()) -> dict[str, Expected]:
    """Every tensor of the decoder. The `stored` names tell which matrices are quantized."""
    tensors: dict[str, Expected] = {}
    for piece in all_pieces(Shard(model, 0, 1)):
        if piece.kind == "values":
            tensors[piece.name] = Expected(piece.shape)
            continue
        for end, one in model.weight_format.of(piece, stored).tensors(piece).items():
            tensors[f"{piece.module}.{end}"] = one
        if piece.has_bias:
            tensors[f"{piece.module}.bias"] = Expected(piece.shape[:1])
    if model.tied_embeddings and (head := f"{model.family.head}.weight") in tensors:
        tensors[head] = tensors[head]._replace(is_optional=True)
    return tensors


def checked(
    found: Iterable[StoredTensor], model: Model, place: str, notify: Notify = lambda _: None
) -> Stored:
    """The tensors to load, if they are those of the model."""
    if isinstance(model, Fallback):
        return _unquantized(found, model)
    stored: Stored = {}
    for name, tensor in unfused([*_needed(found, model)], model):
        other = stored.setdefault(name, tensor)
        if other is not tensor and other.is_read and tensor.is_read:
            raise ModelError(f"{tensor.key} is in both {other.file} and {tensor.file}. Remove one.")
    embedding, head = (f"{one}.weight" for one in (model.family.embedding, model.family.head))
    if model.tied_embeddings and embedding not in stored and head in stored:
        stored[embedding] = stored.pop(head)
    if model.pooling:
        used = tuple(f"{one.module}." for one in outer_pieces(Shard(model, 0, 1)).values())
        unused = [name for name in stored if name.startswith(_OTHER_HEADS)]
        for name in (name for name in unused if not name.startswith(used)):
            del stored[name]
    elif heads := [stored.pop(name).key for name in [*stored] if name.startswith(_VALUE_HEADS)]:
        notify(f"The weights in {place} have a value head ({heads[0]}), which is not used.")
    if model.mtp and not any(name.startswith(_mtp_prefixes(model)) for name in stored):
        raise ModelError(
            f"The weights in {place} lack the multi-token prediction head that config.json names. "
            "Many fine-tuned and quantized copies leave it out. Use --speculative-method ngram."
        )
    if faults := _faults(stored, model):
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ModelError(
            f"The weights in {place} do not match config.json: {'; '.join(faults[:3])}{more}. "
            "Take both from the same model."
        )
    return {name: tensor for name, tensor in stored.items() if tensor.is_read}


def fault_of(tensor: StoredTensor, expected: Expected) -> str | None:
    if not expected.has_shape(tensor.shape):
        return f"{tensor.key} has shape {tensor.shape} instead of {expected.shape}"
    if tensor.dtype not in expected.dtypes:
        return f"{tensor.key} has the unsupported type {tensor.dtype}"
    return None


def _unquantized(found: Iterable[StoredTensor], model: Fallback) -> Stored:
    """transformers checks the rest itself, but it would take codes for weights."""
    stored = {tensor.key: tensor for tensor in found}
    for key, tensor in stored.items():
        if tensor.dtype.startswith("float8") or own_name(key).endswith(_QUANTIZED_ENDS):
            why = f"it is quantized ({key}), which needs the built-in decoder, and {model.why}"
            raise refusal(model.name, why)
    return stored


def _mtp_prefixes(model: Architecture) -> tuple[str, ...]:
    shard = Shard(model, 0, 1)
    outer = (f"{one.module}." for role, one in outer_pieces(shard).items() if "mtp" in role)
    return *map(model.prefix, shard.mtp_layers), *outer


def _needed(found: Iterable[StoredTensor], model: Architecture) -> Iterator[Named]:
    """By their names here. It leaves out what cannot change the output."""
    count, used_mtp = len(model.layers), _mtp_prefixes(model)
    shared_kv = tuple(
        f"{model.prefix(index)}self_attn.{module}."
        for index, layer in enumerate(model.layers)
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.source is not None
        for module in ("k_proj", "v_proj", "k_norm", "v_norm")
    )
    named = [(own_name(tensor.key), tensor) for tensor in found]
    # Without the head's own part, further layers mean that the config names too few.
    has_mtp_layer = any(name.startswith(f"layers.{count}.eh_proj.") for name, _ in named)
    for name, tensor in named:
        layer = has_mtp_layer and _LAYER.match(name)
        is_mtp = name.startswith("mtp.") or (layer and int(layer[1]) >= count)
        if is_mtp and (_MTP_COPY.search(name) or not name.startswith(used_mtp)):
            continue
        if not (name.endswith(_DERIVED) or name.startswith(shared_kv)):
            yield from ((one, tensor) for one in cache_scale_names(name) or [name])


def _faults(stored: Stored, model: Architecture) -> list[str]:
    expected = expected_tensors(model, stored)
    roots = {name.partition(".")[0] for name in expected}
    is_quantized = isinstance(model.weight_format, Quantization)
    missing = (name for name in expected.keys() - stored.keys() if not expected[name].is_optional)
    faults = [f"{name} is missing" for name in sorted(missing)]
    for name, tensor in stored.items():
        if name in expected:
            if tensor.is_read and (fault := fault_of(tensor, expected[name])):
                faults.append(fault)
            continue
        # An encoder is checked as it loads, if it is used.
        is_encoder = name.startswith(ENCODER_PREFIXES) or (
            model.is_wrapped and name.partition(".")[0] not in roots
        )
        is_spare = is_quantized and is_unused_by_quantized(name, tensor.dtype)
        if not (is_encoder or is_spare or name.endswith((".k_scale", ".v_scale"))):
            faults.append(f"{tensor.key} is left over")
    return [*dict.fromkeys(faults)]
