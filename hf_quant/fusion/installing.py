"""Setting a model up for each tier, and taking that off again. Nothing here reads a weight.

Pickles name `before_forward`, so it must stay importable.
"""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import Cache, PreTrainedModel

from .. import host
from ..nn.module import holds_packed
from .attention import MARK
from .cache import make_growing
from .classes import FusedModule, fuse, unfuse
from .families import family_name
from .feed_forward import mlp_kind, moe_kind
from .fused_block import FusedBlock
from .fused_layers import FusedLayerList
from .head import HeadHook
from .stand_ins import wrap_forward

PAGED_CACHE = "PagedAttentionCache"  # that of continuous batching, which is no `Cache`


def install(model: nn.Module, backend: str) -> None:
    """Give each part of `model` that holds packed weights the highest tier that it may have.

    Whether a tier can really run is decided at each call.
    """
    for module in list(model.modules()):
        if (mlp_kind(module) or moe_kind(module)) and holds_packed(module):
            fuse(module, FusedBlock)
    for _, submodel in host.submodels(model):
        if not holds_packed(submodel):
            continue
        if (head := float_head(submodel)) and not _own_hooks(head):
            hook: Any = HeadHook(backend)
            head.register_forward_pre_hook(hook)
        attentions = list(own_attentions(submodel))
        for attention in attentions:
            vars(attention)[MARK] = backend
        if attentions:
            host.ATTENTION_PATCHES.apply()
            submodel.register_forward_pre_hook(before_forward, with_kwargs=True)
        if attentions and (family := family_name(submodel)):
            _fuse_layers(submodel, family)


def _fuse_layers(model: Any, family: str) -> None:
    if type(model.layers) is nn.ModuleList:
        fuse(model.layers, FusedLayerList)
        vars(model.layers)["family"] = family
        unwrapped = type(model).forward
        wrap_forward(family)
        host.rebind_forward(model, unwrapped)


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
    head = host.submodule_table(model).get("lm_head") or model.get_output_embeddings()
    return head if type(head) is nn.Linear else None


def own_attentions(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that use Transformers' attention interface, but for those of a model within."""
    for child in module.children():
        if host.uses_attention_interface(child):
            yield child
        elif not isinstance(child, PreTrainedModel):
            yield from own_attentions(child)


def before_forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return
    host.ATTENTION_PATCHES.apply()  # an unpickled model may be this process's first
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Cache):
            make_growing(argument)
        elif type(argument).__name__ == PAGED_CACHE:
            _warn_of_continuous_batching()


@functools.cache
def _warn_of_continuous_batching() -> None:
    """Warn once. Whoever runs a server has no `report` to look at."""
    warnings.warn(
        "hf_quant: Continuous batching keeps its own cache, so only a model's MLPs, experts and "
        "head can run fused. One request at a time is faster without it.",
        stacklevel=2,
    )


def _own_hooks(module: nn.Module) -> list[int]:
    return [
        hook_id
        for hook_id, hook in host.hook_tables(module)[0].items()
        if hook is before_forward or isinstance(hook, HeadHook)
    ]
