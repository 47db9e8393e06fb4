"""Floats of 8 bits, converted with integer operations, since GPUs before sm_89 lack them.

A code's exponent and mantissa, moved to their places in a float16, give its value times a power
of two. That holds for subnormal codes too.
"""

import triton
import triton.language as tl


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """From uint8 to float16."""
    wide = codes.to(tl.uint16)
    bits = (wide & 0x80) << 8 | (wide & 0x7F) << 7
    return bits.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def from_e8m0(codes: tl.tensor) -> tl.tensor:
    """From uint8 to float32. The code 0 gives zero in place of 2^-127."""
    return (codes.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """From float32 to uint8: the nearest code, or in a tie the even one."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    # The last bit of 2^14 is worth 2^-9, like that of a subnormal code, so the sum rounds to one.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
