"""Quantizing through from_pretrained."""

import operator
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant_kernels.formats import FAMILIES
from support.backends import BACKENDS, DTYPES, device_of, relative_error
from support.tiny import (
    load,
    logits,
    packed_entries,
    quantized,
    same_tensors,
    saved,
    tiny_model,
    twin,
)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model_type", ["gpt2", "granitemoe", "gpt_oss"])
def test_a_model_matches_its_twin_on_every_backend(model_type, backend, tmp_path):
    folder = saved(
        tiny_model(
            model_type,
            num_hidden_layers=1,
            **({"layer_types": None} if model_type == "gpt_oss" else {}),
        ),
        tmp_path,
    )
    model = load(folder, HfQuantConfig(backend=backend), device_map=device_of(backend))
    assert {entry.backend for entry in packed_entries(model).values()} == {backend}
    assert relative_error(logits(model), logits(twin(model))) < 1e-4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("group_size", [32, -1])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("weights", "bound"), [("int4", 0.3), ("int8", 0.06)])
def test_integer_models_are_close_to_the_original(
    weights, bound, symmetric, group_size, dtype, llama
):
    model = load(
        llama, HfQuantConfig(weights, symmetric=symmetric, group_size=group_size), dtype=dtype
    )
    out = logits(model)
    assert out.dtype == model.dtype == dtype
    assert relative_error(out, logits(twin(model))) < max(1e-5, 2 * torch.finfo(dtype).eps)
    assert relative_error(out, logits(load(llama))) < bound


@pytest.mark.parametrize("weights", FAMILIES)
def test_every_format_serves_linears_experts_embeddings_and_heads(weights, mixtral):
    model = load(mixtral, HfQuantConfig(weights, embeddings=weights, lm_head=weights))
    entries = packed_entries(model)
    assert len(entries) == 2 + 2 * 6
    assert {(each.format.split()[0], each.backend) for each in entries.values()} == {
        (weights, "native")
    }
    assert relative_error(logits(model), logits(twin(model))) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_int8_activations_change_the_result_a_little(weights, backend):
    original = tiny_model("mixtral", num_hidden_layers=1).to(device_of(backend))
    model = quantized(original, weights, activations="int8", backend=backend)
    assert 1e-4 < relative_error(logits(model), logits(twin(model))) < 0.03


@pytest.mark.parametrize(
    "model_type", ["qwen3_moe", "mixtral", "gpt_oss", "llama4_text", "granitemoe"]
)
def test_experts_shrink_and_routers_stay_float(model_type, tmp_path):
    model = load(saved(tiny_model(model_type), tmp_path), "int4")
    experts = [each for name, each in packed_entries(model).items() if ".experts." in name]
    assert len(experts) == 4
    for each in experts:  # 4.5 bits a weight, and two bytes for each row and each column
        stack, rows, columns = operator.attrgetter(each.name)(model).shape
        assert each.nbytes == each.weights * 4.5 / 8 + 2 * stack * (rows + columns)
    routers = [
        each for each in hf_quant.report(model).entries if (each.reason or "").startswith("router")
    ]
    assert [each.format for each in routers] == ["float32"] * 2


def test_each_of_twelve_experts_keeps_its_own_place_and_size(tmp_path):
    original = tiny_model("mixtral", num_local_experts=12)
    stack = original.model.layers[0].mlp.experts.down_proj
    stack.data *= torch.logspace(-6, 5, 12)[:, None, None]
    model = load(saved(load(saved(original, tmp_path / "float"), "int4"), tmp_path / "packed"))
    for ours, theirs in zip(model.model.layers[0].mlp.experts.down_proj, stack, strict=True):
        assert relative_error(ours, theirs) < 0.1


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_weights_raise_by_name(value, tmp_path):
    original = tiny_model("mixtral")
    original.model.layers[1].mlp.experts.down_proj.data[2, 3, 4] = value
    message = r"model.layers.1.mlp.experts.down_proj: it holds NaN or infinite"
    with pytest.raises(ValueError, match=message):
        load(saved(original, tmp_path), "int4")
    with pytest.raises(ValueError, match=message):
        hf_quant.quantize(original)
    assert not packed_entries(original)


def test_a_load_that_quantizes_nothing_says_so_and_stays_float(llama):
    with pytest.warns(UserWarning, match="nothing was quantized"):
        model = load(llama, HfQuantConfig(modules_to_not_convert="layers"))
    assert not model.is_quantized
    assert "quantization_config" not in model.config.to_dict()
    assert torch.equal(logits(model), logits(load(llama)))


