"""benchmarks/finetune.py, on a tiny model."""

import re
import runpy
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from support.tiny import saved, tiny_model

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "finetune.py"


@pytest.fixture
def finetune(monkeypatch):
    # New processes would spend longer on their imports than on training.
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [BENCHMARK.name, *map(str, arguments)])
        runpy.run_path(BENCHMARK)["main"]()

    return run


def test_the_loss_falls_and_the_experts_learn(finetune, tmp_path, capsys):
    folder = saved(tiny_model("granitemoe"), tmp_path / "model")
    letters = {each: index for index, each in enumerate(["<end>", *string.printable])}
    tokenizer = Tokenizer(models.BPE(letters, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    finetune(folder, "--steps", 6, "--bf16-steps", 1, "--output", tmp_path / "adapter")
    output = capsys.readouterr().out
    rows = re.findall(r"^(int4|bf16) +\d+ +(\S+) -> (\S+) +(\d+)", output, re.MULTILINE)
    assert [row[0] for row in rows] == ["int4", "bf16"] and "of bf16's memory" in output
    assert float(rows[0][2]) < float(rows[0][1]) - 0.05 and int(rows[0][3]) > 0
    adapter = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    learned = [each.any() for key, each in adapter.items() if re.search("experts.*lora_B", key)]
    assert len(learned) == 4 and all(learned)


@pytest.mark.parametrize(
    "arguments, message", [(["--steps", -1], "must be positive"), (["--weights", "int7"], "int7")]
)
def test_bad_arguments(arguments, message, finetune, tmp_path, capsys):
    with pytest.raises(SystemExit):
        finetune(tmp_path, *arguments)
    assert message in capsys.readouterr().err
