"""Integer weights as compressed-tensors stores them. The format's reader describes the tensors."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hf_quant_kernels.formats import PER_ROW, PackedWeight
from hf_quant_kernels.formats.bitstream import join_stream

from ...nn.families import PackedLlama4Experts
from ...nn.sites import Site
from ...nn.ties import tie_groups
from .. import expert_names
from ..codes import dtype_name, to_codes
from ..contents import Contents
from ..grouping import keys_by_value
from ..readers.compressed_tensors import INT8_ACTIVATIONS
from ..stand_ins import row_numbers, stand_in, take_rows
from .base import Writer
from .floats import as_floats

PORTABLE = "Quantize it with portable=True"
EVERY_EXPERT = r"re:.*\bexperts\.\d+\.\w+$"


class CompressedWriter(Writer):
    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self.mapping = contents.mapping
        manifest, sites = contents.manifest, contents.sites
        self.stacks = [name for name, site in sites.items() if len(site.matrix_shape) == 3]
        self.group_sizes = {layout.format.group_size for layout in manifest.values()}
        # For this format, Transformers rebuilds these experts as Linears, float or not.
        self.rebuilt = [name for name in self.stacks if sites[name].kind is PackedLlama4Experts]
        self.modules: dict[str, str] = {}  # The checkpoint's name for each Linear.
        ties, held = tie_groups(contents.meta_model), {*manifest, *contents.floats}
        for name in manifest:
            if isinstance(sites[name].module, nn.Embedding) or not held.issuperset(ties[name]):
                why = "loaders take no quantized embedding, nor a quantized weight that is tied"
                _refuse(name, why, "Quantize without embeddings=, and without lm_head= if tied")
            self._check_format(name)
            if name in self.stacks:
                self._pieces(sites[name])
            else:
                self.modules[name] = self._module(sites[name])
        # Loaders pick one scheme for every expert, and some would read the others wrongly.
        schemes = [name in manifest and self._scheme(name) for name in self.stacks]
        for name, scheme in zip(self.stacks, schemes, strict=True):
            if scheme != schemes[0]:
                why = f"it differs from {self.stacks[0]}, and loaders read all experts alike"
                _refuse(name, why, "Give them one format, as with overrides={'experts': 'int4'}")

    def _check_format(self, name: str) -> None:
        layout = self.contents.manifest[name]
        fmt = layout.format
        if fmt.element.is_float or fmt.activations not in (None, "int8"):
            _refuse(name, f"it is {fmt}, not plain integers", f"{PORTABLE} and an integer format")
        if fmt.is_compact and not fmt.column_scale:
            _refuse(name, "its scales are compact", f"{PORTABLE} and without compact_scales")
        if fmt.column_scale:
            _refuse(name, "it has a column scale", PORTABLE)
        if fmt.group_size != PER_ROW and layout.columns % fmt.group_size:
            _refuse(
                name,
                f"its {layout.columns} inputs are not whole groups of {fmt.group_size}",
                "Give it a group_size that divides them, or -1, with overrides",
            )

    def _module(self, site: Site) -> str:
        if not isinstance(site.module, nn.Linear):
            _refuse(site.name, f"it is a {type(site.module).__name__}, not a Linear", _skip(site))
        key = self.mapping.usual_name(site.name)
        # Loaders rename our tensors, but cannot split, join or reorder them.
        is_renamed = self.mapping.own_name(f"{key}_scale") == f"{site.name}_scale"
        if self.mapping.is_converted(key) or not is_renamed:
            _refuse(site.name, f"loaders make it from {key}, and only of floats", _skip(site))
        return key.removesuffix(".weight")

    def _pieces(self, site: Site) -> dict[str, Tensor]:
        """For each expert's Linear, its rows of the stack."""
        numbered = stand_in(site.matrix_shape)
        key, pieces = self.mapping.usual_name(site.name), {}
        if site.name in self.rebuilt:
            pieces = expert_names.split(key, numbered)
        elif "*" in key and sum(self.mapping.usual_name(each) == key for each in self.stacks) == 1:
            pieces = self.mapping.save({site.name: site.orientation.from_matrices(numbered)})
        rows = {key: row_numbers(piece) for key, piece in pieces.items()}
        whole = {key: each for key, each in rows.items() if each is not None and each.dim() == 1}
        if not whole or len(whole) < len(rows):
            why = "loaders read this family's experts only as floats"
            _refuse(site.name, why, "Leave them float with modules_to_not_convert=['experts']")
        return {key.removesuffix(".weight"): each for key, each in whole.items()}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name in self.contents.manifest:
            weight = self.contents.packed(name)
            if name in self.modules:
                yield from self._encode(name, self.modules[name], weight)
                continue
            for module, rows in self._pieces(self.contents.sites[name]).items():
                yield from self._encode(name, module, take_rows([weight], rows))
        for name in self.rebuilt:
            if name not in self.contents.manifest:
                orientation = self.contents.sites[name].orientation
                stack = orientation.to_matrices(self.contents.float_tensor(name))
                yield from expert_names.split(self.mapping.usual_name(name), stack).items()
        floats = [name for name in self.contents.floats if name not in self.rebuilt]
        yield from as_floats(self.contents, floats)

    def _encode(self, name: str, module: str, weight: PackedWeight) -> Iterator[tuple[str, Tensor]]:
        fmt, dtype = weight.layout.format, self.contents.dtype(name)
        bits = fmt.element.bits
        codes, scales, zeros = to_codes(weight)
        if not torch.equal(scales.to(dtype).float(), scales):
            why = f"loaders would round its {fmt.scale_dtype} scales to {dtype_name(dtype)}"
            _refuse(name, why, f"{PORTABLE}, in the dtype that you will serve")
        if zeros is not None and not torch.equal(zeros.round().clamp(0, (1 << bits) - 1), zeros):
            _refuse(name, "its zero points are not whole codes", PORTABLE)
        yield f"{module}.weight_scale", scales.to(dtype)
        if fmt.activations:  # The servers' integer kernels take one byte for each weight.
            yield f"{module}.weight", _signed(codes, bits)
            if zeros is not None:
                yield f"{module}.weight_zero_point", _signed(zeros, bits)
            return
        yield f"{module}.weight_packed", join_stream(codes, bits)
        yield f"{module}.weight_shape", torch.tensor(codes.shape)
        if zeros is not None:
            yield f"{module}.weight_zero_point", join_stream(zeros.T.to(torch.uint8), bits).T

    def _scheme(self, name: str) -> dict[str, Any]:
        layout = self.contents.manifest[name]
        fmt, size = layout.format, layout.format.group_size
        if size == PER_ROW and layout.columns in self.group_sizes and not fmt.is_w8a8:
            # A row that is exactly one group can share the scheme of the layers with groups.
            size = layout.columns
        per_row = size == PER_ROW
        return {
            "format": "int-quantized" if fmt.activations else "pack-quantized",
            "weights": {
                "num_bits": fmt.element.bits,
                "type": "int",
                "dynamic": False,
                "symmetric": fmt.symmetric,
                "strategy": "channel" if per_row else "group",
                "group_size": None if per_row else size,
            },
            "input_activations": INT8_ACTIVATIONS if fmt.activations else None,
        }

    def _names(self, name: str) -> list[str]:
        """The targets for a weight: Transformers matches the model's name for its module, and
        servers match the checkpoint's."""
        if name in self.stacks:
            return [EVERY_EXPERT]
        return [each.removesuffix(".weight") for each in (name, self.mapping.usual_name(name))]

    def config_changes(self) -> dict[str, Any]:
        return {"quantization_config": self._settings()}

    def _settings(self) -> dict[str, Any]:
        manifest = self.contents.manifest
        by_scheme = keys_by_value({name: repr(self._scheme(name)) for name in manifest})
        # Servers name and fuse modules in their own ways, so a class is the surest target.
        is_uniform = len(by_scheme) == 1
        groups = [
            {
                "targets": ["Linear"] if is_uniform else self._targets(names),
                **self._scheme(names[0]),
            }
            for names in by_scheme.values()
        ]
        # Every float matrix is listed, since a router is a Linear to a server even where it is a
        # bare parameter in Transformers.
        floats = [
            name
            for name, tensor in self.contents.state.items()
            if name not in manifest
            and (name in self.stacks or (name.endswith(".weight") and tensor.dim() == 2))
        ]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": self._targets(floats),
        }

    def _targets(self, names: list[str]) -> list[str]:
        return sorted({each for name in names for each in self._names(name)})

    def caveat(self) -> str | None:
        merged = [name for name in self.stacks if "*" in self.mapping.usual_name(name)]
        layout = self.contents.manifest.get(merged[0]) if merged else None
        if not merged or (layout and layout.format.symmetric and not layout.format.activations):
            return None
        return (
            f"the experts are {layout.format if layout else 'float'}. The export is exact, but "
            "Transformers loads it only if they are quantized with symmetric=True and no "
            "activations, and some servers need symmetric=True too."
        )


def _signed(codes: Tensor, bits: int) -> Tensor:
    return (codes.short() - (1 << (bits - 1))).to(torch.int8)


def _skip(site: Site) -> str:
    return f"Leave it float with modules_to_not_convert=[{site.name.split('.')[-2]!r}]"


def _refuse(name: str, why: str, advice: str) -> NoReturn:
    raise ValueError(
        f"Cannot export {name} to compressed-tensors: {why}. {advice}, or export to 'float'."
    )
