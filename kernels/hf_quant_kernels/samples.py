"""Small arguments for each operation, on which a kernel can be compared with the reference.

Each function takes a `Sampler` and returns a kernel's arguments. Its keywords are the settings
that a request does not show, such as the gate.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .formats import Format, Layout, PackedWeight, nvfp4
from .formats.compact import LARGEST_BYTE, join_scales
from .formats.elements import FP6_E3M2, Element
from .formats.table import SCALE_DTYPES
from .formats.weight import as_bytes
from .reference import gradient_codec

Arguments = tuple[Any, ...]


def random_weight(layout: Layout, generator: torch.Generator) -> PackedWeight:
    """A weight with uniform codes and plausible scales, on the CPU."""
    fmt, stack = layout.format, layout.shape[:-2]
    grid = (*stack, layout.rows, layout.groups)

    def uniform(shape: tuple[int, ...], low: float, high: float, dtype: torch.dtype) -> Any:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return as_bytes(values.uniform_(low, high, generator=generator).to(dtype))

    qweight = uniform((*stack, layout.rows, layout.words * 4), 0, 256, torch.uint8)
    step = 1 / fmt.element.largest
    if fmt.is_compact:
        row_scale = uniform((*stack, layout.rows, 1), step / 512, step / 256, torch.bfloat16)
        multiples = uniform(grid, 64, LARGEST_BYTE + 1, torch.uint8)
        scales = join_scales(multiples, row_scale.view(torch.bfloat16))
        zeros = uniform(grid, 0, LARGEST_BYTE + 1, torch.uint8)
    elif fmt.is_nvfp4:
        row_scale = uniform((*stack, layout.rows, 1), step / 896, step / 448, torch.float32)
        scale_bytes = uniform(grid, 104, 127, torch.uint8)  # from 64 to 448
        scales, zeros = nvfp4.join_scales(scale_bytes, row_scale.view(torch.float32)), None
    else:
        low, high = (120, 126) if fmt.is_mx else (step / 4, step)
        scales = uniform(grid, low, high, SCALE_DTYPES[fmt.scale_dtype])
        zeros = None if fmt.symmetric else uniform(grid, 0, fmt.value_range[1], torch.float16)
    return PackedWeight(
        layout,
        qweight.view(torch.int32),
        scales,
        zeros,
        uniform((*stack, layout.columns), 0.5, 2, torch.float16) if fmt.column_scale else None,
    )


class Sampler:
    """The dtype, rows and layout that a sample should have, and a source of seeded CPU tensors.

    It neither reads nor changes the process's random state, default dtype or default device.
    """

    def __init__(self, dtype: torch.dtype, rows: int, layout: Layout | None = None) -> None:
        self.dtype, self.rows, self._layout = dtype, rows, layout
        self.generator = torch.Generator().manual_seed(0)

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            raise ValueError("This operation takes a packed weight, so its sample needs a layout.")
        return self._layout

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return values.to(dtype or self.dtype)

    def integers(
        self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64
    ) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype, device="cpu")

    def weight(self, layout: Layout | None = None) -> PackedWeight:
        return random_weight(layout or self.layout, self.generator)


def linear(make: Sampler) -> Arguments:
    weight, layout = make.weight(), make.layout
    return make.normal(make.rows, layout.columns), weight, make.normal(*layout.shape[:-1])


def experts(make: Sampler) -> Arguments:
    x, weight, bias = linear(make)
    return x, weight, make.integers(0, make.layout.shape[0], make.rows), bias


def experts_block(make: Sampler, gate: str = "silu") -> Arguments:
    layout, top_k = make.layout, min(make.rows, 2)
    up = make.weight()
    down = make.weight(replace(layout, rows=layout.columns, columns=layout.rows // 2))
    tokens = make.rows // top_k
    # A small input keeps the gate's argument near 0, where the gates differ from each other.
    x, routing = make.normal(tokens, layout.columns) / 8, make.normal(tokens, top_k)
    return x, up, down, make.integers(0, layout.shape[0], tokens, top_k), routing, gate


def input_gradient(make: Sampler) -> Arguments:
    weight, layout = make.weight(), make.layout
    grad = make.normal(make.rows, layout.rows)
    return grad, weight, make.integers(0, layout.experts, make.rows) if layout.experts else None


def embedding(make: Sampler) -> Arguments:
    weight = make.weight()
    return make.integers(0, make.layout.rows, make.rows), weight, make.dtype


def dequantize(make: Sampler) -> Arguments:
    return make.weight(), make.dtype


def quant_gmm(
    make: Sampler,
    act_type: int = 0,
    cumulative: bool = True,
    scale_dtype: torch.dtype = torch.float32,
    has_row_scale: bool = True,
    has_bias: bool = False,
    is_transposed: bool = True,
    columns: int = 150,
    outputs: int = 21,
) -> Arguments:
    """Three groups, of which the second is empty, and two last rows that belong to none."""
    rows, float32 = make.rows + 4, torch.float32
    weight = make.integers(-128, 128, 3, outputs, columns, dtype=torch.int8).mT
    counts = torch.tensor([make.rows, 0, 2], device="cpu")
    # Float results are scaled to about 1, where the gates differ, and int8 ones to about 30.
    unit = (1 if make.dtype.is_floating_point else 30) / (5500 * columns**0.5)
    return (
        make.integers(-128, 128, rows, columns, dtype=torch.int8),
        weight if is_transposed else weight.contiguous(),
        (make.normal(3, outputs, dtype=float32) * unit).to(scale_dtype),
        make.normal(3, outputs, dtype=float32),
        make.normal(rows, dtype=float32) if has_row_scale else None,
        make.integers(-65536, 65536, 3, outputs, dtype=torch.int32) if has_bias else None,
        counts.cumsum(0) if cumulative else counts,
        *(cumulative, make.dtype, act_type),
    )


def mx_quant_dequant(make: Sampler, element: Element = FP6_E3M2, mode: str = "even") -> Arguments:
    return make.normal(make.rows, 96), element, mode


def mx_dequant(make: Sampler, element: Element = FP6_E3M2) -> Arguments:
    packed = make.integers(0, 256, make.rows, 12 * element.bits, dtype=torch.uint8)
    return packed, make.integers(120, 126, make.rows, 3, dtype=torch.uint8), make.dtype, element


def group_quantize(
    make: Sampler,
    bits: int = 4,
    mode: str = "symmetric",
    size: int = 64,
    error_dtype: torch.dtype | None = None,
    is_ordered: bool = False,
) -> Arguments:
    error = _feedback_error(make, size, error_dtype)
    order = torch.randperm(make.rows, generator=make.generator, device="cpu")
    return make.normal(make.rows, size), order if is_ordered else None, error, 0.8, bits, mode


def group_dequantize(
    make: Sampler, bits: int = 4, mode: str = "symmetric", size: int = 64
) -> Arguments:
    x = make.normal(make.rows, size, dtype=torch.float32)
    return *gradient_codec.quantize(x, None, None, 0, bits, mode), make.dtype, bits, mode


def group_reduce(
    make: Sampler,
    bits: int = 4,
    mode: str = "symmetric",
    size: int = 64,
    error_dtype: torch.dtype | None = None,
    is_regrouped: bool = False,
) -> Arguments:
    """With `is_regrouped`, the pieces' groups are twice as long as the sum's; rows must be even."""
    error, pieces = _feedback_error(make, size, error_dtype), 3
    x = make.normal(pieces * make.rows, size, dtype=torch.float32)
    x = x.view(-1, 2 * size if is_regrouped else size)
    codes, params = gradient_codec.quantize(x, None, None, 0, bits, mode)
    return codes, params, pieces, make.rows, make.dtype, error, 0.8, bits, mode


def _feedback_error(make: Sampler, size: int, dtype: torch.dtype | None) -> Tensor | None:
    return None if dtype is None else make.normal(make.rows, size, dtype=dtype) / 16


def fit_grids(
    make: Sampler, weights: str = "int4", symmetric: bool | None = None, whole_zeros: bool = False
) -> Arguments:
    """The size is fixed. A near tie between two starts would let correct kernels differ widely, and
    a test shows that these very numbers have none."""
    groups = make.normal(19, 2, 32, dtype=torch.float32)
    importance = make.normal(2, 32, dtype=torch.float32).exp()
    starts = (1.0, 1.0), (0.85, 0.8), (1.1, 1.3)
    return groups, importance, Format.of(weights, symmetric=symmetric), starts, 2, whole_zeros


def round_columns(make: Sampler, weights: str = "int4", has_grid: bool = True) -> Arguments:
    """The size is fixed. Every number is a multiple of a small power of two, so that sums are exact
    in any order, and no near tie can make two correct kernels round differently."""
    shape, fmt = (2, 5, 131), Format.of(weights)
    wanted, errors = (make.integers(-40, 200, *shape).float() / 16 for _ in range(2))
    coupling = make.integers(-2, 3, 2, 5, 5).float() / 4
    grid = 2.0 ** make.integers(-1, 2, *shape).float(), make.integers(0, 4, *shape).float()
    return (
        (wanted, errors, coupling, grid, fmt) if has_grid else (wanted, None, coupling, None, fmt)
    )
