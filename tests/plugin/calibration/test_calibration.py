"""method="calibrated": what it gains, where it runs, and what it does with poor data."""

import copy
import json
import random
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModel, AutoModelForSeq2SeqLM

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.calibration import block_calibration, pipeline, plan_refinement, sampled_text
from hf_quant.checkpoint import reader
from hf_quant.loading import rereading
from hf_quant.loading.rereading import FloatWeights
from hf_quant.plan import make_plan
from hf_quant.quantizer import HfQuantQuantizer
from hf_quant_kernels.formats import FAMILIES
from support.backends import relative_error
from support.tiny import (
    load,
    logits,
    packed_entries,
    quantized,
    same_tensors,
    saved,
    tiny_model,
    twin,
    unfused,
)
from support.words import word_tokenizer


def texts(seed, sequences=16):
    return torch.randint(10, 100, (sequences, 48), generator=torch.Generator().manual_seed(seed))


DATA, HELD_OUT = [{"input_ids": texts(0)}], texts(1, 8)
CALIBRATED = {"method": "calibrated", "dataset": DATA}


def loss(model, original):
    return relative_error(logits(model, HELD_OUT), logits(original, HELD_OUT))


def correlated(count, columns=128):
    mixing = torch.randn(16, columns, generator=torch.Generator().manual_seed(5))
    return torch.randn(count, 16) @ mixing + 0.2 * torch.randn(count, columns)


def layer_losses(layer, data, inputs, *arguments, **settings):
    """The errors of the search's output, and of calibration's."""
    return [
        relative_error(quantized(layer, *arguments, **settings, **more)(inputs), layer(inputs))
        for more in ({}, {"method": "calibrated", "dataset": [data]})
    ]


@pytest.mark.parametrize(
    "settings",
    [
        *({"weights": name} for name in FAMILIES),
        {"portable": True},
        {"symmetric": True, "group_size": 32},
    ],
    ids=str,
)
def test_every_format_gains_on_inputs_that_it_has_not_seen(settings):
    layer = nn.Linear(100, 48, bias=False)  # a width that no group divides
    search, calibrated = layer_losses(
        layer, correlated(2000, 100), correlated(200, 100), **settings
    )
    assert calibrated < 0.6 * search


@pytest.mark.parametrize(
    ("model_type", "auto"),
    [
        *((name, None) for name in ("llama", "gpt2", "mixtral", "gpt_oss", "jetmoe", "dbrx")),
        ("albert", AutoModel),  # one block, used many times
        ("switch_transformers", AutoModelForSeq2SeqLM),  # experts that are modules of their own
    ],
)
def test_every_kind_of_model_gains_and_matches_its_twin(model_type, auto):
    original = tiny_model(model_type, *filter(None, [auto]))
    data = (
        [{"input_ids": texts(0), "decoder_input_ids": texts(2)}] if "switch" in model_type else DATA
    )
    model = quantized(original, method="calibrated", dataset=data)
    assert loss(model, original) < 0.9 * loss(quantized(original), original)
    assert relative_error(logits(model), logits(twin(model))) < 1e-4
    modules = unfused(model).modules()
    assert not any("forward" in vars(each) or each._forward_pre_hooks for each in modules)


def test_loading_gives_the_bytes_of_quantizing_in_memory_wherever_the_model_is(mixtral, tmp_path):
    config = HfQuantConfig(**CALIBRATED, lm_head="int4")
    expected = hf_quant.quantize(load(mixtral), config)
    assert same_tensors(load(mixtral, config).state_dict(), expected.state_dict())
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    device_map |= {"model.layers": "disk", "lm_head": "cpu"}
    model = load(mixtral, config, device_map=device_map, offload_folder=tmp_path / "offload")
    assert model.model.layers[0].self_attn.q_proj.qweight.is_meta
    assert same_tensors(load(saved(model, tmp_path / "saved")).state_dict(), expected.state_dict())


def test_pickled_weights_and_state_dicts_are_sources_too(llama, tmp_path):
    original, config = load(llama), HfQuantConfig(**CALIBRATED)
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    expected = load(llama, config).state_dict()
    assert same_tensors(load(tmp_path, config).state_dict(), expected)
    model = type(original).from_pretrained(
        None, config=original.config, state_dict=original.state_dict(), quantization_config=config
    )
    assert same_tensors(model.state_dict(), expected)


