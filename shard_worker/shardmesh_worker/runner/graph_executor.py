"""Replays CUDA graphs. Only large steps, and those with images, run eagerly."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmesh_worker.backends.interface import Choice, Ids
from shardmesh_worker.backends.staging import Marker, Staging, count_decodes
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.runner.batch import Batch
from shardmesh_worker.runner.executor import EagerExecutor
from shardmesh_worker.runner.graphs import Graphs, capture_sizes, prompt_capture_sizes


class GraphExecutor(EagerExecutor):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        device, rows = self.backend.device, capture_sizes(self.limits.sequences)[-1]
        tokens = max(rows, self.limits.graph_tokens)
        # A batch that only decodes has two graphs, so that a grammar's mask can be made while the
        # first one runs. The graph of any other step ends before the logits.
        self.graphs = Graphs(device)
        self._sampling_graphs, self.prompt_graphs = self.graphs.sibling(), self.graphs.sibling()
        self._size: int | None = None  # of the present batch's graphs, if it only decodes
        # A graph reads and writes fixed addresses.
        self._inputs = Staging(
            device, sampler_rows=(torch.int32, (tokens,)), token_ids=(torch.int64, (tokens,))
        )
        self._hidden = self.backend.residual(tokens, self.model.hidden_size)
        self._states: Tensor | None = None  # the first graph for prompts shows their type
        has_logits = self._stage.is_last and self.model.generates
        self._logits = self.backend.residual(rows * has_logits, self.model.vocab_size)

    def capture(self) -> None:
        """The largest go first, so that the others can reuse their memory."""
        for size in reversed(prompt_capture_sizes(self.limits.graph_tokens)):
            if (batch := self._widest_batch(size)) and self._stage_prompts(batch, size):
                self._capture(self.prompt_graphs, size, functools.partial(self._prefill, size))
        for size in reversed(capture_sizes(self.limits.sequences) * self.model.generates):
            self._stage_decodes(Batch(), size)
            self._capture(self.graphs, size, functools.partial(self._decode, size))
            if self._stage.is_last:
                self.sampler.begin_step([self.padding] * size)
                work = functools.partial(self._pick, self._logits[:size])
                self._capture(self._sampling_graphs, size, work)

    def forward(self, batch: Batch, hidden: Any = None) -> Any:
        rows, self._size = len(batch.token_ids), None
        if any(batch.images):
            return super().forward(batch, hidden)
        only_decodes = len(batch.decode_rows) == rows and not batch.wants_all_states
        if only_decodes and (size := self.graphs.size_for(rows)):
            self._stage_decodes(batch, size)
            self._replay(self.graphs, size, hidden)
            self._size = size
            return (self._logits if self._stage.is_last else self._hidden)[:rows]
        size = self.prompt_graphs.size_for(rows)
        if not size or not self._stage_prompts(batch, size):
            return super().forward(batch, hidden)
        self._replay(self.prompt_graphs, size, hidden)
        assert self._states is not None
        if not self._stage.is_last:
            return self._states[:rows]
        wanted = range(rows) if batch.wants_all_states else batch.scored_rows + batch.sampled_rows
        return self._states.index_select(0, self.backend.indices(wanted))

    def logits(self, states: Tensor) -> Tensor:
        return states if self._size else super().logits(states)

    def sample(self, logits: Tensor, choices: Sequence[Choice]) -> Ids:
        if not self._size:
            return super().sample(logits, choices)
        self.sampler.begin_step([*choices, *[self.padding] * (self._size - len(choices))])
        self._sampling_graphs.replay(self._size)
        tokens: Ids = self._tokens[: len(choices)]
        return tokens

    def _capture(self, graphs: Graphs, size: int, work: Callable[[], object]) -> None:
        work()  # cuBLAS and NCCL set themselves up for each size, which no graph can hold
        graphs.capture(size, work)
        graphs.replay(size)  # one that hangs should do so while it can be given up
        Marker(self.backend.device).place().wait()

    def _replay(self, graphs: Graphs, size: int, hidden: Tensor | None) -> None:
        if hidden is not None:
            self._hidden[: len(hidden)] = hidden
            self._hidden[len(hidden) : size].zero_()
        graphs.replay(size)

    def _widest_batch(self, tokens: int) -> Batch | None:
        """Prompts with so many tokens, if the limits allow that and one has several."""
        length, batch = self.limits.length, Batch()
        if length < 2 or tokens > length * self.limits.sequences:
            return None
        for first in range(0, tokens, length):
            span = self.padding_span(min(length, tokens - first))
            batch.add_prefill(span, array("q", [0] * span.length), scored=0, samples=False)
        return batch

    def _stage_decodes(self, batch: Batch, size: int) -> None:
        missing = size - len(batch.spans)
        self.begin_step(batch.spans + [self.padding_span(1)] * missing)
        self._inputs.send(sampler_rows=batch.sampler_rows + [self.padding.sampler_row] * missing)

    def _stage_prompts(self, batch: Batch, size: int) -> bool:
        """Pads the batch with one more prompt. False if the graph cannot take it."""
        missing = size - len(batch.token_ids)
        spans = batch.spans + [self.padding_span(missing)] * (missing > 0)
        prompts = len(spans) - count_decodes([span.length for span in spans])
        if missing > self.limits.length or not self.limits.fits_graph(size, prompts):
            return False
        self.begin_step(spans)
        sampler_rows, token_ids = np.zeros((2, size), np.int64)
        token_ids[: len(batch.token_ids)] = batch.token_ids
        sampler_rows[batch.decode_rows], token_ids[batch.decode_rows] = batch.sampler_rows, -1
        self._inputs.send(sampler_rows=sampler_rows, token_ids=token_ids)
        return True

    def _forward(self, size: int, *, has_prompts: bool) -> Tensor:
        inputs: Tensor = self._hidden[:size]
        if self._stage.is_first:
            inputs = self.sampler.last_tokens.index_select(0, self._inputs["sampler_rows"][:size])
            if has_prompts:
                known = self._inputs["token_ids"][:size]
                inputs = torch.where(known < 0, inputs, known)
        states: Tensor = self.model.forward(inputs, ForwardContext(self.cache), None)
        return states

    def _prefill(self, size: int) -> None:
        states = self._forward(size, has_prompts=True)
        if self._states is None:
            self._states = torch.empty_like(states)
        self._states[:size].copy_(states)

    def _decode(self, size: int) -> None:
        states, is_last = self._forward(size, has_prompts=False), self._stage.is_last
        outputs = self._logits if is_last else self._hidden
        outputs[:size].copy_(self.model.logits(states) if is_last else states)
