"""GPTQ checkpoints, from GPTQModel, AutoGPTQ, Optimum and AutoRound.

`qweight` [K * bits / 32, N] runs along the inputs, and `qzeros` [groups, N * bits / 32] along the
outputs. The format "gptq" stores each zero less one; "gptq_v2" stores it as it is.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels.formats import Format
from hf_quant_kernels.formats.bitstream import split_stream, words_for

from ..codes import Codes, Scheme, dtype_name, groups_for
from ..stored_model import Stored
from .base import FLOATS, REORDERED, Found, Layer, Reader, not_exact, refuse
from .names import Modules, compile_pattern, is_head, is_in_decoder, matches
from .settings import check_settings, require_group_size, require_object

BITS = (2, 3, 4, 8)
FORMATS = ("gptq", "gptq_v2", None)
# These could pass for settings that change the weights. They only say how the numbers were picked,
# which layers were, which kernels to use, or how activations are rounded.
IGNORED = """meta dataset tokenizer model_name_or_path model_file_base_name backend exllama_config
    modules_to_not_convert modules_in_block_to_quantize modules_to_fuse pack_impl scale_dtype
    act_bits act_group_size act_sym""".split()  # noqa: SIM905
PLAIN_INTEGERS = {"pack_dtype": ("int32", None), "data_type": ("int", None)}


class Variant(NamedTuple):
    """The settings that may differ between layers."""

    bits: int
    group_size: int
    is_reordered: bool = False


class GptqLayoutReader(Reader):
    """Reads GPTQ's tensors. A subclass reads the settings, which each tool writes its own way."""

    parts: tuple[str, ...] = ("qweight", "scales", "qzeros", "g_idx")
    variants: list[Variant]
    is_symmetric: bool
    stores_less_one: bool
    is_from_gptqmodel = False

    def expected_variant(self, layer: Layer) -> Variant | None:
        """The variant that the settings give a layer, or None if they leave it float."""
        raise NotImplementedError

    def expected_scheme(self, layer: Layer) -> Scheme | None:
        variant = self.expected_variant(layer)
        return variant and self._scheme(variant, "float16")

    def expected_format(self, layer: Layer) -> Format | None:
        if (variant := self.expected_variant(layer)) and _is_reordered(variant, layer):
            not_exact(layer.name, REORDERED)
        return super().expected_format(layer)

    def _scheme(self, variant: Variant, scale_dtype: str) -> Scheme:
        return Scheme(f"int{variant.bits}", variant.group_size, self.is_symmetric, scale_dtype)

    def variant_of(self, layer: Layer, words: int | None, groups: int) -> Variant:
        """The variant that fits a layer's tensors. Its name decides only if several do, as a
        tool may have known the layer by another name."""
        if len(self.variants) == 1:
            return self.variants[0]
        expected = self.expected_variant(layer)
        return min(
            self.variants,
            key=lambda each: (
                words not in (None, words_for(layer.columns, each.bits)),
                groups_for(layer.columns, each.group_size) != groups,
                each != expected,
            ),
        )

    def find(self, layer: Layer) -> Found:
        words, rows = self.header(layer, "qweight", [torch.int32], None, None).shape
        scales = self.header(layer, "scales", FLOATS, None, rows)
        variant = self.variant_of(layer, words, len(scales))
        groups = groups_for(layer.columns, variant.group_size)
        self.header(layer, "qweight", [torch.int32], words_for(layer.columns, variant.bits), rows)
        self.header(layer, "scales", FLOATS, groups, rows)
        self.header(layer, "qzeros", [torch.int32], groups, words_for(rows, variant.bits))
        scheme = self._scheme(variant, dtype_name(scales.dtype))
        if self.has(layer, "g_idx"):
            self.header(layer, "g_idx", [torch.int32, torch.int64], layer.columns)
        if not _is_reordered(variant, layer):
            return Found(scheme, rows)
        if not self.has(layer, "g_idx"):
            refuse(layer.name, "the config has desc_act, but its g_idx is missing")
        return Found(scheme, rows, obstacle=self.reordering(layer, "g_idx", scheme))

    def matrices(self, layer: Layer, found: Found) -> Iterator[Codes]:
        bits = int(found.scheme.weights.removeprefix("int"))
        zeros = self._zeros(layer, bits, found.rows)
        yield Codes(
            split_stream(self.part(layer, "qweight").T, bits, layer.columns),
            self.part(layer, "scales").T,
            None if zeros is None else zeros.T,
            order=self.order(layer, "g_idx", found.scheme),
        )

    def _zeros(self, layer: Layer, bits: int, rows: int) -> Tensor | None:
        qzeros = self.part(layer, "qzeros")
        stored, largest, middle = split_stream(qzeros, bits, rows), (1 << bits) - 1, 1 << (bits - 1)
        if self.is_symmetric:
            # Servers assume the middle code and other readers do not, so the two must agree. Some
            # writers store that code as it is, even in the format that stores one less.
            if not any((stored == middle - less).all() for less in {0, int(self.stores_less_one)}):
                refuse(
                    f"{layer.name}.qzeros",
                    f"the config has sym, but the zero points are not all {middle}. Its "
                    "checkpoint_format may be wrong",
                )
            return None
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


