"""Cutting a step's attention into tiles, each the work of one program for each KV head."""

import itertools
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from shardmesh_models.sharding import BLOCK_TOKENS, blocks_for
from shardmesh_worker.backends.interface import Span

# A shorter part of a context would cost more to start and to merge than to read.
_SHORTEST_PART = 128


class Tile(NamedTuple):
    """The kernel reads these fields by their order."""

    first_token: int  # the span's first row in the step
    start: int
    length: int  # 0 if the tile has no work
    table: int  # where the span's blocks begin in the step's tables
    part: int  # of a decoding token's context, or of a longer span's queries
    parts: int


_IDLE = Tile(0, 0, 0, 0, 0, 0)


class Layout(NamedTuple):
    """Flat arrays, to be copied to the device. Tiles take one number for each field."""

    positions: "array[int]"  # of each token
    slots: "array[int]"  # where in the cache each token goes
    first_parts: "array[int]"  # each decoding token's first tile, and then the last one's end
    decode_tiles: "array[int]"
    prefill_tiles: "array[int]"
    tables: "array[int]"


def count_decodes(spans: Sequence[Span]) -> int:
    """The spans of one token that lead a step."""
    return next((index for index, span in enumerate(spans) if span.length > 1), len(spans))


def lay_out(spans: Sequence[Span], spare_tiles: int, packed: int, tile_rows: int) -> Layout:
    """Decoding spans get one tile each and `spare_tiles` more, however long their contexts are.

    A CUDA graph needs that fixed count. The spare tiles split the longest contexts, so that a
    small batch fills the GPU and one long context does not hold up a large batch. Any other
    span is cut into tiles of `tile_rows` queries, of which each token has `packed`.
    """
    decodes = count_decodes(spans)
    context = sum(span.start + 1 for span in spans[:decodes])
    part_length = max(_SHORTEST_PART, math.ceil(context / spare_tiles))
    positions, slots, first_parts, tables = array("i"), array("i"), array("i", [0]), array("i")
    decode_tiles: list[Tile] = []
    prefill_tiles: list[Tile] = []
    for index, (start, length, blocks) in enumerate(spans):
        span = len(positions), start, length, len(tables)
        if index < decodes:
            parts = start // part_length + 1
            decode_tiles += [Tile(*span, part, parts) for part in range(parts)]
            first_parts.append(len(decode_tiles))
        else:
            parts = math.ceil(length * packed / tile_rows)
            prefill_tiles += [Tile(*span, part, parts) for part in range(parts)]
        new = range(start, start + length)
        positions.extend(new)
        slots.extend([blocks[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in new])
        tables.extend(blocks[: blocks_for(start + length)])

    if decodes:
        decode_tiles += [_IDLE] * (decodes + spare_tiles - len(decode_tiles))
    # Programs start in order, so those with the most keys go first and the GPU ends evenly.
    prefill_tiles.sort(key=lambda tile: -tile.start * packed - tile.part * tile_rows)
    return Layout(positions, slots, first_parts, _flat(decode_tiles), _flat(prefill_tiles), tables)


def _flat(tiles: list[Tile]) -> "array[int]":
    return array("i", itertools.chain.from_iterable(tiles))