def test_only_one_block_of_float_weights_is_held(mixtral, monkeypatch):
    read, held, most = FloatWeights.read, [], []

    def watched(self, name):
        weight = read(self, name)
        held.append((name.split(".")[2], StorageWeakRef(weight.untyped_storage())))
        most.append(len({layer for layer, storage in held if not storage.expired()}))
        return weight

    monkeypatch.setattr(FloatWeights, "read", watched)
    load(mixtral, HfQuantConfig(**CALIBRATED))
    assert len({layer for layer, _ in held}) > 1 == max(most)


def test_a_model_writes_its_own_text_repeatably_and_leaves_no_trace(llama, monkeypatch):
    monkeypatch.setattr(pipeline, "WRITTEN_TOKENS", 1024)
    monkeypatch.setattr(sampled_text, "LENGTH", 32)
    original, config = load(llama).train(), HfQuantConfig(method="calibrated")
    states, threads = (torch.get_rng_state(), random.getstate()), threading.active_count()
    first = hf_quant.quantize(copy.deepcopy(original), config)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert all(each.training for each in first.modules())
    assert first.generation_config == original.generation_config
    assert threading.active_count() <= threads
    torch.manual_seed(7)
    with torch.inference_mode():
        second = load(llama, config)
    assert same_tensors(first.state_dict(), second.state_dict())
    assert loss(second, original.eval()) < loss(quantized(original), original)


def test_texts_go_through_the_tokenizer_and_are_never_saved(llama, tmp_path):
    def tokenizer(text, add_special_tokens, **_):
        return {"input_ids": [1] * add_special_tokens + [ord(each) % 90 + 10 for each in text]}

    rows = (
        {"text": "".join(map(chr, row.tolist()))[: 20 + index]}
        for index, row in enumerate(texts(0))
    )
    config = HfQuantConfig(method="calibrated", dataset=rows, tokenizer=tokenizer)
    model = load(llama, config)
    assert loss(model, load(llama)) < loss(load(llama, "int4"), load(llama))
    assert same_tensors(load(llama, config).state_dict(), model.state_dict())  # not used up
    assert model.config.quantization_config.dataset is None
    assert model.hf_quantizer.quantization_config.dataset is None
    written = json.loads((saved(model, tmp_path) / "config.json").read_text())
    assert not {"dataset", "tokenizer"} & written["quantization_config"].keys()


def test_padding_counts_for_nothing():
    original, mask = tiny_model(), (torch.arange(48) < 30).long().expand(16, -1)
    results = [
        quantized(
            original,
            method="calibrated",
            dataset=[{"input_ids": texts(0).where(mask > 0, filler), "attention_mask": mask}],
        ).state_dict()
        for filler in (3, 99)
    ]
    assert same_tensors(*results)


def test_an_expert_that_no_token_reaches_is_no_worse_than_the_searchs():
    original = tiny_model("gpt_oss")
    for layer in original.model.layers:
        layer.mlp.router.bias.data[0] = -1e4
    expected = original.model.layers[0].mlp.experts.down_proj[0]
    search, calibrated = (
        relative_error(
            quantized(original, **each).model.layers[0].mlp.experts.down_proj[0], expected
        )
        for each in ({}, CALIBRATED)
    )
    assert calibrated < 1.05 * search


POOR_DATA = {
    "one row": lambda x: x[:1],
    "fewer rows than columns": lambda x: x[:20],
    "one row many times": lambda x: x[:1].expand(40, -1),
    "zeros": torch.zeros_like,
    "dead channels": lambda x: x * (torch.arange(128) % 4 > 0),
    "an outlier": lambda x: torch.cat([x, 1e4 * torch.eye(128)[:1]]),
    "an overflow": lambda x: x * 1e30,
}


