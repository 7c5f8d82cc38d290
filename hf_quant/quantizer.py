"""The class that Transformers calls. `loading/`, `checkpoint/` and `restore` do the work."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from . import host
from .checkpoint.card import add_to_card
from .checkpoint.save import describe, drop_lone_markers, with_markers
from .config import QUANT_METHOD, HfQuantConfig
from .host.entry_points import activate_integrations
from .loading.base import Load
from .loading.prequantized import PrequantizedLoad
from .loading.quantizing import QuantizingLoad
from .nn.module import PackedModule
from .nn.restore import dequantize_model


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

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        refinement = self._load.refinement if isinstance(self._load, QuantizingLoad) else None
        room = refinement.workspace_bytes() if refinement else 0
        return {
            device: max(size - room, 0) if room and isinstance(device, int) else size
            for device, size in max_memory.items()
        }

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
        _clear_nested_configs(model)
        config = self.quantization_config._checked_copy()
        config._manifest = describe(model)
        model.config.quantization_config = config
        return config

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Any, dict[str, str]]:
        config = self._record(model)
        manifest, aliases = config._manifest or {}, {}
        # The class of one tower reads only its nested config, and may know only a float
        # checkpoint's names.
        if towers := list(host.nested_configs(model.config)):
            aliases = host.original_names(model, manifest)
        for tower in towers:
            tower.quantization_config = config
        given = host.state_dict_passed_to_save()
        return with_markers(model.state_dict() if given is None else given, manifest, aliases), {}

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


def _clear_nested_configs(model: PreTrainedModel) -> None:
    for config in host.nested_configs(model.config):
        vars(config).pop("quantization_config", None)


@contextlib.contextmanager
def _saving(model: PreTrainedModel) -> Iterator[None]:
    """Make any model's save describe what it holds, however its modules came to be packed."""
    method = vars(model).get("quantization_method")
    with contextlib.ExitStack() as stack:
        if not any(isinstance(module, PackedModule) for module in model.modules()):
            if _has_our_record(model):  # built from a quantized model's config, or emptied since
                host.mark_float(model)
        elif method == QUANT_METHOD:
            stack.callback(_clear_nested_configs, model)
        elif method is None:
            stack.enter_context(
                host.marked_for_one_save(model, _part_quantizer(model), add_to_card)
            )
        else:
            raise ValueError(f"A model quantized by both hf_quant and {method} cannot be saved.")
        yield


def _has_our_record(model: PreTrainedModel) -> bool:
    configs = (model.config, *host.nested_configs(model.config))
    records = (vars(config).get("quantization_config") for config in configs)
    return any(
        isinstance(record, dict | HfQuantConfig) and record.get("quant_method") == QUANT_METHOD
        for record in records
    )


def _part_quantizer(model: nn.Module) -> HfQuantQuantizer:
    """That of the first quantized part. Layers that were taken out of a model come with none."""
    for module in model.modules():
        if isinstance(quantizer := vars(module).get("hf_quantizer"), HfQuantQuantizer):
            return quantizer
    layout = next(iter(describe(model).values()))
    return HfQuantQuantizer(HfQuantConfig(layout.format.weights), pre_quantized=False)


host.extend_every_model(_saving, drop_lone_markers)
