"""Transformers' record of which weights are tied."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .models import submodels

Ties = dict[str, str]


def declared_ties(model: nn.Module) -> Ties:
    """Maps each weight that the loader will tie to the weight whose tensor it will share."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


class _ExactTies(dict[str, str]):
    """Ties that hold exact names, and so need not be expanded as patterns again.

    Transformers would raise if asked to expand them once PEFT has wrapped their modules. Pickles
    refer to this class by its name and module.
    """


def rewrite_ties(
    model: nn.Module, rewrite: Callable[[str, str], Iterable[tuple[str, str]]]
) -> None:
    """Replace each declared tie by those that `rewrite(target, source)` gives, in full names."""
    for prefix, submodel in submodels(model):

        def rewritten(ties: Ties, prefix: str = prefix) -> Ties:
            pairs = (
                pair
                for target, source in ties.items()
                for pair in rewrite(prefix + target, prefix + source)
            )
            return {
                target.removeprefix(prefix): source.removeprefix(prefix) for target, source in pairs
            }

        own: Any = submodel._tied_weights_keys
        if not isinstance(own, _ExactTies):
            own = submodel.get_expanded_tied_weights_keys()
        if rewritten(own) != own:
            submodel._tied_weights_keys = _ExactTies(rewritten(own))
        submodel.all_tied_weights_keys = rewritten(declared_ties(submodel))
