"""What `save_pretrained` writes for a quantized model."""

import torch
from torch import Tensor, nn

from ..nn.convert import find_sites
from ..nn.module import part_names
from .files import MARKER_SHAPE, NOTICE
from .manifest import Manifest


def describe(model: nn.Module) -> Manifest:
    return {name: site.slot.layout for name, site in find_sites(model).items() if site.is_packed}


def with_markers(state: dict[str, Tensor], manifest: Manifest) -> dict[str, Tensor]:
    """Add a tensor of the wrong shape under each float weight's name.

    Without the plugin, the host would ignore the packed tensors and initialise those weights at
    random. A wrong shape makes it raise.
    """
    names = [name for name in manifest if part_names(name)[0] in state]
    if not names:
        return dict(state)
    # NaN, so that a loader that broadcasts it gives no plausible result either.
    markers = {
        name: torch.full(MARKER_SHAPE, torch.nan, dtype=torch.float32, device="cpu")
        for name in names
    }
    return {**state, **markers, NOTICE: torch.zeros(0, dtype=torch.uint8, device="cpu")}
