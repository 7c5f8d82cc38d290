"""AMD Quark's MXFP4 and MXFP6 checkpoints.

`weight` is each row's codes as one run of bits, and `weight_scale` an E8M0 byte for 32 of them.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch

from hf_quant_kernels.formats import FAMILIES
from hf_quant_kernels.formats.bitstream import split_stream
from hf_quant_kernels.formats.microscaling import BLOCK_SIZE

from ..codes import Codes, Scheme, groups_for
from ..stored_model import Stored
from .base import Found, Layer, Reader, refuse
from .names import Modules
from .settings import check_scheme, check_settings

# These algorithms change only the stored weights. Others, such as rotations, need work at run time.
FOLDED_ALGORITHMS = ("awq", "smooth", "autosmoothquant", "gptq", "gptaq", "qronos", "autoround")
BLOCKS = {
    "dtype": ("fp4", "fp6_e2m3", "fp6_e3m2"),
    "qscheme": ("per_group",),
    "group_size": (BLOCK_SIZE,),
    "ch_axis": (-1,),
    "scale_format": ("e8m0",),
}
STORED = {**BLOCKS, "is_dynamic": (False, None)}
# Activations are quantized as the model runs, so they must be rounded as hf_quant rounds them.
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

Formats = tuple[str, str | None]  # The weights' format, and the activations'.


class QuarkReader(Reader):
    label = "Quark"
    parts = ("weight_scale", "weight")

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        settings = stored.quantization
        read = ("global_quant_config", "layer_quant_config", "layer_type_quant_config")
        check_settings(
            "quantization_config",
            settings,
            [*read, "quant_method", "version", "exclude", "export", "algo_config"],
            {"quant_mode": ("eager_mode", None)},
        )
        if settings.get("kv_cache_quant_config"):
            self.drop_cache("FP8")
        self.floats = Modules("exclude", settings.get("exclude"))
        check_settings(
            "export",
            settings.get("export"),
            # The last two matter only to a quantized KV cache, which is refused.
            ["pack_method", "kv_cache_group", "min_kv_scale"],
            {"weight_format": ("real_quantized",)},
        )
        algorithms = settings.get("algo_config") or []
        for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
            check_settings("algo_config", algorithm, algorithm, {"name": FOLDED_ALGORITHMS})
        self.default = _formats(read[0], settings.get(read[0]))
        self.by_name, self.by_class = (
            {key: _formats(f"{name}[{key!r}]", each) for key, each in rules.items()}
            for name in read[1:]
            for rules in [settings.get(name) or {}]
        )

    def _formats_of(self, layer: Layer) -> Formats:
        if layer.name in self.by_name:
            return self.by_name[layer.name]
        names = (layer.name, layer.own_name)
        found = [key for key in self.by_name if any(fnmatchcase(name, key) for name in names)]
        # Quark takes the first pattern that matches, but saving may have reordered them.
        if len({self.by_name[key] for key in found}) > 1:
            refuse(layer.name, f"{' and '.join(found)} in layer_quant_config give it two formats")
        by_class = (self.by_class[name] for name in layer.classes if name in self.by_class)
        return self.by_name[found[0]] if found else next(by_class, self.default)

    def _scheme(self, layer: Layer) -> Scheme:
        weights, activations = self._formats_of(layer)
        return Scheme(weights, BLOCK_SIZE, True, "e8m0", activations)

    def expected_scheme(self, layer: Layer) -> Scheme | None:
        return None if layer in self.floats else self._scheme(layer)

    def find(self, layer: Layer) -> Found:
        scheme, columns = self._scheme(layer), layer.columns
        size = -(-columns * FAMILIES[scheme.weights].element.bits // 8)
        rows = len(self.header(layer, "weight", [torch.uint8], None, size))
        self.header(layer, "weight_scale", [torch.uint8], rows, groups_for(columns, BLOCK_SIZE))
        return Found(scheme, rows)

    def matrices(self, layer: Layer, found: Found) -> Iterator[Codes]:
        bits = FAMILIES[found.scheme.weights].element.bits
        codes = split_stream(self.part(layer, "weight"), bits, layer.columns)
        yield Codes(codes, self.part(layer, "weight_scale"))


def _formats(where: str, settings: Any) -> Formats:
    check_scheme(where, settings, ["weight", "input_tensors", "target_device"])
    weights, inputs = settings.get("weight"), settings.get("input_tensors")
    check_scheme(f"{where}.weight", weights, IGNORED, STORED)
    if inputs is not None:
        check_scheme(f"{where}.input_tensors", inputs, IGNORED, DYNAMIC)
    return f"mx{weights['dtype'].lower()}", inputs and f"mx{inputs['dtype'].lower()}"
