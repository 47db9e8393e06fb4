"""The layers that keep a cache or a state, against their reference versions over two steps."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmesh_models.sharding import BLOCK_TOKENS, Heads, LatentHeads, StateHeads, blocks_for
from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_models.specs.attention import Attention
from shardmesh_worker.backends.cuda.backend import CudaBackend
from shardmesh_worker.backends.cuda.comparisons import Mismatch, require_close
from shardmesh_worker.backends.cuda.kernels.lora import TILE_ROWS
from shardmesh_worker.backends.cuda.lora import CudaLoras, Variant
from shardmesh_worker.backends.cuda.operations import noise
from shardmesh_worker.backends.interface import (
    Backend,
    Factors,
    Recurrence,
    Span,
    StateSpan,
    cache_dtype,
)
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.backends.reference_lora import HeldFactors, ReferenceLoras
from shardmesh_worker.backends.staging import StepLimits

# These lengths grow with the GPU: it has larger tiles to fill than the interpreter, which is slow.
_PROMPT_TOKENS = 2 * BLOCK_TOKENS
_CONTEXT_TOKENS = 8 * BLOCK_TOKENS  # enough to be decoded in two parts
_CHUNK_TOKENS = 3
_LARGEST_FACTOR = 16
# The standard deviation of scores. Only large ones are changed by a cap.
_SPREAD, _CAPPED_SPREAD = 2, 8
_NEAR_TIES = 0.02  # the share of the indexer's choices that may differ


class _Steps:
    """A prompt, and then a step that decodes a token and computes a chunk.

    A context there repeats the prompt's blocks, so it takes no time to fill. Its halves differ,
    and a window or a selection that any sequence can outgrow hides at least half of it.
    """

    def __init__(self, backend: CudaBackend, layer: Attention, value_bytes: int, seen: int) -> None:
        factor = _factor(backend)
        prompt, chunk = factor * _PROMPT_TOKENS, factor * _CHUNK_TOKENS
        seen = seen if seen < backend.limits.length else 0
        filled = blocks_for(prompt)
        self.blocks = filled + 1 + blocks_for(chunk)
        blocks = list(reversed(range(self.blocks)))

        def after(context: int, length: int, own_blocks: list[int]) -> Span:
            half = blocks_for(max(context // 2, seen))
            first, second = (
                itertools.islice(itertools.cycle(some), half)
                for some in (blocks[: filled // 2], blocks[filled // 2 : filled])
            )
            start = 2 * half * BLOCK_TOKENS
            rope = np.array([np.arange(start, start + length) // n for n in (1, 2, 3)], np.int32)
            return Span(start, length, [*first, *second, *own_blocks], rope)

        # In FP8, a rotated key could round either way, and the two codes are far apart.
        unturned = np.zeros((3, prompt), np.int32) if value_bytes == 1 else None
        decode = after(factor * _CONTEXT_TOKENS, 1, [blocks[filled]])
        self._spans = {
            "a prompt's results": [Span(0, prompt, blocks, unturned)],
            "results in a long context": [decode, after(prompt, chunk, blocks[filled + 1 :])],
        }
        # Both round queries and keys to the cache's type. Large scores magnify any difference.
        self._rounded = backend.dtype if value_bytes == 1 else cache_dtype(backend.dtype)
        self._backend, self._seeds = backend, itertools.count()
        limits = StepLimits(prompt, 2, decode.start + chunk)
        self.backends = _both(backend, limits, self._rounded)
        self.spread = (_CAPPED_SPREAD if layer.cap else _SPREAD) / layer.scale
        self.spread /= layer.rope.amplitude**2

    def __iter__(self) -> Iterator[tuple[str, list[Span], int]]:
        for what, spans in self._spans.items():
            yield what, spans, sum(span.length for span in spans)

    def noise(self, tokens: int, width: int) -> Tensor:
        return noise(tokens, width, seed=next(self._seeds))

    def placed(self, *rows: Tensor) -> tuple[list[Any], list[Any]]:
        """The same values for the kernels and for the reference."""
        rounded = [one.to(self._backend.device, self._rounded) for one in rows]
        return [one.to(self._backend.dtype, copy=True) for one in rounded], rounded


def compare_attention(
    backend: CudaBackend,
    heads: Heads,
    layer: Attention,
    has_sinks: bool = False,
    is_shared: bool = False,
) -> None:
    """With `is_shared`, another layer reads the same cache with queries of its own."""
    steps = _Steps(backend, layer, heads.value_bytes, layer.window)
    ours, reference = (
        one.paged_attention(heads, [layer], one.kv_memory(heads, 1, steps.blocks))
        for one in steps.backends
    )
    sinks = backend.vector(_SPREAD * (1 + noise(len(heads.queries)))) if has_sinks else None
    queries, kvs = len(heads.queries) * heads.size, len(heads.kvs) * heads.size
    for what, spans, tokens in steps:
        ours.begin_step(spans)
        reference.begin_step(spans)
        for width in (queries + 2 * kvs, queries)[: 1 + is_shared]:
            rows = steps.noise(tokens, width)
            rows[:, :queries] *= steps.spread / math.sqrt(heads.size)
            (mine,), (theirs,) = steps.placed(rows)
            require_close(ours(0, mine, sinks), reference(0, theirs, sinks), backend.dtype, what)


def compare_lora(backend: CudaBackend, rank: int, variant: Variant) -> None:
    """Rows of two adapters and of none. The second has a low rank, and only the last module."""
    limits, seeds = LoraLimits(2, rank), itertools.count()
    shape, columns, count = variant.shape, variant.columns, 2 if variant.chosen else 1

    def factors(outputs: int, rank: int) -> Factors:
        a, b = (noise(*one, seed=next(seeds)) for one in ((rank, shape.inputs), (outputs, rank)))
        return Factors(a, b, (rank * shape.inputs) ** -0.5)

    held = HeldFactors(shape, limits, backend.device, backend.dtype, count)
    for load in held.loaders:
        load(1, [factors(outputs, rank) for outputs in shape.outputs])
        load(2, [*[None] * (len(columns) - 1), factors(shape.outputs[-1], 1)])
    slots, each = np.array([2, 0, *[1] * (TILE_ROWS + 1), 2]), max(variant.chosen, 1)
    rows = len(slots) * each
    x = backend.from_tensor(noise(rows // variant.uses, variant.x_width))
    y = noise(rows, variant.y_width).to(backend.device, variant.y_dtype)
    # Most of a token's choices are another rank's. The first and the last are not.
    chosen = torch.full((len(slots), each), -1, dtype=torch.int32)
    chosen[:, -1], chosen[:, 0] = 0, 1
    ours = CudaLoras(backend, limits, backend.dtype, backend.operations, backend.gpu, len(slots))
    expected = y.to(torch.float32, copy=True)
    for loras, out in ((ours, y), (ReferenceLoras(backend, limits, backend.dtype), expected)):
        loras.begin_step(slots, None)
        routing = loras.route(chosen.to(backend.device), count) if variant.chosen else None
        loras.add(held, x, out, columns, routing)
    require_close(y, expected, backend.dtype, "results")


def compare_latent_attention(backend: CudaBackend, heads: LatentHeads, layer: Attention) -> None:
    """Both attend to the kernels' selection, so that a near tie of the indexer does no harm."""
    indexer, count = heads.indexer, len(heads.queries)
    steps = _Steps(backend, layer, heads.value_bytes, indexer.chosen if indexer else 0)
    ours, reference = (one.latent_attention(heads, [layer], steps.blocks) for one in steps.backends)
    width = heads.latent_size + heads.rope_size
    for what, spans, tokens in steps:
        ours.begin_step(spans)
        reference.begin_step(spans)
        selection = None
        if indexer:
            widths = indexer.heads * indexer.size, indexer.size, indexer.heads
            mine, theirs = steps.placed(*(steps.noise(tokens, one) for one in widths))
            selection = ours.select(0, *mine)
            _require_same_choice(selection, reference.select(0, *theirs), spans)
        queries, ropes = (
            steps.noise(tokens, count * size) * steps.spread / math.sqrt(width)
            for size in (heads.latent_size, heads.rope_size)
        )
        mine, theirs = steps.placed(queries, ropes, steps.noise(tokens, width))
        theirs.append(None if selection is None else selection.long())
        mine.append(selection)
        require_close(ours(0, *mine), reference(0, *theirs), backend.dtype, what)


