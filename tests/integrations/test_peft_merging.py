"""Merging keeps what an adapter learned, says what it costs, and gives a model that saves."""

import json
import warnings

import pytest
import torch
from peft import IA3Config, LoHaConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import hf_quant
from hf_quant import HfQuantConfig
from support.adapters import EVERYWHERE, EXPERTS, adapted, gradients, lora, packed_model
from support.backends import relative_error
from support.tiny import load, logits, packed_entries, same_tensors, saved, twin

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def merge(model, count, **options):
    with pytest.warns(UserWarning, match=f"merging turns {count} quantized weights into float"):
        return model.merge_and_unload(**options)


def assert_keeps_and_reloads(merged, expected, folder, auto=AutoModelForCausalLM):
    assert relative_error(logits(merged), expected) < 1e-5
    reloaded, info = load(saved(merged, folder), auto=auto, output_loading_info=True)
    assert not any(info.values())
    assert packed_entries(reloaded).keys() == packed_entries(merged).keys()
    assert relative_error(logits(reloaded), expected) < 1e-5


@pytest.mark.parametrize("compact", [True, False])
def test_a_trained_adapter_survives_and_quantizing_again_is_a_separate_step(compact, tmp_path):
    base = packed_model(compact_scales=compact)
    untouched = {name: each for name, each in base.state_dict().items() if "k_proj" in name}
    model = adapted(base, init_lora_weights=True, **EVERYWHERE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses = []
    for _ in range(12):
        losses.append(gradients(model)["loss"])
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    expected = logits(model)
    merged = merge(model, 8)
    assert {name.split(".")[-2] for name in packed_entries(merged)} == {"k_proj", "o_proj"}
    assert_keeps_and_reloads(merged, expected, tmp_path / "merged")

    hf_quant.quantize(merged, HfQuantConfig("int8"))
    formats = [entry.format.split()[0] for entry in packed_entries(merged).values()]
    assert (formats.count("int4"), formats.count("int8")) == (4, 8)
    assert same_tensors({name: merged.state_dict()[name] for name in untouched}, untouched)
    assert 0 < relative_error(logits(merged), expected) < 0.05
    assert_keeps_and_reloads(merged, logits(merged), tmp_path / "again")


def test_an_update_far_below_one_step_of_the_grid_is_kept():
    model = adapted(packed_model("llama"), lora_alpha=1e-3, target_modules="all-linear")
    before = logits(packed_model("llama"))
    effect = logits(model) - before
    assert relative_error(logits(merge(model, 14)) - before, effect) < 0.01


@pytest.mark.parametrize(
    "model_type, config, count",
    [
        ("mixtral", lora(target_modules=[], target_parameters=EXPERTS[:1]), 2),
        ("mixtral", lora(target_modules=[], target_parameters=EXPERTS[1:]), 2),
        ("gpt_oss", lora(**EVERYWHERE), 8),
        ("llama4_text", lora(**EVERYWHERE), 8),
        ("dbrx", lora(target_modules=[], target_parameters=["w1", "v1", "w2"]), 6),
        ("gpt2", lora(target_modules=["c_attn"], fan_in_fan_out=True), 2),
        ("llama", lora(use_dora=True), 4),
        ("llama", IA3Config(init_ia3_weights=False), 6),
        ("llama", LoHaConfig(target_modules=["v_proj"], init_weights=False), 2),
    ],
)
def test_merged_layers_become_float_and_the_rest_stay_packed(model_type, config, count, tmp_path):
    base = packed_model(model_type)
    before, total = logits(base), len(packed_entries(base))
    model = adapted(base, config).eval()
    expected = logits(model)
    assert relative_error(before, expected) > 1e-3
    merged = merge(model, count, safe_merge=model_type == "gpt_oss")
    assert len(packed_entries(merged)) == total - count
    assert_keeps_and_reloads(merged, expected, tmp_path)


def test_merging_every_layer_gives_a_plain_float_model(tmp_path):
    model = adapted(packed_model(), target_modules="all-linear")
    expected = logits(model)
    merged = merge(model, 12)
    assert not merged.is_quantized
    assert_keeps_and_reloads(merged, expected, tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def test_only_the_adapters_that_are_merged_cost_memory():
    model = adapted(packed_model(), **EVERYWHERE)
    model.add_adapter("other", lora(target_modules=["o_proj"]))
    model.set_adapter("other")
    expected = logits(model)
    model.set_adapter("default")
    assert relative_error(logits(merge(model, 2, adapter_names=["other"])), expected) < 1e-5


def test_merging_in_place_and_undoing_it(tmp_path):
    model = adapted(packed_model(), **EVERYWHERE)
    before, expected = logits(packed_model()), logits(model)
    with pytest.warns(UserWarning, match="merging turns 8"):
        model.merge_adapter()
    assert relative_error(logits(model), expected) < 1e-5
    model.unmerge_adapter()
    assert relative_error(logits(model), expected) < 1e-5
    assert_keeps_and_reloads(model.unload(), before, tmp_path)


@pytest.mark.filterwarnings("ignore:.*merging turns")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mixtral", EVERYWHERE),
        ("dbrx", {"target_modules": [], "target_parameters": ["w1", "v1", "w2"]}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    ],
)
def test_unmerging_gives_the_packed_model_back(model_type, settings, tmp_path):
    tied = {"tied": True, "embeddings": "int8"} if model_type == "llama" else {}
    model = adapted(packed_model(model_type, **tied), **settings)
    state, size, expected = model.state_dict(), model.get_memory_footprint(), logits(model)
    for _ in range(2):
        model.merge_adapter()
        assert model.get_memory_footprint() > size
        model.unmerge_adapter()
        assert model.get_memory_footprint() == size and same_tensors(model.state_dict(), state)
        assert torch.equal(logits(model), expected)
    reloaded = load(saved(model.unload(), tmp_path))
    assert same_tensors(reloaded.state_dict(), packed_model(model_type, **tied).state_dict())
    assert reloaded.config.tie_word_embeddings or not tied


@pytest.mark.filterwarnings("ignore:.*merging turns")
def test_a_weight_that_is_written_while_merged_keeps_its_value():
    model = adapted(packed_model("llama"), target_modules=["q_proj"])
    total, layer = len(packed_entries(model)), model.get_base_model().model.layers[0].self_attn
    model.merge_adapter()
    layer.q_proj.weight.data[0, 0] += 1
    expected = logits(model)
    with pytest.warns(UserWarning, match="1 weights, such as model.layers.0.self_attn.q_proj"):
        model.unmerge_adapter()
    assert len(packed_entries(model)) == total - 1
    assert relative_error(logits(model), expected) < 1e-5


@pytest.mark.parametrize("config", [lora(**EVERYWHERE), IA3Config()])
def test_unloading_leaves_the_model_as_it_was(config):
    model = adapted(packed_model(), config).unload()
    assert model.is_quantized and same_tensors(model.state_dict(), packed_model().state_dict())


def test_a_mixed_model_merges():
    model = get_peft_model(packed_model("llama"), lora(), mixed=True)
    expected = logits(model)
    assert relative_error(logits(merge(model, 4)), expected) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [11, 47]},
    ],
)
def test_a_packed_tied_pair(settings, tmp_path):
    model = adapted(packed_model("llama", tied=True, embeddings="int8"), **settings)
    gradients(model)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    expected = logits(model)
    with pytest.warns(UserWarning, match="merging turns"):
        merged = model.merge_and_unload()
    assert_keeps_and_reloads(merged, expected, tmp_path / "merged")
    assert_keeps_and_reloads(twin(merged), expected, tmp_path / "float")


def test_dequantizing_under_an_adapter_keeps_it_and_the_ties(tmp_path):
    base = packed_model("t5", AutoModelForSeq2SeqLM, embeddings="int8")
    reference = adapted(twin(base), target_modules=["lm_head"])
    model = adapted(base, target_modules=["lm_head"])
    with pytest.raises(ValueError, match=r"lm_head.*tied to other weights.*dequantize"):
        model.merge_and_unload()
    model.dequantize()
    assert relative_error(logits(model), logits(reference)) < 1e-5
    expected = logits(reference.merge_and_unload())
    assert_keeps_and_reloads(model.merge_and_unload(), expected, tmp_path, AutoModelForSeq2SeqLM)


def test_a_merge_that_is_stopped_changes_nothing():
    model = adapted(packed_model(), **EVERYWHERE)
    expected = logits(model)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="merging turns"):
        warnings.simplefilter("error")
        model.merge_and_unload()
    for layer in model.modules():
        if hasattr(layer, "merged_adapters"):
            with pytest.raises(RuntimeError, match="cannot be changed"):
                layer.merge()
    assert len(packed_entries(model)) == 12 and torch.equal(logits(model), expected)
