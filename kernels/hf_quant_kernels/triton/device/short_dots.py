"""A row of input against codes of 4 to 6 bits, as products of 16-bit integers and bytes.

NVIDIA's `dp2a` multiplies and adds two such pairs at once, and its codes need only a mask for every
four. In float32, each weight takes a conversion and a multiply-add of its own. The inputs of a run
share a power of two, and each moves by about 2**-15 of their largest at most. So this is for models
that compute in 16 bits.
"""

import triton
import triton.language as tl

from .decode import byte_word, cut, line_up
from .numbers import INTERPRETED, as_float

ONES = tl.constexpr(0x01010101)


@triton.jit
def _add_pair(pair: tl.tensor, word: tl.tensor, sums: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Add the two int16 of `pair`, times the two bytes in the "lo" or "hi" HALF of `word`."""
    if INTERPRETED:
        word = word if HALF == "lo" else word >> 16
        sums += (pair << 16 >> 16) * (word & 255) + (pair >> 16) * (word >> 8 & 255)
    else:
        sums = tl.inline_asm_elementwise(
            "dp2a." + HALF + ".s32.u32 $0, $1, $2, $3;",
            "=r,r,r,r",
            [pair, word, sums],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    return sums


@triton.jit
def _round_pair(first: tl.tensor, second: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Both inputs times `factor`, rounded to int16, in one word."""
    # A float32 near 1.5 * 2**23 has no fraction, and its lowest bits are the integer.
    low = tl.fma(first, factor, 12582912.0).to(tl.int32, bitcast=True)
    high = tl.fma(second, factor, 12582912.0).to(tl.int32, bitcast=True)
    if INTERPRETED:
        pair = (low & 0xFFFF) | (high << 16)
    else:
        pair = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", [low, high], tl.int32, is_pure=True, pack=1
        )
    return tl.reshape(pair, (1, pair.shape[0]))


@triton.jit
def _common_step(
    inputs: tl.tuple, FIRST: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The smallest power of two whose int16 multiples reach a run's inputs, and its inverse. The
    former is NaN if an input is not finite."""
    largest = tl.abs(inputs[FIRST])
    for k in tl.static_range(FIRST + 1, FIRST + RUN):
        largest = tl.maximum(largest, tl.abs(inputs[k]), tl.PropagateNan.ALL)
    # An input just under a power of two would round up to 2**15, so it takes the next exponent.
    exponent = (largest.to(tl.int32, bitcast=True) + 256) >> 23 & 255
    exponent = tl.maximum(exponent - 14, 1)
    return as_float(exponent << 23) + largest * 0.0, as_float((254 - exponent) << 23)


@triton.jit
def code_words(
    low: tl.tensor, high: tl.tensor, THREADS: tl.constexpr, CODE: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The codes of the even columns and of the odd ones, as bytes. Each is a tuple with an entry
    [rows * THREADS, 1] for each low word of a thread."""
    WORDS: tl.constexpr = low.shape[1] // THREADS
    SHAPE: tl.constexpr = (low.shape[0] * THREADS, WORDS)
    high = line_up(low, high, CODE)
    even = cut(tl.reshape(byte_word(low, high, 0, CODE), SHAPE), WORDS)
    return even, cut(tl.reshape(byte_word(low, high, 4, CODE), SHAPE), WORDS)


@triton.jit
def short_dot(
    words: tl.tuple,
    inputs: tl.tuple,
    zero: tl.tensor,
    FIRST: tl.constexpr,
    RUN: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    """The sum of `(value(code) - zero) * input / CODE.gain` over RUN of each thread's columns, from
    number FIRST on. `words` is from `code_words`, `inputs` has a float32 [threads, 1] for each
    column, and `zero` is [rows, threads] like the result."""
    step, factor = _common_step(inputs, FIRST, RUN)
    sums = tl.full(zero.shape, 0, tl.int32)
    input_sum = tl.full((1, zero.shape[1]), 0, tl.int32)
    ones = tl.full(input_sum.shape, ONES, tl.int32)
    for k in tl.static_range(FIRST, FIRST + RUN, 8):
        for odd in tl.static_range(2):
            word = tl.reshape(words[odd][k // 8], zero.shape)
            first = _round_pair(inputs[k + odd], inputs[k + odd + 2], factor)
            second = _round_pair(inputs[k + odd + 4], inputs[k + odd + 6], factor)
            sums = _add_pair(second, word, _add_pair(first, word, sums, "lo"), "hi")
            input_sum = _add_pair(second, ones, _add_pair(first, ones, input_sum, "lo"), "hi")
    if CODE.offset != 0:
        sums -= CODE.offset * input_sum
    result = sums.to(tl.float32)
    if CODE.has_zeros:
        result -= zero * input_sum.to(tl.float32)
    return result * tl.reshape(step * (1.0 / CODE.gain), input_sum.shape)
