"""Builds the native CPU library once per instruction set. pyproject.toml holds the rest.

The library is plain C++ that ctypes loads: it needs neither Python's headers nor PyTorch. Where it
cannot be built the install still succeeds, and hf_quant says so at first use. A wheel that is made
for other people sets HF_QUANT_REQUIRE_NATIVE=1, which turns each such loss into an error.
"""

import os
import platform
import runpy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError, CompileError

NATIVE = Path("kernels/hf_quant_kernels/native")
BUILDS = runpy.run_path(str(NATIVE / "builds.py"))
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
    def initialize_options(self) -> None:
        super().initialize_options()
        self.parallel = True  # one file takes most of a build's time, so the builds run together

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
        supported = []
        for extension in self.extensions:
            if self._accepts(extension.extra_compile_args, []):
                supported.append(extension)
            else:
                self._do_without(extension.name)
        self.extensions = supported
        if not supported:
            return
        if self._accepts([*BUILDS["COMMON_FLAGS"], *OPENMP_COMPILE], OPENMP_LINK):
            for extension in supported:
                extension.extra_compile_args += OPENMP_COMPILE
                extension.extra_link_args += OPENMP_LINK
        else:
            self._do_without("OpenMP")
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        target = self.get_ext_fullpath(extension.name)
        self._build(
            extension.sources, target, extension.extra_compile_args, extension.extra_link_args
        )

    def _do_without(self, missing: str) -> None:
        problem = f"the C++ compiler is absent, or does not support {missing}"
        if IS_REQUIRED:
            raise CompileError(f"HF_QUANT_REQUIRE_NATIVE is set, but {problem}")
        self.warn(f"{problem}; going on without it")

    def _accepts(self, compile_flags: list[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(PROBE)
            try:
                self._build([str(source)], f"{source}.so", compile_flags, link_flags)
            except (BaseError, CCompilerError):
                return False
        return True

    def _build(
        self, sources: list[str], target: str, compile_flags: list[str], link_flags: list[str]
    ) -> None:
        # Every build compiles the same files, so each needs its own folder for their objects.
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            objects = pool.map(
                lambda each: self.compiler.compile([each], folder, extra_postargs=compile_flags)[0],
                sources,
            )
            self.compiler.link_shared_object(
                list(objects), target, extra_postargs=link_flags, target_lang="c++"
            )


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        _, _, platform_tag = super().get_tag()
        return "py3", "none", platform_tag


setup(
    cmdclass={"build_ext": BuildNative, "bdist_wheel": WheelForAnyPython},
    ext_modules=[
        Extension(
            f"hf_quant_kernels.native._{isa}",
            sources=sorted(path.as_posix() for path in NATIVE.glob("src/*.cpp")),
            depends=sorted(path.as_posix() for path in NATIVE.glob("src/*.h")),
            extra_compile_args=[*BUILDS["COMMON_FLAGS"], *build.flags],
            optional=not IS_REQUIRED,
        )
        for isa, build in BUILDS["builds_for_this_machine"]().items()
    ],
)
