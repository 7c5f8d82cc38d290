"""Whole models: finding their sub-models, and building one without weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization


def submodels(model: nn.Module) -> Iterator[tuple[str, PreTrainedModel]]:
    """Every Transformers model in `model`, itself first, with the prefix of its names."""
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            yield f"{name}." if name else "", module


def nested_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """The configs within `config` that are a model's own, such as CLIP's `text_config`."""
    for value in list(vars(config).values()):
        if isinstance(value, PreTrainedConfig) and value.model_type:
            yield value
            yield from nested_configs(value)


def meta_model(
    model_class: Any, config: Any, dtype: torch.dtype, trust_remote_code: bool = False
) -> Any:
    """Build a model on the meta device. `model_class` may be an Auto class."""
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        if issubclass(model_class, PreTrainedModel):
            return model_class._from_config(config, dtype=dtype)
        return model_class.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)


def require_no_adapter_or_other_quantizer(model: nn.Module, own_method: str) -> None:
    for module in model.modules():
        state = vars(module)
        if state.get("is_quantized") and state.get("quantization_method") != own_method:
            raise ValueError(
                "The model is already quantized, by another tool. Pass an HfQuantConfig to "
                "from_pretrained instead, with requantize=True to change its format. Or call "
                "model.dequantize() first, if that tool offers it."
            )
        if hasattr(type(module), "adapter_layer_names") or hasattr(type(module), "peft_config"):
            raise ValueError(
                "The model has PEFT adapters, which would be mistaken for layers of the model. "
                "Make this call before adding them, or after merge_and_unload()."
            )