def compare_recurrence(backend: CudaBackend, heads: StateHeads, has_conv_bias: bool) -> None:
    """A prompt that leaves a snapshot. Then it decodes, and a copy of the snapshot goes on."""
    chunk = _PROMPT_TOKENS + _factor(backend) * _CHUNK_TOKENS
    steps = {
        "a prompt's results": [StateSpan(0, chunk + 2, 1, [(chunk, 2)])],
        "results from a stored state": [StateSpan(chunk + 2, 1, 1), StateSpan(chunk, 2, 0)],
    }
    both = _both(backend, StepLimits(chunk + 2, 2, chunk + 3), torch.float32)
    ours, reference = (one.recurrent_state(heads, 1, 3) for one in both)
    weights = Recurrence(
        conv=backend.vector(noise(heads.channels * heads.conv_size)),
        conv_bias=backend.vector(noise(heads.channels, seed=1)) if has_conv_bias else None,
        log_decay=backend.vector(noise(heads.heads, seed=2) - 2),  # so that a state lasts
        step_bias=backend.vector(noise(heads.heads, seed=3)),
        skip=None if heads.is_delta else backend.vector(noise(heads.heads, seed=4)),
    )
    for seed, (what, spans) in enumerate(steps.items()):
        tokens = sum(span.length for span in spans)
        qkv, rates = (
            noise(tokens, width, seed=5 + seed).to(backend.device, backend.dtype)
            for width in (heads.channels, heads.heads * (1 + heads.is_delta))
        )
        for state in (ours, reference):
            if seed:
                state.copy(2, 0)
            state.begin_step(spans)
        expected = reference(0, weights, qkv.float(), rates.float())
        require_close(ours(0, weights, qkv, rates), expected, backend.dtype, what)


