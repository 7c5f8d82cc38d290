"""Finding the native library and declaring its C interface, which src/api.h defines."""

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_void_p
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, NamedTuple

from .builds import builds_for_this_machine

INTERFACE_VERSION = 3
ISA_VARIABLE = "HF_QUANT_ISA"
NO_OPENMP = (
    "hf_quant's native kernels were built without OpenMP, so they run on one thread. Install a "
    "compiler that has OpenMP (on macOS, the libomp headers), then reinstall hf-quant."
)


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


class CProduct(ctypes.Structure):
    _fields_ = (
        ("weight", CWeight),
        *_fields(c_void_p, "x bias ids out"),
        *_fields(c_int64, "type bias_type assignments repeat threads"),
    )


class CExpertsBlock(ctypes.Structure):
    _fields_ = (
        *_fields(CWeight, "up down"),
        *_fields(c_void_p, "x routing ids out"),
        *_fields(c_int64, "type routing_type tokens top_k gate threads"),
    )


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


# Each of these mirrors the C struct whose name it has after the "C".
STRUCTS = (CLayout, CWeight, CProduct, CExpertsBlock, CGroupedMatmul, CGridSearch)


def packer(mirror: type[ctypes.Structure]) -> Callable[..., bytes]:
    """A function from a struct's fields, with nested structs flattened, to its bytes.

    It is several times faster than building the ctypes struct, which matters for calls that are
    made for every token.
    """

    def codes(kind: Any) -> str:
        if issubclass(kind, ctypes.Structure):
            return "".join(codes(field[1]) for field in kind._fields_)
        return kind._type_

    packed = struct.Struct(codes(mirror))
    if packed.size != ctypes.sizeof(mirror):
        raise TypeError(f"{mirror.__name__} has padding; give it only 64-bit fields.")
    return packed.pack


_P, _W, _I, _L = c_void_p, POINTER(CWeight), c_int32, c_int64
_SIGNATURES: dict[str, list[Any]] = {
    "hfq_size_of": [c_char_p],
    "hfq_processor_has": [c_char_p],
    "hfq_project": [c_char_p],
    "hfq_experts_block": [c_char_p],
    "hfq_decode": [_W, _P, _L, _P, _I, _I],
    "hfq_grouped_matmul": [POINTER(CGroupedMatmul), _I],
    "hfq_fit_grids": [POINTER(CGridSearch), _I],
}


class Library(NamedTuple):
    """The build that is in use."""

    isa: str
    functions: ctypes.CDLL

    @property
    def has_openmp(self) -> bool:
        """False if the compiler lacked OpenMP, in which case every kernel runs on one thread."""
        return bool(self.functions.hfq_has_openmp())


def open_library(path: Path) -> ctypes.CDLL:
    """Load one build. Raises OSError if its interface is not the one that this file declares."""
    functions = ctypes.CDLL(str(path))
    if functions.hfq_interface_version() != INTERFACE_VERSION:
        raise OSError(f"{path.name} was built for another version of hf-quant")
    for name, arguments in _SIGNATURES.items():
        getattr(functions, name).argtypes = arguments
    functions.hfq_size_of.restype = c_int64
    for mirror in STRUCTS:
        name, expected = mirror.__name__.removeprefix("C"), ctypes.sizeof(mirror)
        if (size := functions.hfq_size_of(name.encode())) != expected:
            raise OSError(f"struct {name} has {size} bytes in {path.name}, but {expected} here")
    return functions


def _path(isa: str) -> Path | None:
    paths = (Path(__file__).with_name(f"_{isa}{suffix}") for suffix in EXTENSION_SUFFIXES)
    return next((path for path in paths if path.exists()), None)


def processor_has(features: tuple[str, ...]) -> bool:
    """Whether the processor has all these features. Without the baseline build, none is known."""
    baseline = _path("baseline")
    if baseline is None:
        return False
    has = open_library(baseline).hfq_processor_has
    return all(has(feature.encode()) == 1 for feature in features)


def runnable_builds() -> dict[str, Path]:
    """The installed builds that this processor can run, the one to use by default first."""
    builds = builds_for_this_machine()
    runnable = [isa for isa, build in builds.items() if processor_has(build.needs)]
    runnable.sort(key=lambda isa: not processor_has(builds[isa].preferred_with))
    return {isa: path for isa in runnable if (path := _path(isa))}


@functools.cache
def load() -> Library | str:
    """The best build, or the one that HF_QUANT_ISA names; or the reason why there is none."""
    try:
        builds = runnable_builds()
        if not builds:
            if sys.platform == "win32":
                return "its library was not built; it needs GCC or Clang, so on Windows use WSL"
            return "its library was not built; install GCC or Clang, then reinstall hf-quant"
        isa = os.environ.get(ISA_VARIABLE, "").strip().lower() or next(iter(builds))
        if isa not in builds:
            raise ValueError(
                f"{ISA_VARIABLE} is {isa!r}, but this machine runs: {', '.join(builds)}."
            )
        return Library(isa, open_library(builds[isa]))
    except OSError as error:
        return f"its library did not load ({error}); reinstall hf-quant"
