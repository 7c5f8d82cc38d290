"""The package as a user without a compiler, and without Triton, installs it."""

import shutil
import zipfile
from pathlib import Path

from packaging.metadata import Metadata

from processes import run, run_python

ROOT = Path(__file__).parents[1]
SHIPPED = ["pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"]


def test_everything_works_without_a_compiler_or_triton(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for package in ("hf_quant", "kernels"):
        shutil.copytree(
            ROOT / package, source / package, ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )
    for name in SHIPPED:
        shutil.copy(ROOT / name, source)
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", tmp_path]
    run("-m", "pip", "wheel", *options, source, CC="no-compiler", CXX="no-compiler")
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)

    metadata = Metadata.from_email(next(site.glob("*.dist-info/METADATA")).read_text())
    (triton,) = (each for each in metadata.requires_dist if each.name == "triton")
    platforms = ("linux", "darwin", "win32")
    assert [triton.marker.evaluate({"sys_platform": each}) for each in platforms] == [
        True,
        False,
        False,
    ]

    output = run_python(
        """
        import sys
        sys.modules["triton"] = None
        sys.path.insert(0, sys.argv[1])
        import pytest, torch, hf_quant
        from tiny import TOKENS, load, logits, packed_entries, saved, tiny_model
        assert hf_quant.__file__.startswith(sys.argv[1])
        source = saved(tiny_model("mixtral"), sys.argv[2] + "/float")
        model = load(source, "int4")
        assert {entry.backend for entry in packed_entries(model).values()} == {"torch"}
        assert model.generate(TOKENS, min_new_tokens=3, max_new_tokens=3).shape == (2, 10)
        assert torch.equal(logits(load(saved(model, sys.argv[2] + "/packed"))), logits(model))
        for backend in ("native", "triton"):
            with pytest.raises(hf_quant.BackendError, match=backend):
                load(source, hf_quant.HfQuantConfig(backend=backend))
        """,
        site,
        tmp_path,
    )
    assert (
        output.count("slower 'torch' backend in place of 'native': its library was not built") == 1
    )
