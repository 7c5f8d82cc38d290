"""The class that Transformers calls. `loading/`, `checkpoint/` and `restore` do the work."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from . import host
from .checkpoint.card import add_to_card
from .checkpoint.save import describe, with_markers
from .config import QUANT_METHOD, HfQuantConfig
from .entry_points import activate_integrations
from .loading.base import Load
from .loading.prequantized import PrequantizedLoad
from .loading.quantizing import QuantizingLoad
from .nn.module import PackedModule
from .restore import dequantize_model


@register_quantizer(QUANT_METHOD)
class HfQuantQuantizer(HfQuantizer):
    quantization_config: HfQuantConfig

    def __init__(self, quantization_config: HfQuantConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config._checked_copy(), **kwargs)
        self._load: Load | None = None  # only while from_pretrained runs
        if not self.pre_quantized:
            self.quantization_config._manifest = None
            if quantization_config.dequantize:
                raise ValueError(
                    "dequantize=True needs a quantized checkpoint, and this one is float."
                )

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        load = PrequantizedLoad if self.pre_quantized else QuantizingLoad
        self._load = load(
            model,
            self.quantization_config,
            kwargs.get("device_map"),
            kwargs.get("checkpoint_files"),
        )

    def update_weight_conversions(
        self, weight_conversions: list[Any], model: Any = None
    ) -> list[Any]:
        # Modules are converted here, the first hook that is shown how the checkpoint's keys map.
        return self._load.prepare(weight_conversions) if self._load else weight_conversions

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if self._load:  # called again once "auto" has become a map
            self._load.device_map = kwargs["device_map"]

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        return (
            self._load.bytes_per_element(param_name, param) if self._load else param.element_size()
        )

    def param_needs_quantization(
        self, model: PreTrainedModel, param_name: str, **kwargs: Any
    ) -> bool:
        return isinstance(self._load, QuantizingLoad) and param_name in self._load.plan.layouts

    def get_quantize_ops(self) -> host.LoadOperation:
        assert isinstance(self._load, QuantizingLoad)
        return host.LoadOperation(self._load.convert)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        assert self._load is not None
        load, self._load = self._load, None
        load.finish()
        self.attach(model)

    def attach(self, model: nn.Module) -> None:
        """Mark each model within `model` that has packed weights, so that any can be saved."""
        activate_integrations()
        self.quantization_config = self.quantization_config._checked_copy(keep_data=False)
        marked: list[str] = []
        vars(model)["hf_quantizer"] = self
        for prefix, submodel in host.submodels(model):
            if not any(isinstance(module, PackedModule) for module in submodel.modules()):
                if submodel is model:
                    dequantize_model(model)  # nothing was quantized, so it is a plain float model
                continue
            host.mark_quantized(submodel, self, add_to_card)
            if not any(map(prefix.startswith, marked)):
                self._record(submodel)
            marked.append(prefix)

    def _record(self, model: PreTrainedModel) -> HfQuantConfig:
        """Write into the model's config what its modules hold now."""
        for _, submodel in host.submodels(model):
            vars(submodel.config).pop("quantization_config", None)
        config = self.quantization_config._checked_copy()
        config._manifest = describe(model)
        model.config.quantization_config = config
        return config

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Any, dict[str, str]]:
        manifest = self._record(model)._manifest or {}
        given = host.state_dict_passed_to_save()
        return with_markers(model.state_dict() if given is None else given, manifest), {}

    def dequantize(
        self, model: PreTrainedModel, dtype: torch.dtype | None = None
    ) -> PreTrainedModel:
        dequantize_model(model, dtype)
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
