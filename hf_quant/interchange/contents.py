"""What there is to export, from a model in memory or from its checkpoint, a weight at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.formats import PackedWeight
from hf_quant_kernels.ops.decode import dequantize

from .. import host
from ..checkpoint.checks import require_complete, require_shape
from ..checkpoint.companions import copy_companions
from ..checkpoint.files import CONFIG, read_json, write_json
from ..checkpoint.meta_model import meta_model
from ..checkpoint.model_ref import ModelRef
from ..checkpoint.save import describe
from ..config import QUANT_METHOD
from ..config.manifest import Manifest, read_manifest
from ..nn.module import part_names
from ..nn.sites import Site, find_sites
from ..nn.ties import identity
from .stored_model import StoredModel


class Contents(ABC):
    """The weights of a quantized model, checked against the float model that they belong to."""

    ADVICE: ClassVar[str]  # What to do about a weight that the float model lacks.

    def __init__(self, model: PreTrainedModel, manifest: Manifest, floats: list[str]) -> None:
        """`model` is the meta model. `manifest` and `floats` name only one of each tied pair."""
        self.meta_model, self.manifest, self.floats = model, manifest, floats
        self.sites, self.mapping = find_sites(model), host.KeyMapping(model, for_servers=True)
        self.state = model.state_dict()
        for name in [*manifest, *floats]:
            if name not in (self.sites if name in manifest else self.state):
                raise ValueError(
                    f"Cannot export {name}: {type(model).__name__} has no such weight. "
                    f"{self.ADVICE}"
                )
        for name, layout in manifest.items():
            require_shape(name, layout.shape, self.sites[name].matrix_shape)
        require_complete(model, {*manifest, *floats})

    def float_tensor(self, name: str) -> Tensor:
        tensor = self._float_tensor(name)
        require_shape(name, tensor.shape, self.state[name].shape)
        return tensor

    def decoded(self, name: str) -> Tensor:
        """A packed weight's values on the CPU, shaped as the float module has it."""
        matrices = dequantize(self.packed(name), self.dtype(name), self._backend(name))
        return self.sites[name].orientation.from_matrices(matrices)

    def _backend(self, name: str) -> str:
        return "auto"

    @abstractmethod
    def _float_tensor(self, name: str) -> Tensor: ...

    @abstractmethod
    def packed(self, name: str) -> PackedWeight:
        """A packed weight, on the CPU."""

    @abstractmethod
    def dtype(self, name: str) -> torch.dtype:
        """The dtype that a packed weight decodes to."""

    @abstractmethod
    def write_rest(self, folder: Path, changes: dict[str, Any]) -> None:
        """Write all but the weights, with these changes to the float model's config."""


class SavedContents(Contents):
    """The contents of a checkpoint, which are read when they are asked for."""

    ADVICE = "If another release of Transformers saved it, load the model and export that."

    def __init__(self, ref: ModelRef) -> None:
        self.stored = stored = StoredModel(ref)
        is_ours = stored.quantization.get("quant_method") == QUANT_METHOD
        manifest = read_manifest(stored.quantization) if is_ours else None
        if not manifest:
            advice = "Convert" if stored.quantization and not is_ours else "Quantize"
            raise ValueError(f"{ref} is not an hf_quant checkpoint. {advice} it first.")
        model, self.files = stored.meta_model(), stored.tensors
        held = {name: each for name, each in manifest.items() if self.files.is_packed(name)}
        super().__init__(model, held, self.files.float_names(manifest))

    def _float_tensor(self, name: str) -> Tensor:
        self.files.check_float(name, self.state[name])
        return self.files.read(name)

    def packed(self, name: str) -> PackedWeight:
        return self.files.read_packed(name, self.manifest[name])

    def dtype(self, name: str) -> torch.dtype:
        dtype: Any = self.meta_model.config.dtype
        return torch.float32 if host.is_kept_in_float32(self.meta_model, name, dtype) else dtype

    def write_rest(self, folder: Path, changes: dict[str, Any]) -> None:
        write_json(folder / CONFIG, self.stored.config | changes)
        copy_companions(self.stored.ref, folder)


class LoadedContents(Contents):
    """The contents of a model in memory."""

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
        float_model = meta_model(type(model), model.config, _dtype_of(model, sites))
        for name, tied_to in host.declared_ties(float_model).items():
            if name in identities and identities[name] == identities.get(tied_to):
                del identities[name]
        super().__init__(
            float_model,
            {name: layout for name, layout in manifest.items() if name in identities},
            [name for name in identities if name not in manifest],
        )

    def _float_tensor(self, name: str) -> Tensor:
        return self.tensors[name].detach().cpu()

    def packed(self, name: str) -> PackedWeight:
        site = self.packed_sites[name]
        return site.module.packed(site.attribute).map(lambda part: part.detach().cpu())

    def dtype(self, name: str) -> torch.dtype:
        return self.packed_sites[name].slot.dtype

    def _backend(self, name: str) -> str:
        """Any other backend than these may not run on the CPU, so the reference stands in."""
        backend = self.packed_sites[name].module.backend
        return backend if backend in ("auto", "native") else "torch"

    def write_rest(self, folder: Path, changes: dict[str, Any]) -> None:
        config = self.meta_model.config
        config.architectures = [type(self.model).__name__]
        host.save_remote_code(self.model, folder, config)
        config.save_pretrained(folder)
        write_json(folder / CONFIG, read_json(folder / CONFIG) | changes)
        if self.model.can_generate():
            # Older releases load settings that `save_pretrained` refuses to write.
            self.model.generation_config.to_json_file(folder / "generation_config.json")


def _dtype_of(model: PreTrainedModel, packed: Iterable[Site]) -> torch.dtype:
    """`model.dtype` raises if every parameter is packed, as OLMo's can be."""
    if any(each.is_floating_point() for each in model.parameters()):
        return model.dtype
    return next(iter(packed)).slot.dtype
