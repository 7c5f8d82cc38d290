"""Running one block with its float weights, to gather the statistics of their inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import host
from ..nn.float_product import float_product
from ..nn.sites import Site
from .batches import Batch
from .probes import probing, routing_weights
from .statistics import ExpertStatistics, LinearStatistics

# Gives a site's float weight as [rows, columns] or [experts, rows, columns].
ReadMatrices = Callable[[Site], Tensor]


class FloatBlock:
    """A block's float weights, and the statistics of their inputs so far."""

    def __init__(self, sites: list[Site], weights: dict[str, Tensor], wanted: set[str]) -> None:
        """`weights` has the float matrices of all `sites`. Those in `wanted` get statistics."""
        self.sites, self.weights = {site.name: site for site in sites}, weights
        self.statistics: dict[str, LinearStatistics | ExpertStatistics] = {}
        self._wanted = wanted
        self._sharing: set[str] = set()  # weights that share another weight's statistics

    def run(self, module: nn.Module, call: Batch, mask: Tensor | None) -> Any:
        """Call `module` with the float weights, and add their inputs to the statistics."""
        previous: tuple[str, Tensor] | None = None  # the last Linear's name and input

        def watch(name: str, x: Tensor, ids: Tensor | None, bias: Tensor | None, _: Any) -> Tensor:
            nonlocal previous
            is_wanted = name in self._wanted and name not in self._sharing and x.numel()
            if is_wanted and (weights := _row_weights(self.sites[name], x, ids, mask)).any():
                if ids is not None:
                    self._note_experts(name, x, ids, weights, routings.get(self.sites[name].module))
                elif name not in self.statistics and previous and previous[1] is x:
                    self._sharing.add(name)  # q, k and v, for example, read the same tensor
                    self.statistics[name] = self.statistics[previous[0]]
                else:
                    self._statistics_of(name).add(x.reshape(-1, x.shape[-1]), None, weights)
                    previous = name, x
            # Most CPUs multiply 16-bit floats many times more slowly than float32.
            dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
            return float_product(x, self.weights[name], ids, bias, dtype)

        sites = self.sites.values()
        with probing(sites, watch), routing_weights(sites) as routings:
            return module.forward(*call.args, **call.kwargs)

    def _note_experts(
        self, name: str, x: Tensor, ids: Tensor, weights: Tensor, routing: Tensor | None
    ) -> None:
        if routing is not None and routing.numel() == ids.numel():
            weights = weights * routing.flatten().float().square().nan_to_num_(0)
        ids = ids.reshape(len(x), -1)
        self._statistics_of(name).add(x, ids, weights.view(ids.shape))

    def _statistics_of(self, name: str) -> LinearStatistics | ExpertStatistics:
        if name not in self.statistics:
            layout, device = self.sites[name].slot.layout, work_device(self.sites[name])
            self.statistics[name] = (
                LinearStatistics(layout.columns, device)
                if layout.experts is None
                else ExpertStatistics(layout.experts, device)
            )
        return self.statistics[name]


def _row_weights(site: Site, x: Tensor, ids: Tensor | None, mask: Tensor | None) -> Tensor:
    """How much each row of a product counts: 0 if it is padding or has overflowed, else 1."""
    finite = x.sum(-1, dtype=torch.float32).isfinite().view(-1, 1)
    weights = finite.float().repeat(1, 1 if ids is None else ids.shape[1:].numel()).flatten()
    if mask is not None and site.kind.rows_follow_tokens:
        is_flat = x.dim() == 2 and (ids is not None or len(x) == mask.numel())
        if x.shape[:-1] == mask.shape or (is_flat and len(weights) % mask.numel() == 0):
            weights.view(mask.numel(), -1).mul_(mask.reshape(-1, 1).ne(0).to(x.device))
    return weights


def work_device(site: Site) -> torch.device:
    """Where a weight is solved: on a GPU, if there is one, wherever the model runs."""
    device = host.execution_device(site.module)
    if device.type == "cuda":
        return device
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
