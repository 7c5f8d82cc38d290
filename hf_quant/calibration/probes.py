"""Intercepting a quantized module's matrix products, to observe them or to replace them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import host
from ..nn.experts import PackedExperts, PackedStack
from ..nn.sites import Site

# A probe returns a product's result. Its arguments are the weight's name, the input, the experts'
# ids or None, the bias, and a function that computes the result with the packed weight.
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
            if isinstance(module, PackedExperts):  # its fused kernel would bypass `project`
                stack.enter_context(host.replaced(module, "fused_gate", lambda: None))
        yield


@contextlib.contextmanager
def routing_weights(sites: Iterable[Site]) -> Iterator[dict[nn.Module, Tensor]]:
    """Yield a dict that holds the routing weights of each experts module's latest call."""
    found: dict[nn.Module, Tensor] = {}

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        found[module] = args[2] if len(args) > 2 else kwargs.get("top_k_weights")

    with contextlib.ExitStack() as stack:
        for module in {site.module for site in sites if isinstance(site.module, PackedExperts)}:
            stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield found
