"""The compile-time descriptions of a weight's format and of the activations that meet it.

They hold no shapes, so layers of one format share their compiled kernels.
"""

import math
from dataclasses import dataclass

import torch

from ..formats import PER_ROW, Format, Layout
from ..formats.compact import zero_step
from ..formats.packing import planes

LONGEST_RUN = 128


@dataclass(frozen=True)
class Code:
    """A stored format, as the decode step reads it."""

    low: int  # the widths in bits of a code's two planes; see `formats/packing.py`
    high: int
    is_float: bool
    mantissa_bits: int
    exponent_bias: int
    twos_complement: bool
    offset: int  # an integer's value is its code, read as unsigned, minus this
    # Decoding gives each value divided by this. Undivided, an integer would need the factor 2**24,
    # which float16 cannot hold.
    gain: int
    byte_offset: int  # decoding to int8 gives each value plus this, which takes only a mask
    has_zeros: bool
    scale_dtype: str
    row_scale_bytes: int  # if this is not 0, a group's scale is a byte, and its row is not aligned
    is_compact: bool
    zero_step: float  # a compact zero is its byte times this
    group_size: int  # 0 for one group in a row
    run: int  # a run is this many columns: the largest power of two that always shares a scale
    alignment: int  # rows start at a multiple of this many words
    grid_alignment: int  # a row has a multiple of this many groups; 1 unless a run is a group

    @classmethod
    def of(cls, layout: Layout) -> "Code":
        fmt, element = layout.format, layout.format.element
        group_size = 0 if fmt.group_size == PER_ROW else fmt.group_size
        low, high = planes(element.bits)
        return cls(
            low,
            high,
            element.is_float,
            element.mantissa_bits if element.is_float else 0,
            element.exponent_bias if element.is_float else 0,
            fmt.is_twos_complement,
            128 if fmt.is_twos_complement else fmt.code_offset,
            1 if element.is_float else 512,
            -128 if element.bits == 8 and not fmt.symmetric else fmt.code_offset,
            not fmt.symmetric,
            fmt.scale_dtype,
            fmt.row_scale_bytes,
            fmt.is_compact,
            zero_step(element.bits),
            group_size,
            math.gcd(group_size, LONGEST_RUN),
            2 if high == 1 else math.gcd(layout.words, 4),
            math.gcd(layout.groups, 4) if group_size in (16, 32, 64, 128) else 1,
        )


@dataclass(frozen=True)
class Feed:
    """How activations are prepared for the matrix units."""

    is_int8: bool
    planes: int = 1  # the 16-bit terms whose sum stands for each activation
    has_sums: bool = False  # whether each run's sum is needed, for a zero point to multiply
    gain: int = 1  # the weights' `Code.gain`, if it applies to this product
    run: int = 0  # columns that share a scale
    unit: int = 0  # columns in one product, permuted among themselves; 0 keeps their order
    lanes: int = 0  # operands in a register
    fields: int = 0  # codes in one lane of a word
    held: int = 0  # consecutive registers that a matrix instruction takes from one thread
    scales_first: bool = False  # see `can_scale_first`

    @classmethod
    def of(cls, code: Code, fmt: Format, dtype: torch.dtype, held: int, step: int) -> "Feed":
        is_int8 = fmt.activations == "int8"
        lanes = 4 if is_int8 else 2
        # A loop step must hold two units, or the compiler moves decoded weights to shared memory.
        longest = min(LONGEST_RUN, step // 2)
        run = min(code.run, longest)
        scales_first = can_scale_first(fmt, dtype)
        # Four threads share a row, each with whole words, and a product needs 8 registers.
        unit = max(longest if scales_first else run, 4 * 32 // code.low, 8 * lanes)
        # Decoding to 16-bit floats subtracts compact zeros from the codes themselves.
        leaves_zeros = code.has_zeros and (is_int8 or not code.is_compact)
        return cls(
            is_int8,
            2 if dtype == torch.float32 and not is_int8 else 1,
            leaves_zeros or (is_int8 and code.byte_offset != 0),
            1 if is_int8 else code.gain,
            run,
            unit,
            lanes,
            32 // (lanes * code.low),
            min(held, unit // (4 * lanes)),
            scales_first,
        )


def can_scale_first(fmt: Format, dtype: torch.dtype) -> bool:
    """Whether codes are multiplied by their scales before a product, which can then span groups.

    That needs scales of one byte, so that the scaled codes stay within a 16-bit float's range. With
    compact scales they are rounded, which is precise enough only beside bfloat16 input. With
    NVFP4's they have 6 significant bits, and so are exact.
    """
    if fmt.is_nvfp4:
        return dtype != torch.float32
    return fmt.is_compact and dtype == torch.bfloat16 and fmt.activations != "int8"


def rounds_safely(fmt: Format, dtype: torch.dtype) -> bool:
    """Whether decoded weights keep their precision in `dtype`. float16 may lack the range for
    weights whose scales are stored in another type. Compact rows are moved into its range."""
    return dtype != torch.float16 or fmt.scale_dtype == "float16" or fmt.is_compact


def tile_for(size: int) -> int:
    """A power of two with room for `size`. Matrix units take no less than 16."""
    return max(1 << (size - 1).bit_length(), 16)


def group_capacity(experts: int) -> int:
    """A power of two with room for each expert, and one more for rows that have none. It is at
    least 32, so that small models share a compiled kernel."""
    return max(32, 1 << experts.bit_length())
