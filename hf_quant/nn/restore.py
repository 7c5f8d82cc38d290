"""Turning a quantized model back into a float one, or some of its weights."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_quant_kernels.formats import PackedWeight
from hf_quant_kernels.ops.decode import dequantize

from .. import host
from ..config import QUANT_METHOD
from .module import Slot, frozen
from .sites import Site, packed_sites, remove_slot
from .ties import drop_stale_ties, identity, is_part, tie_float_weights


def dequantize_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Replace each packed weight with its decoded values. With `dtype`, cast the whole model."""
    sites = packed_sites(model)
    if sites:  # A model that has none may well be offloaded.
        _require_whole(model, sites)
    if dtype is not None:
        model.to(dtype)
    if sites:
        dequantize_with_partners(model, sites, requires_grad=True)
    host.remove_quantizer(model)
    for _, submodel in host.submodels(model):
        host.mark_float(submodel)
        if dtype is not None:
            submodel.config.dtype = dtype


def with_partners(model: nn.Module, sites: list[Site]) -> list[Site]:
    """These packed weights, and those that are tied to them."""
    keys = set(map(identity, sites))
    return [site for site in packed_sites(model) if identity(site) in keys] if sites else []


def dequantize_with_partners(model: nn.Module, sites: list[Site], requires_grad: bool) -> None:
    """Make these weights float. They include their partners, to which they stay tied."""
    _require_whole(model, sites)
    # The ties were declared before any adapter wrapped their modules.
    tie_float_weights(model, [site._replace(name=host.unwrapped_name(site.name)) for site in sites])
    identities = [identity(site) for site in sites]
    decoded: dict[tuple[int, ...], nn.Parameter] = {}
    for site, key in zip(sites, identities, strict=True):
        if key not in decoded:
            decoded[key] = nn.Parameter(site.module.decode(site.attribute), requires_grad)
        remove_slot(site, decoded[key])


class TakenWeight(NamedTuple):
    """A packed weight that has left its module."""

    weight: PackedWeight
    slot: Slot
    backend: str

    @property
    def device(self) -> torch.device:
        return self.weight.qweight.device

    def decode(self) -> Tensor:
        matrices = dequantize(self.weight, self.slot.dtype, self.backend)
        return self.slot.orientation.from_matrices(matrices)


def take_packed_weights(model: nn.Module) -> dict[str, TakenWeight]:
    """Give each packed weight's module a float weight on the meta device, as before a load."""
    sites = packed_sites(model)
    by_identity: dict[tuple[int, ...], tuple[TakenWeight, nn.Parameter]] = {}
    taken = {}
    for site in sites:
        weight = TakenWeight(site.module.packed(site.attribute), site.slot, site.module.backend)
        placeholder = frozen(torch.empty(site.slot.shape, dtype=site.slot.dtype, device="meta"))
        taken[site.name] = by_identity.setdefault(identity(site), (weight, placeholder))
    tie_float_weights(model, sites)
    for site in sites:
        remove_slot(site, taken[site.name][1])
    return {name: weight for name, (weight, _) in taken.items()}


def put_back_as_floats(model: nn.Module, taken: Mapping[str, TakenWeight]) -> None:
    """Give these weights their decoded values. Those that were tied share them."""
    decoded: dict[int, nn.Parameter] = {}
    for name, weight in taken.items():
        if id(weight) not in decoded:
            decoded[id(weight)] = nn.Parameter(weight.decode())
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, decoded[id(weight)])


def warn_of_growth(cause: str, sites: list[Site], advice: str) -> None:
    """Tell the user that these weights have become float."""
    weights = {id(site.float_parameter): site.float_parameter for site in sites}.values()
    size = sum(each.nbytes for each in weights if each is not None) / 2**20
    names = " and ".join(host.unwrapped_name(site.name) for site in sites[:2])
    more = f" and {len(sites) - 2} more" if len(sites) > 2 else ""
    warnings.warn(
        f"hf_quant: {cause} turns {names}{more} from quantized into float ({size:,.1f} MiB). "
        f"{advice}",
        stacklevel=2,
    )


def check_restorable(model: nn.Module, sites: list[Site]) -> None:
    """Raise unless these packed weights can be given float values of their own."""
    _require_whole(model, sites)
    ties = host.declared_ties(model)
    # Untying sets `tie_word_embeddings=False`, which turns off all of a model's ties. That is right
    # only if the model has a single tied pair.
    is_one_pair = all(map(is_part, ties)) and len({each.rpartition(".")[0] for each in ties}) == 1
    if any(map(is_part, ties)) and not is_one_pair and (shared := _shared(model, sites)):
        raise ValueError(
            f"{shared[0].name} is quantized and tied to other weights, which changing it would "
            "change too. Keep the adapter unmerged, or call model.dequantize() first to change all."
        )


def dequantize_weights(model: nn.Module, sites: list[Site]) -> None:
    """Make only these weights float and frozen. One that is tied leaves its partner as it was."""
    if _shared(model, sites):
        for _, submodel in host.submodels(model):
            if _has_packed_ties(submodel):
                submodel.config.tie_word_embeddings = False
    for site in sites:
        remove_slot(site, frozen(site.module.decode(site.attribute)))


def refresh_marks(model: nn.Module) -> None:
    """Update a model's ties and its config after packed modules were replaced or made float."""
    tied = [each for _, each in host.submodels(model) if _has_packed_ties(each)]
    drop_stale_ties(model)
    for submodel in tied:
        # A reload would tie the pair again. The setting governs all of a model's ties, so it stays
        # on while any other is left.
        if not host.declared_ties(submodel):
            submodel.config.tie_word_embeddings = False
    marked = [
        submodel
        for _, submodel in host.submodels(model)
        if host.quantization_method(submodel) == QUANT_METHOD
    ]
    if marked:
        quantizer = host.quantizer_of(marked[0])
        for submodel in marked:
            host.mark_float(submodel)
        quantizer.attach(model)


def _has_packed_ties(model: nn.Module) -> bool:
    return any(map(is_part, host.declared_ties(model)))


def _require_whole(model: nn.Module, sites: list[Site]) -> None:
    if host.is_offloaded(model) or any(site.module.is_split(site.attribute) for site in sites):
        raise ValueError(
            "A model that is offloaded or split across ranks cannot be dequantized, nor have an "
            "adapter merged or any of its quantized weights made float. Load it in one process, "
            "with every weight in memory."
        )


def _shared(model: nn.Module, sites: list[Site]) -> list[Site]:
    """Those of `sites` whose packed tensors another module holds too."""
    holders: dict[tuple[int, ...], set[nn.Module]] = {}
    for site in packed_sites(model):
        holders.setdefault(identity(site), set()).add(site.module)
    return [site for site in sites if len(holders[identity(site)]) > 1]
