"""Another tool's checkpoint as a model's own tensors, which are read one at a time."""

import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.formats import Layout, PackedWeight

from .. import host
from ..checkpoint.checks import check_part, missing_weights, require_complete, require_shape
from ..checkpoint.model_class import saving_class
from ..config.manifest import CheckpointError, Manifest
from ..nn.sites import Site
from ..plan.roles import Role, find_roles
from .placement import Placement
from .readers.base import FLOATS, Layer, Reader, not_exact, refuse
from .stand_ins import row_numbers, stand_in, take_rows


class ForeignWeights:
    """Making one checks the checkpoint's names and shapes against the model, from its headers.

    Attributes:
        manifest: The layout of each weight that is given packed.
        floats: The model's other tensors.
        unexpected: The keys that only the checkpoint's own class would load.
    """

    def __init__(
        self,
        reader: Reader,
        model: PreTrainedModel,
        conversions: list[Any] | None = None,
        *,
        decode: bool,
    ) -> None:
        """`model` is a meta model. With `decode`, every weight is given as floats. Without it, a
        weight whose numbers cannot be kept raises `NotExact`."""
        self.reader, self.files, self.model = reader, reader.stored.tensors, model
        self.quantized = reader.weights()
        self.placement = Placement(model, self._keys(), conversions)
        self.state, self.sites = self.placement.state, self.placement.sites
        self.unexpected = self._check_strays()
        self.manifest: Manifest = {}
        self.floats: dict[str, host.LazyTensor] = {}
        self._group_of: dict[str, str] = {}
        roles = find_roles(model, self.sites)
        for name, keys in self.placement.groups.items():
            if self.quantized.keys().isdisjoint(keys) or decode:
                self._add_floats(name)
            elif name in self.sites and roles[name] is not Role.RESCALED:
                self._add_packed(name)
            else:
                self._require_exact_as_floats(name)
                self._add_floats(name)
        self._check_missing()

    def _keys(self) -> set[str]:
        parts = {part for each in self.quantized.values() for part in each}
        floats = {key for key in self.files if key not in parts and not self.reader.is_dropped(key)}
        if twice := floats & self.quantized.keys():
            refuse(min(twice), "its module is stored both as floats and quantized")
        return floats | self.quantized.keys()

    def _check_strays(self) -> list[str]:
        """The keys that the model leaves out, as only another class than the checkpoint's may."""
        model, groups = type(self.model).__name__, self.placement.groups
        strays = [key for key in self.placement.strays if not self._is_filler(key)]
        placed = (key for keys in groups.values() for key in keys if key in self.quantized)
        layers = {key.rpartition(".")[0] for key in placed}
        # A further tensor within a layer or its block, such as a rotation or the scales of AWQ's
        # activation function, is part of what the weights mean.
        homes = tuple({f"{_block_of(layer)}." for layer in layers})
        for key in strays:
            if self._is_own_class or key.startswith(homes):
                refuse(key, f"{model} has no place for it")
        if not layers:
            what = f"it has no {self.reader.label} weight that {model} has a place for"
            refuse(str(self.reader.stored.ref), what)
        return strays

    def _check_missing(self) -> None:
        """Another class may add a head, but no layer may be random while its weight is unused."""
        held = {*self.manifest, *self.floats}
        if self._is_own_class:
            require_complete(self.model, held)
        lost = {tuple(name.split(".")[-3:]): name for name in missing_weights(self.model, held)}
        for key in self.unexpected:
            if name := lost.get(tuple(key.split(".")[-3:])):
                raise CheckpointError(
                    f"The checkpoint lacks {name}, which {type(self.model).__name__} needs, and "
                    f"holds {key}, which it has no place for. Open it with the class that saved "
                    "it, or pass key_mapping to rename its keys."
                )

    @functools.cached_property
    def _is_own_class(self) -> bool:
        config, cls = self.model.config, type(self.model)
        return cls.__name__ in (config.architectures or ()) or cls is saving_class(config)

    def _is_filler(self, key: str) -> bool:
        """Whether this is the bias of zeros that AutoGPTQ adds to a layer that has none."""
        module, _, attribute = key.rpartition(".")
        if attribute != "bias" or f"{module}.weight" not in self.quantized:
            return False
        return not self.files.has_values(key) or not self.files.read(key).any()

    def warn_of_omissions(self) -> None:
        if dropped := self.reader.dropped:
            warnings.warn(
                f"hf_quant: the checkpoint's settings for {' and '.join(dropped)} are dropped. "
                "Those values stay float, which only adds precision.",
                stacklevel=3,
            )
        if unused := self.placement.unused:
            warnings.warn(
                f"hf_quant: left out {len(unused)} tensors that the model never loads, such as "
                f"{unused[0]}.",
                stacklevel=3,
            )

    def _layer(self, name: str, key: str) -> Layer:
        """What a reader must know of a quantized key in the group that gives `name`."""
        site, flips = self.sites.get(name), self.placement.transposition(name)
        layer = describe_layer(
            self.model, name, key, site.matrix_shape if site else self.state[name].shape
        )
        return layer._replace(is_transposed=flips is not None and flips != _is_transposed(site))

    def _add_floats(self, name: str) -> None:
        keys, targets = self.placement.groups[name], [name]
        if self.quantized.keys().isdisjoint(keys):
            headers = {key: self.files.meta_tensor(key) for key in keys}
            targets = list(self._checked(self.placement.load(name, headers), keys[0]))
        elif self.placement.transposition(name) is None:
            targets = self.placement.mapping.targets(keys[0], name)
        for target in targets:
            read = functools.partial(self._read_float, name, target)
            self.floats[target] = host.LazyTensor(self.state[target].shape, read)

    def _checked(self, made: dict[str, Tensor], key: str) -> dict[str, Tensor]:
        for target, tensor in made.items():
            expected = self.state[target]
            if expected.is_floating_point() and tensor.dtype not in FLOATS:
                raise CheckpointError(f"{key} is {tensor.dtype}, but has no scales.")
            require_shape(target, tensor.shape, expected.shape)
        return made

    def _read_float(self, name: str, target: str) -> Tensor:
        keys = self.placement.groups[name]
        if keys[0] in self.quantized and self.placement.transposition(name) is not None:
            matrices = self._decoded(name, keys[0])
            made = {
                name: matrices.mT.contiguous() if _is_transposed(self.sites.get(name)) else matrices
            }
        else:
            group = {
                key: self._decoded(name, key) if key in self.quantized else self.files.read(key)
                for key in keys
            }
            made = self.placement.load(name, group)
        return self._checked(made, keys[0])[target]

    def _dtype(self, name: str) -> torch.dtype:
        dtype = self.state[name].dtype
        return torch.float32 if host.is_kept_in_float32(self.model, name, dtype) else dtype

    def _decoded(self, name: str, key: str) -> Tensor:
        return self.reader.decode(self._layer(name, key)).to(self._dtype(name))

    def _require_exact_as_floats(self, name: str) -> None:
        """A module that cannot be packed keeps its numbers only if its dtype can hold them."""
        dtype = self._dtype(name)
        for key in self.quantized.keys() & self.placement.groups[name]:
            if all(map(self.files.has_values, self.quantized[key])):
                values = self.reader.decode(self._layer(name, key))
                if not torch.equal(values.to(dtype).float(), values):
                    not_exact(
                        key,
                        f"its module is of a kind that stays float, and {dtype} would round its "
                        "values. A model in float32 would keep them",
                    )

    def _add_packed(self, name: str) -> None:
        keys = self.placement.groups[name]
        if unquantized := [key for key in keys if key not in self.quantized]:
            not_exact(unquantized[0], f"it is float, and the rest of {name} is quantized")
        layouts = [self.reader.layout(self._layer(name, key)) for key in keys]
        first = layouts[0]
        for key, layout in zip(keys, layouts, strict=True):
            if layout.format != first.format:
                not_exact(
                    key,
                    f"it is {layout.format} and {keys[0]} is {first.format}, but both belong "
                    f"to {name}, which has one format",
                )
        made = {name: first}
        if self.placement.transposition(name) is None:
            made = {
                target: replace(
                    first, rows=rows.shape[-1], experts=len(rows) if rows.dim() == 2 else None
                )
                for target, rows in self._row_numbers(name, layouts)
            }
        for target, layout in made.items():
            require_shape(target, layout.shape, self.sites[target].matrix_shape)
            self.manifest[target], self._group_of[target] = layout, name

    def _row_numbers(self, name: str, layouts: list[Layout]) -> Iterator[tuple[str, Tensor]]:
        """Each weight that a group gives, with the numbers of its rows among all the group's."""
        keys, stand_ins, rows = self.placement.groups[name], {}, 0
        for key, layout in zip(keys, layouts, strict=True):
            stand_ins[key] = stand_in(layout.shape, rows)
            rows += layout.rows * (layout.experts or 1)
        for target, moved in self.placement.load(name, stand_ins).items():
            site = self.sites.get(target)
            numbers = row_numbers(site.orientation.to_matrices(moved)) if site else None
            if numbers is None:
                not_exact(keys[0], f"Transformers cuts its rows apart to make {target}")
            yield target, numbers

    def packed(self, target: str) -> PackedWeight:
        """A weight of the manifest."""
        name = self._group_of[target]
        weights = [self.reader.read(self._layer(name, key)) for key in self.placement.groups[name]]
        weight = weights[0]
        if self.placement.transposition(name) is None:
            numbers = dict(self._row_numbers(name, [each.layout for each in weights]))
            weight = take_rows(weights, numbers[target])
        check_part(f"The scales of {target}", weight.scales, 1, self.manifest[target])
        return weight


def describe_layer(model: PreTrainedModel, name: str, key: str, shape: Sequence[int]) -> Layer:
    """The layer stored under `key`, which gives the weight `name` or a piece of it."""
    stored_name = key.removesuffix(".weight")
    if len(shape) > 2:  # Other tools see a Linear for each expert.
        return Layer(stored_name, stored_name, ("Linear",), shape[-1])
    classes = type(model.get_submodule(name.rpartition(".")[0])).mro()
    own_name = name.removesuffix(".weight")
    return Layer(stored_name, own_name, tuple(each.__name__ for each in classes), shape[-1])


def _block_of(layer: str) -> str:
    """The numbered block that holds a layer, or else the layer itself."""
    return match[1] if (match := re.match(r"(.*?\.\d+)\.", layer)) else layer


def _is_transposed(site: Site | None) -> bool:
    return site is not None and site.orientation.transposed
