"""What `save_pretrained` writes for a quantized model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..config.manifest import Manifest
from ..nn.markers import is_marker, make_marker
from ..nn.module import part_names
from ..nn.sites import find_sites
from .checks import NOTICE


def describe(model: nn.Module) -> Manifest:
    return {name: site.slot.layout for name, site in find_sites(model).items() if site.is_packed}


def with_markers(
    state: dict[str, Tensor], manifest: Manifest, aliases: Mapping[str, str] | None = None
) -> dict[str, Tensor]:
    """Add a marker under each packed weight's float name, and under its alias if it has one."""
    names = [name for name in manifest if part_names(name)[0] in state]
    if not names:
        return dict(state)
    markers = {name: make_marker(manifest[name].format) for name in names}
    lone = {
        alias: markers[name].clone() for name, alias in (aliases or {}).items() if name in markers
    }
    return {**lone, **state, **markers, NOTICE: torch.zeros(0, dtype=torch.uint8, device="cpu")}


def drop_lone_markers(state: dict[str, Tensor], prefix: str) -> None:
    """For `load_state_dict` of a saved file. Each packed module takes its own marker."""
    if state.pop(prefix + NOTICE, None) is not None:
        for key in list(state):
            if is_marker(state[key]) and part_names(key)[0] not in state:
                del state[key]
