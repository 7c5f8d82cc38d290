"""Pretrained language models, end to end."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant_cli import evaluation
from hf_quant_cli.text_windows import cut_windows
from support.processes import run, run_python
from support.tiny import load, logits, packed_entries, saved

ROOT = Path(__file__).parents[3]
TEXT = "The Earth goes around the Sun once a year, and the Moon goes around the"

pytestmark = pytest.mark.real_model


@pytest.mark.parametrize(
    "name",
    [
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
    ],
)
def test_int4_is_a_third_of_the_size_sensible_and_reloads(name, tmp_path):
    model = load(name, HfQuantConfig("int4", backend="native"), dtype=torch.bfloat16)
    assert {entry.backend for entry in packed_entries(model).values()} == {"native"}
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    out = logits(model, tokens)
    assert tokenizer.decode(out[0, -1].argmax()).strip() in ("Earth", "Sun")
    original = logits(load(name, dtype=torch.bfloat16), tokens).float().log_softmax(-1)
    divergence = (original.exp() * (original - out.float().log_softmax(-1))).sum(-1).mean()
    assert divergence < 0.3  # one short sentence shows only a gross fault; the next test is strict

    entries = [entry for entry in hf_quant.report(model).entries if entry.nbytes]
    size = (saved(model, tmp_path) / "model.safetensors").stat().st_size
    bf16_size = 2 * sum(entry.weights for entry in entries)
    embeddings = (
        0
        if "granite" in name
        else sum(each.nbytes for each in entries if "embedding" in (each.reason or ""))
    )
    assert size - embeddings <= 0.34 * (bf16_size - embeddings)

    code = f"""
        import sys, torch
        from support.tiny import load, logits
        out = logits(load(sys.argv[1]), torch.tensor({tokens.tolist()}))
        torch.save(out, sys.argv[1] + "/logits.pt")
    """
    run_python(code, tmp_path)
    assert torch.equal(torch.load(tmp_path / "logits.pt"), out)


def test_the_default_keeps_the_accuracy_that_the_readme_gives():
    """The README's KL of 0.064 is for WikiText-2, which this repository does not hold.

    The same weights lose 0.0906 on the text of our licence. With float scales in groups of 64 they
    lose 0.123, and with plain rounding 0.36.
    """
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = " ".join((ROOT / "LICENSE").read_text().split())
    windows = cut_windows(AutoTokenizer.from_pretrained(name), [text], 512, 2048)
    model = load(name, HfQuantConfig(backend="native"), dtype=torch.bfloat16).to(torch.float32)
    assert {entry.backend for entry in packed_entries(model).values()} == {"native"}
    result = evaluation.compare(load(name, dtype=torch.float32), model, windows)
    assert result.tokens == 2044 and result.kl < 1.02 * 0.0906


def test_the_demo():
    output = run(ROOT / "scripts" / "demo.py", "--tokens", "12")
    assert re.search(r"\[int4\] .*Paris", output)
    assert "identical logits" in output
    assert re.search(r"original +256\.6 .*\nint4 +11\d\.\d ", output)
