"""Turning a quantized model back into a float one."""

import torch
from torch import nn

from . import host
from .nn.convert import find_sites, remove_slot
from .ties import identity, tie_float_weights


def dequantize_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Replace each packed weight with its decoded values. With `dtype`, cast the whole model."""
    sites = [site for site in find_sites(model).values() if site.is_packed]
    if host.is_offloaded(model) or any(site.slot.shard for site in sites):
        raise ValueError(
            "A model that is offloaded or split across ranks cannot be dequantized. Load it in one "
            "process, with every weight in memory."
        )
    if dtype is not None:
        model.to(dtype)
    tie_float_weights(model, sites)
    identities = [identity(site) for site in sites]
    decoded: dict[tuple[int, ...], nn.Parameter] = {}
    for site, key in zip(sites, identities, strict=True):
        if key not in decoded:
            decoded[key] = nn.Parameter(site.module.decode(site.attribute))
        remove_slot(site, decoded[key])
    vars(model).pop("hf_quantizer", None)
    for _, submodel in host.submodels(model):
        host.mark_float(submodel)
        if dtype is not None:
            submodel.config.dtype = dtype
