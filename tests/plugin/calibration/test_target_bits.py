"""target_bits: the size that it lands on, what it buys, and the plans that are made before it."""

import pytest
import torch
from torch import nn
from transformers import AutoModel

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.calibration import pipeline, plan_refinement, sampled_text, sensitivity
from hf_quant.loading.quantizing import QuantizingLoad
from hf_quant.plan import make_plan
from hf_quant.plan.budget import CAUTION, Budget
from support.backends import relative_error
from support.tiny import (
    load,
    logits,
    packed_entries,
    quantized,
    same_tensors,
    saved,
    tiny_model,
    unfused,
)

DATA = [{"input_ids": torch.randint(10, 100, (8, 48), generator=torch.Generator().manual_seed(0))}]


def bits(model):
    entries = [each for each in packed_entries(model).values() if each.nbytes]
    return 8 * sum(each.nbytes for each in entries) / sum(each.weights for each in entries)


@pytest.mark.parametrize(("model_type", "auto"), [("mixtral", ()), ("bert", (AutoModel,))])
def test_it_beats_the_uniform_format_of_its_size(model_type, auto):
    original = tiny_model(model_type, *auto)
    uniform = quantized(original, "int4")
    model = quantized(original, target_bits=bits(uniform), dataset=DATA)
    assert bits(uniform) - 0.05 <= bits(model) <= bits(uniform)
    ours, theirs = (relative_error(logits(each), logits(original)) for each in (model, uniform))
    assert ours < 0.9 * theirs
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize(
    "settings",
    [
        {"target_bits": 2.8},
        {"target_bits": 3.7, "method": "calibrated", "portable": True},
        {
            "target_bits": "7.5",
            "group_size": 32,
            "lm_head": "int8",
            "overrides": {"v_proj": "int3"},
        },
    ],
    ids=str,
)
def test_it_lands_on_the_target_and_the_choice_is_saved(llama, tmp_path, settings):
    model = load(llama, HfQuantConfig(**settings, dataset=DATA))
    assert -0.05 <= bits(model) - float(settings["target_bits"]) <= 0
    again = load(saved(model, tmp_path))
    assert torch.equal(logits(again), logits(model))
    assert str(hf_quant.report(again)) == str(hf_quant.report(model))
    if "overrides" in settings:
        formats = {each.format for name, each in packed_entries(model).items() if "v_proj" in name}
        assert formats == {"int3 g32 asym col"}


def budget_for(model, **settings):
    config = HfQuantConfig(**settings)
    return Budget(make_plan(model, config), config)


@pytest.mark.parametrize(
    ("settings", "compact_sizes"),
    [
        ({}, {16, 32, 64}),
        ({"method": "calibrated"}, {16, 32, 64}),
        ({"compact_scales": True}, {16, 32, 64}),
        ({"compact_scales": True, "method": "nearest"}, {16, 32, 64}),
        ({"compact_scales": True, "group_size": 64}, {64}),
        ({"compact_scales": False, "overrides": {"0": {"compact_scales": True}}}, {16, 32, 64}),
        ({"compact_scales": False}, set()),
        ({"group_size": 32}, set()),
        ({"overrides": {"0": {"group_size": 32}}}, set()),
        ({"portable": True}, set()),
        ({"symmetric": True}, set()),
        ({"method": "nearest"}, set()),
    ],
    ids=str,
)
def test_the_options_are_compact_where_a_uniform_format_would_be(settings, compact_sizes):
    budget = budget_for(nn.Sequential(nn.Linear(512, 64)), target_bits=4.8, **settings)
    formats = [each.layout.format for each in budget.options["0.weight"]]
    assert {each.group_size for each in formats if each.is_compact} == compact_sizes
    widths = {4, 8} if "portable" in settings else {2, 3, 4, 5, 6}
    assert widths <= {each.element.bits for each in formats}
    assert len(budget.worth_measuring("0.weight")) <= 20


def test_float_scales_keep_their_group_sizes():
    budget = budget_for(nn.Sequential(nn.Linear(512, 64)), target_bits=4, compact_scales=False)
    sizes = {each.layout.format.group_size for each in budget.options["0.weight"]}
    assert sizes == {64, 128, 256, -1}


def test_the_draft_is_compact_too_and_never_int2():
    config = HfQuantConfig(target_bits=2.8, dataset=DATA)
    draft = plan_refinement(make_plan(tiny_model(), config), config).draft
    formats = {(each.format.weights, each.format.is_compact) for each in draft.layouts.values()}
    assert formats == {("int3", True)}


