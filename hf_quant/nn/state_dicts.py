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


def compact_and_float(compact: Layout) -> tuple[Layout, ...]:
    """A layout with compact scales, and the one that release 1 gave for the same settings."""
    fmt = compact.format
    floats = replace(fmt, group_size=FAMILIES[fmt.weights].group_size, scale_dtype="float16")
    return compact, Recipe(floats, "search").layout(compact.shape)


def other_layout(given: Given, slot: "Slot", tag: int | None) -> Layout | None:
    """The layout of these tensors, if they are a whole weight that the slot's settings can give."""
    if any(tensor.is_meta or host.is_sharded(tensor) for tensor in given.values()):
        return None
    layouts = {wider for layout in slot.alternatives for wider in _with_wider_scales(layout)}
    matches = [layout for layout in layouts if _is_whole_weight(given, layout, tag)]
    return matches[0] if len(matches) == 1 else None


def change_layout(module: nn.Module, slot: "Slot", layout: Layout, given: Given) -> None:
    """Give a slot this weight. Its parameters stay the same objects, so that ties last."""
    codes = module.get_parameter(slot.names[0])
    copies = {
        slot.names[index]: each.detach().to(codes.device, copy=True).contiguous()
        for index, each in given.items()
    }
    for name in slot.names:
        if name not in copies:  # a symmetric format has no zeros
            module._parameters.pop(name, None)
        elif name in module._parameters:
            module.get_parameter(name).data = copies[name]
        else:
            module._parameters[name] = nn.Parameter(copies[name], requires_grad=False)
    slot.layout = layout
    for partner, held in slot.tied:
        if held.get(partner.names[0]) is codes:
            partner.layout = layout


def _with_wider_scales(layout: Layout) -> Iterator[Layout]:
    """The layout, and those that a matrix gets if its scales do not fit the planned type."""
    yield layout
    for scale_dtype in ("float16", "float32") if layout.format.is_compact else ("float32",):
        yield replace(layout, format=replace(layout.format, scale_dtype=scale_dtype))


def _is_whole_weight(given: Given, layout: Layout, tag: int | None) -> bool:
    # Portable scales have float16's shape, but never a column scale.
    if not _tag_allows(tag, layout) or (tag is None and not layout.format.column_scale):
        return False
    has_all = all(index in given for index, shape in enumerate(layout.shapes) if shape)
    faults = (layout.mismatch(index, each.shape, each.dtype) for index, each in given.items())
    return has_all and not any(faults)


def _tag_allows(tag: int | None, layout: Layout) -> bool:
    return tag in (None, format_tag(layout.format))
