"""GPTQ checkpoints, from GPTQModel, AutoGPTQ, Optimum and AutoRound.

`qweight` [K * bits / 32, N] runs along the inputs, and `qzeros` [groups, N * bits / 32] along the
outputs. The format "gptq" stores each zero less one; "gptq_v2" stores it as it is.
"""

from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels.formats import PackedWeight
from hf_quant_kernels.formats.bitstream import split_stream, words_for

from ..codes import groups_for
from ..stored_model import StoredModel
from .base import (
    FLOATS,
    Layer,
    Reader,
    check_settings,
    pack_layer,
    refuse,
    require_group_order,
    require_group_size,
)

BITS = (2, 3, 4, 8)
FORMATS = ("gptq", "gptq_v2", None)
# These settings say how the numbers were picked, or which kernels to use. None changes the weights.
IGNORED = """quant_method method meta lm_head desc_act static_groups act_group_aware true_sequential
    damp_percent damp_auto_increment mse dataset tokenizer batch_size pad_token_id model_seqlen
    max_input_length cache_block_outputs block_name_to_quantize module_name_preceding_first_block
    modules_in_block_to_quantize modules_to_not_convert model_name_or_path model_file_base_name
    backend use_exllama disable_exllama exllama_config use_cuda_fp16 do_fuse fuse_max_seq_len
    modules_to_fuse provider autoround_version iters lr minmax_lr nsamples seqlen amp scale_dtype
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps
    low_gpu_mem_usage to_quant_block_names""".split()  # noqa: SIM905
PLAIN_INTEGERS = {"pack_dtype": ("int32", None), "data_type": ("int", None)}


class GptqReader(Reader):
    parts = ("qweight", "scales", "qzeros", "g_idx")

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        settings = stored.quantization
        limited: dict[str, tuple[Any, ...]] = {"format": FORMATS, "checkpoint_format": FORMATS}
        limited |= {"bits": BITS, "sym": (True, False, None), **PLAIN_INTEGERS}
        check_settings(
            "quantization_config", settings, [*IGNORED, "group_size", "dynamic"], limited
        )
        # `dynamic` gives some layers other settings. A layer's tensors show which variant it has,
        # so the patterns need not be matched.
        self.variants = [settings]
        for pattern, changes in (settings.get("dynamic") or {}).items():
            limited = {"bits": (*BITS, None), "sym": (True, False, None), **PLAIN_INTEGERS}
            if not pattern.startswith("-:"):  # That prefix marks layers that are left float.
                check_settings(f"dynamic[{pattern!r}]", changes, [*IGNORED, "group_size"], limited)
                self.variants.append(settings | changes)
        for variant in self.variants:
            require_group_size("quantization_config.group_size", variant.get("group_size"))
        self.is_symmetric = all(variant.get("sym") for variant in self.variants)
        stored_as = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        self.stores_less_one = stored_as.lower() == "gptq"
        self.is_from_gptqmodel = "gptqmodel:" in str((settings.get("meta") or {}).get("quantizer"))

    def read(self, layer: Layer) -> PackedWeight:
        words, rows = self.part(layer, "qweight", [torch.int32], None, None).shape
        stored_groups = len(self.part(layer, "scales", FLOATS, None, rows))
        columns, order = layer.columns, None
        if self.has(layer, "g_idx"):
            order = self.part(layer, "g_idx", [torch.int32, torch.int64], columns)
        elif any(each.get("desc_act") and not each.get("static_groups") for each in self.variants):
            refuse(layer.name, "the config has desc_act, but its g_idx is missing")

        def misfit(variant: dict[str, Any]) -> tuple[bool, bool, bool]:
            size = variant["group_size"]
            return (
                words_for(columns, variant["bits"]) != words,
                groups_for(columns, size) != stored_groups,
                order is not None and int((order == 0).sum()) != size,
            )

        variant = min(self.variants, key=misfit)
        bits, size = int(variant["bits"]), variant["group_size"]
        groups = groups_for(columns, size)
        qweight = self.part(layer, "qweight", [torch.int32], words_for(columns, bits), rows)
        scales = self.part(layer, "scales", FLOATS, groups, rows)
        qzeros = self.part(layer, "qzeros", [torch.int32], groups, words_for(rows, bits))
        if order is not None:
            require_group_order(f"{layer.name}.g_idx", order, size)
        zeros = self._zeros(layer, qzeros, bits, rows).T
        # For a symmetric layer, some tools read the stored zero points and others assume the
        # middle code, so the two must agree.
        if self.is_symmetric and (zeros != 1 << (bits - 1)).any():
            refuse(
                f"{layer.name}.qzeros",
                f"the config has sym, but the zero points are not all {1 << (bits - 1)}. Its "
                "checkpoint_format may be wrong",
            )
        codes = split_stream(qweight.T, bits, columns)
        return pack_layer(
            layer, f"int{bits}", size, codes, scales.T, None if self.is_symmetric else zeros
        )

    def _zeros(self, layer: Layer, qzeros: Tensor, bits: int, rows: int) -> Tensor:
        stored, largest = split_stream(qzeros, bits, rows), (1 << bits) - 1
        if not self.stores_less_one:
            return stored
        if not (stored == largest).any():
            return stored + 1
        # A zero point of 0 was stored as -1, and each tool wraps that round in its own way.
        if not self.is_from_gptqmodel or bits == 3:
            refuse(
                f"{layer.name}.qzeros",
                "it holds zero points that overflowed in the 'gptq' format, which that format's "
                "own readers decode in different ways. Use a symmetric or a 'gptq_v2' checkpoint",
            )
        # GPTQModel subtracts from whole words, so one field borrows from the next.
        ones = 0xFFFFFFFF // largest
        return split_stream((qzeros.long() + ones).int(), bits, rows)
