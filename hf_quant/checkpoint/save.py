"""What `save_pretrained` writes for a quantized model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from hf_quant_kernels.formats import PARTS, Layout

from .. import host
from ..config import QUANT_METHOD, HfQuantConfig
from ..config.manifest import Manifest
from ..host.patches import MODEL_PATCHES
from ..nn.markers import is_marker, make_marker
from ..nn.module import part_names
from ..nn.sites import packed_sites
from .checks import NOTICE, missing_weights

SHARD_SIZE = "5GB"


def save_with_generation_config(model: PreTrainedModel, folder: Path) -> None:
    """Save a model that is not needed afterwards, whatever its generation config holds."""
    generation = model.generation_config if model.can_generate() else None
    if generation is not None:
        # Older releases load settings that they refuse to save, such as a greedy temperature.
        model.generation_config = GenerationConfig()
    model.save_pretrained(folder, max_shard_size=SHARD_SIZE)
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json")


def describe(model: nn.Module) -> Manifest:
    """The manifest of the weights that are packed now."""
    return {site.name: site.slot.layout for site in packed_sites(model)}


def write_record(model: PreTrainedModel, settings: HfQuantConfig) -> HfQuantConfig:
    """Put the settings, and the list of the weights that are packed now, in the model's config."""
    for _, submodel in host.submodels(model):
        vars(submodel.config).pop("quantization_config", None)
    clear_nested_records(model)
    record = settings.checked_copy()
    record.manifest = {host.state_key(name): layout for name, layout in describe(model).items()}
    model.config.quantization_config = record
    return record


def clear_nested_records(model: PreTrainedModel) -> None:
    for config in host.nested_configs(model.config):
        vars(config).pop("quantization_config", None)


def has_record(model: PreTrainedModel) -> bool:
    """Whether the model's config, or one within it, says that hf_quant quantized the model."""
    configs = (model.config, *host.nested_configs(model.config))
    records = (vars(config).get("quantization_config") for config in configs)
    return any(
        isinstance(record, dict | HfQuantConfig) and record.get("quant_method") == QUANT_METHOD
        for record in records
    )


def tensors_to_save(
    model: PreTrainedModel, settings: HfQuantConfig, state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Bring the model's configs up to date for a save, and return `state` with its markers."""
    record = write_record(model, settings)
    manifest = record.manifest or {}
    # A sub-model such as CLIPTextModel can be loaded from the whole model's checkpoint. It reads
    # only its nested config, and it may look for its weights under a float checkpoint's names.
    nested = list(host.nested_configs(model.config))
    for config in nested:
        config.quantization_config = record
    return with_markers(
        _as_stored(state, manifest),
        manifest,
        host.original_names(model, manifest) if nested else {},
    )


def _as_stored(state: Mapping[str, Tensor], manifest: Manifest) -> dict[str, Tensor]:
    """`state`, with each part that is spread for several ranks gathered and folded.

    Every rank must call this. Transformers gathers the other tensors afterwards.
    """
    stored = dict(state)
    for name, layout in manifest.items():
        for part, key, shape in zip(PARTS, part_names(name), layout.shapes, strict=True):
            tensor: Any = state.get(key)
            if part.tail(layout.format) and tensor is not None and tensor.shape != shape:
                whole = host.whole_tensor(tensor).cpu() if host.is_sharded(tensor) else tensor
                stored[key] = part.fold(whole, layout)
            elif host.is_strided(tensor):  # Transformers' own gathering fails on torch 2.11.
                stored[key] = host.whole_tensor(tensor).cpu()
    return stored


def why_unloadable(model: PreTrainedModel, given: Mapping[str, Tensor] | None) -> str | None:
    """Why a save of `model`, with the caller's state dict if one is given, would not load."""
    own = model.state_dict()
    if wrapped := next(filter(host.is_wrapped_key, own), None):
        return f"{wrapped} lies in a wrapper, such as torch.compile's or an adapter's"
    if given is None:
        return None
    if missing := missing_weights(model, given):
        return f"the given state_dict lacks {missing[0]}"
    for name, layout in describe(model).items():
        for index, key in enumerate(part_names(host.state_key(name))):
            if key in given and not _fits(given[key], own.get(key), index, layout):
                return f"{key} in the given state_dict was packed in another format"
    return None


def _fits(given: Tensor, own: Tensor | None, index: int, layout: Layout) -> bool:
    """Whether a save would write `given` as part number `index` must be stored."""
    if not host.is_sharded(given):
        given = PARTS[index].fold(given, layout)
    elif own is not None and (given.shape, given.dtype) == (own.shape, own.dtype):
        return True
    return layout.mismatch(index, given.shape, given.dtype) is None


def with_markers(
    state: dict[str, Tensor], manifest: Manifest, aliases: Mapping[str, str] | None = None
) -> dict[str, Tensor]:
    """Add a marker under each packed weight's float name, and under its alias if it has one."""
    names = [name for name in manifest if part_names(name)[0] in state]
    if not names:
        return dict(state)
    markers = {name: make_marker(manifest[name].format) for name in names}
    lone = {
        alias: markers[name].clone() for name, alias in (aliases or {}).items() if name in markers
    }
    return {**lone, **state, **markers, NOTICE: torch.zeros(0, dtype=torch.uint8, device="cpu")}


@MODEL_PATCHES.wraps("PreTrainedModel._load_from_state_dict")
def _load_without_lone_markers(
    original: Callable[..., None],
    model: nn.Module,
    state_dict: dict[str, Tensor],
    prefix: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Let `load_state_dict` take the tensors of a saved file.

    Each packed module removes its own marker. This removes the notice and the aliases' markers.
    """
    if state_dict.pop(prefix + NOTICE, None) is not None:
        for key in list(state_dict):
            if is_marker(state_dict[key]) and part_names(key)[0] not in state_dict:
                del state_dict[key]
    original(model, state_dict, prefix, *args, **kwargs)
