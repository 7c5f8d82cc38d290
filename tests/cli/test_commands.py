"""The flags, `eval`, `generate` and `doctor`."""

import json
import sys
from dataclasses import asdict

import pytest
import torch
from PIL import Image
from transformers import AutoModelForSeq2SeqLM, LlamaForCausalLM
from transformers.utils import logging

import hf_quant
from hf_quant.calibration import sampled_text
from hf_quant.config import ARGUMENTS, HfQuantConfig
from hf_quant.config.recipe import FP6_LLM, METHODS
from hf_quant.config.settings import KV_CACHES
from hf_quant.data import Reader
from hf_quant_cli.arguments import CHOICES
from hf_quant_cli.commands import eval as eval_command
from hf_quant_cli.evaluation import compare
from hf_quant_cli.named_model import NamedModel
from hf_quant_cli.plot import by_kind
from hf_quant_cli.text_windows import cut_windows
from hf_quant_kernels.choose import backend_names
from hf_quant_kernels.formats.table import ACTIVATIONS, FAMILIES
from hf_quant_kernels.native import advice, bindings
from optimum.commands import optimum_cli
from support.tiny import load, saved, tiny_model
from support.words import word_tokenizer


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("hf_quant_cli.speeds.NEW_TOKENS", 2)


def test_flags_cover_the_config(cli):
    flags = cli("quantize", "--help").out + cli("generate", "--help").out
    assert all(f"--{name.replace('_', '-')}" in flags for name in ARGUMENTS)
    assert CHOICES["weights"] == (*FAMILIES, FP6_LLM)
    assert CHOICES["activations"] == ACTIVATIONS[1:]
    assert CHOICES["method"] == METHODS
    assert all(HfQuantConfig(export_to=each).portable for each in CHOICES["export-to"])
    assert CHOICES["backend"] == backend_names()
    assert CHOICES["kv-cache"] == KV_CACHES[1:]


def test_optimum_has_the_same_commands(cli, int4, capsys, monkeypatch):
    def optimum(*arguments):
        monkeypatch.setattr(sys, "argv", ["optimum-cli", "hf-quant", *arguments])
        with pytest.raises(SystemExit) as stop:
            optimum_cli.main()
        return stop.value.code, capsys.readouterr().out

    assert optimum("inspect", str(int4)) == (0, cli("inspect", int4).out)
    twice = optimum_cli.load_optimum_namespace_cli_commands() * 2  # as with two installs
    monkeypatch.setattr(optimum_cli, "load_optimum_namespace_cli_commands", lambda: twice)
    assert optimum("inspect", "/no/such/model") == (1, "")
    assert optimum("eval", "-h")[1].startswith("usage: optimum-cli hf-quant eval MODEL [options]")


def test_eval_on_a_text(cli, llama, int4, text):
    flags = ["--text", text, "--tokens", 150, "--window", 64]
    result = json.loads(cli("eval", int4, "--original", llama, "--json", *flags).out)
    original, model = load(llama), load(int4)
    windows = cut_windows(word_tokenizer(), Reader(text), 64, 150)
    expected = asdict(compare(original, model, windows))
    assert expected["tokens"] == 147 and expected["kl"] > 0
    assert expected.pop("perplexity") == result["quantized"]["perplexity"]
    assert expected.pop("original_perplexity") == result["original"]["perplexity"]
    assert expected.items() <= result.items()
    for side, each in (("original", original), ("quantized", model)):
        assert result[side]["nbytes"] == hf_quant.report(each).nbytes
        assert result[side]["decode_tokens_per_second"] > 0
    assert result["backends"] == ["native"] and len(result["layer_errors"]) == 14
    # A float model is quantized for the occasion, here to the same weights.
    table = cli("eval", llama, "--plot", "errors.png", *flags).out
    assert f"{expected['kl']:.4f}" in table and f"{expected['top1_agreement']:.1%}" in table
    assert Image.open("errors.png").size == (1500, 675)


def test_eval_on_text_that_calibration_has_not_seen(cli, llama, monkeypatch):
    monkeypatch.setattr(sampled_text, "LENGTH", 16)
    seen = []
    monkeypatch.setattr(
        eval_command, "layer_errors", lambda _, __, windows: seen.extend(windows) or {}
    )
    flags = ["--tokens", 24, "--weights", "int8", "--backend", "torch", "--json"]
    result = json.loads(cli("eval", llama, *flags).out)
    assert (result["tokens"], result["text"], result["backends"]) == (22, None, ["torch"])
    assert 0 < result["kl"] < 0.01
    calibration = sampled_text.write(load(llama), 32, eval_command.tqdm(disable=True))
    assert not any(torch.equal(seen[0], each) for each in calibration)


