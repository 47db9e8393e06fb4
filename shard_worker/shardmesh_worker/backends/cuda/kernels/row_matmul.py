"""A matmul for a single row, which is bound by reading the weights. It uses no tensor cores."""

import triton
import triton.language as tl

from shardmesh_worker.backends.cuda.kernels.activations import lines_of, store_outputs
from shardmesh_worker.backends.cuda.kernels.codes import CHUNK_WORDS, chunk_sums, scales_at
from shardmesh_worker.backends.cuda.kernels.launching import let_next_start, wait_for_earlier


@triton.jit
def multiply_row(
    x: tl.tensor,
    chosen: tl.tensor | None,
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
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Some outputs of one row. The arguments are those of `multiply`.

    In a MoE, `chosen` has each row's matrix. Otherwise the first weights are fetched while the
    kernel before this one still runs.
    """
    let_next_start()
    block, row = tl.program_id(0), tl.program_id(1)
    matrix = 0
    if chosen is not None:
        wait_for_earlier()
        matrix = tl.load(chosen + row).to(tl.int64)
        if matrix < 0:
            return
    all_lines: tl.constexpr = OUTPUTS * (1 + HAS_UP)
    own = lines_of(block, OUTPUTS, HAS_UP, LINES).to(tl.int64)
    line = matrix * all_lines + own
    x += row // USES * INPUTS
    room: tl.constexpr = min(INPUTS, SLOTS)
    if FORMAT == "Dense":
        sums = _dense_sums(x, weights + line * WORDS, room, WORDS, DEPTH)
    else:
        scales += (matrix * tl.cdiv(all_lines, SHARING) + own // SHARING) * (SLOTS // GROUP)
        codes = (weights + line * WORDS).to(tl.pointer_type(tl.int32))
        if zeros is not None:
            zeros += line * (SLOTS // GROUP)
        sums = _quantized_sums(
            x, codes, scales, zeros, FORMAT, room, SLOTS, WORDS, PER_WORD, GROUP, DEPTH
        )
    if bias is not None:
        sums += tl.load(bias + line)
    store_outputs(sums[None, :], out + row * OUTPUTS, True, block, OUTPUTS, ACTIVATION, HAS_UP)


@triton.jit
def _dense_sums(
    x: tl.tensor, lines: tl.tensor, ROOM: tl.constexpr, WORDS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    slot = tl.arange(0, DEPTH)[None, :]
    next_tile = _weights_at(lines[:, None] + slot, slot < WORDS)
    wait_for_earlier()
    sums = tl.zeros((lines.shape[0], DEPTH // 8), tl.float32)
    for first in tl.static_range(0, WORDS, DEPTH):
        inputs = tl.load(x + first + slot, first + slot < ROOM, other=0.0).to(tl.float32)
        tile = next_tile
        if first + DEPTH < WORDS:
            later = first + DEPTH + slot
            next_tile = _weights_at(lines[:, None] + later, later < WORDS)
        sums += tl.sum((tile.to(tl.float32) * inputs).reshape(lines.shape[0], DEPTH // 8, 8), 2)
    return tl.sum(sums, 1)


@triton.jit
def _quantized_sums(
    x: tl.tensor,
    lines: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    FORMAT: tl.constexpr,
    ROOM: tl.constexpr,
    SLOTS: tl.constexpr,
    WORDS: tl.constexpr,
    PER_WORD: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Each thread takes whole chunks, and a chunk lies within one group."""
    chunk_slots: tl.constexpr = CHUNK_WORDS * PER_WORD
    slot = tl.arange(0, DEPTH // chunk_slots) * chunk_slots
    count: tl.constexpr = DEPTH // PER_WORD // 2  # of 32-bit words
    word = tl.arange(0, count)[None, :]
    next_words = _weights_at(lines[:, None] + word, word < WORDS // 2)
    wait_for_earlier()
    sums = tl.zeros((lines.shape[0], DEPTH // chunk_slots), tl.float32)
    for first in tl.static_range(0, SLOTS, DEPTH):
        words, group = next_words, (tl.minimum(first + slot, SLOTS - 1) // GROUP)[None, :]
        scale, zero = scales_at(scales[:, None] + group), None
        if zeros is not None:
            zero = scales_at(zeros[:, None] + group)
        if first + DEPTH < SLOTS:
            word += count
            next_words = _weights_at(lines[:, None] + word, word < WORDS // 2)
        sums += chunk_sums(words, zero, x + first, ROOM - first, FORMAT) * scale
    return tl.sum(sums, 1)


@triton.jit
def _weights_at(addresses: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """They are read once, so they should not push other data out of the cache."""
    return tl.load(addresses, inside, other=0, eviction_policy="evict_first")
