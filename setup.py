"""Builds the native CPU library once per instruction set. pyproject.toml holds the rest.

The library is plain C++ that ctypes loads: it needs neither Python's headers nor PyTorch. Where it
cannot be built the install still succeeds, and hf_quant says so at first use.
"""

import runpy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

NATIVE = Path("kernels/hf_quant_kernels/native")
BUILDS = runpy.run_path(str(NATIVE / "builds.py"))
# On macOS the OpenMP symbols are left for the runtime that PyTorch has already loaded.
OPENMP = (["-Xpreprocessor", "-fopenmp"], []) if sys.platform == "darwin" else (["-fopenmp"],) * 2


class BuildNative(build_ext):
    def initialize_options(self) -> None:
        super().initialize_options()
        self.parallel = True  # one file takes most of a build's time, so the builds run together

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        try:
            self._build(extension, target, *OPENMP)
        except (BaseError, CCompilerError):
            self.warn(f"{extension.name} failed; trying again without OpenMP, in case it is absent")
            self._build(extension, target, [], [])

    def _build(
        self, extension: Extension, target: Path, compile_flags: list[str], link_flags: list[str]
    ) -> None:
        # Every build compiles the same files, so each needs its own folder for their objects.
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            flags = [*extension.extra_compile_args, *compile_flags]
            objects = pool.map(
                lambda source: self.compiler.compile([source], folder, extra_postargs=flags)[0],
                extension.sources,
            )
            self.compiler.link_shared_object(
                list(objects), str(target), extra_postargs=link_flags, target_lang="c++"
            )


setup(
    cmdclass={"build_ext": BuildNative},
    ext_modules=[
        Extension(
            f"hf_quant_kernels.native._{isa}",
            sources=sorted(path.as_posix() for path in NATIVE.glob("src/*.cpp")),
            depends=sorted(path.as_posix() for path in NATIVE.glob("src/*.h")),
            extra_compile_args=[*BUILDS["COMMON_FLAGS"], *build.flags],
            optional=True,
        )
        for isa, build in BUILDS["builds_for_this_machine"]().items()
    ],
)