def test_the_plot_has_a_line_for_each_kind_of_module():
    errors = {"l.0.up": 1, "l.1.up": 2, "l.1.experts.0.w": 4, "l.1.experts.1.w": 3, "head": 5}
    lines = {"l.*.up": {0: 1, 1: 2}, "l.*.experts.*.w": {1: 4}, "head": {None: 5}}
    assert by_kind(errors) == lines


def continuation(model, tokens):
    written = model.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)[0]
    new = written[1 if model.config.is_encoder_decoder else len(tokens) :]
    return word_tokenizer().decode(new, skip_special_tokens=True) + "\n"


def test_generate(cli, llama, int4):
    def generate(folder, *flags):
        result = cli("generate", folder, "w5 w6", "--max-new-tokens", 8, *flags)
        assert not result.err
        return result.out

    original, packed, coarse = (
        continuation(load(llama, weights), [5, 6]) for weights in (None, "int4", "int2")
    )
    assert generate(llama) == original != coarse == generate(llama, "--weights", "int2")
    assert generate(int4) == generate(int4, "--dequantize") == packed


def test_the_device_reaches_every_load(cli, llama, text, monkeypatch):
    maps, load_model = [], NamedModel.load

    def watched(self, *arguments, **options):
        maps.append(options["device_map"])
        return load_model(self, *arguments, **options)

    monkeypatch.setattr(NamedModel, "load", watched)
    cli("generate", llama, "w5", "--max-new-tokens", 1)
    cli("generate", llama, "w5", "--max-new-tokens", 1, "--device", "CPU")
    cli("eval", llama, "--text", text, "--tokens", 8, "--device", "cpu")
    cli("quantize", llama, "out", "--method", "calibrated", "--dataset", text, "--device", "cpu")
    assert maps == ["auto", *["cpu"] * 4]
    assert "no device cuda:99" in cli("generate", llama, "w5", "--device", "cuda:99", status=1).err
    assert "is not like cpu" in cli("eval", llama, "--device", "0", status=2).err


@pytest.mark.parametrize(("flags", "fused"), [([], True), (["--no-fused"], False)])
def test_fused_reaches_a_saved_model(cli, int4, monkeypatch, flags, fused):
    models = []
    monkeypatch.setattr(LlamaForCausalLM, "generate", lambda model, **_: models.append(model))
    cli("generate", int4, "w5", *flags)
    assert models[0].hf_quantizer.quantization_config.fused is fused


def test_generate_with_a_chat_template_and_an_encoder(cli, tmp_path):
    model = tiny_model(
        "t5", AutoModelForSeq2SeqLM, decoder_start_token_id=0, initializer_factor=3.0
    )
    template = "w9 {{ messages[0].content }}{% if add_generation_prompt %} w8{% endif %}"
    word_tokenizer(chat_template=template).save_pretrained(saved(model, tmp_path / "t5"))
    command = ["generate", "t5", "w5", "--max-new-tokens", 8]
    chat, plain = cli(*command).out, cli(*command, "--no-chat-template").out
    assert chat == continuation(model, [9, 5, 8]) != continuation(model, [5]) == plain


def test_progress_bars_are_off_only_during_a_command(cli, llama):
    was_on = logging.is_progress_bar_enabled()
    logging.enable_progress_bar()
    try:
        assert not cli("generate", llama, "w5", "--max-new-tokens", 1).err
        assert logging.is_progress_bar_enabled()
    finally:
        if not was_on:
            logging.disable_progress_bar()


def test_doctor_says_when_the_kernels_have_no_threads(cli, monkeypatch):
    assert advice.no_openmp() not in cli("doctor").out
    monkeypatch.setattr(bindings.Library, "has_openmp", False)
    output = cli("doctor").out
    assert "on 1 thread)" in output and advice.no_openmp() in output


def test_doctor_names_a_faster_build_that_is_not_installed(cli, monkeypatch):
    assert "not installed, most likely" not in cli("doctor").out
    paths = bindings.runnable_builds()
    best = next(iter(paths))
    if best == "baseline":
        pytest.skip("this processor has only one build")
    del paths[best]
    monkeypatch.setattr(bindings, "_path", paths.get)
    assert advice.missing_build(best) in cli("doctor").out


def test_doctor(cli):
    cpu = cli("doctor").out.split("\n\n")[1].splitlines()
    assert cpu[0].startswith("cpu (") and "native kernels for" in cpu[0]
    assert cpu[1:] == [
        "  triton  no: it needs an NVIDIA or AMD GPU",
        "  native  works, and is used",
        "  torch   works",
    ]
