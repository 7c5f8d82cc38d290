"""What the readers of other tools' formats share."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format, Layout, PackedWeight

from ...config.manifest import CheckpointError
from ..codes import FLOAT_SCALES, Codes, Scheme, adjacent_groups
from ..stored_model import Stored

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
REORDERED = "its columns are not in group order, as activation ordering leaves them"
# The ends of the keys that hold a quantized cache's and attention's scales.
CACHE_PARTS = frozenset(
    f"{tensor}_{part}"
    for tensor in ("q", "k", "v", "kv", "prob")
    for part in ("scale", "zero_point", "global_scale")
)


class NotExact(ValueError):
    """No format of hf_quant's holds a weight's numbers, but `Reader.decode` can give them."""


class Layer(NamedTuple):
    """One quantized weight of the checkpoint: a matrix, or a stack of experts."""

    name: str  # Its key in the float checkpoint, without any ".weight".
    own_name: str  # Its name in the model. The settings may use either name.
    classes: tuple[str, ...]  # The names of its class and its bases, which settings may use too.
    columns: int
    is_transposed: bool = False  # Whether the float checkpoint holds it as [..., columns, rows].

    @property
    def names(self) -> tuple[str, str]:
        return self.name, self.own_name


class Found(NamedTuple):
    """What the headers and the settings say of a layer."""

    scheme: Scheme
    rows: int
    experts: int | None = None
    obstacle: str | None = None  # Why its numbers cannot be kept, even if its scheme's can.


class Reader(ABC):
    """Turns one tool's quantized weights into packed ones, or into floats.

    The constructor looks at the settings alone, and refuses those that it cannot honour.

    Attributes:
        label: A short name for the kind of checkpoint.
        dropped: Phrases for the settings of activations and of the cache that are not run.
        parts: The tensors that a quantized module may have. Every quantized module has the
            first, and no float module does.
    """

    label: str
    parts: tuple[str, ...]

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.dropped: list[str] = []
        self.drops_cache = False

    @abstractmethod
    def find(self, layer: Layer) -> Found:
        """Check a layer's headers against the settings, and describe it."""

    @abstractmethod
    def matrices(self, layer: Layer, found: Found) -> Iterator[Codes]:
        """The numbers of the matrix, or of each expert in turn."""

    @abstractmethod
    def expected_scheme(self, layer: Layer) -> Scheme | None:
        """How the settings say that a layer is stored, or None if it is float."""

    def weights(self) -> dict[str, list[str]]:
        """The stored keys of each quantized weight, by the key that its floats would have."""
        tensors, ending = self.stored.tensors, f".{self.parts[0]}"
        modules = [key.removesuffix(ending) for key in tensors if key.endswith(ending)]
        return {
            f"{module}.weight": [
                key for part in self.parts if (key := f"{module}.{part}") in tensors
            ]
            for module in modules
        }

    def is_dropped(self, key: str) -> bool:
        """Whether a tensor that belongs to no weight serves only a setting that is dropped."""
        return self.drops_cache and key.rpartition(".")[2] in CACHE_PARTS

    def require_exact(self) -> None:  # noqa: B027
        """Raise `NotExact` if the settings alone show that the numbers cannot be kept."""

    def expected_format(self, layer: Layer) -> Format | None:
        """The format that the settings alone give a layer, or None if they leave it float."""
        scheme = self.expected_scheme(layer)
        return scheme and _layout_of(layer, Found(scheme, rows=1)).format

    def layout(self, layer: Layer) -> Layout:
        """The layout that `read` gives, from the headers and the settings."""
        return _layout_of(layer, self.find(layer))

    def read(self, layer: Layer) -> PackedWeight:
        """The layer with every number kept."""
        found = self.find(layer)
        layout = _layout_of(layer, found)
        matrix = replace(layout, experts=None)
        weights = (_packed(layer, codes, matrix) for codes in self.matrices(layer, found))
        if found.experts is None:
            return next(weights)
        stack = PackedWeight.empty(layout, "cpu")
        for index, weight in enumerate(weights):
            for whole, part in zip(stack.tensors, weight.tensors, strict=True):
                if whole is not None and part is not None:
                    whole[index] = part
        return stack

    def decode(self, layer: Layer) -> Tensor:
        """The layer as float32 [..., rows, columns], even if `read` cannot hold it."""
        found = self.find(layer)
        shape = (found.experts or 1, found.rows, layer.columns)
        weight = torch.empty(shape, dtype=torch.float32, device="cpu")
        for out, codes in zip(weight, self.matrices(layer, found), strict=True):
            codes.decode(found.scheme, out)
        return require_finite(layer, weight[0] if found.experts is None else weight)

    def drop(self, phrase: str) -> None:
        if phrase not in self.dropped:
            self.dropped.append(phrase)

    def drop_cache(self, kind: str) -> None:
        self.drop(f"the {kind} cache")
        self.drops_cache = True

    @property
    def model_dtype(self) -> str:
        """The dtype that the config gives the model, in which some tools store their scales."""
        configs = (self.stored.config, self.stored.config.get("text_config") or {})
        named = (each.get(key) for each in configs for key in ("dtype", "torch_dtype"))
        return next((name for name in named if name in FLOAT_SCALES), "bfloat16")

    def key(self, layer: Layer, part: str) -> str:
        return f"{layer.name}.{part}"

    def has(self, layer: Layer, part: str) -> bool:
        return self.key(layer, part) in self.stored.tensors

    def header(
        self, layer: Layer, part: str, dtypes: Collection[torch.dtype], *shape: int | None
    ) -> Tensor:
        """One of a layer's tensors on the meta device, with its dtype and any `shape` checked.

        None in `shape` allows any size.
        """
        key = self.key(layer, part)
        tensor = self.stored.tensors.meta_tensor(key)
        fits = not shape or (
            tensor.dim() == len(shape)
            and all(size in (None, found) for size, found in zip(shape, tensor.shape, strict=True))
        )
        if tensor.dtype not in dtypes or not fits or not tensor.numel():
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise CheckpointError(
                f"{key} is {tensor.dtype} {tuple(tensor.shape)}, but the config needs "
                f"{' or '.join(map(str, dtypes))} ({sizes or 'any shape'})."
            )
        return tensor

    def part(self, layer: Layer, part: str) -> Tensor:
        """Read one of a layer's tensors, whose header `find` has checked."""
        return self.stored.tensors.read(self.key(layer, part))

    def order(self, layer: Layer, part: str, scheme: Scheme) -> Tensor | None:
        """Each column's group, as this tensor gives it. None if the groups are in order."""
        if not self.has(layer, part):
            return None
        order = self.part(layer, part).long()
        adjacent = adjacent_groups(layer.columns, scheme.group_size)
        if torch.equal(order, adjacent) or (order == -1).all():  # All -1 means not reordered.
            return None
        if order.min() < 0 or order.max() > adjacent[-1]:
            raise CheckpointError(f"{self.key(layer, part)} names groups that have no scale.")
        return order

    def reordering(self, layer: Layer, part: str, scheme: Scheme) -> str | None:
        """The obstacle to keeping a layer whose settings have activation ordering.

        Such settings often omit that the groups were static, so the order decides if it is at hand.
        """
        is_at_hand = self.stored.tensors.has_values(self.key(layer, part))
        return None if is_at_hand and self.order(layer, part, scheme) is None else REORDERED


