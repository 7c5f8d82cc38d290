"""The commands on a checkpoint that is quantized already."""

import json
import shutil

import pytest

import hf_quant
from hf_quant import HfQuantConfig
from support.converted import read_checkpoint, write_checkpoint
from support.reading import CHECKPOINTS, changed
from support.tiny import load, packed_entries, same_tensors, saved
from support.words import word_tokenizer


@pytest.fixture(scope="module")
def foreign(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign") / "model"
    config = HfQuantConfig("int4", portable=True, symmetric=True, group_size=32)
    hf_quant.export(load(llama, config), folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def table_of(output):
    """The lines of a report that give formats and sizes."""
    return [line for line in output.splitlines() if "int4 g32" in line or "MiB" in line]


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_both_commands_follow_one_rule(cli, foreign, int4, tmp_path, command):
    cli(command, foreign, "kept")
    assert same_tensors(load("kept").state_dict(), load(foreign, HfQuantConfig()).state_dict())
    assert (tmp_path / "kept" / "tokenizer.json").exists()
    for index, source in enumerate((foreign, int4)):
        assert "--requantize" in cli(command, source, "no", "--weights", "int8", status=1).err
        out = f"again{index}"
        assert "second time" in cli(command, source, out, "--weights", "int8", "--requantize").err
        assert {each.format[:4] for each in packed_entries(load(out)).values()} == {"int8"}
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_a_dry_run_needs_only_the_config(cli, foreign, tmp_path, command):
    from_headers = cli(command, foreign, "out", "--dry-run")
    (tmp_path / "bare").mkdir()
    shutil.copy(foreign / "config.json", tmp_path / "bare")
    from_settings = cli(command, "bare", "out", "--dry-run")
    assert "settings alone" in from_settings.err and not from_headers.err
    assert table_of(from_settings.out) == table_of(from_headers.out) != []
    assert "int6" in cli(command, "bare", "out", "--dry-run", "--requantize", "--weights=int6").out
    assert not (tmp_path / "out").exists()
    assert "model.safetensors" in cli(command, "bare", "out", status=1).err


def test_the_other_commands_take_it_too(cli, foreign, llama, text):
    assert table_of(cli("inspect", foreign).out)
    hf_quant.convert(foreign, "ours")
    answers = [cli("generate", each, "w5", "--max-new-tokens=4").out for each in (foreign, "ours")]
    assert answers[0] == answers[1]
    options = ("--original", llama, "--text", text, "--tokens=64", "--json")
    results = [json.loads(cli("eval", each, *options).out) for each in (foreign, "ours")]
    assert results[0]["kl"] == results[1]["kl"] > 0
    assert "Convert it first" in cli("export", foreign, "out", "--to=float", status=1).err


def test_an_old_gptq_folder_whose_weights_have_a_name_of_their_own(cli, foreign, tmp_path):
    config, tensors = read_checkpoint(foreign)
    old = write_checkpoint(tmp_path / "old", config, tensors)
    (old / "model.safetensors").rename(old / "model-4bit-32g.safetensors")
    cli("quantize", "old", "kept")
    hf_quant.convert("old", "again", HfQuantConfig("int8", requantize=True))
    assert packed_entries(load("kept")) and packed_entries(load("again"))


def test_a_settings_file_beside_float_weights_is_passed_over(cli, llama, tmp_path):
    folder = saved(load(llama), tmp_path / "float")
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    cli("quantize", folder, "out", "--weights", "int8")
    assert "not quantized" in cli("convert", folder, "no", "--dry-run", status=1).err


def test_advice_names_a_command_that_takes_the_checkpoint(cli, tmp_path):
    nf4 = CHECKPOINTS / "bnb_nf4"
    assert "--requantize to `hf-quant quantize`" in cli("inspect", nf4, status=1).err
    assert (
        "Convert it first, with requantize" in cli("export", nf4, "no", "--to=float", status=1).err
    )
    cli("convert", nf4, "out", "--requantize")
    unknown = changed(nf4, tmp_path / "unknown", {"quant_method": "hqq"})
    assert (
        "Cannot read quant_method 'hqq'" in cli("export", unknown, "no", "--to=float", status=1).err
    )


def test_convert_has_the_flags_that_its_errors_name(cli, foreign, tmp_path):
    config, tensors = read_checkpoint(foreign)
    write_checkpoint(tmp_path / "nameless", config | {"architectures": None}, tensors)
    assert "no architectures" in cli("convert", "nameless", "out", status=1).err
    assert "--model-class" in cli("convert", "nameless", "out", "--dry-run", status=1).err
    cli("convert", "nameless", "out", "--model-class", "AutoModelForCausalLM")
    assert same_tensors(load("out").state_dict(), load(foreign, HfQuantConfig()).state_dict())
