"""What the scheduler tells routers and workers about the model."""

import json
from dataclasses import dataclass
from typing import Any

from shardmesh_common.errors import OperatorError
from shardmesh_common.text_files import read_text
from shardmesh_models.architecture import Architecture
from shardmesh_models.checkpoint import weight_files
from shardmesh_models.errors import ModelError
from shardmesh_models.json_files import read_object
from shardmesh_models.sharding import BLOCK_TOKENS, check_shard_count
from shardmesh_models.sources import TOKENIZER_FILES, Source, find_small_files
from shardmesh_protos.v1.dispatch_pb2 import ModelCard
from shardmesh_protos.v1.membership_pb2 import ModelSource, RankSettings
from shardmesh_scheduler.settings import EngineSettings


@dataclass(frozen=True)
class ServedModel:
    card: ModelCard
    source: ModelSource
    rank_settings: RankSettings
    max_length: int
    architecture: Architecture
    config_dtype: str


def checked_architecture(config: dict[str, Any], settings: EngineSettings) -> Architecture:
    architecture = Architecture.from_config(config)
    check_shard_count(architecture, settings.tensor_parallel_size)
    if (settings.max_model_len or 0) > architecture.context_length:
        raise OperatorError(
            f"--max-model-len {settings.max_model_len} is more than this model's context. "
            f"Use at most {architecture.context_length}."
        )
    return architecture


def config_dtype(config: dict[str, Any]) -> str:
    return str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")


def describe_model(name: str, settings: EngineSettings) -> ServedModel:
    """Read the model's small files, and refuse what cannot be served before weights download."""
    source = find_small_files(name, settings.revision)
    config = read_object(source.folder / "config.json")
    architecture = checked_architecture(config, settings)
    max_length = settings.max_model_len or architecture.context_length
    tokenizer = find_small_files(settings.tokenizer, None) if settings.tokenizer else source
    template = read_text(file, "--chat-template") if (file := settings.chat_template) else None
    if template is not None and not template.strip():
        raise OperatorError(f"--chat-template {file} is empty. Put a Jinja template in it.")
    generation_file = source.folder / "generation_config.json"
    generation = read_object(generation_file) if generation_file.exists() else {}
    card = ModelCard(
        name=settings.served_model_name or name,
        vocab_size=architecture.vocab_size,
        eos_token_ids=_end_of_text_ids(config, generation),
        files=_tokenizer_files(tokenizer),
        chat_template=template,
        seed=settings.seed,
        sampling_defaults=_sampling_defaults(generation, settings),
        tool_call_parser=settings.tool_call_parser,
        reasoning_parser=settings.reasoning_parser,
    )
    dummy_weights = settings.load_format == "dummy"
    downloads = source.commit and not dummy_weights
    model_source = ModelSource(
        location=source.location,
        commit=source.commit,
        weight_files=weight_files(source.folder, source.file_names) if downloads else [],
        config_json=json.dumps(config),
        dummy_weights=dummy_weights,
    )
    rank_settings = RankSettings(
        dtype={"half": "float16", "float": "float32"}.get(settings.dtype, settings.dtype),
        backend=settings.backend,
        kv_cache_bytes=settings.kv_cache_bytes(),
        gpu_memory_utilization=settings.gpu_memory_utilization,
        min_kv_tokens=settings.max_model_len or BLOCK_TOKENS,
        max_kv_tokens=settings.most_kv_tokens(max_length),
        dummy_weights=dummy_weights,
        enforce_eager=settings.enforce_eager,
        max_length=min(max_length, 2**32 - 1),
    )
    return ServedModel(
        card, model_source, rank_settings, max_length, architecture, config_dtype(config)
    )


def _sampling_defaults(generation: dict[str, Any], settings: EngineSettings) -> dict[str, float]:
    """A router checks their ranges, since it owns the parameters."""
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    given = {name: generation.get(name) for name in names if settings.generation_config == "auto"}
    return {k: v for k, v in given.items() if isinstance(v, int | float) and abs(v) < 2**53}


def _end_of_text_ids(config: dict[str, Any], generation: dict[str, Any]) -> list[int]:
    configs = {"config.json": config, "generation_config.json": generation}
    found: set[int] = set()
    for name, content in configs.items():
        given = content.get("eos_token_id")
        ids = given if isinstance(given, list) else [] if given is None else [given]
        if not all(isinstance(token, int) for token in ids):
            raise ModelError(f"{name}: eos_token_id must be one id or a list, not {given!r}.")
        found.update(token for token in ids if 0 <= token < config["vocab_size"])
    return sorted(found)


def _tokenizer_files(source: Source) -> dict[str, bytes]:
    files = {}
    for path in (source.folder / name for name in TOKENIZER_FILES):
        if not path.exists():
            continue
        # transformers reads only plain UTF-8, so undo what an editor may have done.
        if path.suffix == ".json":
            files[path.name] = json.dumps(read_object(path)).encode()
        elif path.suffix == ".jinja":
            files[path.name] = read_text(path, "The model's chat template").encode()
        else:
            files[path.name] = path.read_bytes()
    if not files.keys() & {"tokenizer.json", "tokenizer.model", "vocab.json"}:
        raise ModelError(f"{source.location} has no tokenizer.json. Name one with --tokenizer.")
    return files
