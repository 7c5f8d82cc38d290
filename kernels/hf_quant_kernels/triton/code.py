"""What a kernel is compiled for. Shapes are not part of it, so layers share their kernels."""

import math
from dataclasses import dataclass

import torch

from ..formats import PER_ROW, Format, Layout
from ..formats.packing import planes

LONGEST_RUN = 128


@dataclass(frozen=True)
class Code:
    """A stored format, as the decode step reads it."""

    low: int  # the widths of the two planes
    high: int
    is_float: bool
    mantissa_bits: int
    exponent_bias: int
    twos_complement: bool
    offset: int  # taken from the code, as an unsigned number, to give its value
    gain: int  # values are decoded this much too small, since float16 cannot hold 2**24
    byte_offset: int  # added to the value, so that a mask alone yields an int8
    has_zeros: bool
    scale_dtype: str
    group_size: int  # 0 for one group in a row
    run: int  # the longest power of two of columns that never crosses a group's end
    alignment: int  # rows start at a multiple of this many words
    grid_alignment: int  # and of this many scales; 1 unless a run is a group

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
            group_size,
            math.gcd(group_size, LONGEST_RUN),
            2 if high == 1 else math.gcd(layout.words, 4),
            math.gcd(layout.groups, 4) if group_size in (16, 32, 64, 128) else 1,
        )


@dataclass(frozen=True)
class Feed:
    """How activations are prepared for the matrix units."""

    is_int8: bool
    planes: int = 1  # float32 takes two float16 planes
    has_sums: bool = False
    gain: int = 1  # that of the weights that meet these activations
    run: int = 0  # columns that share a scale
    unit: int = 0  # columns in one product, permuted among themselves; 0 keeps their order
    lanes: int = 0  # operands in a register
    fields: int = 0  # codes in one lane of a word
    held: int = 0  # consecutive registers that a matrix instruction takes from one thread

    @classmethod
    def of(cls, code: Code, fmt: Format, dtype: torch.dtype, held: int, step: int) -> "Feed":
        is_int8 = fmt.activations == "int8"
        lanes = 4 if is_int8 else 2
        # Given a step of one unit, the compiler passes decoded weights through shared memory.
        run = min(code.run, step // 2)
        # Four threads share a row, each with whole words, and a product needs 8 registers.
        unit = max(run, 4 * 32 // code.low, 8 * lanes)
        return cls(
            is_int8,
            2 if dtype == torch.float32 and not is_int8 else 1,
            code.has_zeros or (is_int8 and code.byte_offset != 0),
            1 if is_int8 else code.gain,
            run,
            unit,
            lanes,
            32 // (lanes * code.low),
            min(held, unit // (4 * lanes)),
        )


def rounds_safely(fmt: Format, dtype: torch.dtype) -> bool:
    """Whether finished weights keep their precision in `dtype`. float16 lacks the range."""
    return dtype != torch.float16 or fmt.scale_dtype == "float16"


def group_capacity(experts: int) -> int:
    """Room for every expert and for the rows that have none, in few distinct sizes."""
    return max(32, 1 << experts.bit_length())
