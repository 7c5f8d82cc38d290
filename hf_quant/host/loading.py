"""Taking part in `from_pretrained`, and asking how it treats a weight or a key."""

import re
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps

from .patches import CONFIG_PATCHES, HostError, require

Convert = Callable[[str, Tensor, set[str]], dict[str, Tensor]]

_ADJUST_KEYS = "_adjust_missing_and_unexpected_keys"


def accept_loading_attributes(config_class: type) -> None:
    """Let settings such as `backend` and `dequantize` reach the load of a quantized checkpoint.

    This takes effect when the quantizer applies `CONFIG_PATCHES`.
    """
    CONFIG_PATCHES.replaces("LOADING_ATTRIBUTES_CONFIG_TYPES")(lambda old: (*old, config_class))


class ReadingHooks:
    """Calls a load just before its weights are read, and just after.

    `before()` runs once the model is sharded. `after(loading_info)` runs once the weights are read
    and tied, before any is offloaded. A quantizer has no hook at either point, so these are
    attached to other calls that the loader makes there, and the load must check that they ran.
    """

    def __init__(self, before: Callable[[], None], after: Callable[[Any], None]) -> None:
        self._before, self._after = before, after
        self._before_ran = self._after_ran = False
        self._errors: list[Exception] = []

    def install(self, model: nn.Module) -> None:
        require(f"transformers:PreTrainedModel.{_ADJUST_KEYS}")

        def on_state_dict(*_: Any) -> None:
            handle.remove()
            self._before()
            self._before_ran = True

        def on_keys_known(loading_info: Any) -> None:
            del vars(model)[_ADJUST_KEYS]
            if self._errors or not self._before_ran:
                # These follow from the error that is raised next. The loader would report them in
                # its place, with no cause.
                for name in ("conversion_errors", "mismatched_keys"):
                    getattr(loading_info, name, {}).clear()
            self._require_weights_read()
            getattr(model, _ADJUST_KEYS)(loading_info)
            self._after(loading_info)
            self._after_ran = True

        handle = model.register_state_dict_pre_hook(on_state_dict)
        vars(model)[_ADJUST_KEYS] = on_keys_known

    def operation(self, convert: Convert) -> "LoadOperation":
        return LoadOperation(convert, self._errors)

    def require_both_ran(self) -> None:
        self._require_weights_read()
        if not self._after_ran:
            raise HostError.about(
                "transformers",
                f"from_pretrained did not call {_ADJUST_KEYS}, so the weights were not checked",
            )

    def _require_weights_read(self) -> None:
        if self._errors:
            raise self._errors[0]
        if not self._before_ran:
            raise HostError.about(
                "transformers", "from_pretrained did not call state_dict before reading the weights"
            )


class LoadOperation(ConversionOps):
    """Hands each tensor that the loader has read to `convert(name, tensor, missing_keys)`."""

    def __init__(self, convert: Convert, errors: list[Exception]) -> None:
        self._convert, self._errors = convert, errors

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        try:
            for name, value in input_dict.items():
                tensor = value[0] if isinstance(value, list) else value
                converted |= self._convert(name, tensor, kwargs["missing_keys"])
        except Exception as error:
            self._errors.append(error)
            return _Failure(error)
        return converted


class _Failure(dict[str, Any]):
    """An operation's result that raises its error when it is read, and so stops the load at once.

    The loader swallows an error that the operation itself raises, and goes on to read the whole
    model. Should it ever swallow this one too, `ReadingHooks` raises it after the reading.
    """

    def __init__(self, error: Exception) -> None:
        self._error = error

    def items(self) -> NoReturn:
        raise self._error


def is_kept_in_float32(model: nn.Module, name: str, dtype: torch.dtype) -> bool:
    """Whether a model of `dtype` holds this parameter in float32 all the same."""
    patterns = model._get_dtype_plan(dtype) if isinstance(model, PreTrainedModel) else ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def unsupported_parallelism(model: PreTrainedModel) -> str | None:
    """The name of a setting that splits the model in a way that hf_quant cannot load, if any."""
    config = getattr(model.config, "distributed_config", None)
    sizes = (
        name for name in ("fsdp_size", "dp_size", "pp_size") if (getattr(config, name, 1) or 1) > 1
    )
    return next(sizes, None)


def mark_initialized(tensor: Tensor) -> None:
    tensor._is_hf_initialized = True  # type: ignore[attr-defined]


def was_loaded(tensor: Tensor) -> bool:
    """Whether the loader has filled this parameter, as opposed to leaving it for an initialiser."""
    return hasattr(tensor, "_is_hf_initialized")


def never_saved_keys(model: PreTrainedModel) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Importing that class would take a while."""
    return hasattr(tensor, "device_mesh")


def local_tensor(tensor: Tensor) -> Tensor:
    """The tensor that holds this rank's data. Unlike `to_local()`, it is not a view."""
    return getattr(tensor, "_local_tensor", tensor)


def split_factor(placement: Any) -> int:
    """How many separate runs of an axis each rank gets under a DTensor's placement."""
    return int(getattr(placement, "split_factor", 1))


def is_strided(tensor: Any) -> bool:
    """Whether this is a DTensor of which each rank holds several separate runs of an axis."""
    return any(split_factor(each) > 1 for each in getattr(tensor, "placements", ()))


def whole_tensor(sharded: Any) -> Tensor:
    """A DTensor's whole value, which every rank must ask for.

    torch 2.11 cannot gather a strided one, such as a joined gate and up projection. So that is
    gathered rank by rank, and then put in order.
    """
    from torch.distributed.tensor import DTensor, Shard

    mesh, (placement, *others) = sharded.device_mesh, sharded.placements
    runs = split_factor(placement)
    if others or runs == 1 or sharded.shape[placement.dim] % (mesh.size() * runs):
        return sharded.full_tensor()
    axis = placement.dim % sharded.dim()
    by_rank = DTensor.from_local(sharded.to_local(), mesh, [Shard(axis)]).full_tensor()
    in_order = by_rank.unflatten(axis, (mesh.size(), runs, -1)).transpose(axis, axis + 1)
    return in_order.flatten(axis, axis + 2)


def is_unused_key(model: PreTrainedModel, key: str) -> bool:
    """Whether the model says that checkpoints may hold this tensor, and that it does not use it."""
    return _is_excused(model, "unexpected_keys", key)


def is_optional_key(model: PreTrainedModel, key: str) -> bool:
    return key in never_saved_keys(model) or _is_excused(model, "missing_keys", key)


def _is_excused(model: PreTrainedModel, kind: str, key: str) -> bool:
    info: Any = types.SimpleNamespace(missing_keys=set(), unexpected_keys=set())
    getattr(info, kind).add(key)
    model._adjust_missing_and_unexpected_keys(info)
    return not getattr(info, kind)
