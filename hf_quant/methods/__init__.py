"""How codes and scales are picked. A method knows formats, and nothing of backends or modules."""

import torch
from torch import Tensor

from hf_quant_kernels.formats import Layout, PackedWeight

from ..config.recipe import FP6_LLM, Recipe
from .grid import Grid, Method, layout_that_holds, store
from .nearest import Fp6Llm, Nearest
from .search import Search

# What is done without data. Calibration starts from the search's model.
METHODS: dict[str, type[Method]] = {
    "nearest": Nearest,
    "search": Search,
    "calibrated": Search,
    FP6_LLM: Fp6Llm,
}


def method_for(recipe: Recipe) -> Method:
    return METHODS[recipe.method](recipe.portable)


def require_finite(name: str, weight: Tensor) -> None:
    if not all(extreme.isfinite() for extreme in weight.detach().aminmax()):
        raise ValueError(f"Cannot quantize {name}: it holds NaN or infinite values.")


@torch.no_grad()
def quantize_weight(name: str, weight: Tensor, layout: Layout, recipe: Recipe) -> PackedWeight:
    """Pack a finite weight of `layout.shape`, with any strides, a tile at a time.

    The result's layout has float32 scales if float16 cannot hold them.
    """
    picker = method_for(recipe)
    matrices = weight.unsqueeze(0) if layout.experts is None else weight
    with torch.autocast(weight.device.type, enabled=False):
        grids: list[Grid] = [picker.fit(matrix, layout) for matrix in matrices]
        if not all(grid.scales.isfinite().all() for grid in grids):
            raise ValueError(f"Cannot quantize {name}: its values span more than float32's range.")
        return store(matrices, grids, layout_that_holds(grids, layout, recipe.portable), picker)
