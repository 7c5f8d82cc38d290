"""The settings that a quantized checkpoint has, and how they differ from those that a user asks."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from transformers import PreTrainedConfig

from hf_quant_kernels.formats import Format

from .manifest import Manifest
from .settings import LOAD_ONLY, HfQuantConfig, matches

REQUANTIZE = "requantize=True (--requantize)"
FORMAT_SETTINGS = ("weights", "group_size", "symmetric", "activations")


def stored_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """What a model's config says of its quantization, by any tool. Empty for a float model."""
    configs = (config, config.get_text_config(decoder=True))
    records = (getattr(each, "quantization_config", None) for each in configs)
    found: Any = next(filter(None, records), {})
    return found.to_dict() if hasattr(found, "to_dict") else found


def kept_settings(manifest: Manifest, asked: HfQuantConfig, dtype: torch.dtype) -> HfQuantConfig:
    """Settings for weights that another tool packed: their usual format, and how to run them.

    Raises if `asked` wants others. `dtype` is the model's.
    """
    usual = _usual_format(manifest)
    config = HfQuantConfig(
        **{name: getattr(usual, name) for name in FORMAT_SETTINGS},
        **{name: getattr(asked, name) for name in (*LOAD_ONLY, "kv_cache")},
    )
    config.manifest = manifest
    # Other tools' zero points are whole, but an export keeps scales in the model's dtype.
    is_portable = dtype == torch.float32 or all(
        each.format.is_fixed or f"torch.{each.format.scale_dtype}" == str(dtype)
        for each in manifest.values()
    )
    if unmet := _unmet_request(asked, config, is_portable):
        raise ValueError(_requantize_advice(unmet))
    return config


def _usual_format(manifest: Manifest) -> Format:
    sizes: Counter[Format] = Counter()
    for layout in manifest.values():
        sizes[layout.format] += prod(layout.shape)
    return sizes.most_common(1)[0][0]


def _unmet_request(asked: HfQuantConfig, stored: HfQuantConfig, is_portable: bool) -> str | None:
    """A setting that `asked` names and a checkpoint does not meet, in words; or None."""
    if asked.export_to:
        return "has its formats already, so export_to cannot fit them to a server"
    fmt, manifest = stored.layer_recipe("").format, stored.manifest or {}
    # The weights say how a setting that was left open was filled, as export_to fills some.
    alike = {name: each for name, each in manifest.items() if each.format.weights == fmt.weights}
    if alike:
        fmt = _usual_format(alike)
    held: dict[str, Any] = {
        **{name: getattr(fmt, name) for name in FORMAT_SETTINGS},
        "weights": stored.weights,
        "compact_scales": fmt.is_compact,
        "portable": is_portable,
    }
    default = HfQuantConfig()
    for name in (*held, "method", "target_bits", "embeddings", "lm_head", "overrides"):
        value = getattr(asked, name)
        is_named = asked.names_weights if name == "weights" else value != getattr(default, name)
        if is_named and value not in (getattr(stored, name), held.get(name)):
            return f"is stored as {_usual_format(manifest)}, and not with {name}={value!r}"
    for pattern in asked.modules_to_not_convert:
        if packed := [name for name in manifest if matches(pattern, name)]:
            return f"holds {packed[0]} quantized, which modules_to_not_convert names"
    return None


def _requantize_advice(unmet: str) -> str:
    return (
        f"The checkpoint {unmet}. Leave that setting out to keep its numbers, or pass {REQUANTIZE} "
        "to round them a second time."
    )


@contextlib.contextmanager
def warn_of_ignored_request(config: PreTrainedConfig, asked: HfQuantConfig) -> Iterator[None]:
    """Within the block, Transformers takes up one of our checkpoints as it was saved.

    Its warning of that does not say how to get the format that was asked for, so ours replaces it.
    """
    settings = stored_settings(config)
    saved = HfQuantConfig.from_dict(settings) if settings and not asked.dequantize else None
    unmet = saved and saved.manifest and _unmet_request(asked, saved, saved.portable)
    if not unmet:
        yield
        return
    start = "You passed `quantization_config`"  # Programs filter the warning by these words.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", start)
        yield
    warnings.warn(f"{start}, whose format is ignored. {_requantize_advice(unmet)}", stacklevel=2)


def warn_of_second_rounding(source: str) -> None:
    warnings.warn(
        f"hf_quant: requantizing {source} weights rounds them a second time, so the two losses add "
        "up. If the float original is to be had, quantize that.",
        stacklevel=2,
    )
