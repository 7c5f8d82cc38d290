"""Rounding to MX blocks, and decoding them from Quark's packing. Programs take whole blocks."""

import triton
import triton.language as tl

from .numbers import clamp, decode_e8m0, magnitude_bits, round_to_element, saturate, widen


@triton.jit(do_not_specialize=["blocks"])
def quant_dequant(
    x: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    columns: tl.tensor,
    MANTISSA_BITS: tl.constexpr,
    EXPONENT_BIAS: tl.constexpr,
    TOP_EXPONENT: tl.constexpr,
    LARGEST: tl.constexpr,
    EVEN: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    per_row = (columns + 31) // 32
    column = (block % per_row * 32)[:, None] + tl.arange(0, 32)[None, :]
    index = (block // per_row * columns)[:, None] + column
    inside = (block < blocks)[:, None] & (column < columns)
    values = widen(tl.load(x + index, mask=inside, other=0.0))
    top = tl.max(magnitude_bits(values), 1)[:, None]
    rounded = top + (1 << (22 - MANTISSA_BITS)) if EVEN else top
    byte = tl.minimum(tl.maximum((rounded >> 23) - TOP_EXPONENT, 0), 254)
    scaled = clamp(values * decode_e8m0(254 - byte), -LARGEST, LARGEST)
    result = round_to_element(scaled, MANTISSA_BITS, EXPONENT_BIAS)
    result *= decode_e8m0(tl.where(top < 0x7F800000, byte, 255))
    tl.store(out + index, saturate(result, out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["blocks"])
def dequant(
    packed: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    EXPONENT_BIAS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block = (tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    inside = block < blocks
    if BITS == 4:
        pair = tl.load(packed + block * 16 + tl.arange(0, 16)[None, :], mask=inside, other=0)
        code = tl.join(pair, pair >> 4).to(tl.int32)
    else:
        first = packed + block * 24 + tl.arange(0, 8)[None, :] * 3
        four = tl.load(first, mask=inside, other=0).to(tl.int32)
        four |= tl.load(first + 1, mask=inside, other=0).to(tl.int32) << 8
        four |= tl.load(first + 2, mask=inside, other=0).to(tl.int32) << 16
        code = tl.join(tl.join(four, four >> 12), tl.join(four >> 6, four >> 18))
    code = tl.reshape(code, (BLOCKS, 32))
    half = (code & (1 << BITS - 1) - 1) << (10 - MANTISSA_BITS) | (code >> BITS - 1 & 1) << 15
    values = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    values *= 1 << (15 - EXPONENT_BIAS)
    values *= decode_e8m0(tl.load(scale + block, mask=inside, other=0))
    where = out + block * 32 + tl.arange(0, 32)[None, :]
    tl.store(where, saturate(values, out.dtype.element_ty), mask=inside)
