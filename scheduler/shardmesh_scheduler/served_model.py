"""What the scheduler tells routers and workers about the model."""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardmesh_common.errors import OperatorError
from shardmesh_common.text_files import read_text
from shardmesh_models.checkpoints.files import (
    INDEX_FILES,
    checkpoint_files,
    passed_over,
    refuse_gguf,
)
from shardmesh_models.checkpoints.pooling_files import read_pooling
from shardmesh_models.checkpoints.sources import (
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Source,
    find_small_files,
    use_cache,
)
from shardmesh_models.checkpoints.tensors import checked, listed_in
from shardmesh_models.errors import ModelError
from shardmesh_models.families.config import named_dtype
from shardmesh_models.json_files import read_object
from shardmesh_models.quantization.methods import quantization_settings
from shardmesh_models.quantization.rules import Quantization
from shardmesh_models.sharding import BLOCK_TOKENS, Shard, check_shard_count
from shardmesh_models.specs.architecture import Architecture
from shardmesh_models.specs.fallback import Fallback, Model, read_model
from shardmesh_models.specs.vision import PROCESSOR_KEY
from shardmesh_protos.v1.dispatch_pb2 import AdapterEntry, ModelCard
from shardmesh_protos.v1.membership_pb2 import ModelSource, RankSettings
from shardmesh_scheduler.adapters.sources import NamedAdapter, base_model_of, of_flags
from shardmesh_scheduler.image_card import image_card, with_pixel_limits
from shardmesh_scheduler.overrides import sampling_defaults, with_overrides
from shardmesh_scheduler.pooling_card import pooling_card
from shardmesh_scheduler.settings import (
    DEFAULT_LORA_RANK,
    MOST_LOGPROBS,
    EngineSettings,
    first_name,
    model_names,
)
from shardmesh_scheduler.template_check import check_template

_log = logging.getLogger(__name__)
_MAX_PADDING_TOKENS = 512
_METHOD_NAMES = {"compressed-tensors": "compressed-tensors", "modelopt": "ModelOpt"}
_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}


@dataclass(frozen=True)
class ServedModel:
    card: ModelCard
    source: ModelSource
    rank_settings: RankSettings
    max_length: int
    architecture: Architecture | None  # None where transformers' class runs it
    config_dtype: str
    settings: EngineSettings = field(compare=False)  # the operator's, with this model's defaults
    adapters: tuple[NamedAdapter, ...] = ()  # those of the flags

    def laid_out(self, settings: EngineSettings) -> "ServedModel":
        """For a group with these settings."""
        if not (model := self.architecture):
            return self
        own = RankSettings()
        own.CopyFrom(self.rank_settings)
        own.stage_layers[:] = map(len, settings.stages_of(model))
        own.tensor_shares[:] = settings.rank_shares()
        own.kv_windows[:] = [table.window for table in settings.kv_layout(model).tables]
        return replace(self, rank_settings=own)


class Found(NamedTuple):
    source: Source  # with its small files
    config: dict[str, Any]  # as the operator wants it
    adapter: Source | None  # if that is what the operator has named


def find_model(name: str, settings: EngineSettings) -> Found:
    use_cache(settings.download_dir)
    source, adapter = find_small_files(name, settings.revision), None
    if base := base_model_of(source):
        source, adapter = base, source
    config = with_overrides(read_config(source), settings.config_overrides())
    pooling = read_pooling(source.folder, config, settings.asked_task())
    if (overrides := settings.pooler_overrides()) and not pooling:
        raise OperatorError("This model generates, so --pooler-config needs --convert embed.")
    if pooling:
        config = replace(pooling, **overrides).added_to(config)
    return Found(source, config, adapter)


def read_config(source: Source) -> dict[str, Any]:
    """config.json, with what some checkpoints keep in files beside it."""

    def beside(name: str) -> dict[str, Any]:
        return read_object(file) if (file := source.folder / name).exists() else {}

    if not (source.folder / "config.json").exists():
        refuse_gguf(source.file_names or ())
    config = read_object(source.folder / "config.json")
    for name, method in _QUANTIZATION_FILES.items():
        if not quantization_settings(config) and (given := beside(name)):
            config["quantization_config"] = {"quant_method": method} | given
    if "vision_config" in config:
        nested = beside("processor_config.json").get("image_processor")
        if processor := nested or beside("preprocessor_config.json"):
            config[PROCESSOR_KEY] = processor
    return config


