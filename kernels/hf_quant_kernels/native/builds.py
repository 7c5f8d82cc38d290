"""The native library's builds, one per instruction set. setup.py reads this without importing the
package, so it uses the standard library alone."""

import platform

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
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]

# Fastest first. "baseline" runs on every processor of its architecture; on Arm it uses NEON.
BUILDS = {
    "x86_64": {
        "avx512_bf16": [*_AVX512, "-mavx512bf16"],
        "avx512": _AVX512,
        "avx2": _AVX2,
        "baseline": [],
    },
    "aarch64": {"neon_dot": ["-march=armv8.2-a+dotprod"], "baseline": []},
}


def builds_for_this_machine() -> dict[str, list[str]]:
    machine = platform.machine().lower()
    return BUILDS.get(
        {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine), {"baseline": []}
    )
