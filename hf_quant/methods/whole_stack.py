"""The search on a GPU, where a matrix or a whole stack of experts takes a few Triton kernels.

The other modules here define the result, a tile and an expert at a time, in hundreds of launches
for each. They also finish any weight that may need a fallback of `safeguards.py`.
"""

import functools
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hf_quant_kernels import BackendError, Request
from hf_quant_kernels.choose import choose
from hf_quant_kernels.formats import Format, Layout, PackedWeight
from hf_quant_kernels.formats.compact import LARGEST_BYTE
from hf_quant_kernels.formats.weight import as_bytes
from hf_quant_kernels.triton import DTYPES
from hf_quant_kernels.triton.tiles import card_of

from . import guesses, precision
from .grid import Grid, Method, layout_that_holds, store
from .on_grid import spans_for
from .safeguards import LEAST_SAFE_BYTE, MOST_ERROR_GROWTH, sampled_rows
from .search import ROUNDS, Search, starts_for

if TYPE_CHECKING:
    from hf_quant_kernels.triton.search import RowNotes, SearchRules

# Near ties let two correct searches pick other grids, so the first-use check compares their errors.
MOST_ERROR_CHANGE = 0.05


def can_search(matrices: Tensor, layout: Layout, method: Method) -> bool:
    """Whether the kernels serve this weight. On a GPU, they are checked at their first use."""
    device, fmt = matrices.device, layout.format
    if type(method) is not Search or fmt.is_fixed or matrices.dtype not in DTYPES:
        return False
    if method.backend != "triton" and (method.backend != "auto" or device.type != "cuda"):
        return False
    try:
        chosen = choose(Request("fit_grids", device, torch.float32, 1), method.backend)
    except BackendError:  # as for a weight on the CPU; the other route raises for a real fault
        return False
    if chosen.implementation.name != "triton":
        return False
    from hf_quant_kernels.triton.guard import needs_check

    fault = _fault(device, matrices.dtype, fmt, method.portable) if needs_check(device) else None
    if fault and method.backend == "triton":
        raise BackendError(f"backend='triton' cannot quantize on {device}: {fault}.")
    if fault:
        warnings.warn(f"hf_quant is quantizing on {device} more slowly: {fault}.", stacklevel=1)
    return fault is None


def search(
    matrices: Tensor, layout: Layout, method: Method
) -> tuple[list[Grid], PackedWeight | None]:
    """Each matrix's grid, and the packed weight unless the safeguards must look at those grids."""
    grids, packed, is_safe = _run(matrices, layout, method.portable)
    return grids, packed if is_safe else None


def _run(matrices: Tensor, layout: Layout, portable: bool) -> tuple[list[Grid], PackedWeight, bool]:
    from hf_quant_kernels.triton.search import StackSearch

    fmt = layout.format
    kernels = StackSearch(
        matrices.device, layout, rules_for(fmt, portable), card_of(matrices.device)
    )
    found = kernels.fit(matrices, starts_for(fmt, thorough=portable), ROUNDS)
    packed = PackedWeight.empty(layout, matrices.device)
    if not fmt.is_compact:
        numbers = precision.stored_numbers(found.scales, found.zeros, fmt)
        for part, stored in zip((packed.scales, packed.zeros), numbers, strict=True):
            if part is not None and stored is not None:
                part.copy_(stored.view_as(part))
    if packed.column_scale is not None:
        packed.column_scale.copy_(as_bytes(found.column_scale.half()).view_as(packed.column_scale))
    plain = kernels.plain_errors(matrices[:, sampled_rows(layout.rows)], spans_for(fmt))
    notes = kernels.store(matrices, found, packed)
    grids = [
        Grid(scales, None if fmt.symmetric else zeros, columns if fmt.column_scale else None)
        for scales, zeros, columns in zip(*found, strict=True)
    ]
    is_safe = _scales_hold(notes, layout, portable) and _beats_plain_grids(notes, plain.cpu())
    return grids, packed, is_safe


def rules_for(fmt: Format, portable: bool) -> "SearchRules":
    from hf_quant_kernels.triton.search import SearchRules

    lowest, highest = fmt.value_range
    lowest_zero, highest_zero = precision.zero_range(fmt)
    return SearchRules(
        lowest=float(lowest),
        highest=float(highest),
        lowest_zero=float(lowest_zero),
        highest_zero=float(highest_zero),
        whole_zeros=portable,
        smallest_column_scale=guesses.SMALLEST_COLUMN_SCALE,
        most_importance=float(guesses.MOST_IMPORTANCE),
        most_clipped_steps=precision.MOST_CLIPPED_STEPS,
        smallest_row_scale=precision.SMALLEST_ROW_SCALE,
    )


def _scales_hold(notes: "RowNotes", layout: Layout, portable: bool) -> bool:
    """Whether `with_scales_that_hold` and `layout_that_holds` would keep this layout."""
    extremes = torch.stack([notes.largest_scale, notes.smallest_scale])
    if not extremes.isfinite().all():
        return False
    if not layout.format.is_compact:
        return layout_that_holds([Grid(extremes, None, None)], layout, portable) == layout
    is_coarse = notes.smallest_scale < notes.largest_scale * (LEAST_SAFE_BYTE / LARGEST_BYTE)
    is_close = notes.stored_error <= MOST_ERROR_GROWTH**0.5 * notes.searched_error
    return bool((is_close | ~is_coarse).all())


def _beats_plain_grids(notes: "RowNotes", plain: Tensor) -> bool:
    """Whether `checked_grid` would keep each matrix's grid after a look at its sampled rows."""
    rows = sampled_rows(notes.searched_error.shape[1])
    searched = notes.searched_error[:, rows].double().square().sum(1)
    allowed = MOST_ERROR_GROWTH * plain.double().square().sum((1, 2))
    return bool(((searched <= allowed) & (allowed > 0) & allowed.isfinite()).all())


@functools.cache
def _fault(device: torch.device, dtype: torch.dtype, fmt: Format, portable: bool) -> str | None:
    """How the kernels differ from the search on the CPU, on a small stack, or None."""
    layout, generator = Layout(fmt, 19, 200, 2), torch.Generator().manual_seed(0)
    noise = torch.randn(2, 20, 200, generator=generator, dtype=torch.float32, device="cpu")
    sample = (noise[:, 1:] * (noise[:, :1] / 2).exp()).to(dtype)  # its columns differ in size
    method, matrix = Search(portable, "torch"), replace(layout, experts=None)
    expected = store(sample, [method.fit(each, matrix) for each in sample], layout, method)
    try:
        actual = _run(sample.to(device), layout, portable)[1].map(Tensor.cpu)
    except torch.OutOfMemoryError:
        raise  # A lack of memory says nothing about the kernels.
    except Exception as error:
        return f"the search's kernels failed ({type(error).__name__}: {error})"
    growth = float((actual.decode() - sample).norm() / (expected.decode() - sample).norm())
    if not abs(growth - 1) <= MOST_ERROR_CHANGE:
        return f"the search's kernels leave {growth:.2g} times the reference's error"
    return None
