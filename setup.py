"""Builds the native CPU library once per instruction set, and places the start-up file.

The library is plain C++ that ctypes loads: it needs neither Python's headers nor PyTorch. Where it
cannot be built the install still succeeds, and hf_quant says so at first use. A wheel that is made
for other people sets HF_QUANT_REQUIRE_NATIVE=1, which turns each such loss into an error.
"""

import itertools
import os
import platform
import runpy
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Command, Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError, CompileError

NATIVE = Path("kernels/hf_quant_kernels/native")
BUILDS = runpy.run_path(str(NATIVE / "builds.py"))
STARTUP_FILE = "hf_quant.pth"
PREFIX = "hf_quant_kernels.native._"
IS_REQUIRED = os.environ.get("HF_QUANT_REQUIRE_NATIVE") == "1"

if sys.platform == "darwin":
    # Apple's Clang compiles OpenMP's pragmas, and the sources include no omp.h. The runtime's
    # symbols are left for PyTorch's libomp to supply, because a second copy aborts the process.
    OPENMP_COMPILE, OPENMP_LINK = ["-Xpreprocessor", "-fopenmp"], ["-undefined", "dynamic_lookup"]
    # A universal Python compiles for Arm and x86 at once, but a build's flags suit only one.
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
else:
    OPENMP_COMPILE = OPENMP_LINK = ["-fopenmp"]

# This source takes a moment to compile, and so shows cheaply which flags a compiler accepts.
# MSVC ignores flags that it does not know, but it rejects the vector type, as in the real sources.
PROBE = """
#include <cstdint>
typedef std::int32_t Vector __attribute__((vector_size(16)));
void probe(void (*work)(Vector*)) {
#if defined(_OPENMP)
#pragma omp parallel
#endif
  work(nullptr);
}
"""


class BuildNative(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """The name has no Python version, as any Python loads it. bindings.py expects this name."""
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        # An earlier install's libraries would be packed or loaded in place of a build that fails.
        staged = Path(self.build_lib, NATIVE.relative_to("kernels"))
        for folder in [staged, NATIVE] if self.inplace else [staged]:
            for library in folder.glob("_*.so"):
                library.unlink()
        super().run()

    def build_extensions(self) -> None:
        units = {}
        for isa, each in BUILDS["builds_for_this_machine"]().items():
            if self._accepts(each.flags, []):
                units[PREFIX + isa] = BUILDS["units"](each.flags, NATIVE / "src")
            else:
                self._do_without(PREFIX + isa)
        self.extensions = [extension for extension in self.extensions if extension.name in units]
        self._openmp_compile, self._openmp_link = OPENMP_COMPILE, OPENMP_LINK
        if units and not self._accepts(OPENMP_COMPILE, OPENMP_LINK):
            self._do_without("OpenMP")
            self._openmp_compile, self._openmp_link = [], []
        # Builds share units, so each distinct one is compiled once, the largest first.
        distinct = sorted({*itertools.chain(*units.values())}, key=lambda unit: -len(unit.sources))
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = {unit: pool.submit(self._compile, unit, folder) for unit in distinct}
            self._jobs = {name: [jobs[unit] for unit in own] for name, own in units.items()}
            super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        objects = [job.result() for job in self._jobs[extension.name]]
        self._link(objects, self.get_ext_fullpath(extension.name), self._openmp_link)

    def _do_without(self, missing: str) -> None:
        problem = f"the C++ compiler is absent, or does not support {missing}"
        if IS_REQUIRED:
            raise CompileError(f"HF_QUANT_REQUIRE_NATIVE is set, but {problem}")
        self.warn(f"{problem}; going on without it")

    def _accepts(self, compile_flags: Sequence[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(PROBE)
            options = [*BUILDS["COMMON_FLAGS"], *compile_flags]
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=options)
                self._link(objects, f"{source}.so", link_flags)
            except (BaseError, CCompilerError):
                return False
        return True

    def _compile(self, unit: Any, folder: str) -> str:
        # Units of different builds end in the same source, so each needs a folder of its own.
        source, own_folder = str(unit.sources[-1]), tempfile.mkdtemp(dir=folder)
        options = [*unit.options(), *self._openmp_compile]
        return self.compiler.compile([source], own_folder, extra_postargs=options)[0]

    def _link(self, objects: list[str], target: str, flags: list[str]) -> None:
        self.compiler.link_shared_object(objects, target, extra_postargs=flags, target_lang="c++")


class BuildStartupFile(Command):
    """Puts the start-up file at the top of the wheel, which pyproject.toml cannot ask for."""

    editable_mode = False  # setuptools sets this for an editable install

    def initialize_options(self) -> None:
        self.build_lib = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_lib", "build_lib"))

    def run(self) -> None:
        # An editable wheel holds nothing from the build folder, only what is installed directly.
        folder = self.build_lib
        if self.editable_mode:
            folder = self.get_finalized_command("install").install_lib
        self.mkpath(folder)
        self.copy_file(STARTUP_FILE, folder)


class Build(build):
    sub_commands = (*build.sub_commands, ("build_startup_file", None))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        _, _, platform_tag = super().get_tag()
        return "py3", "none", platform_tag


setup(
    cmdclass={
        "build": Build,
        "build_ext": BuildNative,
        "build_startup_file": BuildStartupFile,
        "bdist_wheel": WheelForAnyPython,
    },
    ext_modules=[
        Extension(
            PREFIX + isa,
            sources=sorted(path.as_posix() for path in NATIVE.glob("src/*.cpp")),
            depends=sorted(path.as_posix() for path in NATIVE.glob("src/*.h")),
            optional=not IS_REQUIRED,
        )
        for isa in BUILDS["builds_for_this_machine"]()
    ],
)
