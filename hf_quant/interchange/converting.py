"""`convert`: another tool's checkpoint into ours, with every number kept."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterator

from torch import Tensor

from hf_quant_kernels.formats import PackedWeight

from .. import host
from ..checkpoint.checks import NOTICE, check_part
from ..checkpoint.files import Location, write_json
from ..checkpoint.folder import new_folder
from ..checkpoint.output import copy_companions
from ..checkpoint.save import with_markers
from ..checkpoint.shards import write_tensors
from ..config import QUANT_METHOD
from ..config.manifest import CheckpointError, Manifest, write_manifest
from ..nn.module import part_names
from ..nn.sites import Site, find_sites
from . import expert_names
from .readers.awq import AwqReader
from .readers.base import FLOATS, Layer, Reader, refuse
from .readers.compressed_tensors import CompressedReader
from .readers.gptq import GptqReader
from .readers.quark import QuarkReader
from .source import Source, grouped, require_complete, require_shape
from .stand_ins import row_numbers, stand_in, take_rows

READERS: dict[str, type[Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": CompressedReader,
    "quark": QuarkReader,
}


def convert(source: Location, out: Location) -> None:
    """Rewrite a GPTQ, AWQ, compressed-tensors or Quark checkpoint in hf_quant's format.

    Nothing is rounded again. What cannot be held exactly raises `ValueError`, naming it.

    Args:
        source: A folder or a Hub id.
        out: A folder that is absent or empty. It is written whole or not at all.
    """
    with new_folder(out) as folder:
        checkpoint = Source(source)
        conversion = Conversion(_reader_for(checkpoint))
        write_tensors(folder, conversion.tensors())
        formats = Counter(layout.format for layout in conversion.manifest.values())
        usual = formats.most_common(1)[0][0]
        settings = {
            "quant_method": QUANT_METHOD,
            **{key: getattr(usual, key) for key in ("weights", "group_size", "symmetric")},
            "activations": usual.activations,
            **write_manifest(conversion.manifest),
        }
        write_json(folder / "config.json", checkpoint.config_with(settings))
        copy_companions(source, folder)
    if conversion.unused:
        warnings.warn(
            f"hf_quant: left out {len(conversion.unused)} tensors that the model never loads, "
            f"such as {conversion.unused[0]}.",
            stacklevel=2,
        )


def _reader_for(source: Source) -> Reader:
    method = str(source.quantization.get("quant_method")).lower()
    if not source.quantization:
        refuse(str(source.location), "it is not quantized. Quantize it instead")
    if method == QUANT_METHOD:
        refuse(str(source.location), "it is in hf_quant's format already")
    if method not in READERS:
        refuse(f"quant_method {method!r}", f"hf_quant reads {', '.join(READERS)}")
    return READERS[method](source)


class Conversion:
    """Places each of a source's tensors in the model. A quantized module counts as one tensor,
    under the key that its float weight would have."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.source = reader, reader.source
        self.model = self.source.skeleton()
        self.state, self.sites = self.model.state_dict(), find_sites(self.model)
        self.mapping = host.KeyMapping(self.model)
        has_towers = any(True for _ in host.nested_configs(self.model.config))
        self.aliases = host.original_names(self.model, self.sites) if has_towers else {}
        self.manifest: Manifest = {}
        self.unused: list[str] = []
        ending = f".{reader.parts[0]}"
        modules = [key.removesuffix(ending) for key in self.source.files if key.endswith(ending)]
        parts = {f"{module}.{part}" for module in modules for part in reader.parts}
        self.quantized = {f"{module}.weight" for module in modules}
        floats = self.source.files.keys() - parts
        if twice := floats & self.quantized:
            refuse(min(twice), "its module is stored both as floats and quantized")
        own_names = {key: self._own_name(key) for key in sorted(floats | self.quantized)}
        self.groups = grouped({key: name for key, name in own_names.items() if name is not None})
        if not any(own_names[key] for key in self.quantized):
            refuse(str(self.source.location), f"it has no tensor named *{ending}")

    def _own_name(self, key: str) -> str | None:
        """None for a tensor that can be left out."""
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
        # AutoGPTQ gives every layer a bias.
        is_added = attribute == "bias" and f"{module}.weight" in self.quantized
        if is_added and not self.source.read(key).any():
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
                pairs = zip(part_names(target), weight.tensors, strict=True)
                parts = {key: part for key, part in pairs if part is not None}
                check_part(f"The scales of {target}", weight.scales, 1, weight.layout)
                parts = with_markers(parts, {target: weight.layout}, self.aliases)
                if self.manifest:
                    del parts[NOTICE]
                self.manifest[target] = weight.layout
                done.add(target)
                yield from parts.items()
        require_complete(self.model, done)

    def _is_per_expert(self, name: str, key: str) -> bool:
        """Whether we stack these experts ourselves, as the host has no conversion for them."""
        return self.mapping.own_name(key) != name

    def _load(self, name: str, group: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            if not self._is_per_expert(name, next(iter(group))):
                return self.mapping.load(group)
            site = self.sites[name]
            stack = expert_names.merge(group, site.matrix_shape[0])
            return {name: site.orientation.from_matrices(stack)}
        except (RuntimeError, ValueError, IndexError) as error:
            raise CheckpointError(f"Cannot make {name} of the source's tensors: {error}") from error

    def _floats(self, name: str, keys: list[str]) -> dict[str, Tensor]:
        made = self._load(name, {key: self.source.read(key) for key in keys})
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
        try:
            return self.reader.read(Layer(module, own_name, classes, columns))
        except ValueError as error:
            if module in str(error):
                raise
            refuse(module, str(error).rstrip("."))  # a format that we do not have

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
