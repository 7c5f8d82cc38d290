"""Fitting the packed tensors of a state dict to the slots of a module."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from hf_quant_kernels.formats import FAMILIES, PARTS, Layout

from .. import host
from ..config.recipe import Recipe
from .markers import format_tag

if TYPE_CHECKING:
    from .module import Slot

Given = Mapping[int, Tensor]  # the tensors that a state dict has for a weight, by row of `PARTS`


def parts_in(state: Mapping[str, Any], prefix: str, slot: "Slot", tag: int | None) -> Given:
    """A slot's tensors in a state dict. One that was gathered from several ranks is folded."""
    found = enumerate(state.get(prefix + name) for name in slot.names)
    given = {index: tensor for index, tensor in found if isinstance(tensor, Tensor)}
    if slot.shard is not None or not _tag_allows(tag, slot.layout):
        return given
    return {
        index: tensor if host.is_sharded(tensor) else PARTS[index].fold(tensor, slot.layout)
        for index, tensor in given.items()
    }


def mismatches(given: Given, prefix: str, slot: "Slot", tag: int | None) -> list[str]:
    """List why these tensors do not fit a slot. Torch would cast or skip them silently."""
    layout = slot.layout
    if given and not _tag_allows(tag, layout):
        advice = " Quantize with compact_scales=False if its scales are floats."
        return [
            f"{prefix}{slot.attribute} was packed in another format than {layout.format}."
            + (advice if layout.format.is_compact else "")
        ]
    return [
        f"{prefix}{slot.names[index]} {mismatch}."
        for index, tensor in given.items()
        if (mismatch := layout.mismatch(index, tensor.shape, tensor.dtype, slot.column_pieces))
    ]


def other_layout(given: Given, slot: "Slot", tag: int | None) -> Layout | None:
    """The layout of these tensors, if they are a whole weight that the slot's settings can give.

    Settings that ask for compact scales give float ones to a matrix that the bytes cannot hold, and
    gave them to every matrix in release 1. A program must be able to load either state.
    """
    planned = slot.compact_layout
    # Portable scales have float16's shape, but never a column scale.
    if planned is None or (tag is None and not planned.format.column_scale):
        return None
    if any(tensor.is_meta or host.is_sharded(tensor) for tensor in given.values()):
        return None
    for layout in _layouts_like(planned):
        is_whole = all(index in given for index, shape in enumerate(layout.shapes) if shape)
        faults = (layout.mismatch(index, each.shape, each.dtype) for index, each in given.items())
        if is_whole and _tag_allows(tag, layout) and not any(faults):
            return layout
    return None


def change_layout(module: nn.Module, slot: "Slot", layout: Layout, given: Given) -> None:
    """Give a slot this weight. Its parameters stay the same objects, so that ties last."""
    parameters = {index: module.get_parameter(slot.names[index]) for index in given}
    copies = {
        index: each.detach().to(parameters[index].device, copy=True).contiguous()
        for index, each in given.items()
    }
    for index, parameter in parameters.items():
        parameter.data = copies[index]
    slot.layout = layout
    for partner, held in slot.tied:
        if held.get(partner.names[0]) is parameters[0]:
            partner.layout = layout


def _layouts_like(compact: Layout) -> Iterator[Layout]:
    fmt = compact.format
    yield compact
    for group_size in (fmt.group_size, FAMILIES[fmt.weights].group_size):
        for scale_dtype in ("float16", "float32"):
            floats = replace(fmt, group_size=group_size, scale_dtype=scale_dtype)
            yield Recipe(floats, "search").layout(compact.shape)


def _tag_allows(tag: int | None, layout: Layout) -> bool:
    return tag in (None, format_tag(layout.format))
