"""A compressed-tensors checkpoint. `plan.export` has the rules, which planning follows too."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...nn.sites import Site
from ...nn.ties import tie_groups
from ...plan.export.limits import caveats
from ...plan.export.outline import FLOAT_EXPERTS, Outline, refuse, refuse_unshared_scales
from .. import expert_names
from ..contents import Contents
from ..stand_ins import row_numbers, stand_in, take_rows
from .base import Writer
from .compressed_config import quantization_config
from .compressed_parts import GLOBAL_SCALE, stored_parts
from .floats import as_floats, float_caveats


class CompressedWriter(Writer):
    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        ties, held = tie_groups(contents.meta_model), {*contents.manifest, *contents.floats}
        tied = {name for name in contents.manifest if not held.issuperset(ties[name])}
        self.outline = Outline(contents.meta_model, contents.manifest, tied)
        self.mapping = contents.mapping

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for fused in self.outline.fused:
            yield from self._packed([name for name in fused if name in self.contents.manifest])
        rebuilt = list(filter(self.outline.is_rebuilt_by_transformers, self.outline.stacks))
        for name in rebuilt:
            if name not in self.contents.manifest:
                orientation = self.contents.sites[name].orientation
                stack = orientation.to_matrices(self.contents.float_tensor(name))
                yield from expert_names.split(self.mapping.usual_name(name), stack).items()
        floats = [name for name in self.contents.floats if name not in rebuilt]
        yield from as_floats(self.contents, floats)

    def _packed(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """The tensors of weights that servers fuse."""
        global_scales: dict[tuple[str, str] | None, float] = {}
        for name in names:
            whole, scheme = self.contents.packed(name), self.outline.schemes[name]
            for key, rows in self._pieces(self.contents.sites[name]).items():
                weight = whole if rows is None else take_rows([whole], rows)
                parts = stored_parts(name, weight, scheme, self.contents.dtype(name))
                if GLOBAL_SCALE in parts:
                    # A server uses one of these for a whole fused layer, as it does for the gate
                    # and the up projection of each expert.
                    expert = None if rows is None else (name, key.rsplit(".", 2)[0])
                    scale = parts[GLOBAL_SCALE].item()
                    if global_scales.setdefault(expert, scale) != scale:
                        refuse_unshared_scales(name)
                yield from ((f"{key}{suffix}", part) for suffix, part in parts.items())

    def _pieces(self, site: Site) -> dict[str, Tensor | None]:
        """The key of each Linear that is written for a weight, and which rows of a stack it has."""
        name, key = site.name, self.mapping.usual_name(site.name)
        if name not in self.outline.stacks:
            return {key: None}
        numbered = stand_in(site.matrix_shape)
        if self.outline.is_split_for_servers(name):
            pieces = expert_names.split(name, numbered)
        elif self.outline.is_rebuilt_by_transformers(name):
            pieces = expert_names.split(key, numbered)
        else:
            pieces = self.mapping.save({name: site.orientation.from_matrices(numbered)})
        rows = {key: row_numbers(piece) for key, piece in pieces.items()}
        if any(each is None or each.dim() != 1 for each in rows.values()):
            refuse(name, "Transformers cuts these experts' rows apart to save them", FLOAT_EXPERTS)
        return rows

    def config_changes(self) -> dict[str, Any]:
        return {"quantization_config": quantization_config(self.outline, self.contents.state)}

    def caveats(self) -> list[str]:
        return caveats(self.outline) + float_caveats(self.contents, self.contents.floats)