class GptqReader(GptqLayoutReader):
    label = "GPTQ"

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        settings, free = stored.quantization, [*IGNORED, "group_size"]
        limited: dict[str, tuple[Any, ...]] = {"sym": (True, False, None), **PLAIN_INTEGERS}
        formats = dict.fromkeys(("format", "checkpoint_format"), FORMATS)
        check_settings(
            "quantization_config",
            settings,
            [*free, "dynamic"],
            {"bits": BITS, **limited, **formats},
        )
        drop_activations(self, settings)
        # `dynamic` gives some layers other settings, and the first pattern that matches counts.
        merged, self.rules = [settings], []
        for pattern, changes in require_object("dynamic", settings.get("dynamic") or {}).items():
            variant = None
            if not pattern.startswith("-:"):  # That prefix marks layers that are left float.
                where = f"dynamic[{pattern!r}]"
                check_settings(where, changes, free, {"bits": (*BITS, None), **limited})
                merged.append(settings | changes)
                variant = _variant(merged[-1])
            expression = pattern.removeprefix("-:").removeprefix("+:")
            self.rules.append((compile_pattern("dynamic", expression), variant))
        self.variants = list(dict.fromkeys(map(_variant, merged)))
        self.is_symmetric = all(each.get("sym") for each in merged)
        stored_as = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        self.stores_less_one = stored_as.lower() == "gptq"
        self.is_from_gptqmodel = "gptqmodel:" in str(settings.get("meta"))
        self.floats = Modules("modules_to_not_convert", settings.get("modules_to_not_convert"))
        steps = settings.get("modules_in_block_to_quantize") or []
        listed = [name for step in steps for name in (step if isinstance(step, list) else [step])]
        self.listed = Modules("modules_in_block_to_quantize", listed) if listed else None

    def expected_variant(self, layer: Layer) -> Variant | None:
        if is_head(layer):
            is_quantized = self.stored.quantization.get("lm_head")
        else:
            is_quantized = is_in_decoder(layer) and (self.listed is None or layer in self.listed)
        if not is_quantized or layer in self.floats:
            return None
        found = (variant for pattern, variant in self.rules if matches([pattern], layer))
        return next(found, self.variants[0])


def drop_activations(reader: Reader, settings: dict[str, Any]) -> None:
    """Note the quantized activations that AutoRound may record."""
    bits = settings.get("act_bits")
    if isinstance(bits, int) and 0 < bits < 16:
        reader.drop(f"{bits}-bit activations")


def _variant(settings: dict[str, Any]) -> Variant:
    size = require_group_size("quantization_config.group_size", settings.get("group_size"))
    is_reordered = bool(settings.get("desc_act")) and not settings.get("static_groups")
    return Variant(int(settings["bits"]), size, is_reordered)


def _is_reordered(variant: Variant, layer: Layer) -> bool:
    return variant.is_reordered and groups_for(layer.columns, variant.group_size) > 1
