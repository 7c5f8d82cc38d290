"""Loading a checkpoint that hf_quant saved."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels.formats import Layout

from .. import host
from ..checkpoint.checks import NOTICE, CheckpointFiles, check_part
from ..config import HfQuantConfig
from ..config.manifest import CheckpointError, Manifest
from ..nn.module import part_names
from ..nn.restore import dequantize_model
from ..nn.sites import drop_float_parameter
from ..plan import Plan
from ..plan.roles import Role
from .base import Load


class PrequantizedLoad(Load):
    reads_packed = True

    def __init__(
        self,
        model: PreTrainedModel,
        config: HfQuantConfig,
        device_map: Any,
        paths: list[str] | None,
        conversions: list[Any],
    ) -> None:
        manifest = config.manifest
        if manifest is None:
            raise CheckpointError(
                "The model's config has hf_quant settings but no format_version, so hf_quant did "
                "not save it. To quantize, pass quantization_config to from_pretrained instead."
            )
        plan = Plan.empty(model)
        super().__init__(model, config, device_map, plan)
        files = CheckpointFiles(paths)
        # The tensors of a state dict or a .bin file can be checked only once they are loaded.
        self.files_are_checked = CheckpointFiles.can_read(paths)
        float_keys = files.float_names(manifest)
        keys = [*manifest, *float_keys]
        conversions = self._needed_conversions(conversions, keys)
        conversions = conversions + self._submodel_renamings(conversions, keys)
        rename = host.key_renamer(self.model, conversions, self.float_state)
        self.saved_names = {rename(saved): saved for saved in manifest}
        self.lone_markers = {key: rename(key) for key in files.lone_markers()}
        for name, saved in self.saved_names.items():
            if name in self.float_state:
                self._adopt(name, manifest[saved])
        float_names = {rename(key): key for key in float_keys}
        for partner, layout in plan.unstored_partners(float_names).items():
            self._adopt(partner, layout)
        if files:
            _require_packed_files(files, manifest)
            self._check_files(files, float_names)
        self.conversions = conversions + self._part_renamings(conversions)

    def _needed_conversions(self, conversions: list[Any], keys: list[str]) -> list[Any]:
        """The conversions to apply: the user's, and the model's own only if they find more keys.

        hf_quant saves under the model's own names, so the model's conversions could change a tensor
        a second time. They are needed only if Transformers has renamed the weights since the save.
        """

        def found(candidate: list[Any]) -> int:
            rename = host.key_renamer(self.model, candidate, self.float_state)
            return sum(rename(key) in self.float_state for key in keys)

        users = host.user_conversions(self.model, conversions)
        return (
            users
            if found(users) == len(keys) or found(users) >= found(conversions)
            else conversions
        )

    def _submodel_renamings(self, conversions: list[Any], keys: list[str]) -> list[Any]:
        """Renamings for a sub-model, such as CLIPTextModel, loaded from a whole model's files.

        Its key mapping may not match the names that hf_quant saves. If none of its weights is
        found, look for the one prefix under which all of them are stored.
        """
        renamings: list[Any] = []
        for prefix, _ in host.submodels(self.model):
            rename = host.key_renamer(self.model, conversions + renamings, self.float_state)
            names = set(map(rename, keys))
            spare = names.difference(self.float_state)
            if not spare:
                break
            own = [name for name in self.float_state if name.startswith(prefix)]
            if not names.isdisjoint(own):
                continue
            untied = (name for name in own if len(self.plan.ties.get(name, ())) < 2)
            wanted = [name.removeprefix(prefix) for name in untied]
            starts = [
                name.removesuffix(first)
                for first in wanted[:1]
                for name in spare
                if name.endswith(f".{first}")
            ]
            whole = [start for start in starts if all(start + name in spare for name in wanted)]
            if len(whole) == 1:
                renamings.append(host.prefix_renaming(whole[0], prefix))
        return renamings

    def require_complete(self, missing: set[str]) -> None:
        """Raise unless the model can do without these tensors, which the checkpoint lacks."""
        self._require_placed(missing | (set(self.lone_markers.values()) - set(self.plan.layouts)))
        # Another class may add a head, which Transformers initialises and reports.
        if type(self.model).__name__ not in (self.model.config.architectures or ()):
            missing = missing & self.parts
        missing = missing - host.never_saved_keys(self.model)
        if missing:
            raise CheckpointError(f"The checkpoint lacks {', '.join(sorted(missing)[:8])}.")

    def _require_placed(self, missing: set[str]) -> None:
        """Raise if a layer would be left random though the checkpoint seems to hold it elsewhere.

        Other missing and unused weights are allowed, as another class may have another head.
        """
        spare = [name for name in self.saved_names if name not in self.float_state]
        layers = [name for name, role in self.plan.roles.items() if role is Role.LAYER]
        lost = [name for name in layers if name in missing]
        endings = {tuple(name.split(".")[-3:]): name for name in spare}
        for name in lost if spare else ():
            likely = endings.get(tuple(name.split(".")[-3:]))
            if likely or len(lost) == len(layers):
                raise CheckpointError(
                    f"The checkpoint lacks {name}, which {type(self.model).__name__} needs, and "
                    f"holds {self.saved_names[likely or spare[0]]}, which it has no place for. "
                    "Open it with the class that saved it, or pass key_mapping to rename its keys."
                )

    def _adopt(self, name: str, layout: Layout) -> None:
        site = self.plan.sites.get(name)
        if site is None:
            raise CheckpointError(
                f"{name} is packed in the checkpoint, but its module cannot be quantized."
            )
        if site.matrix_shape != layout.shape:
            raise CheckpointError(
                f"{name} was packed with shape {layout.shape}, but the model's config gives it "
                f"{site.matrix_shape}."
            )
        self.plan.layouts[name] = layout

    def _check_files(self, files: CheckpointFiles, float_names: dict[str, str]) -> None:
        def is_stored(name: str) -> bool:
            return name in self.saved_names and part_names(self.saved_names[name])[0] in files

        for name, layout in self.plan.layouts.items():
            # Tied weights are written once, under any one of their names.
            if is_stored(name) or not any(map(is_stored, self.plan.ties[name])):
                files.check_packed(self.saved_names.get(name, name), layout)
        for name, key in float_names.items():
            if name in self.float_state:
                files.check_float(key, self.float_state[name])

    def _part_renamings(self, conversions: list[Any]) -> list[Any]:
        """Renamings that make the packed tensors follow a rule that matches only `.weight`."""
        if not conversions:
            return []
        known = {part: True for name in self.plan.layouts for part in part_names(name)}
        rename: Callable[[str], str] = host.key_renamer(self.model, conversions, known)
        return [
            host.exact_renaming(rename(key), part)
            for name, saved in self.saved_names.items()
            if name in self.plan.layouts
            for key, part in zip(part_names(saved), part_names(name), strict=True)
            if rename(key) != part
        ]

    def bytes_per_element(self, name: str, parameter: Tensor) -> float:
        if self.config.dequantize:
            return 0 if name in self.parts else parameter.element_size()
        return super().bytes_per_element(name, parameter)

    def before_reading(self) -> None:
        super().before_reading()
        for site in self.sites:
            drop_float_parameter(site)

    def after_reading(self, loading_info: Any) -> None:
        # The loader adds or drops a base model's prefix only for keys that it uses, so a marker may
        # be reported under either of its names.
        pairs = (*self.saved_names.items(), *self.lone_markers.items())
        markers = {name for pair in pairs for name in pair}
        loading_info.unexpected_keys = {
            key for key in loading_info.unexpected_keys if key not in markers and NOTICE not in key
        }
        self.require_complete(loading_info.missing_keys)
        for key, *_ in loading_info.mismatched_keys:
            if key in self.parts:
                raise CheckpointError(f"{key} in the checkpoint does not have its format's shape.")
        for sharding in self.shardings.values():
            sharding.cut_stored_rows()
        if not self.files_are_checked:
            for site in self.sites:
                weight = site.module.packed(site.attribute)
                for index, (key, part) in enumerate(
                    zip(part_names(site.name), weight.tensors, strict=True)
                ):
                    if part is not None and not part.is_meta:
                        check_part(key, part, index, weight.layout)
        super().after_reading(loading_info)

    def finish(self) -> None:
        if self.config.dequantize:
            dequantize_model(self.model)


def _require_packed_files(files: CheckpointFiles, manifest: Manifest) -> None:
    has_packed = NOTICE in files or any(part_names(name)[0] in files for name in manifest)
    if not has_packed and not files.lone_markers() and any(name in files for name in manifest):
        raise CheckpointError(
            "The config lists packed weights, but the checkpoint's files hold float ones. If a "
            "float model was saved with a quantized model's config, remove quantization_config "
            "from config.json."
        )
