"""What the readers of other tools' formats share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from hf_quant_kernels.formats import PER_ROW, PackedWeight

from ...config.manifest import CheckpointError
from ..codes import from_codes
from ..stored_model import StoredModel

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Layer(NamedTuple):
    """One quantized module of the checkpoint."""

    name: str  # Its name in the checkpoint.
    own_name: str  # Its name in the model. The settings may use either name.
    classes: tuple[str, ...]  # The names of its class and its bases, which settings may use too.
    columns: int


class Reader(ABC):
    """Turns one tool's quantized modules into packed weights.

    The constructor refuses the settings that it cannot honour, before any weight is fetched.
    """

    # The tensors that a quantized module may have. Every quantized module has the first, and no
    # float module does.
    parts: ClassVar[tuple[str, ...]]

    def __init__(self, stored: StoredModel) -> None:
        self.stored = stored

    @abstractmethod
    def read(self, layer: Layer) -> PackedWeight: ...

    def has(self, layer: Layer, part: str) -> bool:
        return f"{layer.name}.{part}" in self.stored.tensors

    def part(
        self, layer: Layer, part: str, dtypes: Collection[torch.dtype], *shape: int | None
    ) -> Tensor:
        """Read one of a module's tensors, and check its dtype and, if one is given, its shape.

        None in `shape` allows any size.
        """
        key = f"{layer.name}.{part}"
        tensor = self.stored.tensors.read(key)
        fits = not shape or (
            tensor.dim() == len(shape)
            and all(size in (None, found) for size, found in zip(shape, tensor.shape, strict=True))
        )
        if tensor.dtype not in dtypes or not fits:
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise CheckpointError(
                f"{key} is {tensor.dtype} {tuple(tensor.shape)}, but the config needs "
                f"{' or '.join(map(str, dtypes))} ({sizes or 'any shape'})."
            )
        return tensor


def pack_layer(layer: Layer, *arguments: Any, **options: Any) -> PackedWeight:
    """`from_codes`, with the layer named if hf_quant has no such format."""
    try:
        return from_codes(*arguments, **options)
    except ValueError as error:
        refuse(layer.name, str(error).rstrip("."))


def refuse(what: str, why: str) -> NoReturn:
    raise ValueError(f"Cannot convert {what}: {why}.")


def check_settings(
    where: str,
    settings: Any,
    free: Collection[str] = (),
    limited: Mapping[str, tuple[Any, ...]] | None = None,
) -> None:
    """Refuse what might change the model's results. A `free` setting may have any value, and a
    `limited` one those listed, where None stands for its absence. Any other must be empty."""
    if not isinstance(settings, dict):
        refuse(where, f"it is {settings!r:.80}, not an object of settings")
    limited = limited or {}
    for name in {**settings, **limited}:
        value = settings.get(name)
        found = f"{where}.{name} = {value!r:.80}"
        if name in limited:
            if (value.lower() if isinstance(value, str) else value) not in limited[name]:
                choices = [repr(each) for each in limited[name] if each is not None]
                refuse(found, f"hf_quant can hold only {' or '.join(choices)} exactly")
        elif value and name not in free:
            refuse(found, "hf_quant has no equivalent, and dropping it could change the results")


def require_group_order(key: str, order: Tensor, group_size: int) -> None:
    """Refuse unless each group's columns are adjacent. `order` gives each column's group."""
    expected = torch.arange(len(order)) // (len(order) if group_size == PER_ROW else group_size)
    if not torch.equal(order.long(), expected):
        refuse(
            key,
            "it is not in group order, as activation ordering (desc_act, actorder) leaves it. "
            "Use a checkpoint that was made without that, or with static groups",
        )


def require_group_size(where: str, size: Any) -> int:
    if type(size) is not int or (size < 1 and size != PER_ROW):
        refuse(f"{where} = {size!r}", "it is not a group size")
    return size
