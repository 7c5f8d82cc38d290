"""Stepping into each product of a quantized module, to watch it or to compute it another way."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels.tiling import rows_by_expert

from .. import host
from ..nn.experts import PackedExperts, PackedStack
from ..nn.sites import Site

# Given the weight's name, x, the experts' ids or None, the bias, and the module's own product.
Probe = Callable[[str, Tensor, Tensor | None, Tensor | None, Callable[[], Tensor]], Tensor]


@contextlib.contextmanager
def probing(sites: Iterable[Site], probe: Probe) -> Iterator[None]:
    """Within this, `probe` gives the result of every product with these packed weights."""

    def linear(site: Site, own: Any, input: Tensor) -> Tensor:
        return probe(site.name, input, None, site.module.bias, lambda: own(input))

    def project(
        site: Site, own: Any, attribute: str, x: Tensor, ids: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        product = functools.partial(own, attribute, x, ids, bias)
        return probe(site.name, x, ids, bias, product) if attribute == site.attribute else product()

    with contextlib.ExitStack() as stack:
        for site in sites:
            module = site.module
            is_stack = isinstance(module, PackedStack)
            method = "project" if is_stack else host.innermost_forward(module)
            own = getattr(module, method)
            replacement = functools.partial(project if is_stack else linear, site, own)
            stack.enter_context(host.replaced(module, method, replacement))
            if isinstance(module, PackedExperts):  # or one call would run the whole block
                stack.enter_context(host.replaced(module, "fused_gate", lambda: None))
        yield


@contextlib.contextmanager
def routing_weights(sites: Iterable[Site]) -> Iterator[dict[nn.Module, Tensor]]:
    """Within this, the result holds what each experts module was last given to weigh them by."""
    found: dict[nn.Module, Tensor] = {}

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        found[module] = args[2] if len(args) > 2 else kwargs.get("top_k_weights")

    with contextlib.ExitStack() as stack:
        for module in {site.module for site in sites if isinstance(site.module, PackedExperts)}:
            stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield found


def float_product(x: Tensor, weight: Tensor, ids: Tensor | None, bias: Tensor | None) -> Tensor:
    """As the kernels' `linear` and `experts`, for a float weight."""
    # Most CPUs multiply 16-bit floats many times more slowly.
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
    if ids is None:
        bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(x.to(dtype), weight.to(dtype), bias).to(x.dtype)
    out = x.new_zeros(ids.numel(), weight.shape[1])
    for expert, slots in rows_by_expert(ids.flatten(), len(weight)):
        inputs, own_bias = x[slots // ids.shape[1:].numel()], None if bias is None else bias[expert]
        out[slots] = float_product(inputs, weight[expert], None, own_bias)
    return out.unflatten(0, ids.shape)
