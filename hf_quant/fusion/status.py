"""What would be fused if the model decoded one token now, and why the rest would not."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels.ops.block_checks import NotFusable, require
from hf_quant_kernels.ops.blocks import find_fused

from .. import host
from ..nn.module import holds_packed
from .attention import MARK, has_disagreed, kind_of, may_want_weights
from .families import family_name
from .feed_forward import mlp_kind, moe_kind
from .fused_block import FusedBlock
from .fused_layers import FusedLayerList
from .head import HeadHook
from .installing import float_head, is_installed, own_attentions
from .preparing import may_fuse
from .reading import IN_TRAINING
from .stand_ins import has_wrapped_forward

REPLACED = "it was put in after the model was quantized"


@dataclass(frozen=True)
class FusionEntry:
    """One part of a model that is fused, or that could have been."""

    name: str  # of its module
    part: str  # "layers", "MLP", "MoE block", "attention and cache" or "head"
    tier: int
    backend: str | None = None  # what runs it fused; None if it is not fused
    reason: str | None = None  # why it is not fused


def fusion_entries(model: nn.Module, is_wanted: bool) -> Iterator[FusionEntry]:
    """An entry for each part that could be fused, except those within fused layers.

    `is_wanted` is the config's `fused`.
    """
    if not is_wanted:
        yield FusionEntry("", "layers", 3, reason="fused=False")
    elif is_installed(model):
        yield from _entries(model)


def _entries(model: nn.Module) -> Iterator[FusionEntry]:
    names = {module: name for name, module in model.named_modules()}
    covered: set[nn.Module] = set()
    for _, submodel in host.submodels(model):
        if not holds_packed(submodel):
            continue
        head = float_head(submodel)
        if head is not None and head in names and head not in covered:
            covered.add(head)
            yield _entry(names[head], "head", 1, _head_backend, head)
        if attentions := list(own_attentions(submodel)):
            layers = host.submodule_table(submodel).get("layers", submodel)
            entry = _entry(names[layers], "layers", 3, _layers_backend, submodel)
            yield entry
            if entry.backend:
                covered.update(layers.modules())
        for each in attentions:
            if each not in covered:
                covered.add(each)
                yield _entry(names[each], "attention and cache", 1, _attention_backend, each)
    for module, name in names.items():
        if module not in covered and (part := _block_part(module)) and holds_packed(module):
            entry = _entry(name, part, 2, _block_backend, module)
            yield entry
            if entry.backend:
                covered.update(module.modules())


def _entry(
    name: str, part: str, tier: int, find_backend: Callable[[Any], str], module: nn.Module
) -> FusionEntry:
    """`find_backend` names what would run the module fused, or raises NotFusable."""
    try:
        require(not module.training, IN_TRAINING)
        with torch.no_grad():
            is_alone = may_fuse(torch.ones(1, device="cpu"))
        require(is_alone, "autocast, a tracer or a hook on all modules is active")
        return FusionEntry(name, part, tier, backend=find_backend(module))
    except NotFusable as reason:
        return FusionEntry(name, part, tier, reason=str(reason))


def _block_part(module: nn.Module) -> str | None:
    """The name of the part, for a module that looks like a block of either kind."""
    children = host.submodule_table(module)
    if "experts" in children:
        return "MoE block" if "self_attn" not in children else None
    is_mlp = "down_proj" in children or type(module).__name__.lower().endswith("mlp")
    return "MLP" if is_mlp else None


def _layers_backend(model: Any) -> str:
    family, layers = family_name(model), host.submodule_table(model).get("layers")
    if family is None:
        raise NotFusable(f"{type(model).__name__} is not one of the families that are fused whole")
    if not isinstance(layers, FusedLayerList):
        raise NotFusable(REPLACED)
    require(has_wrapped_forward(model, family), "the model's forward has been replaced")
    x = torch.zeros(
        1, 1, model.config.hidden_size, dtype=model.dtype, device=host.execution_device(layers)
    )
    count = min(len(host.submodule_table(layers)), model.config.num_hidden_layers)
    shares = layers.prepare(x, count)
    return _backend_of(shares if isinstance(shares, str) else next(iter(shares.values())))


def _block_backend(module: nn.Module) -> str:
    if isinstance(module, FusedBlock):
        return _backend_of(module.prepare(_one_token(module)))
    require(not (mlp_kind(module) or moe_kind(module)), REPLACED)
    raise NotFusable(f"{type(module).__name__} is not a known kind of block")


def _backend_of(prepared: tuple[Any, ...] | str) -> str:
    if isinstance(prepared, str):
        raise NotFusable(prepared)
    return prepared[0].backend


def _one_token(block: nn.Module) -> Tensor:
    """An input like the block's, whose width is that of the result of a `down_proj`."""
    holder: Any = next((each for each in block.modules() if hasattr(each, "down_proj")), None)
    down = getattr(holder, "down_proj", None)
    weight = down if isinstance(down, Tensor) else getattr(down, "weight", None)
    if not isinstance(weight, Tensor) or weight.dim() < 2:
        raise NotFusable("its down_proj is not a plain Linear")
    width = weight.shape[-1 if getattr(holder, "is_transposed", False) else -2]
    return torch.zeros(1, 1, width, dtype=weight.dtype, device=host.execution_device(holder))


def _attention_backend(module: Any) -> str:
    name = getattr(getattr(module, "config", None), host.ATTENTION_SETTING, None)
    require(MARK in vars(module), REPLACED)
    require(name in host.KNOWN_ATTENTION, f"the attention implementation is {name!r}")
    registered = (table[name] for table in host.attention_tables() if name in table)
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    kind = kind_of(str(name), next(registered, eager))
    if kind is None:
        raise NotFusable(f"its {name} attention is not of a known kind")
    require(not (kind.is_eager and may_want_weights(module)), "its attention weights may be read")
    soft_cap = getattr(module, "attn_logit_softcapping", None)
    require(kind.is_eager or soft_cap is None, "it gives sdpa a soft cap")
    require(not has_disagreed(module), "our attention differs from its own")
    weights = (getattr(each, "weight", None) for each in module.children())
    dtype = next((each.dtype for each in weights if isinstance(each, Tensor)), torch.float32)
    return _kernel_backend("attention", host.execution_device(module), dtype, vars(module)[MARK])


def _head_backend(head: nn.Linear) -> str:
    before, after = host.hook_tables(head)
    own = [hook for hook in before.values() if isinstance(hook, HeadHook)]
    require(own, REPLACED)
    require(not host.is_offloaded_module(head), "it is offloaded")
    require("forward" not in vars(head), "it has a replaced forward")
    require(len(before) == 1 and not after, "it has a hook")
    return _kernel_backend("float_linear", head.weight.device, head.weight.dtype, own[0].backend)


def _kernel_backend(op: str, device: torch.device, dtype: torch.dtype, backend: str) -> str:
    return find_fused(op, device, dtype, 1, backend).implementation.name
