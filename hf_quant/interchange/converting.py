"""`convert`: another tool's checkpoint into ours, on disk."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from .. import host
from ..checkpoint.checks import NOTICE
from ..checkpoint.companions import copy_companions
from ..checkpoint.files import CONFIG, Location, write_json
from ..checkpoint.folder import new_folder
from ..checkpoint.model_ref import ModelRef
from ..checkpoint.save import save_with_generation_config, with_markers
from ..checkpoint.shards import write_tensors
from ..config import HfQuantConfig
from ..config.stored import REQUANTIZE, kept_settings
from ..nn.module import part_names
from .foreign_weights import ForeignWeights
from .importing import advising_requantize, is_ours
from .readers import reader_for
from .readers.base import refuse
from .stored_model import StoredModel


def convert(
    source: Location,
    out: Location,
    config: HfQuantConfig | None = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
) -> None:
    """Rewrite a quantized checkpoint in hf_quant's format. docs/interchange.md lists those read.

    Nothing is rounded again, and what cannot be held exactly raises `ValueError`, unless `config`
    has `requantize=True`. The model is then loaded as that config says, and saved.

    Args:
        source: A folder or a Hub id.
        out: A folder that is absent or empty. It is written whole or not at all.
        config: What would be passed to `from_pretrained`.
        revision: A branch, tag or commit of a model on the Hub.
        subfolder: The folder within `source` that holds the model.
    """
    if not isinstance(config, HfQuantConfig | None):
        raise TypeError(f"convert takes an HfQuantConfig as its config, not {config!r:.80}.")
    asked = (config or HfQuantConfig()).checked_copy()
    if asked.dequantize:
        raise ValueError("convert writes a quantized model, so leave out dequantize.")
    with new_folder(out) as folder:
        stored = StoredModel(ModelRef(source, revision, subfolder))
        if not stored.quantization:
            refuse(str(stored.ref), "it is not quantized. Quantize it instead")
        if asked.requantize:
            _requantize(stored, asked, folder)
        else:
            with advising_requantize():
                _keep_numbers(stored, asked, folder)


def _keep_numbers(stored: StoredModel, asked: HfQuantConfig, folder: Path) -> None:
    if is_ours(stored.quantization):
        raise ValueError(
            f"{stored.ref} is in hf_quant's format already. To change it, pass {REQUANTIZE}."
        )
    reader, model = reader_for(stored), stored.meta_model()
    reader.require_exact()
    copy_companions(stored.ref, folder)
    weights = ForeignWeights(reader, model, decode=False)
    if not weights.manifest:
        refuse(str(stored.ref), "none of its quantized weights is of a kind that can stay packed")
    settings = kept_settings(weights.manifest, asked, model.dtype)
    weights.warn_of_omissions()
    write_tensors(folder, _tensors(weights))
    write_json(folder / CONFIG, stored.config_with(settings.to_dict(), model))


def _tensors(weights: ForeignWeights) -> Iterator[tuple[str, Tensor]]:
    has_towers = any(True for _ in host.nested_configs(weights.model.config))
    aliases = host.original_names(weights.model, weights.manifest) if has_towers else {}
    for name, tensor in weights.floats.items():
        yield name, tensor.read()
    for index, (name, layout) in enumerate(weights.manifest.items()):
        parts = with_markers(weights.packed(name).named(part_names(name)), {name: layout}, aliases)
        if index:  # The first weight has brought the notice already.
            del parts[NOTICE]
        yield from parts.items()


def _requantize(stored: StoredModel, asked: HfQuantConfig, folder: Path) -> None:
    meta_model = stored.meta_model()
    meta_model.config.quantization_config = stored.quantization
    copy_companions(stored.ref, folder)
    stored.point_at_weights(meta_model.config)
    model = type(meta_model).from_pretrained(
        stored.ref.name,
        config=meta_model.config,
        quantization_config=asked,
        **stored.ref.loading_options,
    )
    save_with_generation_config(model, folder)
