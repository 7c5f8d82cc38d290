"""The list of the native library's builds, one for each instruction set.

setup.py reads this file without importing the package, so it uses only the standard library.
"""

import platform
from pathlib import Path
from typing import NamedTuple

COMMON_FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    # GCC's tuning may leave a chain of products unfused in one loop and not in another. A token's
    # result would then depend on the size of its batch. Clang ignores this.
    "--param=avoid-fma-max-bits=0",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-Wno-psabi",
    "-Wno-uninitialized",  # GCC 12 warns inside its own AVX-512 headers
]


class Build(NamedTuple):
    """One compiled copy of the library. Features are names that `hfq_processor_has` knows."""

    flags: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # the features without which a processor cannot run it
    # Where one of these features is missing, the build runs only if HF_QUANT_ISA names it.
    preferred_with: tuple[str, ...] = ()


def _x86(
    *features: str, preferred_with: tuple[str, ...] = (), flags: tuple[str, ...] = ()
) -> Build:
    return Build((*(f"-m{feature}" for feature in features), *flags), features, preferred_with)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni")

# Fastest first. "baseline" runs on every processor of its architecture; on Arm it uses NEON.
BUILDS = {
    "x86_64": {
        "amx": _x86(*_VNNI, "avx512bf16", "amx-tile", "amx-bf16", "amx-int8", flags=("-DHFQ_AMX",)),
        # Intel's processors run the bfloat16 instructions no faster than the float32 ones.
        "avx512_bf16": _x86(*_VNNI, "avx512bf16", preferred_with=("amd",)),
        "avx512": _x86(*_VNNI),
        "avx512_no_vnni": _x86(*_AVX512),
        "avx2": _x86(*_AVX2),
        "baseline": Build(),
    },
    "aarch64": {
        "neon_dot": Build(("-march=armv8.2-a+dotprod",), needs=("dotprod",)),
        "baseline": Build(),
    },
}


def builds_for_this_machine() -> dict[str, Build]:
    """The builds for this machine's architecture, whether or not its processor can run them."""
    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    return BUILDS.get(architecture, {"baseline": Build()})


class Unit(NamedTuple):
    """Sources that are compiled as one, since reading the headers takes longer than most do."""

    flags: tuple[str, ...]
    sources: tuple[Path, ...]

    def options(self) -> list[str]:
        """What the compiler needs beside the last source, which is its input."""
        earlier = [word for source in self.sources[:-1] for word in ("-include", str(source))]
        return [*COMMON_FLAGS, *self.flags, *earlier]


# Only a few sources use more than a build's width: those that include extensions.h or that
# describe the build, and those that include integer_dots.h.
PER_BUILD_SOURCES = ("attention_bfloat16.cpp", "cpu.cpp", "project_bfloat16.cpp")
INTEGER_SOURCES = ("coded_queries.cpp", "grouped_matmul.cpp", "project_integer.cpp")
_PER_BUILD_FLAGS = ("-mavx512bf16", "-mamx-tile", "-mamx-bf16", "-mamx-int8", "-DHFQ_AMX")
_INTEGER_FLAGS = ("-mavx512vnni",)


def units(flags: tuple[str, ...], folder: Path) -> list[Unit]:
    """The units of a build with these flags. Each has only the flags that matter to its sources,
    so that the AVX-512 builds share most of their units."""
    sources = sorted(folder.glob("*.cpp"))
    if "-mavx512f" not in flags:  # narrower builds have nothing to share
        return [Unit(flags, tuple(sources))]
    integer_flags = tuple(flag for flag in flags if flag not in _PER_BUILD_FLAGS)
    width_flags = tuple(flag for flag in integer_flags if flag not in _INTEGER_FLAGS)
    others = {source.name for source in sources} - {*PER_BUILD_SOURCES, *INTEGER_SOURCES}
    kinds = [(width_flags, others), (integer_flags, INTEGER_SOURCES), (flags, PER_BUILD_SOURCES)]
    return [
        Unit(own_flags, own_sources)
        for own_flags, names in kinds
        if (own_sources := tuple(source for source in sources if source.name in names))
    ]
