"""Checking a checkpoint's tensors against its config and its model.

Transformers does not do this for packed weights: a missing or misshapen scale would give NaN or
wrong logits, and no error.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.formats import PARTS, Format, Layout, PackedWeight, nvfp4
from hf_quant_kernels.formats.compact import LARGEST_BYTE, split_scales
from hf_quant_kernels.formats.microscaling import E8M0_NAN
from hf_quant_kernels.formats.table import SCALE_DTYPES

from .. import host
from ..config.manifest import CheckpointError, Manifest
from ..nn.markers import MARKER_SHAPE, format_tag, is_marker, marker_tag
from ..nn.module import part_names
from ..nn.ties import tie_groups
from .files import Location
from .reader import CheckpointReader, HubFile

# The name of an empty tensor. Without the plugin, Transformers prints it as an unexpected key.
NOTICE = "<install the hf-quant package and `import hf_quant` before loading this checkpoint>"

Files = Sequence[Location | HubFile] | None


class CheckpointFiles(CheckpointReader):
    """A reader that knows packed weights and their markers.

    It holds nothing unless all the files are safetensors, as when a load is given a state dict.
    """

    def __init__(self, files: Files) -> None:
        super().__init__(files if files and self.can_read(files) else ())

    @staticmethod
    def can_read(files: Files) -> bool:
        return bool(files) and all(str(file).endswith(".safetensors") for file in files or ())

    def float_names(self, manifest: Manifest) -> list[str]:
        """The keys that belong to no packed weight."""
        packed = {NOTICE, *manifest, *(part for name in manifest for part in part_names(name))}
        packed.update(self.lone_markers())
        return [key for key in self if key not in packed]

    def lone_markers(self) -> list[str]:
        """The keys of the markers that have no packed tensors beside them.

        A model with towers saves one under each packed weight's name in a float checkpoint.
        """
        shaped = [key for key in self if self.shape(key) == MARKER_SHAPE]
        endings = {_ending(key) for key in shaped if self.is_packed(key)}

        def is_lone_marker(key: str) -> bool:
            # From its header alone, a marker is known by a name that ends as a packed weight's.
            return is_marker(self.read(key)) if self.has_values(key) else _ending(key) in endings

        return [key for key in shaped if not self.is_packed(key) and is_lone_marker(key)]

    def is_packed(self, name: str) -> bool:
        return part_names(name)[0] in self

    def check_packed(self, name: str, layout: Layout) -> None:
        """Raise unless the files hold this weight as `layout` says."""
        for index, key in enumerate(part_names(name)):
            if key in self or layout.shapes[index]:
                can_read = _holds_floats(index, layout.format) and self.has_values(key)
                tensor = self.read(key) if can_read else self.meta_tensor(key)
                check_part(key, tensor, index, layout)
        if self.has_values(name) and self.shape(name) == MARKER_SHAPE:
            marker = self.read(name)
            if is_marker(marker) and marker_tag(marker) not in (None, format_tag(layout.format)):
                raise CheckpointError(
                    f"{name} was packed in another format than {layout.format}, which the config "
                    "gives."
                )

    def read_packed(self, name: str, layout: Layout) -> PackedWeight:
        self.check_packed(name, layout)
        keys = part_names(name)
        return PackedWeight.of(layout, (self.read(key) if key in self else None for key in keys))

    def check_float(self, key: str, expected: Tensor) -> None:
        """Raise if a float weight is stored as something else.

        Its shape is not compared, as a load may convert the tensor or be told to ignore it.
        """
        stored = self.meta_tensor(key)
        if stored.shape == MARKER_SHAPE and self.is_packed(key):
            raise CheckpointError(
                f"{key} is packed in the checkpoint, but its config does not list it."
            )
        if expected.is_floating_point() and not stored.is_floating_point():
            raise CheckpointError(
                f"{key} is {stored.dtype} in the checkpoint, but should be a float."
            )


def _ending(key: str) -> tuple[str, ...]:
    return tuple(key.split(".")[-2:])


def _holds_floats(index: int, fmt: Format) -> bool:
    name = PARTS[index].name
    return name != "qweight" and not (name == "zeros" and fmt.is_compact)


def check_part(key: str, tensor: Tensor, index: int, layout: Layout) -> None:
    """Check part number `index` of a packed weight: its shape, dtype and, if it has them, values.

    The values of codes and of compact zeros are not checked, as any bits are valid.
    """
    if mismatch := layout.mismatch(index, tensor.shape, tensor.dtype):
        raise CheckpointError(f"In the checkpoint, {key} {mismatch}.")
    if tensor.is_meta or not _holds_floats(index, layout.format):
        return
    if not _are_finite(tensor, PARTS[index].name, layout.format).all():
        raise CheckpointError(f"{key} holds NaN or infinite values.")


def _are_finite(tensor: Tensor, part: str, fmt: Format) -> Tensor:
    if part == "scales" and fmt.is_compact:
        return (split_scales(tensor)[1] * LARGEST_BYTE).isfinite()
    if part == "scales" and fmt.is_nvfp4:
        scale_bytes, row_scale = nvfp4.split_scales(tensor)
        largest = row_scale * nvfp4.SCALE_ELEMENT.largest
        return largest.isfinite() & ~nvfp4.is_nan(scale_bytes).any(-1, keepdim=True)
    if part == "scales" and fmt.is_mx:
        return tensor != E8M0_NAN
    stored_as = SCALE_DTYPES[fmt.scale_dtype] if part == "scales" else torch.float16
    # A view of a file may not be aligned for this type.
    return tensor.clone().view(stored_as).isfinite()


def require_shape(name: str, found: Collection[int], expected: Collection[int]) -> None:
    if tuple(found) != tuple(expected):
        raise CheckpointError(
            f"{name} has shape {tuple(found)}, but the config gives it {tuple(expected)}."
        )


def check_float_shapes(
    model: PreTrainedModel, conversions: list[Any], reader: CheckpointReader, keys: Iterable[str]
) -> set[str]:
    """Take these keys' headers through a load's conversions, and compare them with a meta model.

    Returns the names of the model's tensors that they give.
    """
    stored = {key: functools.partial(reader.meta_tensor, key) for key in keys}
    readers, state = host.weight_readers(model, conversions, stored), model.state_dict()
    names = [name for name in state if name in readers]
    for name in names:
        try:
            shape = readers[name]().shape
        except (RuntimeError, ValueError, IndexError) as error:
            raise CheckpointError(
                f"Cannot make {name} of the checkpoint's tensors: {error}"
            ) from error
        require_shape(name, shape, state[name].shape)
    return set(names)


def missing_weights(model: PreTrainedModel, held: Collection[str]) -> list[str]:
    """The names that a load would leave random, if the checkpoint gave only those in `held`."""
    ties = tie_groups(model)
    return [
        name
        for name in model.state_dict()
        if not any(each in held for each in ties.get(name, [name]))
        and not host.is_optional_key(model, name)
    ]


def require_complete(model: PreTrainedModel, held: Collection[str]) -> None:
    if missing := missing_weights(model, held):
        raise CheckpointError(f"The checkpoint lacks {missing[0]}.")
