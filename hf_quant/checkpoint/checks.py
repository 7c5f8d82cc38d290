"""Checking a checkpoint's files against its config, before anything is loaded from them.

The host does not: a missing or misshapen scale gives NaN or wrong logits, and no error.
"""

from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hf_quant_kernels.formats import PARTS, Layout
from hf_quant_kernels.formats.microscaling import E8M0_NAN
from hf_quant_kernels.formats.table import SCALE_DTYPES

from ..config.manifest import CheckpointError, Manifest
from ..nn.markers import MARKER_SHAPE, format_tag, is_marker, marker_tag
from ..nn.module import part_names

# The name of an empty tensor. Without the plugin, the host prints it as an unexpected key.
NOTICE = "<install the hf-quant package and `import hf_quant` before loading this checkpoint>"


class CheckpointFiles:
    """The tensors in a checkpoint's safetensors files. It is empty for any other source."""

    def __init__(self, paths: list[str] | None) -> None:
        self._files: dict[str, Any] = {}
        for path in paths if paths and self.can_read(paths) else ():
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"{path} is missing or damaged: {error}") from error
            self._files.update(dict.fromkeys(file.keys(), file))

    @staticmethod
    def can_read(paths: list[str] | None) -> bool:
        return bool(paths) and all(str(path).endswith(".safetensors") for path in paths or ())

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __len__(self) -> int:
        return len(self._files)

    def float_names(self, manifest: Manifest) -> list[str]:
        """The keys that belong to no packed weight."""
        packed = {NOTICE, *manifest, *(part for name in manifest for part in part_names(name))}
        packed.update(self.lone_markers())
        return [key for key in self._files if key not in packed]

    def lone_markers(self) -> list[str]:
        """Those under a packed weight's other names, with none of its tensors beside them."""
        return [
            key
            for key in self._files
            if part_names(key)[0] not in self and self._marker(key) is not None
        ]

    def _marker(self, key: str) -> Tensor | None:
        if key not in self or tuple(self._files[key].get_slice(key).get_shape()) != MARKER_SHAPE:
            return None
        tensor = self._files[key].get_tensor(key).clone()
        return tensor if is_marker(tensor) else None

    def check_packed(self, name: str, layout: Layout) -> None:
        for index, (key, shape) in enumerate(zip(part_names(name), layout.shapes, strict=True)):
            if key in self:
                check_part(key, self._files[key].get_tensor(key), index, layout)
            elif shape:
                raise CheckpointError(f"The checkpoint lacks {key}.")
        marker = self._marker(name)
        if marker is not None and marker_tag(marker) not in (None, format_tag(layout.format)):
            raise CheckpointError(
                f"{name} was packed in another format than {layout.format}, which the config gives."
            )

    def check_float(self, key: str, expected: Tensor) -> None:
        """Other shapes are left to the host, which may convert them or be told to ignore them."""
        stored = self._files[key].get_slice(key)
        if tuple(stored.get_shape()) == MARKER_SHAPE and part_names(key)[0] in self:
            raise CheckpointError(
                f"{key} is packed in the checkpoint, but its config does not list it."
            )
        if expected.is_floating_point() and not stored.get_dtype().startswith(("F", "BF")):
            raise CheckpointError(
                f"{key} is {stored.get_dtype()} in the checkpoint, but should be a float."
            )


def check_part(key: str, tensor: Tensor, index: int, layout: Layout) -> None:
    """Check tensor number `index` of a packed weight. Codes are not read: any bits are valid."""
    if mismatch := layout.mismatch(index, tensor.shape, tensor.dtype):
        raise CheckpointError(f"In the checkpoint, {key} {mismatch}.")
    if PARTS[index].name == "qweight":
        return
    stored_as = (
        SCALE_DTYPES[layout.format.scale_dtype] if PARTS[index].name == "scales" else torch.float16
    )
    numbers = tensor.clone().view(stored_as)  # a copy, as bytes in a file need not be aligned
    if not (numbers != E8M0_NAN if stored_as == torch.uint8 else numbers.isfinite()).all():
        raise CheckpointError(f"{key} holds NaN or infinite values.")
