"""Setting a model up for each tier, and taking that off again. Nothing here reads a weight.

Pickles name the two hooks below, so they must stay importable.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedModel

from .. import host
from ..nn.module import PackedModule
from .attention import MARK, uses_attention_interface
from .cache import make_growing
from .classes import FusedModule, fuse, unfuse
from .families import family_name
from .feed_forward import mlp_kind, moe_kind
from .fused_block import FusedBlock
from .fused_layers import FusedLayerList, expected_list
from .head import HeadHook


def install(model: nn.Module, backend: str) -> None:
    """Give each part of `model` that holds packed weights the highest tier that it may have.

    Whether a tier can really run is decided at each call.
    """
    for module in list(model.modules()):
        if (mlp_kind(module) or moe_kind(module)) and _holds_packed(module):
            fuse(module, FusedBlock)
    for _, submodel in host.submodels(model):
        if not _holds_packed(submodel):
            continue
        if (head := float_head(submodel)) and not _own_hooks(head):
            head.register_forward_pre_hook(HeadHook(backend))
        attentions = list(own_attentions(submodel))
        for attention in attentions:
            vars(attention)[MARK] = backend
        if attentions:
            host.ATTENTION_PATCHES.apply()
            submodel.register_forward_pre_hook(before_forward, with_kwargs=True)
        if attentions and family_name(submodel) and type(submodel.layers) is nn.ModuleList:
            fuse(submodel.layers, FusedLayerList)
            submodel.register_forward_hook(after_forward, always_call=True)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(MARK, None)
        if isinstance(module, FusedModule):
            unfuse(module)
        for hook_id in _own_hooks(module):
            host.remove_hook(module, hook_id)


def is_installed(model: nn.Module) -> bool:
    """False for a model that has no part that can be fused, and for one of release 1's pickles."""
    return any(isinstance(each, FusedModule) or _own_hooks(each) for each in model.modules())


def float_head(model: PreTrainedModel) -> nn.Linear | None:
    head = model._modules.get("lm_head") or model.get_output_embeddings()
    return head if type(head) is nn.Linear else None


def own_attentions(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that use Transformers' attention interface, but for those of a model within."""
    for child in module.children():
        if uses_attention_interface(child):
            yield child
        elif not isinstance(child, PreTrainedModel):
            yield from own_attentions(child)


def before_forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return
    host.ATTENTION_PATCHES.apply()  # an unpickled model may be this process's first
    layers = model._modules.get("layers")
    if isinstance(layers, FusedLayerList) and (family := family_name(model)):
        expected_list.set((layers, family))
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Cache):
            make_growing(argument)


def after_forward(model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    """A forward pass that raises may not have asked for its layers."""
    if not torch.compiler.is_compiling():
        expected_list.set(None)


def _own_hooks(module: nn.Module) -> list[int]:
    return [
        hook_id
        for hooks in host.hook_tables(module)
        for hook_id, hook in hooks.items()
        if hook is before_forward or hook is after_forward or isinstance(hook, HeadHook)
    ]


def _holds_packed(module: nn.Module) -> bool:
    return any(isinstance(each, PackedModule) for each in module.modules())
