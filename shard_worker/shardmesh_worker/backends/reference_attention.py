"""Paged attention in plain torch. It works in tiles, so no temporary grows with the context."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh_models.sharding import BLOCK_TOKENS, Heads, blocks_for
from shardmesh_models.specs.attention import Attention
from shardmesh_worker.backends.interface import Ids, Span, positions_of, rope_positions_of

# The most numbers in a tile's keys, in its values, and in its scores.
TILE_NUMBERS = 2**24
# The keys and the values as cached, repeated and widened, and some copies of the scores.
_BYTES_PER_TILE_NUMBER = 32


def attention_working_bytes(sequences: int, length: int) -> int:
    """The most that attention takes for contexts, beside the cache and a step's own rows."""
    block_tables = sequences * blocks_for(length) * torch.int32.itemsize
    return TILE_NUMBERS * _BYTES_PER_TILE_NUMBER + block_tables


class _Context(NamedTuple):
    new: range  # the positions that the step computes
    blocks: Tensor

    def slots(self, positions: range) -> Tensor:
        each = torch.arange(positions.start, positions.stop, device=self.blocks.device)
        return self.blocks[each // BLOCK_TOKENS].long() * BLOCK_TOKENS + each % BLOCK_TOKENS


class PagedStep:
    """Where a step's tokens are in the cache, and how rope turns them."""

    def __init__(self, layers: Sequence[Attention], device: torch.device) -> None:
        self._layers = layers
        self._device = device
        self._ropes = {
            rope: (
                torch.tensor(rope.frequencies, device=device),
                torch.tensor(rope.axes or [0] * len(rope.frequencies), device=device),
            )
            for rope, *_ in {*layers}
        }

    def begin_step(self, spans: Sequence[Span]) -> None:
        self._contexts = [
            _Context(
                range(span.start, span.start + span.length),
                torch.tensor(span.blocks, dtype=torch.int32, device=self._device),
            )
            for span in spans
        ]
        self._new_slots = torch.cat([context.slots(context.new) for context in self._contexts])
        self._positions = torch.tensor(positions_of(spans), device=self._device)
        self._rope_positions = torch.tensor(rope_positions_of(spans).T, device=self._device)

    def positions(self, tokens: int) -> Ids:
        return self._positions

    def _rotate(self, layer: int, x: Tensor) -> Tensor:
        """[token, head, dimension]"""
        rope = self._layers[layer].rope
        if not (pairs := len(rope.frequencies)):
            return x
        frequencies, axes = self._ropes[rope]
        angles = self._rope_positions[:, None, axes] * frequencies
        cos, sin = rope.amplitude * angles.cos(), rope.amplitude * angles.sin()
        a, b, rest = x.tensor_split((pairs, 2 * pairs), dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


class ReferenceAttention(PagedStep):
    def __init__(self, heads: Heads, layers: Sequence[Attention], cache: Tensor) -> None:
        """`cache` is [layer, keys or values, slot, KV head, dimension]."""
        super().__init__(layers, cache.device)
        self._heads = heads
        self._cache = cache
        kv_of_query = [head // heads.group_size - heads.kvs.start for head in heads.queries]
        self._kv_of_query = torch.tensor(kv_of_query, device=cache.device)

    def __call__(self, layer: int, qkv: Tensor, sinks: Tensor | None = None, /) -> Tensor:
        by_head, count = qkv.unflatten(1, (-1, self._heads.size)), len(self._heads.queries)
        if by_head.shape[1] > count:
            k, v = by_head[:, count:].chunk(2, dim=1)  # each [token, head, dimension]
            store(self._cache[layer, 0], self._new_slots, self._rotate(layer, k))
            store(self._cache[layer, 1], self._new_slots, v)

        lengths = [len(context.new) for context in self._contexts]
        queries = self._rotate(layer, by_head[:, :count]).transpose(0, 1).split(lengths, dim=1)
        outputs = [
            self._attend(layer, query, context, sinks)
            for query, context in zip(queries, self._contexts, strict=True)
        ]
        return torch.cat(outputs, dim=1).transpose(0, 1).flatten(1)

    def _attend(
        self, layer: int, queries: Tensor, context: _Context, sinks: Tensor | None
    ) -> Tensor:
        """Both `queries` and the result are [head, token, dimension]."""
        _, scale, window, cap, _ = attention = self._layers[layer]
        seen = range(max(0, context.new.start + 1 - window) if window else 0, context.new.stop)
        key_tiles = in_tiles(seen, TILE_NUMBERS // (len(queries) * self._heads.size))
        if len(key_tiles) == 1 and not cap and sinks is None:  # torch's fused kernel is faster
            keys, values = self._read(layer, context, seen, queries.dtype)[:, None]
            parts = [
                F.scaled_dot_product_attention(
                    queries[None, :, rows], keys, values, visible, scale=scale
                )[0]
                for rows, visible in self._query_tiles(context, seen, attention)
            ]
            return torch.cat(parts, dim=1)

        # A running softmax. Minus infinity as the highest score would give NaN, taken from itself.
        mixed = torch.zeros(queries.shape, device=self._device)
        highest = torch.full_like(mixed[..., :1], torch.finfo(mixed.dtype).min)
        total = torch.zeros_like(highest)
        if sinks is not None:
            highest.copy_(sinks.view(-1, 1, 1))
            total += 1
        for tile in key_tiles:
            keys, values = self._read(layer, context, tile, mixed.dtype)
            for rows, visible in self._query_tiles(context, tile, attention):
                scores = (queries[:, rows].float() @ keys.mT).mul_(scale)
                if cap:
                    scores.div_(cap).tanh_().mul_(cap)
                scores.masked_fill_(~visible, -torch.inf)
                new_highest = highest[:, rows].maximum(scores.amax(-1, keepdim=True))
                fading = (highest[:, rows] - new_highest).exp()
                weights = scores.sub_(new_highest).exp_()
                mixed[:, rows].mul_(fading).add_(weights @ values)
                total[:, rows].mul_(fading).add_(weights.sum(-1, keepdim=True))
                highest[:, rows] = new_highest
            del keys, values  # before the next tile's are made
        return mixed.div_(total).to(queries.dtype)

    def _read(self, layer: int, context: _Context, tile: range, dtype: torch.dtype) -> Tensor:
        """[keys or values, query head, position, dimension]"""
        held = self._cache[layer][:, context.slots(tile)]
        return held[:, :, self._kv_of_query].to(dtype).transpose(1, 2)

    def _query_tiles(
        self, context: _Context, keys: range, attention: Attention
    ) -> Iterator[tuple[slice, Tensor]]:
        """Some rows of the span, and which of the keys each of them sees."""
        first = context.new.start
        for tile in in_tiles(context.new, TILE_NUMBERS // (len(self._heads.queries) * len(keys))):
            visible = torch.ones((len(tile), len(keys)), dtype=torch.bool, device=self._device)
            if attention.is_causal:
                visible.tril_(tile.start - keys.start)
            if attention.window:
                visible.triu_(tile.start - keys.start + 1 - attention.window)
            yield slice(tile.start - first, tile.stop - first), visible


def store(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Values beyond the range of the cache's type become its largest."""
    largest = torch.finfo(cache.dtype).max
    cache[slots] = values.clamp(-largest, largest).to(cache.dtype)


def in_tiles(positions: range, size: int) -> list[range]:
    return [positions[first : first + size] for first in range(0, len(positions), size)]
