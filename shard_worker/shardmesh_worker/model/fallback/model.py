"""One rank's slice of a transformers model, behind the interface of our own decoder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardmesh_models.errors import ModelError
from shardmesh_models.kv_layout import KvLayout
from shardmesh_models.sharding import StateHeads
from shardmesh_models.specs.attention import CachedLayer
from shardmesh_models.specs.fallback import Fallback, refusal
from shardmesh_worker.backends.interface import Backend, Ids
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.distributed.collectives import Group
from shardmesh_worker.model.decoder import Model
from shardmesh_worker.model.fallback import survey
from shardmesh_worker.model.fallback.attention import CachedAttention, Unservable, route_to
from shardmesh_worker.model.fallback.splitting import split_model
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.model.kv_cache import KvCache, SequenceSpan
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.weights.dummy import random_tensor


class FallbackModel(Model[Tensor]):
    """Its states are already logits, because each class finishes them in its own way."""

    def __init__(
        self,
        facts: Fallback,
        config: dict[str, Any],
        folder: Path | None,
        backend: ReferenceBackend,
        group: Group,
        progress: Progress,
    ) -> None:
        """Without a folder, the weights are random."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.vocab_size, self.hidden_size = facts.vocab_size, 0  # it has no stages
        self._name = facts.name
        self.backend: Backend[Tensor] = backend
        self._dtype = backend.dtype
        self.cached_layers: list[CachedLayer] = []
        self.recurrent_layers: list[StateHeads] = []
        with self._refusing(), _reporting(progress):
            self._model = _load(survey.config_of(config), folder)
            split_model(self._model, group)
            self._take_slices(progress)
        self.bytes_held = sum(one.nbytes for one in self._model.parameters())
        for layers in self._model.modules():
            for layer in layers if isinstance(layers, nn.ModuleList) else ():
                layer.register_forward_pre_hook(lambda *_: progress.advance(Activity.COMPUTING))

    def probe(self) -> None:
        """Learn the cache's shape, and make sure that nothing else carries a token to the next."""
        with self._refusing():
            self.cached_layers = survey.attention_calls(self._model)
            context = ForwardContext(KvCache(self.backend, self.cached_layers, KvLayout(), 2))
            ids, indices = torch.arange(3, 11) % self.vocab_size, self.backend.indices
            context.cache.begin_step([SequenceSpan(0, 8, [[0]])])
            whole = self.forward(ids, context, indices([7])).float().log_softmax(-1)
            context.cache.begin_step([SequenceSpan(0, 2, [[1]]), SequenceSpan(7, 1, [[0]])])
            again = self.forward(ids[[4, 2, 7]], context, indices([2])).float().log_softmax(-1)
            # On average, since 16-bit activations round differently in another batch.
            allowed = 0.01 if self._dtype == torch.float32 else 0.2
            if not (whole - again).abs().mean() <= allowed:
                raise Unservable("it keeps state between tokens outside the KV cache")

    def forward(self, inputs: Ids, context: ForwardContext[Tensor], wanted: Ids | None) -> Tensor:
        route_to(CachedAttention(self.cached_layers, context.cache))
        given = inputs, context.cache.positions(len(inputs)), range(len(inputs))
        ids, positions, rows = (torch.as_tensor(x, device=self.backend.device) for x in given)
        rows = rows if wanted is None else rows[wanted]
        logits: Tensor = self._model(
            input_ids=ids[None], position_ids=positions[None], logits_to_keep=rows, use_cache=False
        ).logits[0]
        return logits if len(logits) == len(rows) else logits[rows]

    def logits(self, states: Tensor) -> Tensor:
        return states

    def _take_slices(self, progress: Progress) -> None:
        """Until now they were views of the files."""
        device, dtype = self.backend.device, self._dtype
        for parameter in self._model.parameters():
            progress.advance(Activity.LOADING)
            kind = dtype if parameter.is_floating_point() else parameter.dtype
            parameter.data = parameter.to(device, kind, copy=True).contiguous()
        self._model.to(device)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Unservable as error:
            raise refusal(self._name, str(error)) from None


def _load(config: Any, folder: Path | None) -> Any:
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    weights = None
    if folder is None:
        cpu, empty = torch.device("cpu"), survey.empty_model(config).state_dict()
        weights = {
            name: random_tensor(name, one.shape, torch.bfloat16, cpu)
            if one.is_floating_point()
            else one.clone()
            for name, one in empty.items()
        }
    loader: Any = transformers.AutoModelForCausalLM if folder else classes[type(config)]
    model, report = loader.from_pretrained(
        folder,
        config=config,
        state_dict=weights,
        dtype="auto",
        trust_remote_code=False,
        weights_only=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **survey.BUILD_OPTIONS,
    )
    faults = [f"{name} is missing" for name in sorted(report["missing_keys"])]
    faults += [f"{name} has another shape" for name, *_ in sorted(report["mismatched_keys"])]
    if faults:
        raise ModelError(
            f"The weights in {folder} do not match config.json: {'; '.join(faults[:3])}. "
            "Take both from the same model."
        )
    return model.eval().requires_grad_(False)


@contextlib.contextmanager
def _reporting(progress: Progress) -> Iterator[None]:
    """transformers tells nobody of its progress, but it registers each tensor that it loads."""
    register = nn.modules.module.register_module_parameter_registration_hook
    with register(lambda *_: progress.advance(Activity.LOADING)):
        yield
