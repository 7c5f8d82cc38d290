"""A packed weight: its layout, its tensors, and the way to and from floats."""

import functools
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from . import nvfp4
from .compact import split_scales, zero_step
from .elements import decode_float, encode_float
from .microscaling import decode_e8m0
from .packing import pack, unpack
from .parts import PARTS
from .table import PER_ROW, SCALE_DTYPES, Format


@dataclass(frozen=True)
class Layout:
    """A format at a shape: [rows, columns], or a stack [experts, rows, columns]."""

    format: Format
    rows: int
    columns: int
    experts: int | None = None

    # These fields are derived once, because every product reads them.
    padded_columns: int = field(init=False, compare=False, repr=False)
    group_size: int = field(init=False, compare=False, repr=False)  # never PER_ROW
    groups: int = field(init=False, compare=False, repr=False)
    words: int = field(init=False, compare=False, repr=False)
    shapes: tuple[tuple[int, ...] | None, ...] = field(init=False, compare=False, repr=False)
    # The layout as a string, which is cheap to hash and can be passed to a custom op.
    key: str = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        fmt, bits = self.format, self.format.element.bits
        stack = () if self.experts is None else (self.experts,)
        if min((*stack, self.rows, self.columns)) < 1:
            raise ValueError(f"Cannot pack a weight of shape {(*stack, self.rows, self.columns)}.")
        per_row = fmt.group_size == PER_ROW
        padded = -(-self.columns // fmt.column_unit) * fmt.column_unit
        groups = 1 if per_row else padded // fmt.group_size
        words = padded * bits // 32
        derived = {
            "padded_columns": padded,
            "group_size": padded // groups,
            "groups": groups,
            "words": words,
            "key": json.dumps([astuple(fmt), self.rows, self.columns, self.experts]),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "shapes", tuple(part.shape(self) for part in PARTS))

    @staticmethod
    @functools.cache
    def from_key(key: str) -> "Layout":
        settings, *shape = json.loads(key)
        return Layout(Format(*settings), *shape)

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = (self.rows, self.columns)
        return matrix if self.experts is None else (self.experts, *matrix)

    @property
    def nbytes(self) -> int:
        parts = zip(PARTS, self.shapes, strict=True)
        return sum(math.prod(shape) * part.dtype.itemsize for part, shape in parts if shape)

    def mismatch(
        self, index: int, shape: tuple[int, ...], dtype: torch.dtype, pieces: int = 1
    ) -> str | None:
        """Why a tensor cannot be part number `index`, as words to follow its name; or None.

        With several `pieces`, the tensor must be spread for a cut into that many.
        """
        wanted_shape = self.shapes[index] if pieces == 1 else PARTS[index].shape(self, pieces)
        wanted_dtype = PARTS[index].dtype
        if shape == wanted_shape and dtype is wanted_dtype:
            return None
        needs = f"needs {wanted_dtype} {wanted_shape}" if wanted_shape else "has no such tensor"
        return f"is {dtype} {tuple(shape)}, but {self.format} at {self.shape} {needs}"


class PackedWeight(NamedTuple):
    """The stored tensors. Scales, zeros and column scales are uint8 views of their floats, so
    that nothing that casts a model, or asks for its dtype, touches them."""

    layout: Layout
    qweight: Tensor
    scales: Tensor
    zeros: Tensor | None
    column_scale: Tensor | None

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return self.qweight, self.scales, self.zeros, self.column_scale

    def check(self, device: torch.device) -> None:
        """Raise unless the tensors are as the layout says: kernels index them unchecked."""
        layout = self.layout
        for index, tensor in enumerate(self.tensors):
            name = PARTS[index].name
            if tensor is None:
                if layout.shapes[index] is None:
                    continue
                raise ValueError(f"{name} is missing from a weight stored as {layout.format}.")
            if mismatch := layout.mismatch(index, tensor.shape, tensor.dtype):
                raise ValueError(f"{name} {mismatch}.")
            if not tensor.is_contiguous():
                raise ValueError(f"{name} has strides {tensor.stride()}, but must be contiguous.")
            if tensor.device != device:
                raise RuntimeError(f"The input is on {device}, but {name} is on {tensor.device}.")

    @classmethod
    def of(cls, layout: Layout, tensors: Iterable[Tensor | None]) -> "PackedWeight":
        """A weight from one tensor or None for each row of `PARTS`."""
        return cls._make([layout, *tensors])

    @classmethod
    def empty(cls, layout: Layout, device: torch.device | str) -> "PackedWeight":
        """A weight whose tensors are allocated and not initialised."""
        tensors = (
            None if shape is None else torch.empty(shape, dtype=part.dtype, device=device)
            for part, shape in zip(PARTS, layout.shapes, strict=True)
        )
        return cls.of(layout, tensors)

    def map(
        self, change: Callable[[Tensor], Tensor], layout: Layout | None = None
    ) -> "PackedWeight":
        """This weight with `change` applied to each tensor, and with a new layout if given."""
        tensors = (None if tensor is None else change(tensor) for tensor in self.tensors)
        return self.of(layout or self.layout, tensors)

    def named(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The tensors that the format has, given one name for each row of `PARTS`."""
        pairs = zip(names, self.tensors, strict=True)
        return {name: tensor for name, tensor in pairs if tensor is not None}

    def expert(self, index: int) -> "PackedWeight":
        """One matrix of a stack, sharing its memory."""
        return self.map(lambda tensor: tensor[index], replace(self.layout, experts=None))

    def select_rows(self, rows: slice | Tensor) -> "PackedWeight":
        """Some rows of a single matrix."""
        qweight = self.qweight[rows]
        zeros = None if self.zeros is None else self.zeros[rows]
        layout = replace(self.layout, rows=len(qweight))
        return PackedWeight(layout, qweight, self.scales[rows], zeros, self.column_scale)

    def float_scales(self) -> Tensor:
        """The scales as float32 [..., rows, groups]."""
        if self.layout.format.is_mx:
            return decode_e8m0(self.scales)
        if self.layout.format.is_nvfp4:
            return nvfp4.float_scales(self.scales)
        if self.layout.format.is_compact:
            multiples, row_scale = split_scales(self.scales)
            return multiples * row_scale
        return self.scales.view(SCALE_DTYPES[self.layout.format.scale_dtype]).float()

    def float_zeros(self) -> Tensor | None:
        if self.zeros is None:
            return None
        if self.layout.format.is_compact:
            return self.zeros.float() * zero_step(self.layout.format.element.bits)
        return self.zeros.view(torch.float16).float()

    def float_column_scale(self) -> Tensor | None:
        return None if self.column_scale is None else self.column_scale.view(torch.float16).float()

    def values(self) -> Tensor:
        """The value that each code stands for, as float32 [..., rows, groups, group_size].

        The padding is included.
        """
        fmt = self.layout.format
        codes = unpack(self.qweight, fmt.element.bits).unflatten(-1, (self.layout.groups, -1))
        if fmt.element.is_float:
            return decode_float(codes, fmt.element)
        if fmt.is_twos_complement:
            return codes.view(torch.int8).float()
        return codes.float().sub_(fmt.code_offset)

    def decode(self) -> Tensor:
        """The float32 weight. This is the definition that every backend is tested against."""
        values, zeros, column_scale = self.values(), self.float_zeros(), self.float_column_scale()
        if zeros is not None:
            values -= zeros.unsqueeze(-1)
        values *= self.float_scales().unsqueeze(-1)
        weight = values.flatten(-2)[..., : self.layout.columns]
        return weight if column_scale is None else weight * column_scale.unsqueeze(-2)


def encode_values(values: Tensor, fmt: Format) -> Tensor:
    """The nearest uint8 codes to float32 `values`, which are `w / scale + zero`."""
    if fmt.element.is_float:
        return encode_float(values, fmt.element)
    rounded = values.round().clamp_(*fmt.value_range)
    if not fmt.symmetric:
        return rounded.to(torch.uint8)
    return rounded.to(torch.int8).add_(fmt.code_offset).view(torch.uint8)


def round_values(values: Tensor, fmt: Format) -> Tensor:
    """`values` rounded to the nearest that the format's codes can hold. May overwrite `values`."""
    if fmt.element.is_float:
        return decode_float(encode_float(values, fmt.element), fmt.element)
    return values.round_().clamp_(*fmt.value_range)


def pack_codes(codes: Tensor, layout: Layout) -> Tensor:
    """Pack uint8 codes [..., columns] into words. The padding is 0, and reaches no result."""
    padded = torch.nn.functional.pad(codes, (0, layout.padded_columns - codes.shape[-1]))
    return pack(padded, layout.format.element.bits)


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's memory as uint8, with a longer last axis."""
    # Flatten first: a last axis of size 1 may have any stride, and `view(dtype)` refuses that.
    return tensor.contiguous().view(-1).view(torch.uint8).view(*tensor.shape[:-1], -1)
