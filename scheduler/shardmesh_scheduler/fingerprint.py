"""A cell's identity. It is fixed when a group first serves, and later groups must match it."""

import hashlib
import json
from collections.abc import Collection

from shardmesh_common import lifeline
from shardmesh_protos.v1.dispatch_pb2 import PinnedModel
from shardmesh_protos.v1.hosts_pb2 import WeightsCopy
from shardmesh_scheduler.served_model import ServedModel
from shardmesh_scheduler.settings import EngineSettings


class ModelIdentity:
    def __init__(self, model: ServedModel, weights: WeightsCopy | None = None) -> None:
        """`weights` are those that this scheduler's predecessor served."""
        self.weights = weights
        self.fingerprint = fingerprint_of(model, weights) if weights else ""
        self._model = model

    def freeze(self, copies: Collection[WeightsCopy]) -> None:
        """Take a group's copies, which in a pipeline may each be a part of the checkpoint."""
        if self.weights:
            return
        hashes = {name: digest for copy in copies for name, digest in copy.hashes.items()}
        self.weights = WeightsCopy(hashes=hashes, dtype=next(iter(copies)).dtype)
        if all(copy.only_files for copy in copies):
            self.weights.only_files.extend(hashes)
        self.fingerprint = fingerprint_of(self._model, self.weights)
        pinned = PinnedModel(card=self._model.card, source=self._model.source, weights=self.weights)
        lifeline.save_state(pinned.SerializeToString())


def cell_key(model: ServedModel, settings: EngineSettings) -> str:
    source = model.source
    parts = source.location, source.commit, source.config_json, settings.layout_flags()
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def fingerprint_of(model: ServedModel, weights: WeightsCopy) -> str:
    """The name, seed, parsers, layout and draft model are left out: they change no token."""
    card, settings = model.card, model.rank_settings
    parts = {
        "weights": sorted(weights.hashes.values()),
        "config": json.loads(model.source.config_json),
        "dtype": weights.dtype if settings.dtype == "auto" else settings.dtype,
        "int8": settings.int8,
        # With LongRoPE, --max-model-len chooses between two sets of rotations and two contexts.
        "context": model.architecture and model.architecture.context_length,
        "tokenizer": {name: hashlib.sha256(data).hexdigest() for name, data in card.files.items()},
        "template": card.chat_template,
        "end_of_text": list(card.eos_token_ids),
        "sampling_defaults": dict(card.sampling_defaults),
    }
    later = {
        "kv_cache": settings.fp8_cache and "fp8",
        "template_variables": card.chat_template_kwargs,
        "max_new_tokens": card.max_new_tokens,
    }
    # Only where they are set, so that other fingerprints stay as they were released.
    parts |= {name: value for name, value in later.items() if value}
    return "fp_" + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
