"""`quantize` and `inspect` give what the Python interface gives."""

import json
import shutil
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.data import Reader
from hf_quant_cli.commands import quantize
from hf_quant_cli.spill import SMALLEST_BYTES
from support.tiny import load, packed_entries, saved, tiny_model
from support.words import word_tokenizer


def without_fusion(model):
    return replace(hf_quant.report(model), fusion=())


def contents(folder):
    """Bytes, as the markers are NaN."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    described = {
        name: (each.dtype, each.shape, each.flatten().view(torch.uint8).numpy().tobytes())
        for name, each in tensors.items()
    }
    return described, json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("model_type", "task", "changes", "flags", "settings"),
    [
        ("mixtral", "CausalLM", {}, [], {}),
        ("gpt2", "CausalLM", {}, ["--embeddings", "int8"], {"embeddings": {"weights": "int8"}}),
        ("t5", "Seq2SeqLM", {"dtype": torch.float16}, ["--portable"], {"portable": True}),
        ("bert", "SequenceClassification", {}, ["--weights", "MXFP4"], {"weights": "mxfp4"}),
        ("llava", "ImageTextToText", {"dtype": torch.bfloat16}, [], {}),
    ],
)
def test_output_plan_and_inspection_match_python(
    cli, tmp_path, model_type, task, changes, flags, settings
):
    auto = getattr(transformers, f"AutoModelFor{task}")
    source = saved(tiny_model(model_type, auto, **changes), tmp_path / "in", max_shard_size="300KB")
    model = load(source, HfQuantConfig(**settings), auto)
    full, table = hf_quant.report(model), without_fusion(model)
    assert cli("quantize", source, "out", *flags).out == f"{full}\nSaved in out.\n"
    assert contents(tmp_path / "out") == contents(saved(model, tmp_path / "expected"))
    assert cli("inspect", "out").out.endswith(f"\n\n{table}\n")
    for path in source.glob("model*"):
        path.unlink()
    assert cli("quantize", source, "dry", "--dry-run", *flags).out == f"{table}\n"
    assert not (tmp_path / "dry").exists()


def test_every_setting_arrives(cli, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_quant.checkpoint.save.SHARD_SIZE", "100KB")
    flags = """--weights int3 --group-size -1 --symmetric --activations int8 --method nearest
        --lm-head int5,group-size=32 --overrides down_proj=int6 --overrides v_proj=symmetric=false
        --modules-to-not-convert layers.0,q_proj --modules-to-not-convert k_proj --dtype bfloat16"""
    cli("quantize", llama, "out", *flags.split())
    config = HfQuantConfig(
        "int3",
        group_size=-1,
        symmetric=True,
        activations="int8",
        method="nearest",
        lm_head={"weights": "int5", "group_size": 32},
        overrides={"down_proj": "int6", "v_proj": {"symmetric": False}},
        modules_to_not_convert=["layers.0", "q_proj", "k_proj"],
    )
    model = load(llama, config, dtype=torch.bfloat16)
    assert contents(tmp_path / "out") == contents(saved(model, tmp_path / "expected"))
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    assert cli("inspect", "out").out.endswith(f"{without_fusion(model)}\n")


@pytest.mark.parametrize(
    ("flags", "stored"),
    [
        ("", "int4 g32 asym col compact-scales"),
        ("--no-compact-scales", "int4 g64 asym col"),
        ("--group-size 32", "int4 g32 asym col"),
        ("--compact-scales --group-size 16 --method nearest", "int4 g16 asym compact-scales"),
        ("--overrides layers=compact-scales=false", "int4 g64 asym col"),
    ],
)
def test_the_flags_choose_the_scales(flags, stored, cli, llama, tmp_path):
    planned = cli("quantize", llama, "out", "--dry-run", *flags.split()).out
    cli("quantize", llama, "out", *flags.split())
    assert {each.format for each in packed_entries(load(tmp_path / "out")).values()} == {stored}
    assert cli("inspect", "out").out.endswith(planned)
    card = (tmp_path / "out" / "README.md").read_text()
    assert ("reads format version 2" in card) == ("compact" in stored)


def test_inspect_passes_over_an_index_from_an_earlier_save(cli, int4, tmp_path):
    index = shutil.copytree(int4, tmp_path / "again") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "model-00001-of-00002.safetensors"}}))
    assert cli("inspect", "again").out == cli("inspect", int4).out


def test_the_folder_is_complete(cli, llama, tmp_path):
    cli("quantize", llama, "a/b")
    out = tmp_path / "a" / "b"
    names = {path.name for path in out.iterdir()}
    assert names == {"README.md", *(path.name for path in llama.iterdir())}
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert transformers.AutoTokenizer.from_pretrained(out)("w5").input_ids == [5]
    card = (out / "README.md").read_text()
    assert "import hf_quant" in card and str(llama) not in card


def test_odd_generation_settings_or_a_disk_without_modes_lose_no_work(
    cli, llama, tmp_path, monkeypatch
):
    def no_modes(*_):
        raise PermissionError

    settings = {"do_sample": False, "temperature": 0.9, "eos_token_id": [2, 7]}
    source = shutil.copytree(llama, tmp_path / "in")
    (source / "generation_config.json").write_text(json.dumps(settings))
    monkeypatch.setattr(shutil, "copymode", no_modes)
    cli("quantize", source, "out")
    kept = load("out").generation_config
    assert {name: getattr(kept, name) for name in settings} == settings


def test_a_processor_goes_along(cli, tmp_path):
    auto = transformers.AutoModelForImageClassification
    source = saved(tiny_model("vit", auto), tmp_path / "in")
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(source)
    cli("quantize", source, "out")
    assert transformers.ViTImageProcessorPil.from_pretrained("out").size["height"] == 32
    assert contents(tmp_path / "out") == contents(saved(load(source, "int4", auto), tmp_path / "e"))


@pytest.mark.skipif(sys.platform == "win32", reason="a mapping has no file name there")
def test_packed_weights_are_not_held_in_memory(cli, llama, monkeypatch):
    files = {}

    def note(model):
        for name, each in model.named_parameters():
            if each.dtype == torch.int32 and each.nbytes >= SMALLEST_BYTES:
                files[name] = each.untyped_storage().filename

    monkeypatch.setattr(quantize, "report", note)
    cli("quantize", llama, "out", "--weights", "int8")
    assert len(files) == 14 and all(files.values())
    assert torch.nn.Linear(128, 128).weight.untyped_storage().filename is None


def test_calibration_and_its_budget(cli, llama, text, tmp_path):
    flags = ["--method", "calibrated", "--target-bits", 4, "--dataset", text, "--tokenizer", "own"]
    word_tokenizer().save_pretrained(tmp_path / "own")
    plan = cli("quantize", llama, "out", "--dry-run", "--overrides", "v_proj=int6", *flags).out
    assert "to be chosen" in plan and "int6" in plan and "at 4.00 bits each" in plan
    cli("quantize", llama, "out", *flags)
    config = HfQuantConfig(method="calibrated", target_bits=4, dataset="\n".join(Reader(text)))
    assert contents(tmp_path / "out") == contents(saved(load(llama, config), tmp_path / "expected"))


def test_export_and_convert(cli, llama, int4, tmp_path):
    assert "portable" in cli("export", int4, "no", "--to", "compressed-tensors", status=1).err
    cli("quantize", llama, "portable", "--portable")
    cli("export", "portable", "served", "--to", "compressed-tensors")
    assert "as hf_quant would hold it" in cli("inspect", "served").out
    cli("convert", "served", "back")
    cli("export", "back", "float", "--to", "float")
    expected = load("portable").dequantize().state_dict()
    torch.testing.assert_close(load("float").state_dict(), expected, rtol=0, atol=0)
    assert (tmp_path / "float" / "tokenizer.json").exists() and not (tmp_path / "no").exists()