@pytest.mark.parametrize("spoil", POOR_DATA.values(), ids=POOR_DATA)
@pytest.mark.filterwarnings("ignore:.*overflowed")
def test_poor_data_gives_a_model_no_worse_than_the_search(spoil):
    layer = nn.Linear(128, 256, bias=False)
    layer.weight.data[:8, :64] = torch.tensor([0, 0.1]).repeat(4)[:, None]  # constant groups
    layer.weight.data[9, 70] = 2
    search, calibrated = layer_losses(layer, spoil(correlated(1000)), correlated(500))
    assert calibrated < 1.05 * search  # as two roundings of equal merit differ


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        ([], ValueError, "dataset is empty"),
        (["", " \n"], ValueError, "all blank"),
        (["text", {"input_ids": [1]}], TypeError, "mixes texts and batches"),
        (5, TypeError, "takes texts or batches"),
        ([5], TypeError, r"dataset\[0\] is neither"),
        ([{"input_ids": [1, 2, 3]}], ValueError, "has 3 tokens"),
        ([torch.full((8, 64), 7)], ValueError, "1 of them distinct"),
        ([{"inputs_embeds": torch.full((1, 4, 128), torch.nan)}], ValueError, "NaN"),
        (["no tokenizer"], ValueError, "need a tokenizer"),
        ([{"input_ids": texts(0) + 10**6}], ValueError, "cannot run on dataset"),
    ],
)
def test_bad_data_is_named_and_the_model_is_unchanged(dataset, error, message):
    model = tiny_model(tie_word_embeddings=True)
    before, ties = dict(model.named_parameters()), dict(model.all_tied_weights_keys)
    with pytest.raises(error, match=message):
        hf_quant.quantize(
            model, HfQuantConfig(method="calibrated", dataset=dataset, lm_head="int8")
        )
    assert [id(each) for each in model.parameters()] == [id(each) for each in before.values()]
    assert model.all_tied_weights_keys == ties and not packed_entries(model)


def test_a_model_that_cannot_write_asks_for_data():
    with pytest.raises(ValueError, match=r"BertModel cannot write .* dataset="):
        quantized(tiny_model("bert", AutoModel), method="calibrated")
    with pytest.raises(ValueError, match="read only by method='calibrated'"):
        HfQuantConfig(dataset=["text"])


def test_a_layer_that_the_data_does_not_reach_is_named_and_keeps_its_bits():
    model = tiny_model()
    model.model.tower = nn.Sequential(nn.Linear(128, 128))
    with pytest.warns(UserWarning, match=r"did not reach model\.tower\.0\.weight"):
        calibrated = quantized(model, "int2", **CALIBRATED)
    assert same_tensors(
        *(each.model.tower.state_dict() for each in (calibrated, quantized(model, "int2")))
    )
    assert {each.format.split()[0] for each in packed_entries(calibrated).values()} == {"int2"}


def test_an_override_calibrates_only_its_layers():
    original = tiny_model()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = quantized(original, overrides={"down_proj": {"method": "calibrated"}}, dataset=DATA)
    ours, search = model.state_dict(), quantized(original).state_dict()
    assert {key.split(".")[-2] for key in ours if not torch.equal(ours[key], search[key])} == {
        "down_proj"
    }


@pytest.mark.parametrize("method", ["nearest", "search", "calibrated"])
def test_portable_weights_have_whole_zeros_and_scales_of_the_models_dtype(method):
    layer = nn.Linear(128, 64, dtype=torch.bfloat16)
    data = {"dataset": [correlated(500).bfloat16()]} if method == "calibrated" else {}
    packed = quantized(layer, method=method, portable=True, **data).packed()
    zeros = packed.float_zeros()
    assert packed.column_scale is None and packed.layout.format.scale_dtype == "bfloat16"
    assert torch.equal(zeros, zeros.round().clamp(0, 15))


def test_no_cache_builds_up_in_a_model_that_takes_use_cache_among_its_kwargs():
    model, caches = tiny_model("granitemoe", output_router_logits=True), []
    model.model.layers[1].register_forward_pre_hook(
        lambda _, __, kwargs: caches.append(kwargs.get("past_key_values")), with_kwargs=True
    )
    hf_quant.quantize(model, HfQuantConfig(**CALIBRATED))
    assert caches and all(each is None for each in caches)


def test_a_model_that_rescales_itself_as_it_runs_saves_as_it_is(tmp_path):
    model = quantized(tiny_model("rwkv", rescale_every=1), "int8", **CALIBRATED)
    assert relative_error(logits(load(saved(model, tmp_path))), logits(model)) < 1e-5


def test_one_overflow_does_not_spoil_the_other_rows():
    model, data = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 64)), correlated(1000)
    data[0] = 3e38
    search, calibrated = layer_losses(model, data, correlated(200))
    assert calibrated < 0.6 * search


def test_torchs_defaults_change_nothing_and_a_data_loader_leaves_the_random_state():
    layer, data = nn.Linear(128, 64), correlated(512)
    expected = quantized(layer, method="calibrated", dataset=data).state_dict()
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        loader = torch.utils.data.DataLoader(data, batch_size=512)
        ours = quantized(layer, method="calibrated", dataset=loader).state_dict()
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert same_tensors(ours, expected) and torch.equal(torch.get_rng_state(), state)


