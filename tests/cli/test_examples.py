"""The examples, on a tiny model in place of the one that they name."""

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


def test_finetune(example, llama, tmp_path):
    first, *_, last = map(float, re.findall(r"loss of (\S+)\.", example("finetune.py", llama)))
    assert last < first / 2 and (tmp_path / "out/adapter/adapter_model.safetensors").exists()


def test_long_context(example, llama):
    assert "int4 cache" in example("long_context.py", llama)
