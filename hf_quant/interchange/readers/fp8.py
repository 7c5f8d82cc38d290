"""FP8 checkpoints: DeepSeek's blocks, AutoFP8's single scales, MXFP8, and FBGEMM's rows.

A scale always multiplies, even where it is named `weight_scale_inv`. The experts may be MXFP4, or
whatever ModelOpt has made of them since.
"""

import re
from collections.abc import Sequence

from hf_quant_kernels.formats.microscaling import BLOCK_SIZE

from ..codes import FLOAT8
from ..stored_model import Stored
from .base import Layer
from .modelopt import KNOWN, Algorithms
from .names import Modules, is_expert, is_in_decoder, require_names
from .scaled import MXFP4, ScaledReader, Storage, fp8
from .settings import check_settings, require_block

ELEMENTS = {
    spelling: name
    for name, dtype in FLOAT8.items()
    for spelling in (name, name[4:], str(dtype)[6:], str(dtype).removeprefix("torch.float8_"))
}
SKIP_LISTS = ("modules_to_not_convert", "ignored_layers")
USUAL_BLOCK = (128, 128)  # Transformers takes this where the settings name none.
# Publishers leave these layers float, and their settings need not say so.
UNLISTED = re.compile(
    r"\.(weights_proj|compressor\.(indexer\.)?(kv|gate)_proj|shared_expert_gate)$"
)
UNLISTED_BY_FAMILY = {
    "mimo_v2_flash": re.compile(r"\.o_proj$"),
    "step3p7": re.compile(r"\.(self_attn|shared_experts)\.|\.mlp\.[a-z]+_proj$"),
}


class Fp8Reader(ScaledReader):
    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        settings, config = stored.quantization, stored.config
        is_mixed = bool(settings.get("quant_algo") or settings.get("quantized_layers"))
        check_settings(
            "quantization_config",
            settings,
            [*SKIP_LISTS, "weight_block_size", "activation_scale_ub", *(KNOWN if is_mixed else ())],
            {
                "fmt": (*ELEMENTS, None),
                "scale_fmt": ("float", "ue8m0", None),
                "expert_dtype": ("fp8", "fp4", None),
            },
        )
        is_mx = str(settings.get("quant_method")).lower() == "mxfp8"
        block = settings.get("weight_block_size") or ((1, BLOCK_SIZE) if is_mx else ())
        block = block and require_block("quantization_config.weight_block_size", block)
        element = ELEMENTS[(settings.get("fmt") or "e4m3").lower()]
        self.label = "block FP8" if block else "FP8"
        self.usual = fp8(block[0], block[1], element) if block else fp8(weights=element)
        self.storages = [self.usual, fp8() if block else fp8(*USUAL_BLOCK), MXFP4]
        self.declared = [self.usual.scheme]
        if str(settings.get("activation_scheme", "dynamic")).lower() != "none":
            self.drop("FP8 activations")
        self.algorithms = Algorithms(self, settings) if is_mixed else None
        if self.algorithms:
            self.storages += self.algorithms.storages
        elif settings.get("kv_cache_scheme"):
            self.drop_cache("FP8")
        places = (settings, config, config.get("text_config") or {})
        self.has_fp4_experts = any(each.get("expert_dtype") == "fp4" for each in places)
        skipped = [name for key in SKIP_LISTS for name in require_names(key, settings.get(key))]
        self.floats = Modules(SKIP_LISTS[0], skipped)
        self.family = str(config.get("model_type"))
        self.unlisted = [UNLISTED]
        if not skipped and self.family in UNLISTED_BY_FAMILY:
            self.unlisted.append(UNLISTED_BY_FAMILY[self.family])

    def expected_storage(self, layer: Layer) -> Storage | None:
        if self.algorithms and (algorithm := self.algorithms.named(layer)):
            return algorithm.storage
        is_unlisted = any(each.search(layer.own_name) for each in self.unlisted)
        if is_unlisted or not is_in_decoder(layer) or layer in self.floats:
            return None
        return MXFP4 if self.has_fp4_experts and is_expert(layer) else self.usual

    def sections(self, layer: Layer, rows: int) -> Sequence[int]:
        # MiMo's keys were quantized a head at a time, and a head is not whole blocks.
        head = self.stored.config.get("head_dim")
        is_by_head = self.family == "mimo_v2_flash" and layer.name.endswith(".k_proj")
        return (rows, head) if is_by_head and head and rows % head == 0 else (rows,)
