"""What there is to export, from a model in memory or from its checkpoint, a weight at a time."""

import copy
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.formats import PackedWeight

from .. import host
from ..checkpoint.checks import CheckpointFiles
from ..checkpoint.files import Location, read_json, write_json
from ..checkpoint.output import copy_companions
from ..checkpoint.save import describe
from ..config import QUANT_METHOD
from ..config.manifest import Manifest, read_manifest
from ..nn.module import part_names
from ..nn.sites import find_sites
from ..nn.ties import identity
from .source import Source, require_complete, require_shape


class Contents(ABC):
    ADVICE: ClassVar[str]  # for a weight that the float model lacks

    def __init__(self, skeleton: PreTrainedModel, manifest: Manifest, floats: list[str]) -> None:
        """Tied weights are given once."""
        self.skeleton, self.manifest, self.floats = skeleton, manifest, floats
        self.sites, self.mapping = find_sites(skeleton), host.KeyMapping(skeleton)
        self.state = skeleton.state_dict()
        for name in [*manifest, *floats]:
            if name not in (self.sites if name in manifest else self.state):
                raise ValueError(
                    f"Cannot export {name}: {type(skeleton).__name__} has no such weight. "
                    f"{self.ADVICE}"
                )
        for name, layout in manifest.items():
            require_shape(name, layout.shape, self.sites[name].matrix_shape)
        require_complete(skeleton, {*manifest, *floats})

    def float_tensor(self, name: str) -> Tensor:
        tensor = self._float_tensor(name)
        require_shape(name, tensor.shape, self.state[name].shape)
        return tensor

    @abstractmethod
    def _float_tensor(self, name: str) -> Tensor: ...

    @abstractmethod
    def packed(self, name: str) -> PackedWeight:
        """On the CPU."""

    @abstractmethod
    def dtype(self, name: str) -> torch.dtype:
        """What a packed weight decodes to."""

    @abstractmethod
    def write_rest(self, folder: Path, changes: dict[str, Any]) -> None:
        """Write all but the weights, with these changes to the float model's config."""


class SavedContents(Contents):
    ADVICE = "If another release of Transformers saved it, load the model and export that."

    def __init__(self, location: Location) -> None:
        self.source = source = Source(location)
        is_ours = source.quantization.get("quant_method") == QUANT_METHOD
        manifest = read_manifest(source.quantization) if is_ours else None
        if not manifest:
            advice = "Convert" if source.quantization and not is_ours else "Quantize"
            raise ValueError(f"{location} is not an hf_quant checkpoint. {advice} it first.")
        self.files = files = CheckpointFiles(list(map(str, source.paths)))
        stored = {name: each for name, each in manifest.items() if part_names(name)[0] in files}
        super().__init__(source.skeleton(), stored, files.float_names(manifest))

    def _float_tensor(self, name: str) -> Tensor:
        self.files.check_float(name, self.state[name])
        return self.source.read(name)

    def packed(self, name: str) -> PackedWeight:
        layout = self.manifest[name]
        self.files.check_packed(name, layout)
        parts = (self.source.read(key) if key in self.files else None for key in part_names(name))
        return PackedWeight._make([layout, *parts])

    def dtype(self, name: str) -> torch.dtype:
        dtype: Any = self.skeleton.config.dtype
        return torch.float32 if host.is_kept_in_float32(self.skeleton, name, dtype) else dtype

    def write_rest(self, folder: Path, changes: dict[str, Any]) -> None:
        write_json(folder / "config.json", self.source.config | changes)
        copy_companions(self.source.location, folder)


class LoadedContents(Contents):
    ADVICE = "If it is an adapter's, call merge_and_unload() first."

    def __init__(self, model: Any) -> None:
        if not isinstance(model, PreTrainedModel):
            raise TypeError(
                f"export takes a Transformers model, a folder or a Hub id, not "
                f"{type(model).__name__}. For a PEFT model, call merge_and_unload() first."
            )
        self.model, manifest = model, describe(model)
        self.packed_sites = {
            name: site for name, site in find_sites(model).items() if name in manifest
        }
        if not manifest:
            raise ValueError("The model has no hf_quant weights. Quantize it first.")
        sites = self.packed_sites.values()
        if host.is_offloaded(model) or any(site.module.is_split(site.attribute) for site in sites):
            raise ValueError(
                "The model is offloaded or split across ranks. Save it, and export the folder."
            )
        self.tensors = model.state_dict(keep_vars=True)
        parts = {part for name in manifest for part in part_names(name)}
        identities: dict[str, Any] = {name: id(each) for name, each in self.tensors.items()}
        identities = {name: each for name, each in identities.items() if name not in parts}
        identities |= {site.name: identity(site) for site in sites}
        skeleton = self._skeleton()
        for target, source in host.declared_ties(skeleton).items():
            if target in identities and identities[target] == identities.get(source):
                del identities[target]
        super().__init__(
            skeleton,
            {name: layout for name, layout in manifest.items() if name in identities},
            [name for name in identities if name not in manifest],
        )

    def _skeleton(self) -> PreTrainedModel:
        config = copy.deepcopy(self.model.config)
        skeleton = host.meta_model(type(self.model), config, self.model.dtype)
        for _, submodel in host.submodels(skeleton):
            host.mark_float(submodel)
        return skeleton

    def _float_tensor(self, name: str) -> Tensor:
        return self.tensors[name].detach().cpu()

    def packed(self, name: str) -> PackedWeight:
        site = self.packed_sites[name]
        weight = site.module.packed(site.attribute)
        parts = (None if part is None else part.detach().cpu() for part in weight.tensors)
        return PackedWeight._make([weight.layout, *parts])

    def dtype(self, name: str) -> torch.dtype:
        return self.packed_sites[name].slot.dtype

    def write_rest(self, folder: Path, changes: dict[str, Any]) -> None:
        config = self.skeleton.config
        config.architectures = [type(self.model).__name__]
        host.save_remote_code(self.model, folder, config)
        config.save_pretrained(folder)
        write_json(folder / "config.json", read_json(folder / "config.json") | changes)
        if self.model.can_generate():
            self.model.generation_config.save_pretrained(folder)
