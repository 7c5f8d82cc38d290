"""AMD Quark's MXFP4, MXFP6 and FP8 checkpoints.

An MX `weight` is each row's codes as one run of bits, and `weight_scale` an E8M0 byte for 32 of
them. FP8 has a float scale for each row or for the whole matrix.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from hf_quant_kernels.formats.microscaling import BLOCK_SIZE

from ..codes import Scheme
from ..stored_model import Stored
from .base import Layer, refuse
from .names import Modules
from .scaled import ScaledReader, Storage, fp8
from .settings import check_scheme, check_settings, require_object

# These algorithms change only the stored weights. Others, such as rotations, need work at run time.
FOLDED_ALGORITHMS = ("awq", "smooth", "autosmoothquant", "gptq", "gptaq", "qronos", "autoround")
MX, FP8 = ("fp4", "fp6_e2m3", "fp6_e3m2"), ("fp8_e4m3", "fp8_e5m2")
BLOCKS = {
    "dtype": MX,
    "qscheme": ("per_group",),
    "group_size": (BLOCK_SIZE,),
    "ch_axis": (-1,),
    "scale_format": ("e8m0",),
}
ROWS = {"dtype": FP8, "qscheme": ("per_tensor", "per_channel"), "ch_axis": (0, None)}
# Activations are quantized as the model runs, so they are kept only if hf_quant rounds them alike.
DYNAMIC = {
    **BLOCKS,
    "is_dynamic": (True,),
    "scale_calculation_mode": ("even",),
    "round_method": ("half_even",),
}
IGNORED = (
    *("observer_cls", "scale_type", "symmetric", "zero_point_type", "enable_buffer_reuse"),
    *("max_input_numel", "scale_calculation_mode", "round_method"),
)


class QuarkReader(ScaledReader):
    label = "Quark"

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        settings = stored.quantization
        read = ("global_quant_config", "layer_quant_config", "layer_type_quant_config")
        check_settings(
            "quantization_config",
            settings,
            [
                *read,
                "exclude",
                "export",
                "algo_config",
                "kv_cache_quant_config",
                "softmax_quant_spec",
            ],
            {"quant_mode": ("eager_mode", None)},
        )
        check_settings(
            "export",
            settings.get("export"),
            ["pack_method", "kv_cache_group", "min_kv_scale"],
            {"weight_format": ("real_quantized",)},
        )
        algorithms = settings.get("algo_config") or []
        for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
            check_settings("algo_config", algorithm, algorithm, {"name": FOLDED_ALGORITHMS})
        self.has_cache = bool(
            settings.get("kv_cache_quant_config") or settings["export"].get("kv_cache_group")
        )
        self.default = self._storage(read[0], settings.get(read[0]))
        self.by_name, self.by_class = (
            {key: self._storage(f"{name}[{key!r}]", each) for key, each in rules.items()}
            for name in read[1:]
            for rules in [require_object(name, settings.get(name) or {})]
        )
        if settings.get("kv_cache_quant_config"):
            self.drop_cache("quantized")
        if settings.get("softmax_quant_spec"):
            self.drop("quantized attention")
        storages = (self.default, *self.by_name.values(), *self.by_class.values())
        self.declared = [each.scheme for each in storages]
        self.floats = Modules("exclude", settings.get("exclude"))

    def _storage(self, where: str, settings: Any) -> Storage:
        sides = ("input_tensors", "output_tensors")
        check_scheme(where, settings, ["weight", *sides, "target_device"])
        weights, inputs = settings.get("weight"), settings.get("input_tensors")
        limited = {"dtype": (*MX, *FP8), "is_dynamic": (False, None)}
        check_scheme(f"{where}.weight", weights, weights, limited)
        element = weights["dtype"].lower()
        check_scheme(f"{where}.weight", weights, IGNORED, BLOCKS if element in MX else ROWS)
        is_run = isinstance(inputs, dict) and all(inputs.get(k) in v for k, v in DYNAMIC.items())
        if inputs and not is_run:
            self.drop(f"{_kind(inputs)} activations")
        if outputs := settings.get("output_tensors"):
            self.drop("the quantized cache" if self.has_cache else f"{_kind(outputs)} outputs")
        scheme = fp8(weights=element).scheme
        if element in MX:
            scheme = Scheme(f"mx{element}", BLOCK_SIZE, True, "e8m0")
        return Storage(scheme._replace(activations=f"mx{inputs['dtype']}" if is_run else None))

    def _storage_of(self, layer: Layer) -> Storage:
        if layer.name in self.by_name:
            return self.by_name[layer.name]
        found = [key for key in self.by_name if any(fnmatchcase(n, key) for n in layer.names)]
        # Quark takes the first pattern that matches, but saving may have reordered them.
        if len({self.by_name[key] for key in found}) > 1:
            refuse(layer.name, f"{' and '.join(found)} in layer_quant_config give it two formats")
        by_class = (self.by_class[name] for name in layer.classes if name in self.by_class)
        return self.by_name[found[0]] if found else next(by_class, self.default)

    def candidates(self, layer: Layer) -> Sequence[Storage]:
        return [self._storage_of(layer)]

    def expected_storage(self, layer: Layer) -> Storage | None:
        return None if layer in self.floats else self._storage_of(layer)


def _kind(settings: Any) -> str:
    dtype = str(settings.get("dtype")) if isinstance(settings, dict) else "quantized"
    return dtype[:3].upper() if dtype.startswith("fp") else dtype
