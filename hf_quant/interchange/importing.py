"""How `from_pretrained` takes a quantized checkpoint that it cannot load as it is.

There is one rule. The checkpoint keeps its numbers, or with `requantize` it is decoded and then
quantized like a float one. Anything else raises, and names `requantize` if that would work.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from .. import host
from ..checkpoint.checks import CheckpointFiles
from ..config import QUANT_METHOD, HfQuantConfig
from ..config.manifest import CheckpointError
from ..config.stored import REQUANTIZE, kept_settings, stored_settings, warn_of_second_rounding
from ..loading.base import Load
from ..loading.given import GivenLoad
from ..loading.quantizing import QuantizingLoad
from .foreign_weights import ForeignWeights
from .own_weights import decoded_weights
from .readers import reader_for
from .readers.base import NotExact
from .stored_model import OLD_SETTINGS_KEY, SETTINGS_FILES, settings_in_files, sign_of_quantizing


@dataclass
class LoadingModel:
    """The checkpoint of a `from_pretrained` call, as the readers see it."""

    ref: object
    config: dict[str, Any]
    quantization: dict[str, Any]
    paths: Any = None

    @functools.cached_property
    def tensors(self) -> CheckpointFiles:
        return CheckpointFiles(self.paths)


@contextlib.contextmanager
def advising_requantize(how: str = REQUANTIZE) -> Iterator[None]:
    try:
        yield
    except NotExact as error:
        advice = f"Pass {how} to decode the checkpoint, and round it a second time."
        raise ValueError(f"{error} {advice}") from None


def is_ours(settings: dict[str, Any]) -> bool:
    return settings.get("quant_method") == QUANT_METHOD


def decodes(asked: HfQuantConfig) -> bool:
    return asked.requantize or asked.dequantize


def settings_to_import(config: PreTrainedConfig, asked: HfQuantConfig) -> dict[str, Any] | None:
    """The checkpoint's settings, unless it loads as it is. Those that cannot be read raise here,
    before the weights are downloaded."""
    settings = stored_settings(config)
    if not isinstance(settings, dict):
        raise CheckpointError("The checkpoint's quantization_config is not an object.")
    if not settings or is_ours(settings):
        return settings if settings and asked.requantize else None
    reader = reader_for(LoadingModel(config.name_or_path, config.to_dict(), settings))
    if not decodes(asked):
        with advising_requantize():
            reader.require_exact()
    return settings


def settings_beside(model: PreTrainedModel, paths: Any) -> dict[str, Any] | None:
    """The settings of a checkpoint whose config calls it float, though its tensors are not.

    Transformers would take its codes for weights. Older tools keep their settings elsewhere, and
    the class of one tower is given only that tower's part of the config.
    """
    sign, origin = sign_of_quantizing(paths), host.origin_of(model)
    if sign is None or origin is None:
        return None

    def find(name: str) -> Path | None:
        options = origin.options | {"_raise_exceptions_for_missing_entries": False}
        path = cached_file(origin.name, name, **options)
        return Path(path) if path else None

    settings = settings_in_files(find)
    # Ours are in each config that we save, so the user has passed a config without them.
    if not settings or not isinstance(settings, dict) or is_ours(settings):
        raise CheckpointError(
            f"The checkpoint holds {sign}, so it is quantized, but it has no quantization_config "
            f"and none of {', '.join(SETTINGS_FILES)}."
        )
    return settings


def start_import(
    settings: dict[str, Any],
    model: PreTrainedModel,
    asked: HfQuantConfig,
    device_map: Any,
    paths: Any,
    conversions: list[Any],
) -> Load:
    if not CheckpointFiles.can_read(paths):
        raise CheckpointError("hf_quant imports and requantizes only from safetensors files.")
    if is_ours(settings):
        floats = decoded_weights(model, settings, paths, conversions)
        warn_of_second_rounding("hf_quant")
        return QuantizingLoad(model, asked, device_map, None, [], floats)
    asked.require_cache_can_be_held()
    for each in (model.config, *host.nested_configs(model.config)):
        vars(each).pop(OLD_SETTINGS_KEY, None)  # A save would say it of the new weights.
    stored = LoadingModel(model.name_or_path, model.config.to_dict(), settings, paths)
    with advising_requantize():
        # The conversions look up float weights that the load will replace, so they get a copy.
        weights = ForeignWeights(
            reader_for(stored), copy.deepcopy(model), conversions, decode=decodes(asked)
        )
    # The loader reports these as it does for any checkpoint, without reading them.
    floats = weights.floats | {
        key: host.LazyTensor((), functools.partial(stored.tensors.read, key))
        for key in weights.unexpected
    }
    if asked.requantize:
        weights.warn_of_omissions()
        warn_of_second_rounding(weights.reader.label)
        return QuantizingLoad(model, asked, device_map, None, [], floats)
    config = kept_settings(weights.manifest, asked, model.dtype) if weights.manifest else asked
    weights.warn_of_omissions()
    read_packed = advising_requantize()(weights.packed)
    return GivenLoad(model, config, device_map, weights.manifest, read_packed, floats)
