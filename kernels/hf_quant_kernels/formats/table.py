"""The weight formats: one row each, and the settings that complete a row."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..checks import require_choice
from . import compact, nvfp4
from .compact import COMPACT
from .elements import FP4, FP6_E2M3, FP6_E3M2, FP8_E4M3, Element, integer
from .microscaling import BLOCK_SIZE
from .packing import block_size

PER_ROW = -1


class Family(NamedTuple):
    """A value of `weights`: its element, and its default settings.

    A family that `is_fixed` follows a published standard, so its settings are the only ones.
    """

    element: Element
    group_size: int
    symmetric: bool = True
    scale_dtype: str = "float16"
    is_fixed: bool = False


FAMILIES = {
    **{f"int{bits}": Family(integer(bits), 64, symmetric=False) for bits in (2, 3, 4, 5, 6)},
    "int8": Family(integer(8), PER_ROW),
    "fp6_e3m2": Family(FP6_E3M2, PER_ROW),
    "fp6_e2m3": Family(FP6_E2M3, PER_ROW),
    "fp8_e4m3": Family(FP8_E4M3, PER_ROW),
    "mxfp4": Family(FP4, BLOCK_SIZE, scale_dtype="e8m0", is_fixed=True),
    "mxfp6_e2m3": Family(FP6_E2M3, BLOCK_SIZE, scale_dtype="e8m0", is_fixed=True),
    "mxfp6_e3m2": Family(FP6_E3M2, BLOCK_SIZE, scale_dtype="e8m0", is_fixed=True),
    "nvfp4": Family(FP4, nvfp4.GROUP_SIZE, scale_dtype=nvfp4.E4M3, is_fixed=True),
}
MX_FAMILIES = tuple(name for name, family in FAMILIES.items() if family.scale_dtype == "e8m0")
ACTIVATIONS = (None, "int8", *MX_FAMILIES)
SCALE_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "e8m0": torch.uint8,
    nvfp4.E4M3: torch.uint8,
    COMPACT: torch.uint8,
}
FREE_SCALE_DTYPES = ("float16", "bfloat16", "float32", COMPACT)  # for a family that is not fixed
ROW_SCALE_BYTES = {COMPACT: compact.ROW_SCALE_BYTES, nvfp4.E4M3: nvfp4.ROW_SCALE_BYTES}
LARGEST_GROUP = 1 << 20


@dataclass(frozen=True)
class Format:
    """How a weight is stored and multiplied, whatever its shape.

    w[n, k] = column_scale[k] * scale[n, g] * (value(code[n, k]) - zero[n, g]), g = k // group_size
    """

    weights: str
    group_size: int
    symmetric: bool
    scale_dtype: str
    column_scale: bool = False
    activations: str | None = None

    def __post_init__(self) -> None:
        require_choice("weights", self.weights, tuple(FAMILIES))
        require_choice("symmetric", self.symmetric, (True, False))
        require_choice("column_scale", self.column_scale, (True, False))
        require_choice("activations", self.activations, ACTIVATIONS)
        family = FAMILIES[self.weights]
        scale_dtypes = (family.scale_dtype,) if self.is_fixed else FREE_SCALE_DTYPES
        require_choice("scale_dtype", self.scale_dtype, scale_dtypes)
        self._check_group_size()
        if self.element.is_float and not self.symmetric:
            raise ValueError(f"symmetric=False needs integer weights, not {self.weights!r}.")
        if self.element.is_float and self.activations == "int8":
            raise ValueError(f"activations='int8' needs integer weights, not {self.weights!r}.")
        if self.is_fixed and self.column_scale:
            raise ValueError(f"{self.weights!r} cannot have a column scale.")
        if self.is_compact and (self.symmetric or self.group_size == PER_ROW):
            raise ValueError(f"Compact scales need asymmetric integers in groups, not {self}.")

    def _check_group_size(self) -> None:
        size = self.group_size
        if self.is_fixed:
            only = FAMILIES[self.weights].group_size
            require_choice(f"group_size for {self.weights}", size, (only,))
        elif type(size) is not int or not (
            size in (PER_ROW, 16) or (0 < size <= LARGEST_GROUP and size % 32 == 0)
        ):
            raise ValueError(
                f"Invalid group_size {size!r}. Use 16, a multiple of 32 up to {LARGEST_GROUP}, "
                "or -1 for one scale per row."
            )

    @classmethod
    def of(
        cls,
        weights: str,
        group_size: int | None = None,
        symmetric: bool | None = None,
        scale_dtype: str | None = None,
        column_scale: bool = False,
        activations: str | None = None,
    ) -> "Format":
        """The format named `weights`, with its family's defaults for what is not given."""
        require_choice("weights", weights, tuple(FAMILIES))
        family = FAMILIES[weights]
        return cls(
            weights,
            family.group_size if group_size is None else group_size,
            family.symmetric if symmetric is None else symmetric,
            family.scale_dtype if scale_dtype is None else scale_dtype,
            column_scale,
            activations,
        )

    @property
    def element(self) -> Element:
        return FAMILIES[self.weights].element

    @property
    def column_unit(self) -> int:
        """Rows are padded to a multiple of this, and can be cut at any multiple of it."""
        return math.lcm(block_size(self.element.bits), self.group_size)

    @property
    def is_fixed(self) -> bool:
        """Whether a standard sets the group size and the kind of scale, with no column scale."""
        return FAMILIES[self.weights].is_fixed

    @property
    def is_mx(self) -> bool:
        """Whether scales are powers of two, as `microscaling.py` defines them."""
        return self.weights in MX_FAMILIES

    @property
    def is_nvfp4(self) -> bool:
        """Whether scales are E4M3 bytes, as `nvfp4.py` defines them."""
        return self.scale_dtype == nvfp4.E4M3

    @property
    def is_compact(self) -> bool:
        """Whether scales and zeros are single bytes, as `compact.py` defines them."""
        return self.scale_dtype == COMPACT

    @property
    def row_scale_bytes(self) -> int:
        """The size of the row scale that follows each row's group scales; 0 if there is none."""
        return ROW_SCALE_BYTES.get(self.scale_dtype, 0)

    @property
    def is_twos_complement(self) -> bool:
        """Symmetric int8 is stored as it is, so that integer kernels need not decode it."""
        return self.weights == "int8" and self.symmetric

    @property
    def code_offset(self) -> int:
        """The number to subtract from an unsigned code to get a symmetric integer's value."""
        if self.element.is_float or not self.symmetric or self.is_twos_complement:
            return 0
        return 1 << (self.element.bits - 1)

    @property
    def value_range(self) -> tuple[float, float]:
        """The lowest and the highest value that is ever written."""
        element = self.element
        if not self.symmetric:
            return 0, (1 << element.bits) - 1
        return -element.largest - (not element.is_float), element.largest

    @property
    def is_w8a8(self) -> bool:
        """Whether a product is a plain int8 matmul, scaled afterwards."""
        return self.activations == "int8" and self.is_twos_complement and self.group_size == PER_ROW

    def __str__(self) -> str:
        words = [self.weights, "row" if self.group_size == PER_ROW else f"g{self.group_size}"]
        if not self.element.is_float:
            words.append("sym" if self.symmetric else "asym")
        if self.column_scale:
            words.append("col")
        if self.scale_dtype != FAMILIES[self.weights].scale_dtype:
            words.append(f"{self.scale_dtype}-scales")
        if self.activations:
            words.append(f"act-{self.activations}")
        return " ".join(words)