def _factor(backend: CudaBackend) -> int:
    return min(backend.gpu.multiprocessors, _LARGEST_FACTOR)


def _both(
    backend: CudaBackend, limits: StepLimits, reference_dtype: torch.dtype
) -> list[Backend[Tensor]]:
    kernels = CudaBackend(backend.device, backend.dtype, limits, backend.gpu)
    return [kernels, ReferenceBackend(backend.device, reference_dtype)]


def _require_same_choice(ours: Tensor, expected: Tensor, spans: list[Span]) -> None:
    """Also that it has only valid positions, which attention is about to use as addresses."""
    ends = [span.start + row + 1 for span in spans for row in range(span.length)]
    seen = torch.tensor(ends, device=ours.device)[:, None]
    is_used = torch.arange(ours.shape[1], device=ours.device) < seen
    if float((is_used & ((ours < 0) | (ours >= seen))).sum()):
        raise Mismatch("the indexer chose tokens outside the context")
    is_chosen = torch.zeros((len(ours), max(ends)), dtype=torch.bool, device=ours.device)
    is_chosen.scatter_(1, ours.long().where(is_used, 0), True)
    is_missed = is_used & ~is_chosen.gather(1, expected.where(is_used, 0))
    if (share := float(is_missed.sum() / is_used.sum())) > _NEAR_TIES:
        raise Mismatch(f"the indexer missed {share:.1%} of the best tokens")
