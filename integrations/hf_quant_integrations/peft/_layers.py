"""The places where PEFT would take a quantized layer for a float one, or for another library's."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from hf_quant import host
from hf_quant.host.patches import PEFT_PATCHES
from hf_quant.nn.counting import uncounted_weights, with_a_float_first
from hf_quant.nn.module import PackedModule, holds_packed
from hf_quant.nn.restore import dequantize_model


@PEFT_PATCHES.replaces("BaseTunerLayer.weight")
def _float_weight(original: Any) -> property:
    def weight(layer: BaseTunerLayer) -> Tensor:
        base: Any = layer.get_base_layer()
        return base.weight if isinstance(base, PackedModule) else original.fget(layer)

    return property(weight)


@PEFT_PATCHES.wraps("ModulesToSaveWrapper.update")
def _update_module_to_save(
    original: Callable[..., None],
    wrapper: Any,
    adapter_name: str,
    tied_module: nn.Module | None = None,
    **kwargs: Any,
) -> None:
    """A module that is to be trained in full is copied, and the copy must be float."""
    is_new = adapter_name not in wrapper.modules_to_save and tied_module is None
    if is_new and holds_packed(wrapper.original_module):
        trained = copy.deepcopy(wrapper.original_module)
        dequantize_model(trained)
        wrapper.modules_to_save[adapter_name] = trained
    original(wrapper, adapter_name, tied_module=tied_module, **kwargs)


@PEFT_PATCHES.wraps("get_embedding_layer_name")
def _embedding_to_save(
    original: Callable[..., str | None], model: nn.Module, layer: Any, *args: Any, **kwargs: Any
) -> str | None:
    """Keep a packed embedding out of a saved adapter.

    PEFT saves a targeted embedding in case it was resized, and resizing makes a packed one float.
    """
    base = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
    if isinstance(base, nn.Module) and holds_packed(base):
        return None
    return original(model, layer, *args, **kwargs)


@PEFT_PATCHES.wraps("prepare_model_for_kbit_training")
def _prepare_for_training(
    original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """Have PEFT prepare any model with packed layers as a quantized one.

    It would otherwise ignore `use_gradient_checkpointing`, and cast the other layers to float32.
    """
    if not holds_packed(model):
        return original(model, *args, **kwargs)
    with host.replaced(model, "hqq_quantized", True):
        return original(model, *args, **kwargs)


@PEFT_PATCHES.wraps("ShadowModel._init_shadow_backbone")
def _init_shadow(original: Callable[..., None], tuner: Any, *args: Any, **kwargs: Any) -> None:
    with _a_float_first(tuner.model):
        original(tuner, *args, **kwargs)


@PEFT_PATCHES.wraps("XLoraClassifier.__init__")
def _init_classifier(
    original: Callable[..., None], classifier: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> None:
    with _a_float_first(model):
        original(classifier, model, *args, **kwargs)


def _a_float_first(model: nn.Module) -> AbstractContextManager[Any]:
    own = model.parameters

    def parameters(recurse: bool = True) -> Iterator[nn.Parameter]:
        return with_a_float_first(own(recurse))

    return host.replaced(model, "parameters", parameters)


@PEFT_PATCHES.wraps("PeftModel.get_nb_trainable_parameters")
@PEFT_PATCHES.wraps("PeftMixedModel.get_nb_trainable_parameters")
def _count_parameters(
    original: Callable[..., tuple[int, int]], model: nn.Module
) -> tuple[int, int]:
    trainable, total = original(model)
    return trainable, total + uncounted_weights(model)
