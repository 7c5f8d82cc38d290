"""The examples, and the README's Python, on a tiny model in place of the one that they name."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from support.tiny import load, packed_entries

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_save_and_load(example, llama):
    assert "native" in example("save_and_load.py", llama)
    assert "model.embed_tokens.weight" in packed_entries(load("out/int4"))


def test_calibrate(example, llama, text, tmp_path):
    (tmp_path / "text").write_text(text.read_text(encoding="utf-16"))
    bits = re.search(r"at (\S+) bits", example("calibrate.py", llama, "out", "text"))[1]
    assert 3.45 <= float(bits) <= 3.5
    assert load("out").config.quantization_config.method == "calibrated"


def test_export(example, llama, tmp_path):
    assert "holds exactly" in example("export.py", llama, "out")
    assert "compressed-tensors" in (tmp_path / "out" / "config.json").read_text()
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_operators(example):
    fp6, fp4, int8 = map(float, re.findall(r"(\S+)%", example("operators.py")))
    assert 0 < int8 < 2 < fp6 < 5 < fp4 < 15


def test_readme(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    names = {}
    for code in re.findall(r"```python\n(.*?)```", readme, re.DOTALL):
        exec(re.sub(r'"[\w-]+/[\w.-]+"', lambda _: repr(str(llama)), code), names)
    assert packed_entries(names["model"])
