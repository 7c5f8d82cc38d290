"""The methods that pick a weight's codes and scales. They work on tensors, not on modules."""

import contextlib
import warnings

import torch
from torch import Tensor

from hf_quant_kernels.formats import Layout, PackedWeight
from hf_quant_kernels.tiling import DEVICE_TILE_WEIGHTS

from ..config.recipe import FP6_LLM, Recipe
from . import whole_stack
from .grid import Grid, Method, layout_that_holds, store
from .head_check import warn_of_a_noisy_head
from .nearest import Fp6Llm, Nearest
from .safeguards import checked_grid, with_scales_that_hold
from .search import Search, VocabularySearch

# Quantizing on a GPU holds up to ten float32 copies of one tile.
DEVICE_WORKSPACE_BYTES = 10 * torch.float32.itemsize * DEVICE_TILE_WEIGHTS

# The method that runs without data. A weight that is to be calibrated is searched first.
METHODS: dict[str, type[Method]] = {
    "nearest": Nearest,
    "search": Search,
    "calibrated": Search,
    FP6_LLM: Fp6Llm,
}


def method_for(recipe: Recipe) -> Method:
    method = METHODS[recipe.method]
    if method is Search and recipe.is_vocabulary:
        method = VocabularySearch
    return method(recipe.portable, recipe.backend, peak=recipe.peak)


def require_finite(name: str, weight: Tensor) -> None:
    extremes = torch.stack(weight.detach().aminmax()).cpu()
    if extremes.isfinite().all():
        return
    advice = ""
    if weight.dtype == torch.float16 and extremes.isinf().any():
        advice = (
            " If it was cast to float16, whose largest value is 65504, load the model in bfloat16 "
            "or float32 instead."
        )
    raise ValueError(f"Cannot quantize {name}: it holds NaN or infinite values.{advice}")


@torch.no_grad()
def quantize_weight(name: str, weight: Tensor, layout: Layout, recipe: Recipe) -> PackedWeight:
    """Pack a finite weight of `layout.shape`, with any strides, a tile at a time.

    The result's layout has wider scales if the planned ones cannot hold the weight's. If the
    weight's device runs out of memory, the work is done on the CPU.
    """
    with contextlib.suppress(torch.OutOfMemoryError):
        return _quantize(name, weight, layout, recipe)
    # This stands outside the handler, whose traceback would keep the first attempt's tensors alive.
    warnings.warn(
        f"hf_quant: {weight.device} has too little free memory to quantize on, so the CPU is doing "
        "it, which is slower. A lower max_memory would leave more room.",
        stacklevel=1,
    )
    return _quantize(name, weight.cpu(), layout, recipe).map(lambda part: part.to(weight.device))


def _quantize(name: str, weight: Tensor, layout: Layout, recipe: Recipe) -> PackedWeight:
    method = method_for(recipe)
    matrices = weight.unsqueeze(0) if layout.experts is None else weight
    with torch.autocast(weight.device.type, enabled=False):
        if whole_stack.can_search(matrices, layout, method):
            grids, packed = whole_stack.search(matrices, layout, method)
        else:
            grids, packed = [method.fit(matrix, layout) for matrix in matrices], None
        if packed is None:
            packed = _check_and_store(name, matrices, grids, layout, method)
        if recipe.is_head and layout.experts is None:
            warn_of_a_noisy_head(name, weight, packed)
    return packed


def _check_and_store(
    name: str, matrices: Tensor, grids: list[Grid], layout: Layout, method: Method
) -> PackedWeight:
    if not all(grid.scales.isfinite().all() for grid in grids):
        raise ValueError(f"Cannot quantize {name}: its values span more than float32's range.")
    if isinstance(method, Search):
        pairs = zip(matrices, grids, strict=True)
        grids = [checked_grid(matrix, grid, layout, method.portable) for matrix, grid in pairs]
    layout = with_scales_that_hold(matrices, grids, layout)
    return store(matrices, grids, layout_that_holds(grids, layout, method.portable), method)
