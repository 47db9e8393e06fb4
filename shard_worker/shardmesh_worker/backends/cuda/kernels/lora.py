"""LoRA for rows with different adapters. A tile has up to ROWS rows that share one.

A tile is its slot, and then its rows' numbers. A slot below 1 marks an idle tile, and -1 an unused
row. Where rows choose among several matrices, as in a MoE, a slot stands for an adapter's factors
for one of them. Those tiles are made on the device, so they are not among the staged inputs.
"""

import triton
import triton.language as tl

from shardmesh_models.specs.lora import RANK_UNIT
from shardmesh_worker.backends.cuda.kernels.launching import (
    let_next_start,
    take_turn,
    wait_for_earlier,
)

TILE_ROWS = 16
_ROWS, _RANKS = tl.constexpr(TILE_ROWS), tl.constexpr(RANK_UNIT)


@triton.jit(do_not_specialize=["row_count"])
def tile_rows(
    chosen: tl.tensor,
    slots: tl.tensor,
    row_count: tl.tensor,
    tiles: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Makes the tiles of one matrix and one adapter. A token has a row for each of its choices.

    `tiles` is filled with -1. Its first number has the last tile that is taken, and a tile later
    the others begin.
    """
    take_turn()
    matrix, slot, offsets = tl.program_id(0), tl.program_id(1) + 1, tl.arange(0, BLOCK)
    counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, row_count, BLOCK):
        counts += _are_own(chosen, slots, first + offsets, row_count, matrix, slot, CHOSEN)
    count = tl.sum(counts)
    if count == 0:
        return
    end = (tl.atomic_add(tiles, tl.cdiv(count, _ROWS)) + 2) * _ROWS
    for first in range(0, row_count, BLOCK):
        own = _are_own(chosen, slots, first + offsets, row_count, matrix, slot, CHOSEN)
        place = end + tl.cumsum(own, 0) - 1
        tile, is_first = tiles + place // _ROWS * (1 + _ROWS), place % _ROWS == 0
        tl.store(tile + 1 + place % _ROWS, first + offsets, own > 0)
        tl.store(tile, (slot - 1) * tl.num_programs(0) + matrix + 1, (own > 0) & is_first)
        end += tl.sum(own)


@triton.jit
def _are_own(
    chosen: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    matrix: tl.tensor,
    slot: tl.tensor,
    CHOSEN: tl.constexpr,
) -> tl.tensor:
    has_matrix = tl.load(chosen + rows, rows < row_count, other=-1) == matrix
    return (tl.load(slots + rows // CHOSEN, has_matrix, other=0) == slot).to(tl.int32)


@triton.jit
def _tile(
    tiles: tl.tensor,
    ranks: tl.tensor,
    module: tl.tensor,
    MODULES: tl.constexpr,
    IS_ROUTED: tl.constexpr,
) -> tl.tuple:
    """Its rows, its slot's index, and that adapter's rank in the module."""
    if IS_ROUTED:
        wait_for_earlier()
    tile = tiles + tl.program_id(0) * (1 + _ROWS)
    index = tl.load(tile).to(tl.int64) - 1
    rank = tl.load(ranks + index * MODULES + module, index >= 0, other=0)
    return tl.load(tile + 1 + tl.arange(0, _ROWS)).to(tl.int64), index, rank


@triton.jit
def _is_first_program() -> tl.tensor:
    return tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0


@triton.jit
def shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    shrunk: tl.tensor,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    MODULES: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    USES: tl.constexpr,
    IS_ROUTED: tl.constexpr,
) -> None:
    """Some ranks of one module, over one part of the inputs. `shrunk` is [row, part, all ranks].

    So many rows in turn as USES share a row of x.
    """
    let_next_start()
    line, part, parts = tl.program_id(1) * _RANKS, tl.program_id(2), tl.num_programs(2)
    rows, index, rank = _tile(tiles, ranks, line // RANK, MODULES, IS_ROUTED)
    is_idle = line % RANK >= rank
    if ~is_idle | _is_first_program():
        wait_for_earlier()
    if is_idle:
        return
    lines, is_live = line + tl.arange(0, _RANKS), (rows >= 0)[:, None]
    factors = a + (index * MODULES * RANK + lines)[:, None] * INPUTS
    sums = tl.zeros((_ROWS, _RANKS), tl.float32)
    for first in range(part * BLOCK, INPUTS, parts * BLOCK):
        k = first + tl.arange(0, BLOCK)[None, :]
        weights = tl.load(factors + k, k < INPUTS, other=0.0)
        values = tl.load(
            x + (rows // USES)[:, None] * STRIDE + k, is_live & (k < INPUTS), other=0.0
        )
        sums = tl.dot(values.to(weights.dtype), tl.trans(weights), sums, input_precision="ieee")
    place = (rows * parts + part)[:, None] * (MODULES * RANK) + lines[None, :]
    tl.store(shrunk + place, sums, is_live)


@triton.jit(do_not_specialize=["parts"])
def expand(
    shrunk: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    tiles: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    STRIDE: tl.constexpr,
    SHRINKAGE: tl.constexpr,
    WIDTHS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST_PARTS: tl.constexpr,
    IS_ROUTED: tl.constexpr,
) -> None:
    """Adds to a block of one module's outputs. Those of each module start at its COLUMNS of y."""
    let_next_start()
    modules: tl.constexpr = len(WIDTHS)
    block, module = tl.program_id(1), tl.full((), 0, tl.int32)
    width, column, line = module + WIDTHS[0], module, module
    for later in tl.static_range(1, modules):
        blocks = (WIDTHS[later - 1] + BLOCK - 1) // BLOCK
        is_later = (module == later - 1) & (block >= blocks)
        block, module = block - is_later * blocks, module + is_later
        line += is_later * WIDTHS[later - 1]
        width = tl.where(is_later, WIDTHS[later], width)
        column = tl.where(is_later, COLUMNS[later], column)
    rows, index, rank = _tile(tiles, ranks, module, modules, IS_ROUTED)
    if (rank > 0) | _is_first_program():
        wait_for_earlier()
    if rank == 0:
        return
    outputs, is_live = block * BLOCK + tl.arange(0, BLOCK), (rows >= 0)[:, None]
    all_outputs = 0
    for one in tl.static_range(modules):
        all_outputs += WIDTHS[one]
    factors = b + (index * all_outputs + line + outputs)[:, None] * RANK
    targets, inside = y + rows[:, None] * STRIDE + column + outputs[None, :], outputs < width
    before = tl.load(targets, is_live & inside[None, :], other=0.0)
    sums, part = tl.zeros((_ROWS, BLOCK), tl.float32), tl.arange(0, MOST_PARTS)[None, :, None]
    for first in range(0, rank, _RANKS):
        own = first + tl.arange(0, _RANKS)
        weights = tl.load(factors + own[None, :], inside[:, None], other=0.0)
        place = (rows[:, None, None] * parts + part) * (modules * RANK) + module * RANK
        each = tl.load(shrunk + place + own[None, None, :], is_live[:, :, None] & (part < parts), 0)
        values = (tl.sum(each, 1) * SHRINKAGE).to(weights.dtype)
        sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")
    added = sums * tl.load(scales + index * modules + module)
    tl.store(targets, before + added, is_live & inside[None, :])