@pytest.mark.parametrize(("need", "widths"), [(CAUTION, [4, 4]), (CAUTION**3, [5, 3])])
def test_layers_leave_the_uniform_format_only_for_a_clear_gain(need, widths):
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    budget = budget_for(model, target_bits=4.6, group_size=32, compact_scales=True)
    # Each bit quarters a loss, so a trade of one breaks even between layers that differ fourfold.
    losses = {
        name: {each: size * 4.0**-each.width for each in budget.worth_measuring(name)}
        for name, size in (("0.weight", 4 * need), ("1.weight", 1))
    }
    assert [each.width for each in budget.allocate(losses).values()] == widths


def test_without_a_dataset_the_estimate_sees_written_and_random_tokens(monkeypatch):
    monkeypatch.setattr(pipeline, "WRITTEN_TOKENS_TO_CHOOSE", 96)
    monkeypatch.setattr(sampled_text, "LENGTH", 16)
    measure, seen = sensitivity.measure, []

    def watched(model, sites, batches):
        seen.extend(batches)
        return measure(model, sites, seen)

    monkeypatch.setattr(sensitivity, "measure", watched)
    model = quantized(tiny_model(num_hidden_layers=1), target_bits=4.5)
    rows = [each.kwargs["input_ids"][0] for each in seen]
    assert len(rows) == 8
    assert torch.equal(torch.stack(rows[6:]), torch.stack(sampled_text.noise(model, rows[:6])))


def test_no_device_gets_more_than_was_planned_for_it(llama, tmp_path, monkeypatch):
    planned, prepare = {}, QuantizingLoad.prepare

    def watched(self):
        prepare(self)
        for name, each in self.model.named_parameters():
            planned[name] = self.bytes_per_element(name, each) * each.numel()

    monkeypatch.setattr(QuantizingLoad, "prepare", watched)
    rest = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = dict.fromkeys([*rest, *(f"model.layers.{i}" for i in range(1, 4))], "cpu")
    model = load(
        llama,
        HfQuantConfig(target_bits=6.9, dataset=DATA),
        device_map={**device_map, "model.layers.0": "disk"},
        offload_folder=tmp_path / "offload",
    )
    real = {name: each.numel() * each.element_size() for name, each in model.named_parameters()}
    for on_disk in (False, True):
        expected, actual = (
            sum(size for name, size in sizes.items() if ("layers.0." in name) == on_disk)
            for sizes in (planned, real)
        )
        assert 0.98 * expected <= actual <= expected
    reloaded = load(saved(model, tmp_path / "saved"))
    assert torch.equal(logits(unfused(reloaded)), logits(unfused(model)))


def test_a_layer_that_the_data_does_not_reach_is_not_starved():
    model = tiny_model()
    model.model.tower = nn.Sequential(nn.Linear(128, 2048))
    with pytest.warns(UserWarning, match=r"did not reach model\.tower\.0\.weight"):
        model = quantized(model, target_bits=4.7, dataset=DATA)
    assert model.model.tower[0].packed().layout.format.weights == "int4"
    assert 4.65 <= bits(model) <= 4.7


def test_the_same_inputs_give_the_same_choice_in_memory_and_on_load(llama):
    config = HfQuantConfig(target_bits=4.2, dataset=DATA)
    first = load(llama, config)
    torch.manual_seed(9)
    assert same_tensors(hf_quant.quantize(load(llama), config).state_dict(), first.state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_bits": 2}, r"out of reach: .* 2\.\d+ to 8\.\d+ bits"),
        ({"target_bits": 9}, "out of reach"),
        ({"target_bits": "many"}, "Invalid target_bits"),
        ({"target_bits": float("nan")}, "Invalid target_bits"),
        ({"target_bits": 4, "weights": "fp6_e2m3"}, "leave out weights"),
    ],
)
def test_a_target_that_cannot_be_met_is_refused(llama, settings, message):
    with pytest.raises(ValueError, match=message):
        load(llama, HfQuantConfig(**settings))


def test_the_report_says_which_layers_have_which_format():
    model = quantized(tiny_model(num_hidden_layers=4), overrides={"2.mlp.up_proj": "int6"})
    assert "model.layers.{0-1,3}.mlp.up_proj " in str(hf_quant.report(model))


def test_inference_mode_is_refused_before_any_weight_is_read(llama):
    with torch.inference_mode(), pytest.raises(ValueError, match="needs gradients"):
        load(llama, HfQuantConfig(target_bits=4.5, dataset=DATA))


def test_scales_that_had_to_be_wider_than_planned_are_counted():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))
    for each in model:
        each.weight.data[3, 7] = 200
    with pytest.warns(UserWarning, match=r"is 4\.\d\d bits.*wider scales") as caught:
        hf_quant.quantize(model, HfQuantConfig(target_bits=4.5, dataset=[torch.randn(64, 512)]))
    assert any(f"{bits(model):.2f} bits" in str(each.message) for each in caught)
