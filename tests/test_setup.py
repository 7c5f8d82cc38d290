"""What setup.py does with each kind of compiler. A few lines of C++ stand in for the library."""

import ctypes
import platform
import shutil
import zipfile
from pathlib import Path

import pytest

from support.processes import run

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the compilers wrap g++")

ROOT, NATIVE = Path(__file__).parents[1], Path("kernels/hf_quant_kernels/native")
FILES = {
    "pyproject.toml": """
[project]
name = "stand-in"
version = "1"
[tool.setuptools.package-dir]
hf_quant_kernels = "kernels/hf_quant_kernels"
""",
    NATIVE.parent / "__init__.py": "",
    NATIVE / "builds.py": (ROOT / NATIVE / "builds.py").read_text()
    + """
def builds_for_this_machine():
    return {"new": Build(("-DNEW",)), "baseline": Build()}
""",
    NATIVE / "src/library.cpp": """
#if defined(NEW) && defined(BROKEN)
#error This build passes the probe, and then fails.
#endif
#ifndef _OPENMP
#define _OPENMP 0
#endif
extern "C" __attribute__((visibility("default"))) int has_openmp() { return _OPENMP > 0; }
""",
}


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("setup.py", "hf_quant.pth"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def build(project, hook="build_wheel", rejected="-none", extra="", **options):
    """Call a build hook, with a g++ that rejects one flag and logs its calls.

    Returns what the build printed, and the log.
    """
    compiler, log = project / "compiler", project / "log"
    compiler.write_text(
        f'#!/bin/sh\necho "$*" >> {log}\n'
        f'case " $* " in *" {rejected} "*) exit 1;; esac\nexec g++ {extra} "$@"\n'
    )
    compiler.chmod(0o755)
    log.write_text("")
    code = f"import os, setuptools.build_meta as b; os.chdir({str(project)!r}); b.{hook}('dist')"
    return run("-c", code, CXX=str(compiler), **options), log.read_text()


def leave_stale_libraries(folder):
    for name in ("_new.so", "_baseline.cpython-311-x86_64-linux-gnu.so"):
        (folder / name).write_text("stale")


def libraries_in_wheel(project):
    """Each library's name, and whether it has OpenMP."""
    (wheel,) = project.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(project / "site")
    paths = project.glob("site/hf_quant_kernels/native/*.so")
    return {path.name: bool(ctypes.CDLL(path).has_openmp()) for path in paths}


def test_the_wheel_and_its_libraries_name_no_python_version(project):
    build(project, HF_QUANT_REQUIRE_NATIVE="1")
    assert libraries_in_wheel(project) == {"_new.so": True, "_baseline.so": True}
    assert (project / f"dist/stand_in-1-py3-none-linux_{platform.machine()}.whl").exists()


@pytest.mark.parametrize(
    ("compiler", "libraries"),
    [
        ({"rejected": "-fopenmp"}, {"_new.so": False, "_baseline.so": False}),
        ({"extra": "-DBROKEN"}, {"_baseline.so": True}),
    ],
)
def test_an_install_does_without_what_fails_and_compiles_nothing_twice(
    project, compiler, libraries
):
    _, calls = build(project, **compiler)
    assert libraries_in_wheel(project) == libraries
    assert calls.count("src/library.cpp") == 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for AVX-512")
def test_the_avx512_builds_share_the_sources_that_they_compile_alike(project):
    with (project / NATIVE / "builds.py").open("a") as builds:
        builds.write(
            'builds_for_this_machine = lambda: {"new": Build(("-mavx512f", "-DHFQ_AMX")), '
            '"baseline": Build(("-mavx512f",))}'
        )
    (project / NATIVE / "src/cpu.cpp").write_text("")
    _, calls = build(project)
    assert libraries_in_wheel(project) == {"_new.so": True, "_baseline.so": True}
    assert (calls.count("src/library.cpp"), calls.count("src/cpu.cpp")) == (1, 2)


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ({"rejected": "-DNEW"}, "does not support hf_quant_kernels.native._new"),
        ({"rejected": "-fopenmp"}, "does not support OpenMP"),
        ({"extra": "-DBROKEN"}, "passes the probe, and then fails"),
    ],
)
def test_a_wheel_for_other_people_lacks_nothing(project, compiler, message):
    output, _ = build(project, **compiler, status=1, HF_QUANT_REQUIRE_NATIVE="1")
    assert message in output
    assert not list(project.glob("dist/*.whl"))


def test_an_old_compiler_skips_a_build_and_no_earlier_library_takes_its_place(project):
    (project / "setup.cfg").write_text("[build]\nbuild_lib = staged\n")
    staged = project / "staged/hf_quant_kernels/native"
    staged.mkdir(parents=True)
    leave_stale_libraries(staged)
    _, calls = build(project, rejected="-DNEW")
    assert libraries_in_wheel(project) == {"_baseline.so": True}
    assert calls.count("src/library.cpp") == 1


def test_an_editable_install_replaces_the_earlier_libraries(project):
    leave_stale_libraries(project / NATIVE)
    build(project, "build_editable", rejected="-DNEW")
    (library,) = (project / NATIVE).glob("*.so")
    assert library.name == "_baseline.so" and ctypes.CDLL(library).has_openmp()


@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_a_wheel_lists_the_start_up_file_so_that_uninstalling_removes_it(project, hook):
    build(project, hook)
    with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as wheel:
        assert wheel.read("hf_quant.pth") == (ROOT / "hf_quant.pth").read_bytes()
        assert "hf_quant.pth," in wheel.read("stand_in-1.dist-info/RECORD").decode()
