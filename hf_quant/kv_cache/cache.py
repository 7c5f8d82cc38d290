"""`QuantizedCache`, and what a model's config can tell of whether it serves that model."""

from typing import Any

from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import LinearAttentionLayer

from hf_quant_kernels.checks import require_choice
from hf_quant_kernels.choose import require_backend
from hf_quant_kernels.formats.cache_codes import CACHE_BITS

from .. import host
from ..config import HfQuantConfig
from ..config.recipe import tidy
from .layers import QUANTIZED_CLASSES, QuantizedLayer, quantize_layer
from .refusal import CacheRefusal


class QuantizedCache(DynamicCache):
    """A cache of keys and values in int8 or int4, for any model. Attention reads its codes.

    Args:
        model_config: The model's `config`.
        format: "int8" or "int4".
        backend: What runs that attention. By default a quantized model's own backend, or "auto".
    """

    def __init__(
        self, model_config: PreTrainedConfig, format: str, *, backend: str | None = None
    ) -> None:
        if not isinstance(model_config, PreTrainedConfig):
            given = type(model_config).__name__
            raise TypeError(f"QuantizedCache takes a model's config, not {given}.")
        self.format = tidy(format)
        require_choice("format", self.format, tuple(CACHE_BITS))
        if backend is None:
            settings = getattr(model_config, "quantization_config", None)
            backend = settings.backend if isinstance(settings, HfQuantConfig) else "auto"
        require_backend(backend)
        require_servable(model_config)
        _require_known_attention(model_config)
        super().__init__(config=model_config)
        self.model_config, self.backend = model_config, backend
        self.adopt(self.layers)
        _apply_patches()

    def adopt(self, layers: list[Any]) -> None:
        """Take the empty layers of a dynamic cache for the same model, with their settings."""
        for layer in layers:
            quantize_layer(layer, self.format, self.backend, model_name(self.model_config))
        self.layers = layers

    @property
    def nbytes(self) -> int:
        """The memory of the keys and values, with their spare room. Other state is not counted."""
        return sum(layer.nbytes for layer in self.layers if isinstance(layer, QuantizedLayer))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _apply_patches()  # an unpickled cache may be this process's first


def _apply_patches() -> None:
    host.ATTENTION_PATCHES.apply()
    host.CACHE_PATCHES.apply()


def model_name(config: PreTrainedConfig) -> str:
    return f"this {config.model_type or type(config).__name__} model"


def require_servable(config: PreTrainedConfig) -> None:
    """Raise if the model's structure rules the cache out. Its first call checks the rest."""
    name = model_name(config)
    if config.is_encoder_decoder:
        raise CacheRefusal(name, "it is an encoder-decoder, whose cross-attention would stay float")
    try:
        classes = {type(layer) for layer in DynamicCache(config=config).layers}
    except (AttributeError, KeyError) as error:
        raise CacheRefusal(name, f"its config describes no dynamic cache ({error})") from None
    for each in classes - QUANTIZED_CLASSES.keys():
        if each is not LinearAttentionLayer and each.__name__ != "DummyLayer":
            raise CacheRefusal(name, f"its cache has layers of the class {each.__name__}")
    if not classes & QUANTIZED_CLASSES.keys():
        raise CacheRefusal(name, "none of its layers keeps keys and values")


def _require_known_attention(config: PreTrainedConfig) -> None:
    name = getattr(config.get_text_config(decoder=True), host.ATTENTION_SETTING, None)
    if name is not None and name not in host.KNOWN_ATTENTION:
        reason = f"its attention implementation is {name!r}, and not 'sdpa' or 'eager'"
        raise CacheRefusal(model_name(config), reason)
