"""From quantized weights to numbers, with integer operations that every GPU has.

A row's codes lie in chunks of eight 16-bit words. Word w of a chunk has the slots w, 8 + w and so
on, from its lowest bits up. One shift and one mask then give a thread two neighbouring slots in one
register, which is how tensor cores take them.

A float's exponent and mantissa, moved to their places in a wider float, give its value times a
power of two. That holds for subnormal codes too.
"""

import triton
import triton.language as tl

from shardmesh_worker.backends.cuda.kernels.launching import IS_INTERPRETED
from shardmesh_worker.backends.cuda.kernels.narrow_floats import from_e8m0
from shardmesh_worker.weights.four_bit import SYMMETRIC_ZERO

CHUNK_WORDS = tl.constexpr(8)
_SYMMETRIC_ZERO = tl.constexpr(SYMMETRIC_ZERO)
# Keeps the products of subnormal codes and inputs normal.
_INPUT_GAIN = tl.constexpr(2.0**64)


@triton.jit
def tile_values(
    words: tl.tensor, zero: tl.tensor | None, FORMAT: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """From [line, word] to [line, slot] in `dtype`: the exact weights before their scales."""
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    lines: tl.constexpr = words.shape[0]
    if FORMAT == "FourBit" or FORMAT == "Mxfp4":
        evens = tl.join(_plane(words, 0, FORMAT, half), _plane(words, 8, FORMAT, half))
        odds = tl.join(_plane(words, 4, FORMAT, half), _plane(words, 12, FORMAT, half))
        tile = tl.join(evens, odds).reshape(lines, words.shape[1] // CHUNK_WORDS, CHUNK_WORDS, 4)
    else:
        tile = tl.join(_plane(words, 0, FORMAT, half), _plane(words, 8, FORMAT, half))
        tile = tile.reshape(lines, words.shape[1] // CHUNK_WORDS, CHUNK_WORDS, 2)
    tile = tile.permute(0, 1, 3, 2).reshape(lines, words.shape[1] * tile.shape[3])
    if FORMAT == "FourBit":
        offset: tl.constexpr = 128 if half == tl.bfloat16 else 1024
        if zero is None:
            tile -= offset + _SYMMETRIC_ZERO
        else:
            tile -= (zero + offset).to(half)
    return tile.to(dtype)


@triton.jit
def _plane(
    words: tl.tensor, BIT: tl.constexpr, FORMAT: tl.constexpr, half: tl.constexpr
) -> tl.tensor:
    """The codes that start at this bit of each word. Those of FourBit still have an offset."""
    mantissa: tl.constexpr = 7 if half == tl.bfloat16 else 10
    bias: tl.constexpr = 127 if half == tl.bfloat16 else 15
    # The float whose last bit is worth 1, so that an integer can be put into its mantissa.
    offset = tl.full(words.shape, (bias + mantissa) << mantissa, tl.int16)
    if FORMAT == "FourBit":
        values = _moved(words, -BIT, 15, offset).to(half, bitcast=True)
    elif FORMAT == "EightBit":
        values = _moved(words, -BIT, 0x7F, offset).to(half, bitcast=True)
        values -= _moved(words, -BIT, 0x80, offset).to(half, bitcast=True)
    else:
        bits: tl.constexpr = 8 if FORMAT == "Fp8" else 4
        own_mantissa: tl.constexpr = 3 if FORMAT == "Fp8" else 1
        own_bias: tl.constexpr = 7 if FORMAT == "Fp8" else 1
        place: tl.constexpr = mantissa - own_mantissa
        sign = _moved(words, 16 - bits - BIT, -0x8000, tl.zeros_like(words))
        values = _moved(words, place - BIT, ((1 << (bits - 1)) - 1) << place, sign)
        values = values.to(half, bitcast=True) * tl.full((), 2.0 ** (bias - own_bias), half)
    return values


@triton.jit
def _moved(
    words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, others: tl.tensor
) -> tl.tensor:
    """words << SHIFT & MASK | others. MASK keeps no bit that the shift brings in."""
    if IS_INTERPRETED:
        moved = (words << SHIFT if SHIFT >= 0 else words >> -SHIFT) & MASK | others
    else:  # on two words at once, where Triton would take five times the instructions
        moved = tl.inline_asm_elementwise(
            "{.reg .b32 t; shf.l.wrap.b32 t, $1, $1, $2; lop3.b32 $0, t, $3, $4, 0xEA;}",
            "=r,r,r,r,r",
            [words, tl.full((), SHIFT, tl.int16), tl.full((), MASK, tl.int16), others],
            tl.int16,
            is_pure=True,
            pack=2,
        )
    return moved


@triton.jit
def chunk_sums(
    words: tl.tensor, zero: tl.tensor | None, x: tl.tensor, ROOM: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Each chunk's dot product with a row of ROOM inputs, before its scale: [line, chunk].

    `words` has 32 bits here. A masked code is a subnormal float32 as it stands, so a weight costs
    no conversion.
    """
    bits: tl.constexpr = 4 if FORMAT == "FourBit" or FORMAT == "Mxfp4" else 8
    chunks: tl.constexpr = 2 * words.shape[1] // CHUNK_WORDS
    if FORMAT == "EightBit":
        words ^= -0x7F7F7F80  # adds 128 to each code
    half = tl.arange(0, chunks * CHUNK_WORDS)
    first_slot = half // CHUNK_WORDS * (CHUNK_WORDS * 16 // bits) + half % CHUNK_WORDS
    sums, total = tl.zeros(words.shape, tl.float32), tl.zeros((words.shape[1],), tl.float32)
    for plane in tl.static_range(16 // bits):
        slot = first_slot + plane * CHUNK_WORDS
        inputs = tl.load(x + slot, slot < ROOM, other=0.0).to(tl.float32)
        even, odd = inputs.reshape(words.shape[1], 2).split()
        total += even + odd
        sums = _add_products(sums, words, even, plane * bits, FORMAT)
        sums = _add_products(sums, words, odd, 16 + plane * bits, FORMAT)
    loss: tl.constexpr = 120 if FORMAT == "Fp8" else 126 if FORMAT == "Mxfp4" else 149
    sums = tl.sum(sums.reshape(words.shape[0], chunks, 4), 2) * (2.0**loss / _INPUT_GAIN)
    total = tl.sum(total.reshape(chunks, 4), 1)
    if zero is not None:
        sums -= zero * total[None, :]
    elif FORMAT == "FourBit" or FORMAT == "EightBit":
        sums -= (_SYMMETRIC_ZERO if FORMAT == "FourBit" else 128) * total[None, :]
    return sums


@triton.jit
def _add_products(
    sums: tl.tensor, words: tl.tensor, inputs: tl.tensor, BIT: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    if FORMAT == "Fp8":  # the second shift keeps the sign
        codes, gain = words << (24 - BIT) >> 4 & -0x78100000, _INPUT_GAIN
    elif FORMAT == "Mxfp4":
        codes, gain = words << (28 - BIT) >> 6 & -0x7E400000, _INPUT_GAIN
    else:
        mask: tl.constexpr = (15 if FORMAT == "FourBit" else 255) << BIT % 16
        codes, gain = (words >> 16 if BIT >= 16 else words) & mask, _INPUT_GAIN / (1 << BIT % 16)
    return sums + codes.to(tl.float32, bitcast=True) * (inputs * gain)[None, :]


@triton.jit
def scales_at(addresses: tl.tensor) -> tl.tensor:
    """Or zeros. Bytes are powers of two."""
    values = tl.load(addresses)
    if values.dtype == tl.uint8:
        values = from_e8m0(values)
    return values
