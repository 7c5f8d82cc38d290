"""From the settings that a user writes to a recipe: a format, and the method that fills it."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from hf_quant_kernels.checks import require_choice
from hf_quant_kernels.formats import FAMILIES, PER_ROW, Format, Layout
from hf_quant_kernels.formats.compact import COMPACT, COMPACT_GROUP_SIZE

FP6_LLM = "wf6af16"  # a preset: fp6_e3m2 in whole rows, rounded as FP6-LLM rounds it
WEIGHTS = (*FAMILIES, FP6_LLM)
METHODS = ("search", "nearest", "calibrated")
SETTINGS = ("weights", "group_size", "symmetric", "activations", "method", "compact_scales")


class Recipe(NamedTuple):
    """All that decides how one weight is quantized."""

    format: Format
    method: str
    portable: bool = False
    backend: str = "auto"  # the one that runs the search
    is_vocabulary: bool = False  # whether the weight is a head or an embedding
    is_head: bool = False  # whether it makes logits, as an embedding that is tied to the head does
    peak: float | None = None  # the largest magnitude in the matrices that share its NVFP4 scale

    def layout(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Layout:
        """The layout for a matrix [rows, columns] or a stack [experts, rows, columns]."""
        *stack, rows, columns = shape
        fmt = self.format
        if fmt.group_size >= columns and not fmt.is_fixed:
            # The row is one group either way. This form has less padding, and a lone scale gains
            # nothing from being compact.
            scale_dtype = "float16" if fmt.is_compact else fmt.scale_dtype
            fmt = replace(fmt, group_size=PER_ROW, scale_dtype=scale_dtype)
        if self.portable and not fmt.is_fixed:  # other tools keep scales in the model's dtype
            names = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
            fmt = replace(fmt, scale_dtype=names.get(dtype, "float32"))
        return Layout(fmt, rows, columns, *stack)


def make_recipe(
    weights: str,
    group_size: int | None = None,
    symmetric: bool | None = None,
    activations: str | None = None,
    method: str = "search",
    portable: bool = False,
    backend: str = "auto",
    compact_scales: bool | None = None,
) -> Recipe:
    require_choice("weights", weights, WEIGHTS)
    require_choice("method", method, METHODS)
    require_choice("compact_scales", compact_scales, (None, True, False))
    if weights == FP6_LLM:
        require_choice(f"group_size for {FP6_LLM}", group_size, (None, PER_ROW))
        weights, method = "fp6_e3m2", FP6_LLM
    fmt = Format.of(weights, group_size, symmetric, activations=activations)
    column_scale = method in ("search", "calibrated") and not (portable or fmt.is_fixed)
    if compact_scales is None:
        is_left_to_us = group_size is None and method != "nearest" and not portable
        compact_scales = is_left_to_us and not fmt.symmetric and fmt.element.bits < 8
    if compact_scales:
        fmt = _with_compact_scales(fmt, group_size, portable)
    return Recipe(replace(fmt, column_scale=column_scale), method, portable, backend)


def _with_compact_scales(fmt: Format, group_size: int | None, portable: bool) -> Format:
    if portable:
        raise ValueError("compact_scales=True cannot be portable: no other tool reads such scales.")
    if fmt.symmetric:
        advice = "" if fmt.element.is_float else " Pass symmetric=False."
        raise ValueError(f"compact_scales=True needs asymmetric integers, not {fmt}.{advice}")
    if group_size == PER_ROW:
        raise ValueError("compact_scales=True needs groups, but group_size=-1 is a whole row.")
    return replace(fmt, group_size=group_size or COMPACT_GROUP_SIZE, scale_dtype=COMPACT)


def needs_data(methods: Collection[str], target_bits: float | None) -> bool:
    """Whether quantizing with these methods and this target has to run the model on data."""
    return "calibrated" in methods or target_bits is not None


def inherit(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `changes` to `base`. A setting of `base` that the new format cannot have is reset."""
    unfit = _unfit_settings(changes.get("weights", base["weights"]), base)
    settings = {**base, **dict.fromkeys(unfit), **changes}
    if "compact_scales" not in changes and not _can_be_compact(settings):
        settings["compact_scales"] = None
    return settings


def _can_be_compact(settings: Mapping[str, Any]) -> bool:
    if settings["weights"] not in tuple(FAMILIES) or settings["group_size"] == PER_ROW:
        return False
    symmetric = settings["symmetric"]
    return not (FAMILIES[settings["weights"]].symmetric if symmetric is None else symmetric)


def _unfit_settings(weights: Any, settings: Mapping[str, Any]) -> Iterator[str]:
    """Name the settings that are valid for some format, but not for `weights`."""
    if weights not in WEIGHTS:
        return  # `make_recipe` reports it
    fmt = make_recipe(weights).format
    if (fmt.is_fixed or weights == FP6_LLM) and settings["group_size"] != fmt.group_size:
        yield "group_size"
    if fmt.element.is_float and settings["symmetric"] is False:
        yield "symmetric"
    if fmt.element.is_float and settings["activations"] == "int8":
        yield "activations"


def tidy(value: Any) -> Any:
    """Normalize a value that was typed by hand: " INT4 ", "64", 64.0, "True", "none"."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if text.isascii() and text.removeprefix("-").isdigit() and len(text) < 20:
        return int(text)
    return {"true": True, "false": False, "none": None, "null": None}.get(text, text)


def tidy_settings(where: str, settings: Any) -> dict[str, Any]:
    """Turn a format's name, or a dict of settings, into a dict of normalized settings."""
    if isinstance(settings, str):
        return {"weights": tidy(settings)}
    if not isinstance(settings, Mapping):
        raise TypeError(f"{where} must be a format's name or a dict of settings, not {settings!r}.")
    require_names(where, settings, SETTINGS)
    return {name: tidy(value) for name, value in settings.items()}


def require_names(where: str, given: Collection[Any], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name).strip().lower(), known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"{where} has no setting {name!r}.{hint} It takes {', '.join(known)}.")
