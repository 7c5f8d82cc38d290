"""The hooks that Transformers calls. `loading/`, `checkpoint/` and `nn/restore.py` do the work."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from hf_quant_kernels.triton import why_unavailable

from . import fusion, host, kv_cache
from .checkpoint.save import write_record
from .checkpoint.save_pretrained import card_writer, state_for_current_save
from .config import QUANT_METHOD, HfQuantConfig
from .config.stored import warn_of_ignored_request
from .host.entry_points import activate_integrations
from .interchange.importing import settings_beside, settings_to_import, start_import
from .loading.base import Load
from .loading.packing import PackingLoad
from .loading.prequantized import PrequantizedLoad
from .loading.quantizing import QuantizingLoad
from .nn import counting, resizing  # noqa: F401 (they register their wrappers)
from .nn.module import holds_packed
from .nn.restore import dequantize_model
from .nn.sites import find_sites
from .nn.ties import link_tied_slots
from .plan.roles import Role, find_roles


@register_quantizer(QUANT_METHOD)
class HfQuantQuantizer(HfQuantizer):
    quantization_config: HfQuantConfig
    # These are set only while `from_pretrained` runs.
    _start_load: Callable[[list[Any]], Load] | None = None
    _load: Load | None = None
    _stored_settings: dict[str, Any] | None = None  # Those of a checkpoint that is to be imported.
    _has_task_head = False
    origin: host.Origin | None = None  # A pushed card takes its licence and base model from there.

    def __init__(self, quantization_config: HfQuantConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config.checked_copy(), **kwargs)
        if not self.pre_quantized:
            self.quantization_config.manifest = None

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        if not self.pre_quantized:
            kv_cache.require_generating_model(model, self.quantization_config)
        self.origin = host.lasting_origin(model, kwargs.get("checkpoint_files"))
        files, stored = kwargs.get("checkpoint_files"), vars(self).pop("_stored_settings", None)
        load: Callable[..., Load] = PrequantizedLoad if self.pre_quantized else QuantizingLoad
        if not self.pre_quantized and (stored := stored or settings_beside(model, files)):
            load = functools.partial(start_import, stored)
        elif not self.pre_quantized and self.quantization_config.dequantize:
            raise ValueError("dequantize=True needs a quantized checkpoint, and this one is float.")
        self._start_load = functools.partial(
            load, model, self.quantization_config, kwargs.get("device_map"), files
        )

    def update_weight_conversions(
        self, weight_conversions: list[Any], model: Any = None
    ) -> list[Any]:
        # The load starts here, in the first hook that is shown how the checkpoint's keys map.
        if self._start_load is None:
            return weight_conversions
        start, self._start_load = self._start_load, None
        self._load = start(weight_conversions)
        self._load.prepare()
        return self._load.conversions

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if self._load:  # Transformers calls this again once "auto" has become a map.
            self._load.device_map = kwargs["device_map"]

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        return self._load.limit_memory(max_memory) if self._load else max_memory

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        return (
            self._load.bytes_per_element(param_name, param) if self._load else param.element_size()
        )

    def param_needs_quantization(
        self, model: PreTrainedModel, param_name: str, **kwargs: Any
    ) -> bool:
        return isinstance(self._load, PackingLoad) and param_name in self._load.plan.layouts

    def get_quantize_ops(self) -> host.LoadOperation:
        assert isinstance(self._load, PackingLoad)
        return self._load.hooks.operation(self._load.convert)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        load, self._load = self._load, None
        if load is None:
            raise host.HostError.about(
                "transformers", "from_pretrained did not call update_weight_conversions"
            )
        load.hooks.require_both_ran()
        load.finish()
        self.quantization_config = load.config
        self.attach(model)

    def attach(self, model: nn.Module) -> None:
        """Mark each model within `model` that has packed weights, so that any can be saved.

        This also sets up fused generation, for what the model holds now.
        """
        activate_integrations()
        self._follow_cache_setting()
        self.quantization_config = self.quantization_config.checked_copy(keep_data=False)
        self.origin = self.origin or host.lasting_origin(model)
        link_tied_slots(model)
        self._has_task_head = Role.TASK_HEAD in find_roles(model, find_sites(model)).values()
        marked: list[str] = []
        host.set_quantizer(model, self)
        for prefix, submodel in host.submodels(model):
            if not holds_packed(submodel):
                if submodel is model:
                    dequantize_model(model)  # Nothing was quantized, so it is a plain float model.
                continue
            host.mark_quantized(submodel, self, card_writer(self))
            if not any(map(prefix.startswith, marked)):
                write_record(submodel, self.quantization_config)
            marked.append(prefix)
        fusion.remove(model)
        if self.quantization_config.fused:
            fusion.install(model, self.quantization_config.backend)

    def _follow_cache_setting(self) -> None:
        if self.quantization_config.cache_format:
            host.CACHE_PATCHES.apply()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._follow_cache_setting()  # an unpickled model may be this process's first

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Any, dict[str, str]]:
        return state_for_current_save(model, self.quantization_config), {}

    def dequantize(
        self, model: PreTrainedModel, dtype: torch.dtype | None = None
    ) -> PreTrainedModel:
        dequantize_model(model, dtype)
        fusion.remove(model)
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        """Whether Trainer accepts the model without an adapter. A float head is worth training
        alone, whereas the user of any other model has most likely forgotten the adapter."""
        return self._has_task_head

    @property
    def is_compileable(self) -> bool:
        """Whether `generate` may compile the model. On a GPU that ends in a CUDA graph, which
        cannot hold the `torch` backend, as that copies from the host and may wait for the GPU."""
        if not torch.cuda.is_initialized():
            return True
        backend, device = self.quantization_config.backend, torch.cuda.current_device()
        if backend == "auto":
            return why_unavailable(torch.device("cuda", device)) is None
        return backend != "torch"


@host.CONFIG_PATCHES.wraps("get_hf_quantizer")
def _pick_quantizer(
    original: Callable[..., Any],
    config: PreTrainedConfig,
    quantization_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Let an `HfQuantConfig` that is passed to `from_pretrained` take any checkpoint."""
    asked = quantization_config
    if isinstance(asked, dict) and asked.get("quant_method") == QUANT_METHOD:
        asked = HfQuantConfig.from_dict(asked)
    if not isinstance(asked, HfQuantConfig):
        return original(config, quantization_config, *args, **kwargs)
    stored = settings_to_import(config, asked)
    if stored is None:
        with warn_of_ignored_request(config, asked):
            return original(config, asked, *args, **kwargs)
    host.mark_config_float(config)
    quantizer, *rest = original(config, asked, *args, **kwargs)
    quantizer._stored_settings = stored
    return (quantizer, *rest)


host.CONFIG_PATCHES.apply()
