"""Saving, reloading and dequantizing."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForImageTextToText

from hf_quant import HfQuantConfig
from hf_quant_kernels.formats import FAMILIES
from support.backends import relative_error
from support.processes import run_python
from support.tiny import (
    TOKENS,
    load,
    logits,
    packed_entries,
    quantized,
    same_tensors,
    saved,
    tiny_model,
    twin,
)

VERSION_1 = Path(__file__).parents[2] / "data" / "checkpoints" / "version_1"


def test_every_format_reloads_and_saves_again_bit_for_bit_in_a_new_process(mixtral, tmp_path):
    configs = [
        HfQuantConfig(name, embeddings=name, lm_head=name) for name in (*FAMILIES, "wf6af16")
    ]
    configs += [
        HfQuantConfig("int4", compact_scales=False, embeddings="int3"),
        HfQuantConfig("int4", activations="int8"),
        HfQuantConfig("int8", activations="int8"),
        HfQuantConfig("mxfp4", activations="mxfp4"),
    ]
    models = [load(mixtral, config) for config in configs]
    folders = [saved(model, tmp_path / str(index)) for index, model in enumerate(models)]
    run_python(
        """
        import sys, torch
        from support.tiny import load, logits
        for folder in sys.argv[1:]:
            model = load(folder)
            torch.save(logits(model), folder + "/logits.pt")
            model.save_pretrained(folder + "/again")
        """,
        *folders,
    )
    for model, folder in zip(models, folders, strict=True):
        assert torch.equal(torch.load(folder / "logits.pt"), logits(model))
        for file in ("model.safetensors", "config.json"):
            assert (folder / "again" / file).read_bytes() == (folder / file).read_bytes()


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("shard_size", ["50GB", "9KB"])
def test_a_moe_reloads_whole(original_format, shard_size, mixtral, tmp_path):
    model = load(mixtral, "int4")
    model.save_pretrained(tmp_path, save_original_format=original_format, max_shard_size=shard_size)
    if shard_size == "9KB":
        files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
        assert (
            len(
                {
                    files[f"model.layers.0.mlp.experts.{part}_down_proj"]
                    for part in ("qweight", "scales")
                }
            )
            == 2
        )
    reloaded, info = load(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits(reloaded), logits(model))
    assert reloaded.get_memory_footprint() == model.get_memory_footprint()


def test_saving_over_the_folder_that_was_loaded(checkpoint):
    model = load(checkpoint)
    expected = logits(model)
    assert torch.equal(logits(load(saved(model, checkpoint))), expected)
    assert torch.equal(logits(model), expected)


def test_a_state_dict_passed_to_save_or_load_is_the_one_used(llama, tmp_path):
    model = load(llama, "int4")
    state = {**model.state_dict(), "model.norm.weight": torch.full((128,), 3.0)}
    assert same_tensors(load(saved(model, tmp_path, state_dict=state)).state_dict(), state)
    assert same_tensors(
        type(model).from_pretrained(None, config=model.config, state_dict=state).state_dict(), state
    )


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_backend_dtype_and_dequantize_apply_to_a_saved_checkpoint(checkpoint):
    model = load(checkpoint, HfQuantConfig(backend="torch"), dtype=torch.bfloat16)
    assert {entry.backend for entry in packed_entries(model).values()} == {"torch"}
    assert logits(model).dtype == torch.bfloat16
    plain = load(checkpoint, HfQuantConfig(dequantize=True))
    assert not plain.is_quantized
    assert same_tensors(plain.state_dict(), twin(load(checkpoint)).state_dict())


def test_without_the_plugin_a_dequantized_model_loads_and_a_quantized_one_raises(
    mixtral, checkpoint, tmp_path
):
    model = load(checkpoint)
    expected = logits(model)
    plain = saved(model.dequantize(), tmp_path / "plain")
    assert (
        load_file(plain / "model.safetensors").keys()
        == load_file(mixtral / "model.safetensors").keys()
    )
    assert "quantiz" not in (plain / "config.json").read_text()
    output = run_python(
        f"""
        import sys, pytest, torch
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
        torch.save(model(torch.tensor({TOKENS.tolist()})).logits, sys.argv[1] + "/logits.pt")
        with pytest.raises(RuntimeError):
            AutoModelForCausalLM.from_pretrained(sys.argv[2])
        assert "hf_quant" not in sys.modules
        """,
        plain,
        checkpoint,
        HF_QUANT_AUTOLOAD="0",
    )
    assert "install the hf-quant package and `import hf_quant`" in output
    assert relative_error(torch.load(plain / "logits.pt"), expected) < 1e-5


@pytest.mark.parametrize("model_type", ["gpt2", "dbrx", "llama4_text"])
def test_dequantize_restores_the_classes_and_the_model_quantizes_again(model_type):
    original = tiny_model(model_type)
    plain = quantized(original).dequantize(torch.bfloat16)
    assert [type(each) for each in plain.modules()] == [type(each) for each in original.modules()]
    assert plain.state_dict().keys() == original.state_dict().keys()
    assert {each.dtype for each in plain.parameters()} == {torch.bfloat16}
    assert packed_entries(quantized(plain, "int8"))


def test_the_same_layers_are_packed_under_other_names(tmp_path):
    auto = AutoModelForImageTextToText
    source = saved(tiny_model("llava", auto), tmp_path / "float")
    model = load(source, HfQuantConfig(modules_to_not_convert="vision_tower"), auto)
    folder, names = saved(model, tmp_path / "packed"), set(packed_entries(model))
    assert names and not any("vision_tower" in name for name in names)
    assert {f"model.{name}" for name in packed_entries(load(folder, auto=AutoModel))} == names

    def old(text):
        return re.sub(r"model\.language_model\.", "model.text.", text)

    file = folder / "model.safetensors"
    save_file({old(key): each for key, each in load_file(file).items()}, file)
    (folder / "config.json").write_text(old((folder / "config.json").read_text()))
    renamed = load(folder, auto=auto, key_mapping={r"^model\.text\.": "model.language_model."})
    assert set(packed_entries(renamed)) == names
    assert torch.equal(logits(renamed), logits(model))


def test_a_renaming_of_the_weight_carries_its_packed_tensors(llama, tmp_path):
    model = load(llama, "int4")
    model.model.layers[0].mlp.old = model.model.layers[0].mlp._modules.pop("up_proj")
    renamed = load(saved(model, tmp_path), key_mapping={r"mlp\.old\.weight": "mlp.up_proj.weight"})
    assert torch.equal(logits(renamed), logits(load(llama, "int4")))


def test_a_part_of_a_model_saves_by_itself(tmp_path):
    model = quantized(tiny_model("llava", AutoModelForImageTextToText))
    part = model.model.language_model
    assert torch.equal(logits(load(saved(part, tmp_path / "part"), auto=AutoModel)), logits(part))
    config = json.loads((saved(model, tmp_path / "whole") / "config.json").read_text())
    assert config["text_config"]["quantization_config"] == config["quantization_config"]
    assert model.config.to_json_string().count("quant_method") == 1


def test_the_version_1_checkpoint_opens():
    """These files never change: every release must read them."""
    model, expected = load(VERSION_1), load_file(VERSION_1 / "expected.safetensors")
    assert {each.format.split()[0] for each in packed_entries(model).values()} == {
        *("int2", "int3", "int4", "int5", "int6", "int8"),
        *("fp6_e2m3", "fp6_e3m2", "fp8_e4m3", "mxfp4", "mxfp6_e2m3", "mxfp6_e3m2"),
    }
    assert relative_error(logits(model, expected.pop("input_ids")), expected.pop("logits")) < 1e-4
    decoded = model.dequantize().state_dict()
    # `expected` holds the first two rows of each packed matrix.
    assert same_tensors({name: decoded[name][..., :2, :] for name in expected}, expected)


def test_the_portable_version_1_checkpoint_opens():
    """It adds bfloat16 and float32 scales, whole zeros, nested configs and tagged markers."""
    folder = VERSION_1.with_name("version_1_portable")
    model, info = load(
        folder, auto=AutoModelForImageTextToText, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values())
    weights = [each.packed() for each in model.modules() if hasattr(each, "packed")]
    assert {each.layout.format.scale_dtype for each in weights} == {"bfloat16", "float32"}
    zeros = torch.cat([each.float_zeros().flatten() for each in weights if each.zeros is not None])
    assert zeros.any() and torch.equal(zeros, zeros.round())
    expected = load_file(folder / "expected.safetensors")
    assert relative_error(logits(model, expected.pop("input_ids")), expected.pop("logits")) < 1e-4
    decoded = model.dequantize().state_dict()
    assert len(expected) == len(weights)
    assert same_tensors({name: decoded[name][:2] for name in expected}, expected)
