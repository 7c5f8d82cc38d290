"""From the settings that a user writes to a recipe: a format, and the method that fills it."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from hf_quant_kernels.checks import require_choice
from hf_quant_kernels.formats import FAMILIES, PER_ROW, Format, Layout

FP6_LLM = "wf6af16"
METHODS = ("search", "nearest", "calibrated")
SETTINGS = ("weights", "group_size", "symmetric", "activations", "method")


class Recipe(NamedTuple):
    format: Format
    method: str
    portable: bool = False

    def layout(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Layout:
        """The layout for a matrix [rows, columns] or a stack [experts, rows, columns]."""
        *stack, rows, columns = shape
        fmt = self.format
        if fmt.group_size >= columns and not fmt.is_mx:
            fmt = replace(fmt, group_size=PER_ROW)  # the same numbers, with less padding
        if self.portable and not fmt.is_mx:  # other tools keep scales in the model's dtype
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
) -> Recipe:
    require_choice("weights", weights, (*FAMILIES, FP6_LLM))
    require_choice("method", method, METHODS)
    if weights == FP6_LLM:
        require_choice(f"group_size for {FP6_LLM}", group_size, (None, PER_ROW))
        weights, method = "fp6_e3m2", FP6_LLM
    fmt = Format.of(weights, group_size, symmetric, activations=activations)
    column_scale = method in ("search", "calibrated") and not (portable or fmt.is_mx)
    return Recipe(replace(fmt, column_scale=column_scale), method, portable)


def inherit(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, less the settings of `base` that a new format cannot have."""
    settings = {**base, **changes}
    for name in ("group_size", "symmetric", "activations"):
        if name not in changes:
            try:
                make_recipe(settings["weights"], **{name: settings[name]})
            except ValueError:
                settings[name] = None
    return settings


def tidy(value: Any) -> Any:
    """A value as it was meant, if it was typed by hand: " INT4 ", "64", 64.0, "True", "none"."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if text.isascii() and text.removeprefix("-").isdigit() and len(text) < 20:
        return int(text)
    return {"true": True, "false": False, "none": None, "null": None}.get(text, text)


def tidy_settings(where: str, settings: Any) -> dict[str, Any]:
    """A format's name, or a dict of settings, as a dict."""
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