def test_skips_match_whole_names_and_warn_if_they_match_nothing():
    with pytest.warns(UserWarning, match="'v_proj' in modules_to_not_convert matches nothing"):
        model = quantized(tiny_model("phi3"), modules_to_not_convert=["layers.1", "v_proj"])
    assert {name.split(".")[2] for name in packed_entries(model)} == {"0"}
    assert "model.layers.0.self_attn.qkv_proj.weight" in packed_entries(model)


def test_one_projection_of_the_experts_can_stay_float(mixtral, tmp_path):
    model = load(saved(load(mixtral, HfQuantConfig(modules_to_not_convert="down_proj")), tmp_path))
    assert model.model.layers[0].mlp.experts.slots.keys() == {"gate_up_proj"}
    assert relative_error(logits(model), logits(twin(model))) < 1e-5


def test_overrides_set_formats_per_layer(mixtral, tmp_path):
    overrides = {
        "*.down_proj": {"weights": "int6"},
        "self_attn": "mxfp4",
        "1.self_attn.o_proj": {"method": "nearest"},
    }
    model = load(mixtral, HfQuantConfig(group_size=16, symmetric=False, overrides=overrides))
    formats = {
        name[13:]: each.format
        for name, each in packed_entries(load(saved(model, tmp_path))).items()
    }
    assert formats["0.mlp.experts.gate_up_proj"] == "int4 g16 asym col"
    assert formats["0.mlp.experts.down_proj"] == "int6 g16 asym col"
    assert formats["0.self_attn.o_proj.weight"] == "mxfp4 g32"
    assert formats["1.self_attn.o_proj.weight"] == "int4 g16 asym"
    assert relative_error(logits(model), logits(twin(model))) < 1e-5
    with pytest.warns(UserWarning, match="'lm_head' in overrides matches no quantizable layer"):
        load(mixtral, HfQuantConfig(overrides={"lm_head": "int8"}))


@pytest.mark.parametrize("from_packed", [False, True])
def test_a_new_head_is_float_initialised_and_trainable(from_packed, mixtral, checkpoint):
    source = (checkpoint, None) if from_packed else (mixtral, "int4")
    model = load(*source, AutoModelForSequenceClassification, num_labels=3)
    assert type(model.score) is torch.nn.Linear
    assert 0.01 < model.score.weight.std() < 0.04
    model(torch.tensor([[5, 6, 7]]), labels=torch.tensor([1])).loss.backward()
    assert model.score.weight.grad.any()


@pytest.mark.parametrize("saves_base", [False, True])
def test_markers_are_not_reported_between_a_model_and_its_base(saves_base, tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    folder = saved(hf_quant.quantize(model.model if saves_base else model), tmp_path)
    auto = AutoModelForCausalLM if saves_base else AutoModel
    _, info = load(folder, None, auto, output_loading_info=True)
    assert not info["unexpected_keys"] and not info["missing_keys"]


def test_a_layer_that_the_source_lacks_stays_float(tmp_path):
    file = saved(tiny_model(), tmp_path) / "model.safetensors"
    name = "model.layers.1.mlp.up_proj.weight"
    save_file({key: each for key, each in load_file(file).items() if key != name}, file)
    model, info = load(tmp_path, "int4", output_loading_info=True)
    assert set(info["missing_keys"]) == {name}
    assert type(model.model.layers[1].mlp.up_proj) is torch.nn.Linear
    assert "float or absent in the checkpoint, or added since" in str(hf_quant.report(model))


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"])
def test_a_source_tensor_of_the_wrong_shape_raises(name, tmp_path):
    file = saved(tiny_model(), tmp_path) / "model.safetensors"
    tensors = load_file(file)
    save_file({**tensors, name: tensors[name][:1]}, file)
    with pytest.raises((ValueError, RuntimeError), match=f"{name}|ignore_mismatched_sizes"):
        load(tmp_path, "int4")


def test_a_pickled_source_gives_the_same_bytes(llama, tmp_path):
    original = load(llama)
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    assert same_tensors(load(tmp_path, "int4").state_dict(), load(llama, "int4").state_dict())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_source_file_is_not_left_mapped(tmp_path):
    model = load(saved(tiny_model(), tmp_path), "int4")
    assert model.is_quantized
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