def refuse(what: str, why: str) -> NoReturn:
    raise ValueError(f"Cannot read {what}: {why}.")


def not_exact(what: str, why: str) -> NoReturn:
    raise NotExact(f"Cannot read {what} exactly: {why}.")


def require_finite(layer: Layer, weight: Tensor) -> Tensor:
    if not all(extreme.isfinite() for extreme in weight.aminmax()):
        raise CheckpointError(f"{layer.name} holds NaN or infinite values.")
    return weight


def _packed(layer: Layer, codes: Codes, layout: Layout) -> PackedWeight:
    if codes.order is not None:
        not_exact(layer.name, REORDERED)
    # Our FP8 has no NaN, so those two codes would pass for numbers.
    if layout.format.weights == "fp8_e4m3" and (codes.codes & 0x7F).max() == 0x7F:
        raise CheckpointError(f"{layer.name} holds NaN.")
    return codes.pack(layout)


def _layout_of(layer: Layer, found: Found) -> Layout:
    if found.obstacle:
        not_exact(layer.name, found.obstacle)
    try:
        return _layout(found, layer.columns)
    except ValueError:
        scheme = found.scheme
        groups = f" in groups of {scheme.group_size}" if scheme.group_size > 0 else ""
        not_exact(layer.name, f"hf_quant has no format for {scheme.weights}{groups}")


@functools.lru_cache(maxsize=1024)
def _layout(found: Found, columns: int) -> Layout:
    return Layout(found.scheme.format(columns), found.rows, columns, found.experts)
