"""The packages' contents, and an install without a compiler or Triton.

scripts/check-packages also installs them with a compiler, which is too slow to do here.
"""

import shutil
import tarfile
from pathlib import Path

import pytest
from packaging.metadata import Metadata

from support.processes import run, run_python

ROOT = Path(__file__).parents[1]
SHIPPED = ["pyproject.toml", "setup.py", "MANIFEST.in", "hf_quant.pth", "README.md", "LICENSE"]
SOURCE_ROOTS = {  # and where they go
    "hf_quant": "hf_quant",
    "hf_quant_startup": "hf_quant_startup",
    "kernels": "",
    "integrations": "",
}
PACKAGES = [f"hf_quant{end}" for end in ("", "_cli", "_integrations", "_kernels", "_startup")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds an sdist, and in site/ the install of that."""
    folder = tmp_path_factory.mktemp("install")
    source = folder / "source"
    built = shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
    for name in SOURCE_ROOTS:
        shutil.copytree(ROOT / name, source / name, ignore=built)
    for name in SHIPPED:
        shutil.copy(ROOT / name, source)
    run_python(
        "import os, sys; from setuptools import build_meta; os.chdir(sys.argv[1]); "
        "build_meta.build_sdist('..')",
        source,
    )
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--no-compile"]
    install = ["-m", "pip", "install", *options, "--target", folder / "site"]
    run(*install, *folder.glob("*.tar.gz"), CC="no-compiler", CXX="no-compiler")
    return folder


def test_contents(folder):
    site = folder / "site"
    for name, place in SOURCE_ROOTS.items():
        for path in (ROOT / name).rglob("*.py"):
            assert (site / place / path.relative_to(ROOT / name)).is_file()
    assert all((site / package / "py.typed").is_file() for package in PACKAGES)
    assert (site / "hf_quant.pth").is_file()
    # Optimum's folders are a namespace, which any other file there could break.
    assert [path.name for path in site.glob("optimum/**/*.py")] == ["hf_quant.py"]
    with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    native = ROOT.glob("kernels/hf_quant_kernels/native/src/*")
    assert shipped >= {path.relative_to(ROOT).as_posix() for path in native}


def test_metadata(folder):
    (info,) = folder.glob("site/*.dist-info")
    metadata = Metadata.from_email((info / "METADATA").read_text(encoding="utf-8"))
    assert metadata.license_expression == "Apache-2.0"
    assert "Apache License" in (info / "licenses" / "LICENSE").read_text()
    markers = {each.name: each.marker for each in metadata.requires_dist}
    installs = [("linux", "triton"), ("linux", ""), ("darwin", "triton"), ("win32", "triton")]
    has_triton = [
        markers["triton"].evaluate({"sys_platform": system, "extra": extra})
        for system, extra in installs
    ]
    assert has_triton == [True, False, False, False]
    assert str(markers["matplotlib"]) == 'extra == "plot"'


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "doctor"),
        (["quantize", "--help"], 0, "--target-bits"),
        (["quantize", "a", "b", "--weights", "int7"], 2, "invalid choice: 'int7'"),
    ],
)
def test_the_command_answers_with_the_standard_library_alone(folder, arguments, status, text):
    # With -S, no other package can be imported.
    command = ["-S", folder / "site" / "bin" / "hf-quant", *arguments]
    assert text in run(*command, status=status, PYTHONPATH=str(folder / "site"))


def test_everything_works_without_a_compiler_or_triton(folder, tmp_path):
    output = run_python(
        """
        import sys
        sys.modules["triton"] = None
        sys.path.insert(0, sys.argv[1])
        from optimum.commands import optimum_cli
        assert optimum_cli.load_optimum_namespace_cli_commands() and "hf_quant" not in sys.modules

        import pytest, torch, hf_quant
        from support.tiny import TOKENS, load, logits, packed_entries, saved, tiny_model
        for name in ("hf_quant", "hf_quant_kernels", "optimum.commands.register.hf_quant"):
            assert sys.modules[name].__file__.startswith(sys.argv[1])
        source = saved(tiny_model("mixtral"), sys.argv[2] + "/float")
        model = load(source, "int4")
        assert {entry.backend for entry in packed_entries(model).values()} == {"torch"}
        assert model.generate(TOKENS, min_new_tokens=3, max_new_tokens=3).shape == (2, 10)
        assert torch.equal(logits(load(saved(model, sys.argv[2] + "/packed"))), logits(model))
        for backend in ("native", "triton"):
            with pytest.raises(hf_quant.BackendError, match=backend):
                load(source, hf_quant.HfQuantConfig(backend=backend))
        sys.argv[1:] = ["hf-quant", "doctor"]
        optimum_cli.main()
        """,
        folder / "site",
        tmp_path,
    )
    assert (
        output.count("slower 'torch' backend in place of 'native': its library was not built") == 1
    )
    assert "native  no: its library was not built" in output
    assert "torch   works, and is used" in output
