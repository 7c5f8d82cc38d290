"""Finding the native library's best build, and loading it."""

import ctypes
import functools
import os
from collections.abc import Iterable
from ctypes import c_int64
from pathlib import Path
from typing import NamedTuple

from . import advice
from .builds import builds_for_this_machine
from .interface import SIGNATURES, STRUCTS

INTERFACE_VERSION = 7
ISA_VARIABLE = "HF_QUANT_ISA"


class Library(NamedTuple):
    """The build that is in use."""

    isa: str
    functions: ctypes.CDLL

    @property
    def has_openmp(self) -> bool:
        """False if the compiler lacked OpenMP, in which case every kernel runs on one thread."""
        return bool(self.functions.hfq_has_openmp())


def open_library(path: Path) -> ctypes.CDLL:
    """Load one build. Raises OSError if its interface is not the one that interface.py declares."""
    functions = ctypes.CDLL(str(path))
    if functions.hfq_interface_version() != INTERFACE_VERSION:
        raise OSError(f"{path.name} was built for another version of hf-quant")
    for name, arguments in SIGNATURES.items():
        getattr(functions, name).argtypes = arguments
    functions.hfq_size_of.restype = c_int64
    for mirror in STRUCTS:
        name, expected = mirror.__name__.removeprefix("C"), ctypes.sizeof(mirror)
        if (size := functions.hfq_size_of(name.encode())) != expected:
            raise OSError(f"struct {name} has {size} bytes in {path.name}, but {expected} here")
    return functions


def _path(isa: str) -> Path | None:
    """The build's file, if it is installed. setup.py gives it this name on every platform."""
    path = Path(__file__).with_name(f"_{isa}.so")
    return path if path.exists() else None


def processor_has(features: tuple[str, ...]) -> bool:
    """Whether the processor has all these features. Without the baseline build, none is known."""
    baseline = _path("baseline")
    if baseline is None:
        return False
    has = open_library(baseline).hfq_processor_has
    return all(has(feature.encode()) == 1 for feature in features)


def _ranked(names: Iterable[str]) -> list[str]:
    """Those of the named builds that this processor can run, the best first."""
    builds = builds_for_this_machine()
    runnable = [isa for isa in names if processor_has(builds[isa].needs)]
    return sorted(runnable, key=lambda isa: not processor_has(builds[isa].preferred_with))


def runnable_builds(only: str = "") -> dict[str, Path]:
    """The installed builds that this processor can run, the one to use by default first.

    Asking for AMX enlarges the process's signal frames for good, so no other build's needs are
    checked if `only` names one.
    """
    builds = builds_for_this_machine()
    paths = {isa: path for isa in builds if only in ("", isa) and (path := _path(isa))}
    return {isa: paths[isa] for isa in _ranked(paths)}


def missing_faster_build() -> str | None:
    """The best build for this processor, if it is not installed but a slower one is."""
    ranked = _ranked(builds_for_this_machine())
    return ranked[0] if ranked and _path(ranked[0]) is None else None


@functools.cache
def load() -> Library | str:
    """The best build, or the one that HF_QUANT_ISA names; or the reason why there is none."""
    try:
        named = os.environ.get(ISA_VARIABLE, "").strip().lower()
        builds = runnable_builds(named) or runnable_builds()
        if not builds:
            return advice.not_built()
        isa = named or next(iter(builds))
        if isa not in builds:
            raise ValueError(
                f"{ISA_VARIABLE} is {isa!r}, but this machine runs: {', '.join(builds)}."
            )
        return Library(isa, open_library(builds[isa]))
    except OSError as error:
        return f"its library did not load ({error}); {advice.REINSTALL}"
