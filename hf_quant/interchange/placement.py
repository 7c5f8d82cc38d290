"""Finding the place of each of another tool's tensors in a model, from their names alone."""

import re
from collections.abc import Collection
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from .. import host
from ..config.manifest import CheckpointError
from ..nn.sites import find_sites
from . import expert_names
from .grouping import keys_by_value

DRAFT_LAYER_SETTINGS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")


class Placement:
    """A quantized module counts as one tensor here, under the key that its float weight would have.

    Attributes:
        groups: The keys that load together, by the name of the first tensor that they give.
        unused: The keys that belong to the architecture, but that Transformers never loads.
        strays: The other keys that the model has no place for.
    """

    def __init__(
        self, model: PreTrainedModel, keys: Collection[str], conversions: list[Any] | None = None
    ) -> None:
        """`model` is a meta model, and `conversions` default to its own."""
        self.model, self.state, self.sites = model, model.state_dict(), find_sites(model)
        self.mapping = host.KeyMapping(model, conversions)
        names = {key: self.mapping.own_name(key) for key in sorted(keys)}
        # Transformers has no conversion that stacks these, which other tools store one by one.
        self._loose_experts = {
            key: stack
            for key, name in names.items()
            if name not in self.state and (stack := self._stack_of(key))
        }
        names |= self._loose_experts
        self.groups = keys_by_value(
            {key: each for key, each in names.items() if each in self.state}
        )
        self.unused: list[str] = []
        self.strays: list[str] = []
        for key, name in names.items():
            if name in self.state:
                continue
            if host.is_unused_key(model, name) or self._is_of_draft_layer(key):
                self.unused.append(key)
            else:
                self.strays.append(key)
        for name, group in self.groups.items():
            self._require_one_source(name, group)

    def _stack_of(self, key: str) -> str | None:
        site = self.sites.get(self.mapping.own_name(expert_names.stack_name(key) or key))
        return site.name if site and expert_names.has_halves(site) else None

    def _is_of_draft_layer(self, key: str) -> bool:
        """Whether this belongs to multi-token prediction, whose layers follow the model's own."""
        if re.search(r"(^|\.)mtp(_\w+)?\.", key):
            return True
        config, layer = self.model.config.get_text_config(), re.search(r"\blayers\.(\d+)\.", key)
        drafts = max(getattr(config, name, None) or 0 for name in DRAFT_LAYER_SETTINGS)
        return bool(drafts and layer and 0 <= int(layer[1]) - config.num_hidden_layers < drafts)

    def _require_one_source(self, name: str, keys: list[str]) -> None:
        if len(keys) == 1 or all(key in self._loose_experts for key in keys):
            return
        for key in keys:
            if key in self._loose_experts or not self.mapping.is_converted(key):
                raise CheckpointError(f"Cannot read {key}: another tensor gives {name} too.")

    def transposition(self, name: str) -> bool | None:
        """Whether the group's key is stored as the transpose of the model's tensor.

        None means that the group is not one key that gives one tensor.
        """
        first, *others = self.groups[name]
        return None if others or first in self._loose_experts else self.mapping.transposition(first)

    def load(self, name: str, group: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors that a group's tensors give."""
        try:
            if next(iter(group)) not in self._loose_experts:
                return self.mapping.load(group)
            site = self.sites[name]
            stack = expert_names.merge(group, site.matrix_shape[0])
            return {name: site.orientation.from_matrices(stack)}
        except (RuntimeError, ValueError, IndexError) as error:
            raise CheckpointError(f"Cannot make {name} of the stored tensors: {error}") from error
