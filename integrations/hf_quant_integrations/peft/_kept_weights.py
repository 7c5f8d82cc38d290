"""Keeping packed weights aside while an adapter is merged, so that unmerging gives them back."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hf_quant import host
from hf_quant.nn.module import Slot
from hf_quant.nn.sites import Site, add_slot, drop_float_parameter
from hf_quant.nn.ties import link_tied_slots
from hf_quant_kernels.formats import PackedWeight


@dataclass(eq=False)
class _Kept:
    site: Site
    slot: Slot
    weight: PackedWeight
    backend: str
    is_head: bool
    checksum: int | None = None  # Of the float weight, as the latest merge left it.


class KeptWeights:
    """The packed weights that the merges of one tuner have made float."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._kept: list[_Kept] = []
        # Merging into one of two tied weights turns this setting off.
        configs = (each.config for _, each in host.submodels(model))
        self._tied = [each for each in configs if getattr(each, "tie_word_embeddings", False)]

    def add(self, sites: list[Site]) -> None:
        """Call this while they are still packed."""
        # A module that is used twice has two sites.
        for site in {(each.module, each.attribute): each for each in sites}.values():
            module: Any = site.module
            weight = module.packed(site.attribute)
            self._kept.append(_Kept(site, site.slot, weight, module.backend, module.op == "head"))

    def note_values(self) -> None:
        """Call this after a merge. If that failed early, some weights may still be packed."""
        self._kept = [kept for kept in self._kept if not kept.site.is_packed]
        for kept in self._kept:
            kept.checksum = _checksum(kept.site)

    def forget_changed(self) -> None:
        """Something else has written to these since the merge, and that must not be lost."""
        changed = [kept for kept in self._kept if kept.checksum != _checksum(kept.site)]
        if not changed:
            return
        name = host.unwrapped_name(changed[0].site.name)
        warnings.warn(
            f"hf_quant: {len(changed)} weights, such as {name}, have changed since the adapter was "
            "merged, so they stay float.",
            stacklevel=2,
        )
        self._kept = [kept for kept in self._kept if kept not in changed]
        if any(kept.slot.tied for kept in changed):
            self._tied = []

    def put_back(self) -> None:
        for kept in self._kept:
            site = kept.site
            device = getattr(site.module, site.attribute).device
            for part in kept.weight.tensors:
                if part is not None:  # The model may have moved. A tied weight holds this object.
                    part.data = part.data.to(device)
            add_slot(site, kept.weight.layout, kept.backend, kept.is_head)
            site.module.slots[site.attribute] = kept.slot
            site.module.set_packed(site.attribute, kept.weight)
            drop_float_parameter(site)
        for config in self._tied:
            config.tie_word_embeddings = True
        link_tied_slots(self._model)


def _checksum(site: Site) -> int | None:
    """A sum of the float weight's bits, which is the same on any device."""
    weight = site.float_parameter
    if weight is None or weight.is_meta:
        return None
    # It is summed in pieces, because the sum makes a wider copy of its input.
    bits = weight.detach().contiguous().view(torch.int16)
    return sum(int(piece.sum(dtype=torch.int64)) for piece in bits.flatten().split(1 << 22))
