"""Taking part in `from_pretrained`, and what it would make of a weight or a key."""

import re
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import auto


def accept_loading_attributes(config_class: type) -> None:
    """Let `backend` and `dequantize` reach the load of a quantized checkpoint."""
    auto.LOADING_ATTRIBUTES_CONFIG_TYPES += (config_class,)  # type: ignore[assignment]


class LoadOperation(ConversionOps):
    """Hands each tensor that the loader has read to `convert(name, tensor, missing_keys)`."""

    def __init__(self, convert: Callable[[str, Tensor, set[str]], dict[str, Tensor]]) -> None:
        self._convert = convert

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        try:
            for name, value in input_dict.items():
                tensor = value[0] if isinstance(value, list) else value
                converted |= self._convert(name, tensor, kwargs["missing_keys"])
        except Exception as error:
            return _Failure(error)
        return converted


class _Failure(dict[str, Any]):
    """The loader swallows an operation's error, reads the rest of the model, then raises one that
    names no cause. It reads the result outside that guard, so the real error is raised there."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def items(self) -> NoReturn:
        raise self._error


def around_reading(
    model: nn.Module, before: Callable[[], None], after: Callable[[Any], None]
) -> None:
    """Call `before()` once the model is sharded, just before its weights are read, and
    `after(loading_info)` once they are read and tied, before any is offloaded.

    A quantizer has no hook at either point, so these ride on calls that the loader makes there.
    """

    def on_state_dict(*_: Any) -> None:
        handle.remove()
        before()

    def on_keys_known(loading_info: Any) -> None:
        del model._adjust_missing_and_unexpected_keys
        model._adjust_missing_and_unexpected_keys(loading_info)  # type: ignore[operator]
        after(loading_info)

    handle = model.register_state_dict_pre_hook(on_state_dict)
    model._adjust_missing_and_unexpected_keys = on_keys_known  # type: ignore[assignment]


def is_kept_in_float32(model: nn.Module, name: str, dtype: torch.dtype) -> bool:
    """Whether a model of `dtype` holds this parameter in float32 all the same."""
    patterns = model._get_dtype_plan(dtype) if isinstance(model, PreTrainedModel) else ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def unsupported_parallelism(model: PreTrainedModel) -> str | None:
    config = getattr(model.config, "distributed_config", None)
    sizes = (
        name for name in ("fsdp_size", "dp_size", "pp_size") if (getattr(config, name, 1) or 1) > 1
    )
    return next(sizes, None)


def mark_initialized(tensor: Tensor) -> None:
    tensor._is_hf_initialized = True  # type: ignore[attr-defined]


def is_unused_key(model: PreTrainedModel, key: str) -> bool:
    """Whether the model says that checkpoints may hold this tensor, and that it does not use it."""
    return _is_excused(model, "unexpected_keys", key)


def is_optional_key(model: PreTrainedModel, key: str) -> bool:
    return key in (model._keys_to_ignore_on_save or ()) or _is_excused(model, "missing_keys", key)


def _is_excused(model: PreTrainedModel, kind: str, key: str) -> bool:
    info: Any = types.SimpleNamespace(missing_keys=set(), unexpected_keys=set())
    getattr(info, kind).add(key)
    model._adjust_missing_and_unexpected_keys(info)
    return not getattr(info, kind)