def checked_model(config: dict[str, Any], settings: EngineSettings) -> Model:
    model = read_model(config, settings.max_model_len)
    if (settings.max_model_len or 0) > model.context_length:
        raise OperatorError(
            f"--max-model-len {settings.max_model_len} is more than this model's context. "
            f"Use at most {model.context_length}."
        )
    weight_format = model.weight_format if isinstance(model, Architecture) else None
    stored = weight_format.method if isinstance(weight_format, Quantization) else None
    asked = (settings.quantization or "").partition("_")[0]
    if asked and asked != (stored or "int8"):
        named = _METHOD_NAMES.get(stored, stored.upper()) if stored else "not quantized"
        raise OperatorError(
            f"--quantization {settings.quantization} does not match this checkpoint, which is "
            f"{named}. Leave the flag out."
        )
    if isinstance(model, Architecture):
        if model.family.is_encoder and not model.pooling:
            raise ModelError("An encoder cannot generate. Leave out --runner and --task.")
        check_shard_count(model, settings.tensor_parallel_size)
        settings.stages_of(model)
        return settings.applied_to(model)
    if settings.layout or settings.tensor_shares:
        raise ModelError(
            f"{model.name} runs on the transformers fallback, because {model.why}. The fallback "
            "has no memory plan and only equal shares, so set its layout with -tp and -dp alone."
        )
    is_quantized = asked or settings.kv_cache_dtype != "auto"
    has_more = is_quantized or settings.speculation() or settings.has_lora
    if settings.pipeline_parallel_size > 1 or has_more:
        raise ModelError(
            f"{model.name} runs on the transformers fallback, because {model.why}. The fallback "
            "has no pipelines, quantization or speculative decoding, and no adapters, so leave "
            "their flags out."
        )
    return model


def describe_model(name: str, settings: EngineSettings) -> ServedModel:
    """Read the model's small files, and refuse what cannot be served before weights download."""
    source, config, adapter = find_model(name, settings)
    model = checked_model(config, settings)
    architecture = model if isinstance(model, Architecture) else None
    if pixels := settings.image_pixels():
        config = with_pixel_limits(architecture, config, pixels)
    tokenizer = adapter if adapter and (adapter.folder / "tokenizer.json").exists() else source
    if settings.tokenizer:
        tokenizer = find_small_files(settings.tokenizer, None, "tokenizer_config.json")
    generation_file = source.folder / "generation_config.json"
    generation = read_object(generation_file) if generation_file.exists() else {}
    overrides = settings.generation_overrides()
    own_defaults = generation if settings.generation_config == "auto" else {}
    variables = settings.template_variables()
    card = ModelCard(
        name=first_name(settings.served_model_name, name),
        aliases=model_names(settings.served_model_name)[1:],
        vocab_size=model.vocab_size,
        eos_token_ids=_end_of_text_ids(config, generation | overrides, model.vocab_size),
        files=_tokenizer_files(tokenizer, source if tokenizer is adapter else tokenizer),
        chat_template=_chat_template(settings.chat_template),
        chat_template_kwargs=json.dumps(variables, sort_keys=True) if variables else "",
        seed=settings.seed,
        sampling_defaults=sampling_defaults(own_defaults, overrides),
        max_new_tokens=overrides.get("max_new_tokens", 0),
        max_logprobs=MOST_LOGPROBS if settings.max_logprobs == -1 else settings.max_logprobs,
        tool_call_parser=settings.tool_call_parser,
        reasoning_parser=settings.reasoning_parser,
        images=image_card(architecture, config, settings.image_limit()),
        pooling=pooling_card(architecture, config, settings),
        changes_adapters=bool(settings.allowed_lora_sources),
    )
    if adapter:
        entry = AdapterEntry(name=card.name, location=adapter.location, commit=adapter.commit)
        card.own_adapter.CopyFrom(entry)
    check_template(card)
    model_source, speculation = _model_source(source, config, settings), settings.speculation()
    index = next(iter(model_source.checkpoint_files), None)
    if architecture and architecture.mtp and index in INDEX_FILES:  # is the head there?
        checked(listed_in(source.folder / index), architecture, source.location)
    if speculation and speculation.model:
        model_source.draft.CopyFrom(draft_source(speculation.model, model, settings))
    return served_model(card, model_source, settings)


def served_model(
    card: ModelCard,
    model_source: ModelSource,
    settings: EngineSettings,
    *,
    is_restart: bool = False,
) -> ServedModel:
    """It reads only adapters, so a scheduler can go on with what its predecessor has read."""
    config, speculation = json.loads(model_source.config_json), settings.speculation()
    if card.HasField("own_adapter") and not settings.has_lora:
        settings = replace(settings, enable_lora=True, max_loras=1)
    model = checked_model(config, settings)
    adapters: tuple[NamedAdapter, ...] = ()
    if isinstance(model, Architecture) and settings.has_lora:
        use_cache(settings.download_dir)
        adapters = of_flags(card, model, settings, may_lack=is_restart)
        ranks = (DEFAULT_LORA_RANK, *(one.content.rank for one in adapters))
        settings = replace(
            settings,
            max_lora_rank=settings.max_lora_rank or max(ranks),
            lora_experts=settings.lora_experts or any(one.content.has_experts for one in adapters),
        )
        model = settings.applied_to(model)
    architecture = model if isinstance(model, Architecture) else None
    settings = settings.for_model(architecture)
    if isinstance(model, Fallback):
        _log.warning(
            "%s runs through transformers' own class, because %s. That is slower, and on CPU "
            "takes twice the memory.",
            *(model.name, model.why),
        )
    max_length = settings.max_model_len or (
        architecture.default_length if architecture else model.context_length
    )
    rank_settings = RankSettings(
        dtype={"half": "float16", "float": "float32"}.get(settings.dtype, settings.dtype),
        backend=settings.backend,
        kv_cache_bytes=settings.kv_cache_bytes(),
        gpu_memory_utilization=settings.gpu_memory_utilization,
        min_kv_tokens=settings.max_model_len or BLOCK_TOKENS,
        max_kv_tokens=settings.most_kv_tokens(max_length, architecture),
        lora_slots=settings.lora_limits().slots,
        lora_rank=settings.lora_limits().rank,
        lora_experts=settings.lora_limits().experts,
        dummy_weights=model_source.dummy_weights,
        int8=settings.quantization == "int8",
        draft_tokens=speculation.draft_tokens if speculation else 0,
        mtp=bool(speculation and speculation.is_mtp),
        expert_parallel=settings.enable_expert_parallel,
        fp8_cache=settings.kv_cache_dtype != "auto",
        draft_config_json=model_source.draft.config_json,
        enforce_eager=settings.enforce_eager,
        max_length=min(max_length, 2**32 - 1),
    )
    dtype = named_dtype(config)
    served = ServedModel(
        card, model_source, rank_settings, max_length, architecture, dtype, settings
    )
    return replace(served, adapters=adapters).laid_out(settings)


