"""Whether a model embeds or scores, and how, from its config and sentence-transformers files."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from shardmesh_models.errors import ModelError
from shardmesh_models.families import FAMILIES
from shardmesh_models.json_files import read_json, read_object
from shardmesh_models.specs.fallback import architecture_name, refusal
from shardmesh_models.specs.pooling import Mode, Pooling

Task = Literal["auto", "generate", "pooling", "embed", "score"]
Json = dict[str, Any]
_MODULES, _ENCODING, _MODEL = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
POOLING_FILES = (_MODULES, _ENCODING, _MODEL, "1_Pooling/config.json", "1_LogitScore/config.json")
# The switches that came before `pooling_mode`, in the order of their results.
_SWITCHES: dict[str, Mode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_APPLIED_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore", "Dropout")
_UNAPPLIED_SETTINGS = ("query_length", "document_length", "query_expansion")
_NO_LIMIT = 2**31  # a tokenizer without one names a huge number


def read_pooling(folder: Path, config: Json, asked: Task) -> Pooling | None:
    """None for a model that generates."""
    if asked == "generate":
        return None
    name, modules = architecture_name(config), _modules(folder)
    family = FAMILIES.get(str(config.get("model_type")))
    is_encoder = bool(family and family.is_encoder and not config.get("is_decoder"))
    scores = name.endswith("ForSequenceClassification") or "LogitScore" in modules
    lacks_head = name.endswith("Model") and "LM" not in name
    lacks_head &= bool(family) and config.get("tie_word_embeddings") is False
    if asked == "auto" and not (scores or modules or is_encoder or lacks_head):
        return None
    if asked == "auto" and name.endswith(("ForTokenClassification", "ForQuestionAnswering")):
        raise refusal(name, "its head is not built in. --convert embed serves it without")
    if other := modules.keys() - {*_APPLIED_MODULES}:
        raise refusal(name, f"the module {min(other)} of its {_MODULES} is not built in")
    if config.get("is_causal") is False and not is_encoder:
        raise refusal(name, "is_causal is false, and only an encoder's tokens see later ones")
    try:
        if asked == "score" or (scores and asked != "embed"):
            pooling = _scoring(folder, config, modules, is_encoder)
        else:
            pooling = _embedding(modules, is_encoder)
        return _with_text_settings(pooling, folder, is_encoder)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"A sentence-transformers file in {folder} has a wrong or missing value: {error!r}. "
            "Copy the files again."
        ) from None


def _beside(folder: Path, name: str) -> Json:
    return read_object(folder / name) if (folder / name).exists() else {}


def _modules(folder: Path) -> dict[str, Path]:
    """The folder of each, by the name of its class."""
    if not (file := folder / _MODULES).exists():
        return {}
    try:
        return {one["type"].rpartition(".")[2]: folder / one["path"] for one in read_json(file)}
    except (AttributeError, LookupError, TypeError):
        raise ModelError(f"{file} must list modules, each with a type and a path.") from None


def _embedding(modules: dict[str, Path], is_encoder: bool) -> Pooling:
    if "Pooling" not in modules:
        return Pooling("embed", ("mean" if is_encoder else "lasttoken",))
    given = read_object(file := modules["Pooling"] / "config.json")
    switched = [mode for name, mode in _SWITCHES.items() if given.get(f"pooling_mode_{name}")]
    modes = given.get("pooling_mode") or switched or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := [mode for mode in modes if mode not in get_args(Mode)]:
        raise ModelError(f"{file}: the pooling mode {unknown[0]!r} is not built in.")
    return Pooling(
        "embed",
        tuple(modes),
        has_activation="Normalize" in modules,
        excludes_prompt=not given.get("include_prompt", True),
    )


def _scoring(folder: Path, config: Json, modules: dict[str, Path], is_encoder: bool) -> Pooling:
    name, tokens = architecture_name(config), []
    if "LogitScore" in modules:
        given = read_object(modules["LogitScore"] / "config.json")
        tokens = [given["true_token_id"], given.get("false_token_id")]
    elif words := config.get("classifier_from_token"):  # vLLM's, with the "no" first
        vocabulary = read_object(folder / "tokenizer.json")["model"]["vocab"]
        if len(words) > 2 or not all(word in vocabulary for word in words):
            raise ModelError('classifier_from_token must be one or two tokens, like ["no", "yes"].')
        tokens = [vocabulary[word] for word in reversed(words)]
    elif (labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
        raise refusal(name, f"it has {labels} labels, and a score needs a classifier with one")
    activation = (
        _beside(folder, _MODEL).get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise refusal(name, f"its activation {activation} is not built in")
    return Pooling(
        "score",
        ("cls" if is_encoder else "lasttoken",),
        score_tokens=tuple(int(token) for token in tokens if token is not None),
        has_activation=activation == "Sigmoid",
    )


def _with_text_settings(pooling: Pooling, folder: Path, is_encoder: bool) -> Pooling:
    encoding, model = _beside(folder, _ENCODING), _beside(folder, _MODEL)
    processing = dict(encoding.get("processing_kwargs") or {})
    variables = processing.pop("chat_template", {})
    unapplied = [name for name in _UNAPPLIED_SETTINGS if encoding.get(name)]
    if unapplied := unapplied + [f"processing_kwargs.{name}" for name in processing]:
        raise ModelError(f"{folder / _ENCODING} sets {unapplied[0]}, which is not built in.")
    limit = encoding.get("max_seq_length")
    if encoding or is_encoder:
        limit = limit or _beside(folder, "tokenizer_config.json").get("model_max_length")
    prompts, default = model.get("prompts") or {}, model.get("default_prompt_name") or ""
    if default and default not in prompts:
        raise ModelError(f"{folder / _MODEL}: default_prompt_name is not one of its prompts.")
    is_templated = "message" in encoding.get("modality_config", ())
    return replace(
        pooling,
        max_length=int(limit or 0) if 0 < (limit or 0) < _NO_LIMIT else 0,
        prompts=tuple((name, str(text or "")) for name, text in sorted(prompts.items())),
        default_prompt=default,
        lowers_case=bool(encoding.get("do_lower_case")),
        template_variables=json.dumps(dict(variables)) if is_templated else None,
    )
