"""The places where PEFT would take a quantized layer for a float one, or for another library's."""

import copy
from collections.abc import Callable
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper, save_and_load
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant.nn.module import PackedModule
from hf_quant.nn.restore import dequantize_model

from ._patching import wrap

_peft_weight: Any = vars(BaseTunerLayer)["weight"]


def install() -> None:
    BaseTunerLayer.weight = property(_weight)  # type: ignore[assignment]
    wrap(ModulesToSaveWrapper, "update", _update_module_to_save)
    wrap(save_and_load, "get_embedding_layer_name", _embedding_to_save)
    PreTrainedModel.hqq_quantized = _IsPacked()  # type: ignore[attr-defined]


def _weight(layer: BaseTunerLayer) -> Tensor:
    """PEFT answers with `qweight` where there is one, and T5 casts its input to that dtype."""
    base: Any = layer.get_base_layer()
    return base.weight if isinstance(base, PackedModule) else _peft_weight.fget(layer)


def _update_module_to_save(
    original: Callable[..., None],
    wrapper: Any,
    adapter_name: str,
    tied_module: nn.Module | None = None,
    **kwargs: Any,
) -> None:
    """A module that is to be trained in full is copied, and the copy must be float."""
    is_new = adapter_name not in wrapper.modules_to_save and tied_module is None
    if is_new and _has_packed_weights(wrapper.original_module):
        trained = copy.deepcopy(wrapper.original_module)
        dequantize_model(trained)
        wrapper.modules_to_save[adapter_name] = trained
    original(wrapper, adapter_name, tied_module=tied_module, **kwargs)


def _embedding_to_save(
    original: Callable[..., str | None], model: nn.Module, layer: Any, *args: Any, **kwargs: Any
) -> str | None:
    """PEFT saves a targeted embedding in case it was resized. A packed one cannot have been, and
    its tensors would overwrite those of whichever model the adapter is loaded into."""
    base = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
    if isinstance(base, nn.Module) and _has_packed_weights(base):
        return None
    return original(model, layer, *args, **kwargs)


def _has_packed_weights(module: nn.Module) -> bool:
    return any(isinstance(each, PackedModule) for each in module.modules())


class _IsPacked:
    """`prepare_model_for_kbit_training` knows quantizers from a fixed list. For others it ignores
    `use_gradient_checkpointing`, and casts the float tensors behind the packed layers' backs.

    Users import it before we could wrap it, so our models answer to `hqq_quantized`, which is on
    that list and which PEFT reads nowhere else. A value that is set on a model takes precedence.
    """

    def __get__(self, model: Any, owner: Any = None) -> bool:
        return model is not None and _has_packed_weights(model)
