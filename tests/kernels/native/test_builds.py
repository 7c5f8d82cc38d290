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
EXERCISE = Path(__file__).with_name("exercise")
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
TWO_CODECS = ["-include", str(EXERCISE / "two_codecs.h")]
ADDRESSES = [
    "-fsanitize=address",
    "-fno-sanitize-address-use-after-scope",
    "--param=asan-instrumentation-with-call-threshold=0",  # calls compile faster than inline checks
]
THREADS_AND_UNDEFINED = [
    "-fsanitize=thread,undefined",
    "-fno-sanitize-recover=all",
    # The thread sanitizer reports races inside the vptr check itself.
    "-fno-sanitize=vptr",
    # These test every access, which is slow to compile. Such a fault would crash, or show under
    # the address sanitizer.
    "-fno-sanitize=null,alignment,pointer-overflow,object-size",
]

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


def fastest_flags():
    return builds.builds_for_this_machine()[next(iter(bindings.runnable_builds()))].flags


def exercise(folder, flags, compiler="g++", launcher=(), openmp=None, sanitizers=()):
    """Build exercise/ with the library's sources, run it, and return its vector width.

    `openmp` is the runtime to link, as an option or a source file. Without it there is one thread.
    The `sanitizers` options apply to the library alone, as they would only slow the checks down.
    """
    flags = ("-O1", "-fno-tree-vectorize", *flags, f"-I{SOURCES}")
    compile_only, runtime = (["-c", "-fopenmp"], [openmp]) if openmp else (["-c"], [])

    def build(unit):
        source = unit.sources[-1]
        target = folder / f"{source.parent.name}_{source.stem}.o"
        options = [*unit.options(), *(sanitizers if source.parent == SOURCES else ())]
        subprocess.run([compiler, *options, *compile_only, source, "-o", target], check=True)
        return target

    checks = tuple(EXERCISE / f"{name}.cpp" for name in ("blocks", "products", "main"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(build, [*builds.units(flags, SOURCES), builds.Unit(flags, checks)]))
    program = folder / "exercise"
    link = [compiler, *builds.COMMON_FLAGS, *flags, *sanitizers, *objects, *runtime, "-pthread"]
    subprocess.run([*link, "-o", program], check=True)
    result = subprocess.run([*launcher, program], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    summary = re.fullmatch(r"[1-9]\d* checks passed on (\d+) lanes\n", result.stdout)
    assert summary, result.stdout
    return int(summary[1])


def without_random_addresses():
    """A launcher. GCC's thread sanitizer cannot start where Linux randomises addresses widely."""
    launcher = ["setarch", platform.machine(), "--addr-no-randomize"]
    is_allowed = shutil.which("setarch") and subprocess.run([*launcher, "true"]).returncode == 0
    return launcher if is_allowed else []


def test_no_source_that_builds_share_depends_on_what_tells_them_apart():
    """It would silently lack its kernels, or disagree with another source about a layout."""

    def headers(source):
        names = re.findall(r'#include "(.*)"', source.read_text())
        return {*names, *(header for name in names for header in headers(SOURCES / name))}

    def users(header):
        return {source.name for source in SOURCES.glob("*.cpp") if header in headers(source)}

    assert users("extensions.h") | {"cpu.cpp"} == set(builds.PER_BUILD_SOURCES)
    assert users("integer_dots.h") == set(builds.INTEGER_SOURCES)


def test_the_fastest_build_under_the_address_sanitizer(tmp_path):
    lanes = exercise(tmp_path, fastest_flags(), openmp="-fopenmp", sanitizers=ADDRESSES)
    assert (lanes == 16) == ("-mavx512f" in fastest_flags())


def test_the_fastest_build_under_the_thread_and_undefined_behaviour_sanitizers(tmp_path):
    """Every codec shares out its work in the same way, so two of them stand for all."""
    lanes = exercise(
        tmp_path,
        [*fastest_flags(), *TWO_CODECS],
        launcher=without_random_addresses(),
        openmp=EXERCISE / "plain_threads.cpp",
        sanitizers=THREADS_AND_UNDEFINED,
    )
    assert (lanes == 16) == ("-mavx512f" in fastest_flags())


def test_sixteen_lanes_and_amx_emulated_under_the_address_sanitizer(tmp_path):
    """Few machines have both, and the sanitizer cannot see what the real unit reads and writes."""
    # The code stays portable with the machine's flags, but the compiler has fewer vectors to
    # split, which is slow.
    flags = [flag for flag in fastest_flags() if "bf16" not in flag]
    flags += ["-DHFQ_LANES=16", "-DHFQ_AMX", *TWO_CODECS]
    assert exercise(tmp_path, flags, sanitizers=ADDRESSES) == 16


@needs("clang++")
def test_the_fastest_build_with_clang(tmp_path):
    """Clang is the compiler that macOS has."""
    lanes = exercise(tmp_path, [*fastest_flags(), *TWO_CODECS], "clang++")
    assert (lanes == 16) == ("-mavx512f" in fastest_flags())


@needs("clang++")
def test_clang_compiles_the_parallel_regions(tmp_path):
    """The test above has no OpenMP, whose runtime for Clang may be absent. This file has both of
    team.h's regions."""
    target = tmp_path / "layers.o"
    options = [*builds.COMMON_FLAGS, "-O1", "-fopenmp", "-c", SOURCES / "layers.cpp"]
    subprocess.run(["clang++", *options, "-o", target], check=True)
    assert b"__kmpc_fork_call" in target.read_bytes()


@needs(ARM_COMPILER, ARM_EMULATOR)
@pytest.mark.parametrize("isa", builds.BUILDS["aarch64"])
def test_neon_under_an_emulator(isa, tmp_path):
    """The builds differ only in their product of bytes, so one of them has all the codecs."""
    flags = [*builds.BUILDS["aarch64"][isa].flags, "-static"]
    flags += TWO_CODECS if isa == "baseline" else []
    assert exercise(tmp_path, flags, ARM_COMPILER, [ARM_EMULATOR]) == 4
