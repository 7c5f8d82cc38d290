"""The C++ in builds that an install does not make: sanitized, 16 lanes wide, and for Arm."""

import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hf_quant_kernels.native import bindings, builds

SOURCES = Path(builds.__file__).with_name("src")
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.skipif(
        platform.system() != "Linux", reason="uses GCC's sanitizers and cross compiler"
    ),
]


def needs(*programs):
    """Skips where a program is missing, except in CI, which installs them."""
    present = os.environ.get("CI") or all(map(shutil.which, programs))
    return pytest.mark.skipif(not present, reason=f"needs {' and '.join(programs)}")


def exercise(folder, flags, compiler="g++", launcher=()):
    """Build exercise.cpp with the library's sources, run it, and return its vector width."""

    def build(source):
        target = folder / f"{source.stem}.o"
        subprocess.run(
            [compiler, *builds.COMMON_FLAGS, *flags, f"-I{SOURCES}", "-c", source, "-o", target],
            check=True,
        )
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(
            pool.map(
                build,
                [
                    *sorted(SOURCES.glob("*.cpp"), reverse=True),
                    Path(__file__).with_name("exercise.cpp"),
                ],
            )
        )
    subprocess.run([compiler, *flags, *objects, "-o", folder / "exercise"], check=True)
    result = subprocess.run([*launcher, folder / "exercise"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    summary = re.fullmatch(r"[1-9]\d* checks passed on (\d+) lanes\n", result.stdout)
    assert summary, result.stdout
    return int(summary[1])


def test_the_fastest_build_under_the_address_sanitizer(tmp_path):
    flags = builds.builds_for_this_machine()[next(iter(bindings.runnable_builds()))].flags
    lanes = exercise(
        tmp_path,
        [*flags, "-O1", "-fopenmp", "-fsanitize=address", "-fno-sanitize-address-use-after-scope"],
    )
    assert (lanes == 16) == ("-mavx512f" in flags)


@needs("clang++")
def test_sixteen_lanes_on_any_processor(tmp_path):
    """AVX-512's width in portable code, for machines without it; and Clang, as macOS has it."""
    assert exercise(tmp_path, ["-O1", "-DHFQ_LANES=16"], "clang++") == 16


@needs(ARM_COMPILER, ARM_EMULATOR)
@pytest.mark.parametrize("isa", builds.BUILDS["aarch64"])
def test_neon_under_an_emulator(isa, tmp_path):
    flags = [*builds.BUILDS["aarch64"][isa].flags, "-O1", "-static"]
    assert exercise(tmp_path, flags, ARM_COMPILER, [ARM_EMULATOR]) == 4
