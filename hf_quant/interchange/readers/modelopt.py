"""NVIDIA ModelOpt's checkpoints, with the settings of config.json or of hf_quant_config.json.

`quant_algo` names one algorithm, or `quantized_layers` one for each layer. NVFP4's scales are
multiplied by `weight_scale_2`. AWQ and SmoothQuant multiply the inputs by `pre_quant_scale`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hf_quant_kernels.formats import PER_ROW, Format
from hf_quant_kernels.formats.microscaling import BLOCK_SIZE

from ..codes import Scheme
from ..stored_model import Stored
from .base import Layer, Reader, not_exact, refuse
from .names import Modules, is_expert
from .scaled import MXFP4, SMOOTHED, ScaledReader, Storage, fp8, nvfp4
from .settings import check_scheme, check_settings, number_kind, require_group_size, require_object


def _int4(size: int | None) -> Storage:
    return Storage(Scheme("int4", size or 128))


def _fp8_blocks(size: int | None) -> Storage:
    return fp8(size or 128, size or 128)


def _nvfp4(size: int | None) -> Storage:
    return nvfp4(size or 16)


INT8 = Storage(Scheme("int8", PER_ROW))
# Each algorithm's storage, given its group size if the settings have one, and its activations.
ALGORITHMS: dict[str, tuple[Callable[[int | None], Storage], str | None]] = {
    "fp8": (lambda _: fp8(), "FP8"),
    "fp8_per_channel_per_token": (lambda _: fp8(), "FP8"),
    "fp8_pb_wo": (_fp8_blocks, None),
    "fp8_block_scales": (_fp8_blocks, "FP8"),
    "mxfp8": (lambda _: fp8(1, BLOCK_SIZE), "FP8"),
    "nvfp4": (_nvfp4, "FP4"),
    "w4a16_nvfp4": (_nvfp4, None),
    "nvfp4_awq": (_nvfp4, "FP4"),
    "mxfp4": (lambda _: MXFP4, "FP4"),
    "w4a16_mxfp4": (lambda _: MXFP4, None),
    "w4a8_mxfp4_fp8": (lambda _: MXFP4, "FP8"),
    "w8a16": (lambda _: INT8, None),
    "w8a8_sq_per_channel": (lambda _: INT8, "int8"),
    "w4a16_awq": (_int4, None),
    "w4a8_awq": (_int4, "FP8"),
}
MIXED = "mixed_precision"
OF_A_LAYER = ("quant_algo", "group_size", "pre_quant_scale")
CACHE = ("kv_cache_scheme", "kv_cache_quant_algo")
KNOWN = (
    *(*OF_A_LAYER, *CACHE, "kv_cache_quantized_layers", "producer"),
    *("config_groups", "quantized_layers", "moe_quant_algo", "ignore", "exclude_modules"),
)


class Algorithm(NamedTuple):
    storage: Storage
    is_smoothed: bool


class Algorithms:
    """The algorithms that ModelOpt's settings name. Making this tells `reader` what is dropped."""

    def __init__(self, reader: Reader, settings: dict[str, Any]) -> None:
        self._reader = reader
        groups = require_object("config_groups", settings.get("config_groups") or {})
        for name, group in groups.items():
            _check_group(f"config_groups.{name}", group)
        layers = require_object("quantized_layers", settings.get("quantized_layers") or {})
        self._by_name = {
            name: self._algorithm(f"quantized_layers[{name!r}]", each)
            for name, each in layers.items()
        }
        self._names = Modules("quantized_layers", list(layers))
        shared = {key: settings.get(key) for key in OF_A_LAYER}
        self.usual = self._of_experts = None
        if experts := settings.get("moe_quant_algo"):
            self._of_experts = self._algorithm("moe_quant_algo", shared | {"quant_algo": experts})
        if str(settings.get("quant_algo") or MIXED).lower() != MIXED:
            self.usual = self._algorithm("quantization_config", shared)
        found = (self.usual, self._of_experts, *self._by_name.values())
        self.all = [each for each in dict.fromkeys(found) if each]
        self.storages = list(dict.fromkeys(each.storage for each in self.all))
        if not self.all:
            refuse("quantization_config", "neither quant_algo nor quantized_layers names a format")
        if cache := next(filter(None, map(settings.get, CACHE)), None):
            reader.drop_cache("quantized" if cache == MIXED.upper() else number_kind(cache))

    def _algorithm(self, where: str, settings: Any) -> Algorithm:
        check_scheme(where, settings, OF_A_LAYER, {"quant_algo": tuple(ALGORITHMS)})
        name, size = settings["quant_algo"].lower(), settings.get("group_size")
        storage, activations = ALGORITHMS[name]
        if activations:
            self._reader.drop(f"{activations} activations")
        size = require_group_size(f"{where}.group_size", size) if size else None
        is_smoothed = name.endswith("_awq") or "_sq_" in name
        return Algorithm(
            storage(size), is_smoothed and settings.get("pre_quant_scale") is not False
        )

    def named(self, layer: Layer) -> Algorithm | None:
        """The algorithm that the settings give this layer in particular."""
        if entry := self._names.entry_of(layer):
            return self._by_name[entry]
        return self._of_experts if is_expert(layer) else None


class ModelOptReader(ScaledReader):
    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        settings = dict(stored.quantization)
        settings |= require_object("quantization", settings.pop("quantization", {}))
        check_settings("quantization_config", settings, KNOWN)
        self.algorithms = Algorithms(self, settings)
        self.storages = self.algorithms.storages
        self.declared = [each.scheme for each in self.storages]
        name = settings["quant_algo"].upper() if self.algorithms.usual else "mixed"
        self.label = f"ModelOpt {name}"
        self.floats = Modules("ignore", settings.get("ignore") or settings.get("exclude_modules"))

    def _expected(self, layer: Layer) -> Algorithm | None:
        named, usual = self.algorithms.named(layer), self.algorithms.usual
        return named or (None if usual is None or layer in self.floats else usual)

    def expected_storage(self, layer: Layer) -> Storage | None:
        algorithm = self._expected(layer)
        return algorithm and algorithm.storage

    def candidates(self, layer: Layer) -> Sequence[Storage]:
        named = self.algorithms.named(layer) if len(self.storages) > 1 else None
        return [named.storage] if named else self.storages

    def expected_format(self, layer: Layer) -> Format | None:
        if (algorithm := self._expected(layer)) and algorithm.is_smoothed:
            not_exact(layer.name, SMOOTHED)
        return super().expected_format(layer)

    def require_exact(self) -> None:
        if all(each.is_smoothed for each in self.algorithms.all):
            not_exact(f"this {self.label} checkpoint", SMOOTHED)
        super().require_exact()


def is_modelopt(settings: dict[str, Any]) -> bool:
    """Whether settings without a `quant_method` are ModelOpt's."""
    inner = settings.get("quantization")
    return "quant_algo" in settings or (isinstance(inner, dict) and "quant_algo" in inner)


def _check_group(where: str, group: Any) -> None:
    """The groups repeat what the algorithms say, in compressed-tensors' words."""
    check_settings(where, group, ["targets", "weights", "input_activations", "pre_quant_scale"])
    described = ("num_bits", "type", "group_size", "strategy", "block_structure", "symmetric")
    check_scheme(f"{where}.weights", group.get("weights") or {}, described)
