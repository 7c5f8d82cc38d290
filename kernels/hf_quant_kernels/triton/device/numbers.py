"""Conversions and activation functions that give the same bits on a GPU and in the interpreter."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers that order like |x|, with NaN on top. A maximum of floats would drop it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:  # the interpreter's conversion loses subnormals
        wide = as_float(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def round_to_integer(x: tl.tensor) -> tl.tensor:
    """Ties go to even. A float32 near 1.5 * 2**23 has no fraction, so adding that rounds x."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def round_to_element(x: tl.tensor, mantissa_bits: tl.tensor, exponent_bias: tl.tensor) -> tl.tensor:
    """The nearest value of a small float element, with ties to even. x must be in its range."""
    # The last place of `rounder` is the element's step near x, so adding it rounds x.
    exponent = tl.maximum(magnitude_bits(x) >> 23, 128 - exponent_bias)
    rounder = as_float(((exponent + (23 - mantissa_bits)) << 23) | (1 << 22))
    return (x + rounder) - rounder


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float32 to DTYPE: nearest, ties to even. int8 saturates, and takes NaN to 0."""
    if tl.int8 == DTYPE:
        x = clamp(tl.where(x == x, x, 0.0), -128.0, 127.0)
        result = round_to_integer(x).to(tl.int8)
    elif INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter's conversion misrounds
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def clamp(x: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    return tl.minimum(tl.maximum(x, LOW, tl.PropagateNan.ALL), HIGH, tl.PropagateNan.ALL)


@triton.jit
def saturate(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`narrow`, with the largest finite value in place of infinity."""
    if tl.float16 == DTYPE:
        x = clamp(x, -65504.0, 65504.0)
    elif tl.bfloat16 == DTYPE:
        x = clamp(x, -3.3895313892515355e38, 3.3895313892515355e38)
    else:
        x = clamp(x, -3.4028234663852886e38, 3.4028234663852886e38)
    return narrow(x, DTYPE)


@triton.jit
def decode_e8m0(byte: tl.tensor) -> tl.tensor:
    """2 ** (byte - 127). Byte 0 is a subnormal, and 255 is NaN."""
    byte = byte.to(tl.int32)
    return as_float((byte << 23) | tl.where(((byte + 1) & 254) == 0, 1 << 22, 0))


@triton.jit
def decode_e4m3(byte: tl.tensor) -> tl.tensor:
    """The byte's fields move into a float16, whose subnormals then work as its own do."""
    byte = byte.to(tl.int32)
    bits = ((byte & 0x7F) << 7) | ((byte & 0x80) << 8)
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def half_dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`a @ b + sums` for 16-bit float tiles. Equal columns of `b` give equal results."""
    if INTERPRETED:  # in float32, numpy's rounding depends on a column's position
        sums += tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        sums = tl.dot(a, b, sums)
    return sums


@triton.jit
def round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    """An operand for `half_dot`. The interpreter cannot compute in bfloat16, so it gets float32."""
    rounded = narrow(x, tl.bfloat16)
    return widen(rounded) if INTERPRETED else rounded


@triton.jit
def integer_dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, IN_FLOAT32: tl.constexpr) -> tl.tensor:
    """`a @ b + sums` for int8 tiles. Triton cannot compile that for sm_75, but a tile's sums stay
    under 2**24, so float32 gives the same integers."""
    if IN_FLOAT32:
        sums += tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee").to(tl.int32)
    else:
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    return sums


@triton.jit
def activate(y: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y = y / (1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y)))
    elif NAME == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif NAME == "quick_gelu":
        y = y / (1 + tl.exp(-1.702 * y))
    elif NAME == "silu":
        y = y / (1 + tl.exp(-y))
    else:
        tl.static_assert(NAME == "")
    return y
