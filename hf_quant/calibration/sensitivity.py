"""How much a layer's rounding errors would move the model's outputs.

A small error e in a weight costs a KL divergence of about the sum of g[n]^2 x[k]^2 e[n, k]^2 over
tokens, where x is the layer's input and g the gradient, at its output, of labels that the model
itself would draw. That is kept as a product of one factor for the rows and one for the columns.
"""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..methods import method_for
from ..methods.grid import layout_that_holds, store
from ..nn.sites import Site
from ..plan.budget import Option
from .batches import Batch
from .forward import run, single_examples
from .probes import probing

TOKENS, MOST_EXAMPLES = 3072, 64
MOST_GRADIENT = 3  # a token's squared gradient is clipped at this many times the 90th percentile
TRUST = 0.75  # sensitivities are raised to this power, since other text would give other ones
SAMPLED_EXPERTS, SAMPLED_ROWS = 4, 128


class Sensitivity:
    """One weight's factors for its rows and its columns, summed over the tokens so far."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        experts, rows, columns = (1, *shape)[-3:]
        self.rows = torch.zeros(experts, rows, dtype=torch.float32)
        self.columns = torch.zeros(experts, columns, dtype=torch.float32)

    def add(self, x: Tensor, ids: Tensor | None, gradient: Tensor) -> None:
        inputs, outputs = (each.reshape(-1, each.shape[-1]).float() ** 2 for each in (x, gradient))
        # Clip the largest gradients. Where the model is nearly undecided, one token's gradient can
        # outweigh all others, yet it predicts only the effect of errors far smaller than ours.
        sizes = outputs.sum(1)
        if (sizes > 0).any():
            usual = sizes[sizes > 0].kthvalue(math.ceil(0.9 * int((sizes > 0).sum()))).values
            outputs *= (MOST_GRADIENT * usual / sizes).clamp_(max=1).unsqueeze(1)
        if ids is None:
            self.rows += (inputs.sum(1) @ outputs).cpu()
            self.columns += (outputs.sum(1) @ inputs).cpu()
            return
        experts = torch.arange(len(self.rows), device=ids.device)[:, None, None]
        chosen = (ids.reshape(len(inputs), ids.shape[1:].numel()) == experts).float()
        self.rows += ((chosen * inputs.sum(1, keepdim=True)).flatten(1) @ outputs).cpu()
        self.columns += ((chosen * outputs.sum(1).view_as(chosen[0])).sum(2) @ inputs).cpu()

    @property
    def is_known(self) -> bool:
        return 0 < self.rows.sum() < torch.inf and self.columns.sum() < torch.inf  # type: ignore[return-value]

    def losses(self, weight: Tensor, options: list[Option]) -> dict[Option, float]:
        """Estimate each option's loss on a sample of rows, drawn in proportion to sensitivity."""
        matrices = weight if weight.dim() == 3 else weight.unsqueeze(0)
        experts = _spread_sample(self.rows.sum(1), min(SAMPLED_EXPERTS, len(matrices)))
        method, losses = method_for(options[0].recipe), dict.fromkeys(options, 0.0)
        for expert in experts.tolist():
            columns = method.fit_columns(matrices[expert], options[0].layout.format)
            sample = matrices[expert, _spread_sample(self.rows[expert], SAMPLED_ROWS)].float()
            costs = self.columns[expert].double() / self.columns[expert].sum() * self.rows.sum()
            for option in options:
                layout = replace(option.layout, rows=len(sample), experts=None)
                grids = [method.fit(sample, layout, columns)]
                layout = layout_that_holds(grids, layout, method.portable)
                errors = store(sample[None], grids, layout, method).decode() - sample
                loss = float(errors.square().mean(0).cpu().double() @ costs)
                losses[option] += loss / len(experts)
        typical = statistics.geometric_mean(max(each, 1e-300) for each in losses.values())
        factor = (typical / matrices.numel()) ** (TRUST - 1)
        return {option: loss * factor for option, loss in losses.items()}


def _spread_sample(weights: Tensor, count: int) -> Tensor:
    """Indices at evenly spaced quantiles of `weights`, so that heavy ones occur more often."""
    ends = weights.double().cumsum(0)
    return torch.searchsorted(
        ends, (torch.arange(count, dtype=torch.float32) + 0.5) / count * ends[-1]
    )


def few_examples(batches: list[Batch]) -> list[Batch]:
    """Pick single examples, because a backward pass holds every layer's activations."""
    examples = [example for batch in batches for example in single_examples(batch)]
    tokens = sum(1 if each.mask is None else int(each.mask.sum()) for each in examples)
    step = max(1, tokens // TOKENS, math.ceil(len(examples) / MOST_EXAMPLES))
    return examples[::step]


def measure(
    model: nn.Module, sites: list[Site], batches: Iterable[Batch]
) -> dict[str, Sensitivity]:
    found = {site.name: Sensitivity(site.slot.layout.shape) for site in sites}
    generator = torch.Generator().manual_seed(0)
    # This zero is added to each product, and only its gradient is asked for. The backward pass then
    # visits every product, and leaves no gradient on any parameter.
    anchor = torch.zeros((), dtype=torch.float32, requires_grad=True)

    def watch(
        name: str, x: Tensor, ids: Tensor | None, _: Any, product: Callable[[], Tensor]
    ) -> Tensor:
        out, kept = product() + anchor, x.detach()
        if out.requires_grad:
            out.register_hook(lambda gradient: found[name].add(kept, ids, gradient))
        return out

    for batch in batches:
        with torch.enable_grad():
            with probing(sites, watch):
                result = run(model, batch)
            outputs = _outputs(result)
            gradients = [_random_gradient(each, result, batch.mask, generator) for each in outputs]
            if outputs:
                torch.autograd.grad(outputs, anchor, gradients, allow_unused=True)
    return found


def _outputs(result: Any) -> list[Tensor]:
    logits = getattr(result, "logits", None)
    leaves = tree_leaves(result) if logits is None else [logits]
    return [each for each in leaves if isinstance(each, Tensor) and each.requires_grad]


@torch.no_grad()
def _random_gradient(
    output: Tensor, result: Any, mask: Tensor | None, generator: torch.Generator
) -> Tensor:
    """A random gradient for an output. Its covariance is the curvature of the KL divergence for
    logits, and of the squared error for anything else."""
    noise = torch.randn(output.shape, generator=generator, dtype=torch.float32).to(output.device)
    if output is getattr(result, "logits", None) and output.shape[-1] > 1:
        probabilities = output.float().softmax(-1)
        noise *= probabilities.sqrt()
        noise -= probabilities * noise.sum(-1, keepdim=True)
    if mask is not None and output.shape[:-1] == mask.shape:
        noise *= mask.to(noise).unsqueeze(-1)
    return noise.to(output.dtype)
