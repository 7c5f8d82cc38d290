"""Finding the native library and declaring its C interface, which src/api.h defines."""

import ctypes
import functools
import os
import struct
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_void_p
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, NamedTuple

from .builds import builds_for_this_machine

INTERFACE_VERSION = 2
ISA_VARIABLE = "HF_QUANT_ISA"


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CLayout(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "experts rows columns words groups group_size"),
        *_fields(c_int32, "bits exponent_bits twos_complement code_offset int8_activations"),
        ("scale_type", c_int32),
    )


class CWeight(ctypes.Structure):
    _fields_ = _fields(c_void_p, "layout codes scales zeros column_scale")


class CGroupedMatmul(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x weight scale offset token_scale bias group_list out"),
        *_fields(c_int64, "tokens columns rows experts expert_stride column_stride row_stride"),
        *_fields(c_int32, "cumulative out_type gate"),
    )


class CGridSearch(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x importance starts scales offsets"),
        *_fields(c_int64, "rows groups size"),
        *_fields(c_float, "lowest highest smallest_normal"),
        *_fields(c_int32, "mantissa_bits start_count rounds whole_zeros"),
    )


pack_product = struct.Struct("9P5q").pack
pack_experts_block = struct.Struct("14P6q").pack

_P, _W, _I, _L = c_void_p, POINTER(CWeight), c_int32, c_int64
_SIGNATURES: dict[str, list[Any]] = {
    "hfq_supports": [c_char_p],
    "hfq_project": [c_char_p],
    "hfq_experts_block": [c_char_p],
    "hfq_decode": [_W, _P, _L, _P, _I, _I],
    "hfq_grouped_matmul": [POINTER(CGroupedMatmul), _I],
    "hfq_fit_grids": [POINTER(CGridSearch), _I],
}


class Library(NamedTuple):
    isa: str
    functions: ctypes.CDLL


def open_library(path: Path) -> ctypes.CDLL:
    functions = ctypes.CDLL(str(path))
    if functions.hfq_interface_version() != INTERFACE_VERSION:
        raise OSError(f"{path.name} was built for another version of hf-quant")
    for name, arguments in _SIGNATURES.items():
        getattr(functions, name).argtypes = arguments
    return functions


def _path(isa: str) -> Path | None:
    paths = (Path(__file__).with_name(f"_{isa}{suffix}") for suffix in EXTENSION_SUFFIXES)
    return next((path for path in paths if path.exists()), None)


def runnable_builds() -> dict[str, Path]:
    """The installed builds that this processor can run, fastest first."""
    baseline = _path("baseline")
    if baseline is None:
        return {}
    supports = open_library(baseline).hfq_supports
    paths = {isa: _path(isa) for isa in builds_for_this_machine() if supports(isa.encode())}
    return {isa: path for isa, path in paths.items() if path}


@functools.cache
def load() -> Library | str:
    """The best build, or the one that HF_QUANT_ISA names; or the reason why there is none."""
    try:
        builds = runnable_builds()
        if not builds:
            return "its library was not built; install a C++ compiler, then reinstall hf-quant"
        isa = os.environ.get(ISA_VARIABLE, "").strip().lower() or next(iter(builds))
        if isa not in builds:
            raise ValueError(
                f"{ISA_VARIABLE} is {isa!r}, but this machine runs: {', '.join(builds)}."
            )
        return Library(isa, open_library(builds[isa]))
    except OSError as error:
        return f"its library did not load ({error}); reinstall hf-quant"
