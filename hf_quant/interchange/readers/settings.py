"""The one rule for other tools' settings: refuse only what could change the weights' meaning.

- A setting that a reader knows must have a value that it can honour.
- Among the settings that describe a weight's numbers, any other must be empty.
- Elsewhere, tools record how they ran, and an unknown setting passes unless it speaks of something
  that a reader would have to undo: a rotation, a reordering, a layout, an adapter and so on.

The tensors are the second guard. Each must have the dtype and shape that the settings imply, and
one that no reader claims has no place in the model.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from hf_quant_kernels.formats import PER_ROW

from .base import refuse

_REARRANGED = "rotat|hadamard|quarot|spinquant|permut|shuffl|swizzl|interleav|transpos|marlin"
TELLING_VALUE = re.compile(_REARRANGED, re.IGNORECASE)
TELLING_NAME = re.compile(
    rf"{_REARRANGED}|transform(?!er)|order|spars|prun|layout|codebook|outlier|residual|adapter"
    r"|online|smooth|pre_?quant|low_?rank|endian|encod"
    r"|(?<![a-z])(e?lora|pack(ed|ing)?|format|fmt|til(e|ed|ing)|bits?|scales?|zeros?|zp|offsets?"
    r"|shift|sym(metric)?|axis|lut|group_size|block_size)(?![a-z])",
    re.IGNORECASE,
)

Limits = Mapping[str, tuple[Any, ...]]


def check_settings(
    where: str, settings: Any, free: Collection[str] = (), limited: Limits | None = None
) -> None:
    """A `free` setting may have any value, and a `limited` one those listed, where None stands for
    its absence. Any other passes unless it tells of a change to the weights."""
    for name, value in _unknown(where, settings, free, limited or {}).items():
        if _tells_of_change(name, value):
            _refuse_unknown(where, name, value)


def check_scheme(
    where: str, settings: Any, free: Collection[str] = (), limited: Limits | None = None
) -> None:
    """Like `check_settings`, for those that describe a weight's numbers: no other passes."""
    for name, value in _unknown(where, settings, free, limited or {}).items():
        _refuse_unknown(where, name, value)


def require_object(where: str, settings: Any) -> dict[str, Any]:
    if not isinstance(settings, dict):
        refuse(where, f"it is {settings!r:.80}, not an object of settings")
    return settings


def require_group_size(where: str, size: Any) -> int:
    if type(size) is not int or (size < 1 and size != PER_ROW):
        refuse(f"{where} = {size!r}", "it is not a group size")
    return size


def require_block(where: str, block: Any) -> tuple[int, int]:
    """The rows and the columns that share a scale."""
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not is_pair or any(type(size) is not int or size < 1 for size in block):
        refuse(f"{where} = {block!r:.80}", "it is not the two sizes of a block")
    return block[0], block[1]


def number_kind(settings: Any) -> str:
    """Words such as "FP8" or "int8" for settings that have a `type` and `num_bits`."""
    if not isinstance(settings, dict):
        return settings if isinstance(settings, str) else "quantized"
    return f"{'FP' if settings.get('type') == 'float' else 'int'}{settings.get('num_bits', 8)}"


def _unknown(where: str, settings: Any, free: Collection[str], limited: Limits) -> dict[str, Any]:
    """Check the limited settings, and return those that are neither known nor empty."""
    require_object(where, settings)
    for name, allowed in limited.items():
        value = settings.get(name)
        if (value.lower() if isinstance(value, str) else value) not in allowed:
            choices = " or ".join(repr(each) for each in allowed if each is not None)
            refuse(f"{where}.{name} = {value!r:.80}", f"hf_quant reads only {choices}")
    return {
        name: value
        for name, value in settings.items()
        if value and name not in free and name not in limited
    }


def _tells_of_change(name: str, value: Any) -> bool:
    if not value:
        return False
    if TELLING_NAME.search(name):
        return True
    if isinstance(value, dict):
        return any(_tells_of_change(str(key), each) for key, each in value.items())
    if isinstance(value, list):
        return any(_tells_of_change("", each) for each in value)
    return isinstance(value, str) and bool(TELLING_VALUE.search(value))


def _refuse_unknown(where: str, name: str, value: Any) -> None:
    refuse(
        f"{where}.{name} = {value!r:.80}",
        "hf_quant does not apply this setting, and it could change what the weights mean",
    )
