"""The matmuls that cuBLAS lacks: with quantized weights, and with an expert for each row."""

import triton
import triton.language as tl

from shardmesh_worker.backends.cuda.kernels.activations import lines_of, store_outputs
from shardmesh_worker.backends.cuda.kernels.codes import scales_at, tile_values
from shardmesh_worker.backends.cuda.kernels.launching import take_turn


@triton.jit(do_not_specialize=["row_count"])
def multiply(
    x: tl.tensor,
    row_count: tl.tensor,
    starts: tl.tensor | None,
    members: tl.tensor | None,
    order: tl.tensor | None,
    partials: tl.tensor | None,
    arrivals: tl.tensor | None,
    out: tl.tensor,
    bias: tl.tensor | None,
    weights: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    SLOTS: tl.constexpr,
    WORDS: tl.constexpr,
    PER_WORD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    USES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HAS_UP: tl.constexpr,
    MATRICES: tl.constexpr,
    PADDED_MATRICES: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Some lines of a matrix, times one tile of rows. Quantized weights are widened in registers.

    FORMAT names a class of `Matrix`. A line has WORDS words of PER_WORD slots. A scale serves
    GROUP slots of each of SHARING lines. With HAS_UP, there are two lines for each output.

    In a MoE, matrix n has the rows that `members` lists from `starts[n]` to the next start, and
    USES rows in turn read one row of `x`. Otherwise, the grid's last axis splits the slots.
    """
    take_turn()
    # Programs start along the first axis. Neighbours should share what is too large for the cache.
    if starts is None:
        block, matrix = tl.program_id(1), 0
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        is_live = row < row_count
    else:
        block = tl.program_id(0)
        matrix, first_member, end_member = _tile(starts, MATRICES, PADDED_MATRICES, ROWS)
        if first_member >= end_member:
            return
        is_live = first_member + tl.arange(0, ROWS) < end_member
        row = tl.load(members + first_member + tl.arange(0, ROWS), is_live, other=0)
    all_lines: tl.constexpr = OUTPUTS * (1 + HAS_UP)
    own = lines_of(block, OUTPUTS, HAS_UP, LINES).to(tl.int64)
    line = matrix * all_lines + own
    scale_line = matrix * tl.cdiv(all_lines, SHARING) + own // SHARING
    inputs = x + (row // USES).to(tl.int64)[None, :] * INPUTS
    share = tl.cdiv(tl.cdiv(SLOTS, DEPTH), tl.num_programs(2))
    begin = tl.program_id(2) * share

    # The weights are the left side, which tensor cores can take from registers.
    sums = tl.zeros((LINES, ROWS), tl.float32)
    for step in range(begin, tl.minimum(begin + share, tl.cdiv(SLOTS, DEPTH))):
        slot = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        is_read = is_live[None, :] & (slot < (min(INPUTS, SLOTS) if order is None else SLOTS))
        if order is not None:
            slot = tl.load(order + matrix * SLOTS + slot, slot < SLOTS, other=0)
        values = tl.load(inputs + slot, is_read, other=0.0)
        tile = _words(weights, line, step, WORDS, DEPTH // PER_WORD)
        if FORMAT == "Dense":
            sums = tl.dot(tile, values, sums, input_precision="ieee")
        else:
            tile = _unscaled(tile, zeros, line, step, FORMAT, SLOTS, GROUP, DEPTH, values.dtype)
            if PER_WORD == 2 and GROUP == SLOTS:
                sums = tl.dot(tile, values, sums, input_precision="ieee")
            else:
                scale = _by_slot(scales, scale_line, step, SLOTS, GROUP, DEPTH)
                sums = _add_scaled(sums, tile, scale, values, PER_WORD)
    if PER_WORD == 2 and GROUP == SLOTS:
        sums *= scales_at(scales + scale_line)[:, None]

    is_complete = tl.num_programs(2) == 1
    if partials is not None:  # noqa: SIM102 (only this test is made at compile time)
        if tl.num_programs(2) > 1:
            sums, is_complete = _add_parts(sums, is_live[None, :], partials, arrivals)
    if is_complete:
        if bias is not None:
            sums += tl.load(bias + line)[:, None]
        targets = out + row.to(tl.int64)[:, None] * OUTPUTS
        store_outputs(sums.T, targets, is_live[:, None], block, OUTPUTS, ACTIVATION, HAS_UP)


@triton.jit
def widen(
    out: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    FORMAT: tl.constexpr,
    SLOTS: tl.constexpr,
    WORDS: tl.constexpr,
    PER_WORD: tl.constexpr,
    ALL_LINES: tl.constexpr,
    GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write a tile of a quantized matrix as floats, for cuBLAS."""
    take_turn()
    step, line = tl.program_id(0), lines_of(tl.program_id(1), ALL_LINES, False, LINES).to(tl.int64)
    tile = _words(weights, line, step, WORDS, DEPTH // PER_WORD)
    tile = _unscaled(tile, zeros, line, step, FORMAT, SLOTS, GROUP, DEPTH, tl.float32)
    tile *= _by_slot(scales, line // SHARING, step, SLOTS, GROUP, DEPTH)
    slot = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(out + line[:, None] * SLOTS + slot, tile, slot < SLOTS)


@triton.jit
def _tile(
    starts: tl.tensor, MATRICES: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, its first member, and the end of the matrix's. Or no members."""
    number = tl.arange(0, PADDED)
    begins = tl.load(starts + number, number < MATRICES, other=0)
    ends = tl.load(starts + number + 1, number < MATRICES, other=0)
    tiles = (ends - begins + ROWS - 1) // ROWS
    tile = tl.program_id(1) - (tl.cumsum(tiles, 0) - tiles)
    is_own = ((tile >= 0) & (tile < tiles)).to(tl.int32)
    begin, end = tl.sum(is_own * (begins + tile * ROWS)), tl.sum(is_own * ends)
    return tl.sum(is_own * number).to(tl.int64), begin, end


@triton.jit
def _words(
    weights: tl.tensor, line: tl.tensor, step: tl.tensor, WORDS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    word = step * COUNT + tl.arange(0, COUNT)[None, :]
    return tl.load(weights + line[:, None] * WORDS + word, word < WORDS, other=0)


@triton.jit
def _unscaled(
    words: tl.tensor,
    zeros: tl.tensor | None,
    line: tl.tensor,
    step: tl.tensor,
    FORMAT: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    zero = None
    if zeros is not None:
        zero = _by_slot(zeros, line, step, SLOTS, GROUP, DEPTH)
    return tile_values(words, zero, FORMAT, dtype)


@triton.jit
def _add_scaled(
    sums: tl.tensor, tile: tl.tensor, scale: tl.tensor, values: tl.tensor, PER_WORD: tl.constexpr
) -> tl.tensor:
    """The scales of 8-bit codes can be too small for float16, so they stay in float32."""
    if PER_WORD == 4:
        sums = tl.dot(tile * scale.to(tile.dtype), values, sums, input_precision="ieee")
    elif scale.shape[1] == 1:
        sums += tl.dot(tile, values, input_precision="ieee") * scale
    else:
        sums = tl.dot((tile * scale).to(tile.dtype), values, sums, input_precision="ieee")
    return sums


@triton.jit
def _by_slot(
    table: tl.tensor,
    line: tl.tensor,
    step: tl.tensor,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A tile's scales or zeros, from a table of [line, group]. One column if they are all alike."""
    groups: tl.constexpr = SLOTS // GROUP
    own, first = table + line[:, None] * groups, step * DEPTH
    if groups == 1 or GROUP % DEPTH == 0:
        values = scales_at(own + first // GROUP)
    elif DEPTH % GROUP == 0:
        group = tl.minimum(first // GROUP + tl.arange(0, DEPTH // GROUP), groups - 1)
        values = scales_at(own + group[None, :])[:, :, None]
        values = values.broadcast_to(line.shape[0], DEPTH // GROUP, GROUP)
        values = values.reshape(line.shape[0], DEPTH)
    else:
        group = tl.minimum((first + tl.arange(0, DEPTH)) // GROUP, groups - 1)
        values = scales_at(own + group[None, :])
    return values


@triton.jit
def _add_parts(
    sums: tl.tensor, is_live: tl.tensor, partials: tl.tensor, arrivals: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The last of a tile's programs to arrive adds all their sums, in a fixed order.

    It leaves its counter at zero for the next launch.
    """
    lines: tl.constexpr = sums.shape[0]
    rows: tl.constexpr = sums.shape[1]
    tile, parts = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(2)
    partials += tile * parts * (lines * rows)
    partials += tl.arange(0, lines)[:, None] + tl.arange(0, rows)[None, :] * lines
    tl.store(partials + tl.program_id(2) * (lines * rows), sums, is_live)
    tl.debug_barrier()  # one thread announces the stores of all
    is_last = tl.atomic_add(arrivals + tile, 1) == parts - 1
    if is_last:
        tl.store(arrivals + tile, 0)
        sums = tl.zeros_like(sums)
        for part in tl.range(parts, loop_unroll_factor=4 if rows <= 32 else 1):
            sums += tl.load(partials + part * (lines * rows), is_live, 0.0, cache_modifier=".cg")
    return sums, is_last
