"""Cutting a step's attention into tiles, each the work of one program for each KV head."""

from array import array
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardmesh_models.sharding import BLOCK_TOKENS
from shardmesh_worker.backends.interface import SpanColumns
from shardmesh_worker.backends.staging import count_decodes

# A shorter part of a context would cost more to start and to merge than to read.
_SHORTEST_PART = 64
_Ints = NDArray[np.int64]


class Tile(NamedTuple):
    """The kernel reads these fields by their order."""

    first_token: int  # the span's first row in the step
    start: int
    length: int  # 0 if the tile has no work
    table: int  # where the span's blocks begin in the step's tables
    part: int  # of a decoding token's context, or of a longer span's queries
    parts: int


class Layout(NamedTuple):
    """Arrays to be copied to the device. Tiles have a column for each field."""

    positions: _Ints  # of each token
    slots: _Ints  # where in the cache each token goes
    row_tables: _Ints  # where each token's blocks begin in `tables`
    first_parts: _Ints  # each decoding token's first tile, and then the last one's end
    decode_tiles: _Ints
    prefill_tiles: _Ints
    tables: NDArray[np.int32]

    def with_idle_tiles(self, decodes: int, spare_tiles: int, prefill_tiles: int) -> Self:
        """For launches that are sized for more spans than the step has."""
        first_parts = np.full(decodes + 1, self.first_parts[-1])
        first_parts[: len(self.first_parts)] = self.first_parts
        return self._replace(
            first_parts=first_parts,
            decode_tiles=_filled_up(self.decode_tiles, decodes + spare_tiles),
            prefill_tiles=_filled_up(self.prefill_tiles, prefill_tiles),
        )


def lay_out(spans: SpanColumns, spare_tiles: int, packed: int, tile_rows: int) -> Layout:
    """Decoding spans get one tile each and `spare_tiles` more, however long their contexts are.

    A CUDA graph needs that fixed count. The spare tiles split the longest contexts, so that a
    small batch fills the GPU and one long context does not hold up a large batch. Any other
    span is cut into tiles of `tile_rows` queries, of which each token has `packed`.
    """
    joined, decodes = array("i"), count_decodes(spans.lengths)
    for table in spans.blocks:
        joined.extend(table)
    tables = np.frombuffer(joined, np.int32)
    columns = spans.starts, spans.lengths, map(len, spans.blocks)
    starts, lengths, sizes = (np.fromiter(one, np.int64, len(spans)) for one in columns)
    rows, offsets = lengths.cumsum() - lengths, sizes.cumsum() - sizes
    positions = (starts - rows).repeat(lengths)
    positions += np.arange(len(positions))
    row_tables = offsets.repeat(lengths)
    block, place = np.divmod(positions, BLOCK_TOKENS)
    slots = tables[row_tables + block] * BLOCK_TOKENS + place

    context = sum(spans.starts[:decodes]) + decodes
    parts = -(lengths * packed // -tile_rows)
    parts[:decodes] = starts[:decodes] // max(_SHORTEST_PART, -(context // -spare_tiles)) + 1
    first_parts = np.concatenate([[0], parts.cumsum()])
    tiles = np.array([rows, starts, lengths, offsets, -first_parts[:-1], parts]).T.repeat(parts, 0)
    tiles[:, Tile._fields.index("part")] += np.arange(len(tiles))
    decode_tiles, prefill_tiles = tiles[: first_parts[decodes]], tiles[first_parts[decodes] :]
    if decodes:
        decode_tiles = _filled_up(decode_tiles, decodes + spare_tiles)
    if len(prefill_tiles):
        # Programs start in order, so those with the most keys go first and the GPU ends evenly.
        _, start, _, _, part, _ = prefill_tiles.T
        prefill_tiles = prefill_tiles[(-start * packed - part * tile_rows).argsort(kind="stable")]
    first_parts = first_parts[: decodes + 1]
    return Layout(positions, slots, row_tables, first_parts, decode_tiles, prefill_tiles, tables)


def _filled_up(tiles: _Ints, count: int) -> _Ints:
    filled = np.zeros((count, len(Tile._fields)), np.int64)
    filled[: len(tiles)] = tiles
    return filled
