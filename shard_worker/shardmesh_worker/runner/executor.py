"""Runs a batch through the model and the sampler, one operation at a time."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from shardmesh_models.kv_layout import KvLayout
from shardmesh_models.sharding import blocks_for, split
from shardmesh_worker.backends.interface import Backend, Choice, Draw, Ids, Penalties
from shardmesh_worker.backends.staging import Marker, StepLimits
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.model.decoder import Model
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.model.kv_cache import KvCache, SequenceSpan
from shardmesh_worker.runner.batch import Batch
from shardmesh_worker.sampling.logprobs import logprobs_of

if TYPE_CHECKING:  # it needs Triton
    from shardmesh_worker.backends.cuda.sampling import TritonSampler

# The default of --max-logprobs. More take little memory beside the logits.
_ALTERNATIVES = 20


class EagerExecutor:
    """Nothing here waits for a GPU, except `warm_up`."""

    def __init__(
        self,
        model: Model[Any],
        stage: Stage,
        limits: StepLimits,
        layout: KvLayout,
        blocks: int,
        state_slots: int = 0,
    ) -> None:
        self.model = model
        self.backend: Backend[Any] = model.backend
        self.limits = limits
        # Padding gets a block, a state slot and a sampler row of its own, after the real ones.
        self.cache = KvCache(
            model.backend,
            model.cached_layers,
            layout,
            blocks + 1,
            model.recurrent_layers,
            state_slots + 1,
        )
        self.sampler = model.backend.sampler(model.vocab_size, limits.sequences + 1)
        self.padding = Choice(limits.sequences, Draw(0, 0, 1, 0, 0), Penalties())
        self._padding_block = array("i", [blocks])
        self._padding_slot = state_slots
        self._stage = stage
        self._tokens = model.backend.indices([0] * limits.sequences)

    def forward(self, batch: Batch, hidden: Any = None) -> Any:
        """The states of the scored and the sampled rows. In a pipeline, stages pass all rows on."""
        indices, rows = self.backend.indices, batch.scored_rows + batch.sampled_rows
        gives_all = batch.wants_all_states or not self._stage.is_last
        # Adapters tell the wanted rows from all by their number, so their order must be the same.
        picks_later = bool(self.model.adapters and batch.scored_rows) and not gives_all
        self.begin_step(batch.spans, None if gives_all or picks_later else rows)
        if hidden is None:
            hidden = indices(batch.token_ids)
            if batch.decode_rows:
                last_tokens = self.sampler.last_tokens[indices(batch.sampler_rows)]
                hidden[indices(batch.decode_rows)] = last_tokens
        wanted = None if gives_all or picks_later else indices(rows)
        states = self.model.forward(hidden, ForwardContext(self.cache, batch.images), wanted)
        return states[indices(rows)] if picks_later else states

    def begin_step(
        self,
        spans: Sequence[SequenceSpan],
        wanted: list[int] | None = None,
        *,
        token_by_token: bool = False,
    ) -> None:
        self.cache.begin_step(spans, token_by_token=token_by_token)
        if self.model.adapters:
            self.model.adapters.begin_step(spans, wanted)

    def logits(self, states: Any) -> Tensor:
        return self.model.logits(states).float()

    def sample(self, logits: Tensor, choices: Sequence[Choice]) -> Ids:
        """A token for each row, valid until the next call. It may overwrite `logits`."""
        self.sampler.begin_step(choices)
        return self._pick(logits)

    def draw(self, logits: Tensor, keys: Tensor, is_kept: Tensor | None = None) -> Tensor:
        """For a GPU's speculation: with the staged choices, and noise that the device has chosen.

        The sequences that `is_kept` marks remember their tokens.
        """
        sampler, tokens = cast("TritonSampler", self.sampler), torch.empty_like(keys)
        if self._stage.samples:
            sampler.pick(logits, tokens, keys.view(torch.uint64))
        tokens = self._stage.group.all_gather(tokens)[0]
        if is_kept is not None:
            sampler.remember(tokens, is_kept)
        return tokens

    def largest_batches(self) -> list[Batch]:
        """Of one sequence and of all, in decoding and in prefill."""
        limits, batches = self.limits, []
        for sequences in (1, limits.sequences):
            batches.append(batch := Batch())
            rows = [self.padding.sampler_row] * sequences
            batch.add_decodes([self.padding_span(1)] * sequences, rows)
            tokens = min(limits.tokens, sequences * limits.length)
            batches.append(batch := Batch())
            for length in (len(split(tokens, sequences, i)) for i in range(sequences)):
                span, token_ids = self.padding_span(length), array("q", [0] * length)
                batch.add_prefill(span, token_ids, scored=0, samples=True)
        return batches

    def warm_up(self) -> None:
        """Compile every kernel, and take as much memory as any step will."""
        self.sampler.load_history(0, torch.zeros(2, dtype=torch.int64), prompt_length=1)
        for batch in self.largest_batches():
            batch.wants_all_states = not self.model.generates
            hidden = self.backend.residual(len(batch.token_ids), self.model.hidden_size)
            states = self.forward(batch, None if self._stage.is_first else hidden)
            if self._stage.is_last and self.model.generates:
                logits = self.logits(states)
                kept = logits[self.backend.indices(range(len(logits)))]
                picked = self.sample(logits, [self.padding] * len(kept))
                logprobs_of(kept, torch.as_tensor(picked), _ALTERNATIVES)
        Marker(self.backend.device).place().wait()

    def _pick(self, logits: Tensor) -> Ids:
        tokens: Ids = self._tokens[: logits.shape[0]]
        group = self._stage.group
        if self._stage.samples:
            self.sampler.pick(logits, tokens)
        if group.size > 1:
            mine = torch.as_tensor(tokens)
            mine.copy_(group.all_gather(mine)[0])
        self.sampler.remember(tokens)
        return tokens

    def padding_span(self, length: int) -> SequenceSpan:
        table = self._padding_block * blocks_for(length)
        return SequenceSpan(0, length, [table] * self.cache.table_count, self._padding_slot)
