"""Intel AutoRound's own format: GPTQ's or AWQ's tensors, as `packing_format` says.

`extra_config` gives some layers other settings, by name or by regular expression.
"""

import re
from collections.abc import Iterator
from typing import Any

from ..codes import Codes
from ..stored_model import Stored
from .awq import AwqReader, awq_codes, find_awq
from .base import FLOATS, Found, Layer, refuse
from .gptq import BITS, IGNORED, PLAIN_INTEGERS, GptqLayoutReader, Variant, drop_activations
from .names import Modules, compile_pattern, is_in_decoder, require_names
from .settings import check_settings, require_group_size, require_object

LESS_ONE, AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"
PACKINGS = (LESS_ONE, AWQ, "auto_round", "auto_round:gptqmodel")
BLOCK_LISTS = ("block_name_to_quantize", "to_quant_block_names")
PLAIN_NAME = re.compile(r"[\w.]+")


class AutoRoundReader(GptqLayoutReader):
    label = "AutoRound"

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        settings = stored.quantization
        # Old releases give the packing as their `backend`.
        packing = settings.get("packing_format")
        self.is_awq = "awq" in str(packing or settings.get("backend")).lower()
        self.stores_less_one = str(packing or LESS_ONE).lower() == LESS_ONE
        formats = {"packing_format": (*PACKINGS, None)}
        merged = [self._checked("quantization_config", settings, ["extra_config"], formats)]
        self.by_name: dict[str, Variant | None] = {}
        for name, each in require_object(
            "extra_config", settings.get("extra_config") or {}
        ).items():
            where, self.by_name[name] = f"extra_config[{name!r}]", None
            if require_object(where, each).get("bits") not in (16, 32):
                given = {key: value for key, value in each.items() if value is not None}
                usual = {key: settings.get(key) for key in ("bits", "group_size", "sym")}
                merged.append(self._checked(where, usual | given, [], {}))
                self.by_name[name] = _variant(merged[-1])
        self.variants = list(dict.fromkeys(map(_variant, merged)))
        self.is_symmetric = not self.is_awq and all(each.get("sym") for each in merged)
        if not (packing or self.is_awq or self.is_symmetric):
            refuse("quantization_config", "without packing_format, its zero points are ambiguous")
        if self.is_awq:
            self.parts = AwqReader.parts
        if settings.get("static_kv_dtype") or settings.get("static_attention_dtype"):
            self.drop_cache("FP8")
        self.declared = [self.scheme_of(each) for each in self.variants]
        self.names = Modules("extra_config", list(filter(PLAIN_NAME.fullmatch, self.by_name)))
        self.patterns = {
            name: compile_pattern("extra_config", name)
            for name in self.by_name
            if not PLAIN_NAME.fullmatch(name)
        }
        self.blocks = _blocks(next(filter(None, map(settings.get, BLOCK_LISTS)), None))

    def _checked(
        self, where: str, settings: dict[str, Any], free: list[str], limited: dict[str, Any]
    ) -> dict[str, Any]:
        limited = {"bits": (4,) if self.is_awq else BITS, "sym": (True, False, None), **limited}
        check_settings(where, settings, [*IGNORED, "group_size", *free], limited | PLAIN_INTEGERS)
        require_group_size(f"{where}.group_size", settings.get("group_size"))
        drop_activations(self, settings)
        return settings

    def expected_variant(self, layer: Layer) -> Variant | None:
        found = (name for name, each in self.patterns.items() if any(map(each.search, layer.names)))
        if entry := self.names.entry_of(layer) or next(found, None):
            return self.by_name[entry]
        is_quantized = is_in_decoder(layer) if self.blocks is None else layer in self.blocks
        return self.variants[0] if is_quantized else None

    def find(self, layer: Layer) -> Found:
        if not self.is_awq:
            return super().find(layer)
        groups = len(self.header(layer, "scales", FLOATS, None, None))
        return find_awq(self, layer, self.variant_of(layer, None, groups).group_size)

    def matrices(self, layer: Layer, found: Found) -> Iterator[Codes]:
        return iter([awq_codes(self, layer)]) if self.is_awq else super().matrices(layer, found)


def _variant(settings: dict[str, Any]) -> Variant:
    return Variant(int(settings["bits"]), settings["group_size"])


def _blocks(names: Any) -> Modules | None:
    """The quantized blocks, which are one string with commas, a list, or a list of lists."""
    if not names:
        return None
    lists = names if isinstance(names, list) else str(names).replace(" ", "").split(",")
    where = BLOCK_LISTS[0]
    return Modules(where, [name for each in lists for name in require_names(where, each)])