def _model_source(source: Source, config: dict[str, Any], settings: EngineSettings) -> ModelSource:
    dummy_weights = settings.load_format == "dummy"
    names = source.file_names if source.commit and not dummy_weights else None
    if names and (warning := passed_over(source.folder, names, source.location)):
        _log.warning("%s", warning)
    return ModelSource(
        location=source.location,
        commit=source.commit,
        checkpoint_files=checkpoint_files(names, source.location) if names else [],
        config_json=json.dumps(config),
        dummy_weights=dummy_weights,
        shards=settings.tensor_parallel_size,
        prefetches=settings.pipeline_parallel_size == 1 and not settings.layout,
        download_folder=settings.download_dir or "",
    )


def draft_source(name: str, target: Model, settings: EngineSettings) -> ModelSource:
    source = find_small_files(name, None)
    draft = read_model(config := read_config(source))
    if isinstance(draft, Fallback):
        raise ModelError(f"--speculative-model must be of a built-in family, but {draft.why}.")
    if abs(draft.vocab_size - target.vocab_size) > _MAX_PADDING_TOKENS:
        raise ModelError(
            f"--speculative-model has {draft.vocab_size} tokens, and the model "
            f"{target.vocab_size}. Choose one with the same tokenizer."
        )
    if Shard(draft, 0, 1).recurrent_layers:
        raise ModelError(
            "--speculative-model must not have recurrent layers. Use --speculative-method mtp if "
            "the model has such a head, or else ngram."
        )
    check_shard_count(draft, settings.tensor_parallel_size)
    return _model_source(source, config, settings)


def _chat_template(given: str | None) -> str | None:
    if given is None or "{{" in given or "{%" in given:
        return given
    if not (template := read_text(Path(given), "--chat-template")).strip():
        raise OperatorError(f"--chat-template {given} is empty. Put a Jinja template in it.")
    return template


def _end_of_text_ids(config: dict[str, Any], generation: dict[str, Any], size: int) -> list[int]:
    text = config.get("text_config")
    decoder = (text if isinstance(text, dict) else {}) | config
    configs = {"config.json": decoder, "generation_config.json": generation}
    found: set[int] = set()
    for name, content in configs.items():
        given = content.get("eos_token_id")
        ids = given if isinstance(given, list) else [] if given is None else [given]
        if not all(isinstance(token, int) for token in ids):
            raise ModelError(f"{name}: eos_token_id must be one id or a list, not {given!r}.")
        found.update(token for token in ids if 0 <= token < size)
    return sorted(found)


def _tokenizer_files(source: Source, configured: Source) -> dict[str, bytes]:
    files, is_whole = {}, (source.folder / "tokenizer.json").exists()
    for name in (*TOKENIZER_FILES, *(() if is_whole else VOCABULARY_FILES)):
        if not (path := (configured if name == "config.json" else source).folder / name).exists():
            continue
        # transformers reads only plain UTF-8, so undo what an editor may have done.
        if path.suffix == ".json":
            files[name] = json.dumps(read_object(path)).encode()
        elif path.suffix == ".jinja":
            files[name] = read_text(path, "The model's chat template").encode()
        else:
            files[name] = path.read_bytes()
    # A processor's template is the one that knows images, and a tokenizer reads no such file.
    wrapped = json.loads(files.pop("chat_template.json", "{}"))
    if isinstance(template := wrapped.get("chat_template"), str):
        files.setdefault("chat_template.jinja", template.encode())
    if files.keys() & {"tokenizer.json", "tokenizer.model", "vocab.json", *VOCABULARY_FILES}:
        files.pop("tiktoken.model", None)
    elif "tiktoken.model" not in files:
        raise ModelError(f"{source.location} has no tokenizer.json. Name one with --tokenizer.")
    return files
