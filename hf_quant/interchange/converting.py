"""`convert`: another tool's checkpoint into ours, with every number kept."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterator

from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.formats import PackedWeight

from .. import host
from ..checkpoint.checks import NOTICE, check_part, require_complete, require_shape
from ..checkpoint.companions import copy_companions
from ..checkpoint.files import CONFIG, Location, write_json
from ..checkpoint.folder import new_folder
from ..checkpoint.model_ref import ModelRef
from ..checkpoint.save import with_markers
from ..checkpoint.shards import write_tensors
from ..config import QUANT_METHOD
from ..config.manifest import CheckpointError, Manifest, write_manifest
from ..nn.module import part_names
from ..nn.sites import Site, find_sites
from . import expert_names
from .grouping import keys_by_value
from .readers import reader_for
from .readers.base import FLOATS, Layer, Reader, refuse
from .stand_ins import row_numbers, stand_in, take_rows
from .stored_model import StoredModel


def convert(
    source: Location, out: Location, *, revision: str | None = None, subfolder: str | None = None
) -> None:
    """Rewrite a GPTQ, AWQ, compressed-tensors or Quark checkpoint in hf_quant's format.

    Nothing is rounded again. What cannot be held exactly raises `ValueError`, naming it.

    Args:
        source: A folder or a Hub id.
        out: A folder that is absent or empty. It is written whole or not at all.
        revision: A branch, tag or commit of a model on the Hub.
        subfolder: The folder within `source` that holds the model.
    """
    with new_folder(out) as folder:
        stored = StoredModel(ModelRef(source, revision, subfolder))
        reader, model = _reader_for(stored), stored.meta_model()
        copy_companions(stored.ref, folder)
        conversion = Conversion(reader, model)
        write_tensors(folder, conversion.tensors())
        formats = Counter(layout.format for layout in conversion.manifest.values())
        usual = formats.most_common(1)[0][0]
        settings = {
            "quant_method": QUANT_METHOD,
            **{key: getattr(usual, key) for key in ("weights", "group_size", "symmetric")},
            "activations": usual.activations,
            **write_manifest(conversion.manifest),
        }
        write_json(folder / CONFIG, stored.config_with(settings))
    if conversion.unused:
        warnings.warn(
            f"hf_quant: left out {len(conversion.unused)} tensors that the model never loads, "
            f"such as {conversion.unused[0]}.",
            stacklevel=2,
        )


def _reader_for(stored: StoredModel) -> Reader:
    method = str(stored.quantization.get("quant_method")).lower()
    if not stored.quantization:
        refuse(str(stored.ref), "it is not quantized. Quantize it instead")
    if method == QUANT_METHOD:
        refuse(str(stored.ref), "it is in hf_quant's format already")
    return reader_for(stored)


class Conversion:
    """Finds the place of each stored tensor in the meta model, and gives the new checkpoint's.

    A quantized module counts as one tensor, under the key that its float weight would have.
    """

    def __init__(self, reader: Reader, meta_model: PreTrainedModel) -> None:
        self.reader, self.stored, self.model = reader, reader.stored.tensors, meta_model
        self.state, self.sites = self.model.state_dict(), find_sites(self.model)
        self.mapping = host.KeyMapping(self.model)
        has_towers = any(True for _ in host.nested_configs(self.model.config))
        self.aliases = host.original_names(self.model, self.sites) if has_towers else {}
        self.manifest: Manifest = {}
        self.unused: list[str] = []
        weights = reader.weights()
        parts = {key for keys in weights.values() for key in keys}
        self.quantized = set(weights)
        floats = {key for key in self.stored if key not in parts and not reader.is_dropped(key)}
        if twice := floats & self.quantized:
            refuse(min(twice), "its module is stored both as floats and quantized")
        own_names = {key: self._own_name(key) for key in sorted(floats | self.quantized)}
        self.groups = keys_by_value(
            {key: name for key, name in own_names.items() if name is not None}
        )
        if not any(own_names[key] for key in self.quantized):
            refuse(str(reader.stored.ref), "it has no quantized weight")

    def _own_name(self, key: str) -> str | None:
        """The model's name for a stored key, or None if the tensor can be left out."""
        name = self.mapping.own_name(key)
        if name in self.state:
            return name
        site = self.sites.get(self.mapping.own_name(expert_names.stack_name(key) or key))
        if site and expert_names.has_halves(site):
            return site.name
        if host.is_unused_key(self.model, name):
            self.unused.append(key)
            return None
        module, _, attribute = key.rpartition(".")
        # AutoGPTQ adds a bias of zeros to layers that have none.
        is_added = attribute == "bias" and f"{module}.weight" in self.quantized
        if is_added and not self.stored.read(key).any():
            return None
        refuse(key, f"{type(self.model).__name__} has no place for it")

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        done: set[str] = set()
        for name, keys in self.groups.items():
            if len(keys) > 1 and not self._is_per_expert(name, keys[0]):
                for key in itertools.filterfalse(self.mapping.is_converted, keys):
                    refuse(key, f"another tensor gives {name} too")
            if self.quantized.isdisjoint(keys):
                made = self._floats(name, keys)
                yield from made.items()
                done |= made.keys()
                continue
            for target, weight in self._packed(name, keys).items():
                parts = weight.named(part_names(target))
                check_part(f"The scales of {target}", weight.scales, 1, weight.layout)
                parts = with_markers(parts, {target: weight.layout}, self.aliases)
                if self.manifest:  # The first weight has brought the notice already.
                    del parts[NOTICE]
                self.manifest[target] = weight.layout
                done.add(target)
                yield from parts.items()
        require_complete(self.model, done)

    def _is_per_expert(self, name: str, key: str) -> bool:
        """Whether this is one expert's Linear, which Transformers has no conversion to stack."""
        return self.mapping.own_name(key) != name

    def _load(self, name: str, group: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            if not self._is_per_expert(name, next(iter(group))):
                return self.mapping.load(group)
            site = self.sites[name]
            stack = expert_names.merge(group, site.matrix_shape[0])
            return {name: site.orientation.from_matrices(stack)}
        except (RuntimeError, ValueError, IndexError) as error:
            raise CheckpointError(f"Cannot make {name} of the stored tensors: {error}") from error

    def _floats(self, name: str, keys: list[str]) -> dict[str, Tensor]:
        made = self._load(name, {key: self.stored.read(key) for key in keys})
        for target, tensor in made.items():
            expected = self.state[target]
            if expected.is_floating_point() and tensor.dtype not in FLOATS:
                raise CheckpointError(f"{keys[0]} is {tensor.dtype}, but has no scales.")
            require_shape(target, tensor.shape, expected.shape)
        return made

    def _site(self, name: str, key: str) -> Site:
        if name not in self.sites:
            refuse(key, f"hf_quant cannot keep {name} packed, as its module is of another kind")
        return self.sites[name]

    def _read(self, site: Site, key: str) -> PackedWeight:
        if key not in self.quantized:
            refuse(key, f"it is float, and the rest of {site.name} is quantized")
        *stack, _, columns = site.matrix_shape
        classes = ("Linear",) if stack else tuple(each.__name__ for each in type(site.module).mro())
        module = key.removesuffix(".weight")
        own_name = module if stack else site.name.removesuffix(".weight")
        return self.reader.read(Layer(module, own_name, classes, columns))

    def _packed(self, name: str, keys: list[str]) -> dict[str, PackedWeight]:
        site = self._site(name, keys[0])
        weights = [self._read(site, key) for key in keys]
        stand_ins, rows = {}, 0
        for key, weight in zip(keys, weights, strict=True):
            if weight.layout.format != weights[0].layout.format:
                refuse(
                    key,
                    f"it is {weight.layout.format} and {keys[0]} is {weights[0].layout.format}, "
                    f"but both belong to {name}, which has one format",
                )
            stand_ins[key] = stand_in(weight.layout.shape, rows)
            rows += weight.layout.rows
        if len(keys) == 1 and not self.mapping.is_converted(keys[0]):
            require_shape(name, weights[0].layout.shape, site.matrix_shape)
            return {name: weights[0]}
        made = {}
        for target, moved in self._load(name, stand_ins).items():
            site = self._site(target, keys[0])
            numbers = row_numbers(site.orientation.to_matrices(moved))
            if numbers is None:
                refuse(keys[0], f"Transformers cuts its rows apart to make {target}")
            require_shape(target, (*numbers.shape, weights[0].layout.columns), site.matrix_shape)
            made[target] = take_rows(weights, numbers)
        return made
