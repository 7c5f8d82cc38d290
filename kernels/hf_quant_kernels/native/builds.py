"""The list of the native library's builds, one for each instruction set.

setup.py reads this file without importing the package, so it uses only the standard library.
"""

import platform
from typing import NamedTuple

COMMON_FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-ftree-vectorize",
    "-ffp-contract=fast",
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
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

# Fastest first. "baseline" runs on every processor of its architecture; on Arm it uses NEON.
BUILDS = {
    "x86_64": {
        "amx": _x86(
            *_AVX512, "avx512bf16", "amx-tile", "amx-bf16", "amx-int8", flags=("-DHFQ_AMX",)
        ),
        # Intel's processors run the bfloat16 instructions no faster than the float32 ones.
        "avx512_bf16": _x86(*_AVX512, "avx512bf16", preferred_with=("amd",)),
        "avx512": _x86(*_AVX512),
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
