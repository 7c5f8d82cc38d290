"""Mapping a checkpoint's keys to a model's names and back, with Transformers' conversions."""

import copy
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


def own_conversions(model: PreTrainedModel) -> list[Any]:
    """How the loader maps a checkpoint's keys to this model's names."""
    return get_model_conversion_mapping(model)


def user_conversions(model: PreTrainedModel, conversions: list[Any]) -> list[Any]:
    """The renamings that came from `key_mapping`, which precede the model's own conversions."""
    return conversions[: len(conversions) - len(own_conversions(model))]


def exact_renaming(source: str, target: str) -> WeightRenaming:
    return WeightRenaming(f"^{re.escape(source)}$", target)


def prefix_renaming(source: str, target: str) -> WeightRenaming:
    return WeightRenaming(f"^{re.escape(source)}(.+)", f"{target}\\1")


def key_renamer(
    model: PreTrainedModel, conversions: list[Any], known: Mapping[str, Any]
) -> Callable[[str], str]:
    """The function from a checkpoint's key to the name that the loader will give it."""
    router = _Router(model, conversions, known)
    return lambda key: router.route(key)[0]


def weight_readers(
    model: PreTrainedModel, conversions: list[Any], stored: Mapping[str, Callable[[], Tensor]]
) -> dict[str, Callable[[], Tensor]]:
    """Turn functions that read a checkpoint's keys into functions that read the model's weights.

    The results stack, split or transpose the stored tensors as the loader does.
    """
    router = _Router(model, conversions, model.state_dict())
    readers: dict[str, Callable[[], Tensor]] = {}
    pieces: dict[str, dict[str, str]] = {}
    for key in sorted(stored, key=dot_natural_key):
        first, pattern = router.route(key)
        if pattern is None:
            readers[first] = stored[key]
        else:
            pieces.setdefault(first, {})[key] = pattern

    def convert(first: str, name: str) -> Tensor:
        return router.convert(first, pieces[first], stored)[name]

    for first, patterns in pieces.items():
        for name in router.targets(first, next(iter(patterns.values()))):
            readers[name] = functools.partial(convert, first, name)
    return readers


def original_names(model: PreTrainedModel, names: Iterable[str]) -> dict[str, str]:
    """What a float checkpoint calls these weights, where that is another name."""
    renamings, _ = _undoing(saving_conversions(model))
    renamed = {name: rename_source_key(name, renamings, [])[0] for name in names}
    return {name: original for name, original in renamed.items() if original != name}


class KeyMapping:
    """Converts tensors between a float model's names and its checkpoint's, a group at a time."""

    def __init__(
        self,
        model: PreTrainedModel,
        conversions: list[Any] | None = None,
        for_servers: bool = False,
    ) -> None:
        """`conversions` are those of a load. They default to the model's own.

        `for_servers` saves CLIP's and SigLIP's towers under the prefix that servers look for.
        """
        self._model = model
        conversions = own_conversions(model) if conversions is None else conversions
        self._router = _Router(model, conversions, model.state_dict())
        vars(model)["_weight_conversions"] = saving = saving_conversions(model, for_servers)
        self._undoing = _undoing(saving)
        # Some renamings apply only once they have seen another name, so they are shown them all.
        for name in model.state_dict():
            self._route_back(name)

    def own_name(self, key: str) -> str:
        """The model's name for a key. Keys that load together share that of their first result."""
        return self._router.route(key)[0]

    def is_converted(self, key: str) -> bool:
        """Whether loading does more than rename this tensor."""
        return self._router.route(key)[1] is not None

    def targets(self, key: str, name: str) -> list[str]:
        """All the names that a key helps to fill, the first of which is `name`."""
        return self._router.targets(name, self._router.route(key)[1])

    def transposition(self, key: str) -> bool | None:
        """Whether loading always transposes this tensor, or None if it does anything else to it.

        A conversion that transposes only when the shape asks for it gives False.
        """
        pattern = self._router.route(key)[1]
        operations = [] if pattern is None else self._router.converter(pattern).operations
        if len(operations) > 1 or not all(type(each) is Transpose for each in operations):
            return None
        return any(not each.check_dims for each in operations)

    def load(self, group: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert a checkpoint's tensors that share an `own_name` into the model's tensors."""
        keys = sorted(group, key=dot_natural_key)
        name, pattern = self._router.route(keys[0])
        if pattern is None:
            return {name: group[keys[0]]}
        return self._router.convert(name, {key: self._router.route(key)[1] for key in keys}, group)

    def usual_name(self, name: str) -> str:
        """The checkpoint's key for a name. Names that are saved together share a key or pattern."""
        return self._route_back(name)[0]

    def save(self, group: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the model's tensors that share a `usual_name` into a checkpoint's tensors."""
        key, pattern = self._route_back(first := next(iter(group)))
        if pattern is None and len(group) == 1:
            return {key: group[first]}
        return revert_weight_conversion(self._model, group)

    def _route_back(self, name: str) -> tuple[str, str | None]:
        return rename_source_key(name, *self._undoing, reverse=True)


class _Router:
    """Takes a checkpoint's keys and tensors through conversions, as the loader does."""

    def __init__(
        self, model: PreTrainedModel, conversions: list[Any], known: Mapping[str, Any]
    ) -> None:
        self._model, self._known = model, known
        self._renamings, self._converters = _by_kind(conversions)

    def route(self, key: str) -> tuple[str, str | None]:
        """The name that a key gets, and the pattern of the converter that takes it, if one does."""
        context: Any = (self._model.base_model_prefix, self._known)
        found = rename_source_key(key, self._renamings, self._converters, *context)
        if found[0] not in self._known and key in self._known:
            found = rename_source_key(key, [], [], *context)
        return found

    def converter(self, pattern: str | None) -> Any:
        return next(each for each in reversed(self._converters) if pattern in each.source_patterns)

    def targets(self, first: str, pattern: str | None) -> list[str]:
        """The names that the converter with this pattern fills, given the first of them."""
        targets = [first] if pattern is None else self.converter(pattern).target_patterns
        return [first.replace(targets[0], target) for target in targets]

    def convert(
        self, name: str, patterns: Mapping[str, str | None], stored: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        """Make the model's tensors from all the keys that `route` sends to `name`.

        `patterns` gives each key's pattern, in order. `stored` holds its tensor, or its reader.
        """
        converter = copy.deepcopy(self.converter(next(iter(patterns.values()))))
        for key, pattern in patterns.items():
            converter.add_tensor(name, key, pattern, stored[key])
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _by_kind(conversions: list[Any]) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    return (
        [each for each in conversions if isinstance(each, WeightRenaming)],
        [each for each in conversions if isinstance(each, WeightConverter)],
    )


def saving_conversions(model: PreTrainedModel, for_servers: bool = False) -> list[Any]:
    """The conversions that `save_pretrained` undoes for a model that was built from a config."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    return [
        each
        for each in conversions
        if not isinstance(each, PrefixChange)
        or (for_servers and each.prefix_to_remove == "vision_model")
    ]


def _undoing(conversions: list[Any]) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    return _by_kind([each.reverse_transform() for each in reversed(conversions)])