def test_the_default_dtype_and_the_seed_are_never_set_and_change_nothing(monkeypatch):
    """Other threads would see both, so restoring them afterwards is not enough."""
    monkeypatch.setattr(pipeline, "WRITTEN_TOKENS", 384)
    original, seen = tiny_model("mixtral", num_hidden_layers=1), set()
    settings = {"method": "calibrated", "target_bits": 4.5}
    expected = quantized(original, **settings).state_dict()
    original.model.norm.register_forward_hook(
        lambda *_: seen.add((torch.get_default_dtype(), torch.initial_seed()))
    )
    torch.manual_seed(7)
    torch.set_default_dtype(torch.bfloat16)
    try:
        ours = quantized(original, **settings).state_dict()
    finally:
        torch.set_default_dtype(torch.float32)
    assert seen == {(torch.bfloat16, 7)} and same_tensors(ours, expected)


def test_a_weight_whose_statistics_overflow_is_named():
    model = nn.Sequential(nn.Linear(128, 64))
    with pytest.warns(UserWarning, match=r"inputs of 0\.weight overflowed.*method='search'"):
        calibrated = quantized(model, method="calibrated", dataset=[correlated(200) * 1e30])
    assert same_tensors(calibrated.state_dict(), quantized(model).state_dict())


def test_one_short_warning_covers_all_that_could_not_be_improved():
    model = tiny_model("mixtral", num_hidden_layers=2, num_local_experts=16)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data[1:] = 0  # which the search holds exactly
    with pytest.warns(UserWarning) as caught:
        quantized(model, **CALIBRATED)
    assert [str(each.message) for each in caught] == [
        "hf_quant: calibration could not improve model.layers.0.mlp.experts.down_proj (15 of 16 "
        "experts) and 1 more weights, so they keep method='search'."
    ]


def test_a_files_header_is_not_read_again_for_each_tensor(mixtral, monkeypatch):
    real, opened = reader.safe_open, []
    monkeypatch.setattr(
        reader, "safe_open", lambda path, **rest: opened.append(path) or real(path, **rest)
    )
    load(mixtral, HfQuantConfig(**CALIBRATED))
    # One look finds out whether the checkpoint is quantized, and the other serves calibration.
    assert opened == [str(mixtral / "model.safetensors")] * 2


def test_a_pickle_is_not_read_again_for_each_tensor(llama, tmp_path, monkeypatch):
    original, real, opened = load(llama), rereading.load_state_dict, []
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(
        rereading, "load_state_dict", lambda path, **rest: opened.append(path) or real(path, **rest)
    )
    load(tmp_path, HfQuantConfig(**CALIBRATED))
    assert 0 < len(opened) <= 1 + rereading.PICKLE_OPENINGS < 7 * original.config.num_hidden_layers


def test_a_weight_is_searched_only_once(monkeypatch):
    monkeypatch.delattr(block_calibration, "quantize_weight")
    original = tiny_model()
    assert loss(quantized(original, **CALIBRATED), original) < loss(quantized(original), original)


def test_half_an_emoji_in_a_text_is_read_as_an_unknown_character():
    words, model = " ".join(f"w{index % 100}" for index in range(300)), tiny_model()
    results = [
        quantized(
            model, method="calibrated", dataset=[f"{words} {end}"], tokenizer=word_tokenizer()
        ).state_dict()
        for end in ("\ud83d", "\ufffd")
    ]
    assert same_tensors(*results)


def test_planning_a_refinement_leaves_the_callers_plan():
    config = HfQuantConfig("int2", **CALIBRATED)
    plan = make_plan(tiny_model(), config)
    draft = plan_refinement(plan, config).draft
    assert {each.format.weights for each in draft.layouts.values()} == {"int3"}
    assert plan == make_plan(plan.model, config)


def test_tied_layers_keep_the_search_and_say_so():
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="are tied"):
        quantized(model, method="calibrated", dataset=[correlated(100)])


def test_a_device_map_leaves_each_gpu_room_to_calibrate(llama, monkeypatch):
    adjust, seen = HfQuantQuantizer.adjust_max_memory, []

    def watched(self, max_memory):
        seen.append(adjust(self, {0: 2**33, "cpu": 2**33}))
        return max_memory

    monkeypatch.setattr(HfQuantQuantizer, "adjust_max_memory", watched)
    load(llama, HfQuantConfig(**CALIBRATED), device_map="auto")
    assert 2**32 < seen[-1][0] < seen[-1]["cpu"] == 2**33
