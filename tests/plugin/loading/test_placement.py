"""Device maps and offload."""

import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from transformers import AutoModelForCausalLM, MixtralConfig
from transformers.integrations.accelerate import compute_module_sizes, infer_auto_device_map

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.quantizer import HfQuantQuantizer
from support.backends import relative_error
from support.tiny import (
    load,
    logits,
    packed_entries,
    same_tensors,
    saved,
    tiny_model,
    twin,
    unfused,
)
from support.tiny_configs import tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")


def planned(config, model_config):
    """A meta model as from_pretrained has it when it makes the device map."""
    quantizer = HfQuantQuantizer(config, pre_quantized=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(model_config, dtype=torch.bfloat16)
    quantizer.preprocess_model(model)
    quantizer.update_weight_conversions([])
    return model, quantizer


@pytest.mark.parametrize("model_type", ["mixtral", "gemma"])
@pytest.mark.parametrize("weights", ["int4", "int6", "int3", "mxfp6_e2m3", "int8"])
def test_planned_bytes_are_the_loaded_bytes(weights, model_type, tmp_path):
    config = HfQuantConfig(weights, embeddings="int8")
    sizes, _ = compute_module_sizes(*planned(config, tiny_config(model_type)))
    loaded = load(saved(tiny_model(model_type), tmp_path), config, dtype=torch.bfloat16)
    assert sizes[""] == pytest.approx(loaded.get_memory_footprint(), rel=0.002)


def test_a_large_moe_is_planned_over_gpus_by_its_packed_size():
    model, quantizer = planned(HfQuantConfig("int4"), MixtralConfig())  # 87 GiB in bfloat16
    budget = 10 * 2**30
    device_map = infer_auto_device_map(
        model,
        dict.fromkeys(range(3), budget) | {"cpu": 0},
        model._no_split_modules,
        hf_quantizer=quantizer,
    )
    assert set(device_map.values()) == {0, 1, 2}
    sizes, _ = compute_module_sizes(model, quantizer)
    assert sizes[""] == pytest.approx(46.44e9 * 4.5 / 8 + 2 * 32000 * 4096 * 2, rel=0.005)
    for gpu in range(3):
        assert sum(sizes[name] for name, device in device_map.items() if device == gpu) <= budget


DBRX_REST = ("transformer.wte", "transformer.norm_f", "transformer.rotary_emb", "lm_head")


def on_disk(*names):
    modules = (
        "model.embed_tokens",
        "model.layers.0",
        "model.layers.1",
        "model.norm",
        "model.rotary_emb",
        "lm_head",
    )
    return {name: "disk" if name in names else "cpu" for name in modules}


@pytest.mark.parametrize("prequantized", [False, True])
@pytest.mark.parametrize(
    ("model_type", "device_map"),
    [
        ("mixtral", on_disk("model.layers.1")),
        ("granitemoe", on_disk("model.layers.0", "model.layers.1")),
        ("gemma", on_disk("model.embed_tokens", "lm_head")),
        ("dbrx", {"transformer.blocks": "disk", **dict.fromkeys(DBRX_REST, "cpu")}),
    ],
)
def test_disk_offload_stays_packed(model_type, device_map, prequantized, tmp_path):
    original, config = tiny_model(model_type), HfQuantConfig(embeddings="int8")
    original.get_input_embeddings().weight.data[3] *= 1e-6  # its scales widen while it loads
    for name, weight in original.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight")):
            weight.data[range(8), range(8)] = 1e4  # and no byte holds the scales beside these
    source = saved(original, tmp_path / "float")
    whole = load(source, config)
    assert "int4 g32 asym col" in {
        each.format.removesuffix(" float32-scales") for each in packed_entries(whole).values()
    }
    if prequantized:
        source, config = saved(whole, tmp_path / "packed"), None
    model = load(source, config, device_map=device_map, offload_folder=tmp_path / "offload")
    offloaded = [
        name for name, each in model.named_parameters(remove_duplicate=False) if each.is_meta
    ]
    assert any("qweight" in name for name in offloaded)
    assert not {file.stem for file in (tmp_path / "offload").glob("*.dat")} & set(
        packed_entries(model)
    )
    assert relative_error(logits(model), logits(whole)) < 1e-5
    assert torch.equal(logits(unfused(model)), logits(unfused(whole)))
    assert {entry.backend for entry in packed_entries(model).values()} == {"native"}
    assert same_tensors(
        load(saved(model, tmp_path / "again", max_shard_size="60KB")).state_dict(),
        whole.state_dict(),
    )
    with pytest.raises(ValueError, match="offloaded"):
        model.dequantize()


@pytest.mark.parametrize("compact", [True, False])
def test_tensors_of_odd_sizes_are_read_from_the_checkpoints_shards(compact, tmp_path):
    """With odd numbers of rows and groups, a tensor can start at an odd address in its file."""
    original = tiny_model(hidden_size=96, intermediate_size=65)
    config = HfQuantConfig(embeddings="int4", lm_head="int4", compact_scales=compact)
    whole = unfused(hf_quant.quantize(original, config))
    for size in ("1KB", "5KB", "7KB"):
        folder = saved(whole, tmp_path / size, max_shard_size=size)
        for backend in ("native", "torch"):
            with pytest.warns(UserWarning, match="You passed"):
                model = load(
                    folder,
                    HfQuantConfig(backend=backend),
                    device_map=on_disk(*on_disk()),
                    offload_folder=tmp_path / "offload",
                )
            assert relative_error(logits(model), logits(whole)) < 1e-5


@pytest.mark.parametrize("half", ["model.embed_tokens", "lm_head"])
def test_half_of_a_tied_pair_cannot_go_to_disk(half, tmp_path):
    source, config = saved(tiny_model("gemma"), tmp_path), HfQuantConfig(embeddings="int8")
    with pytest.raises(ValueError, match=r"lm_head.*is tied to model.embed_tokens.*on disk"):
        load(source, config, device_map=on_disk(half), offload_folder=tmp_path)


@pytest.mark.parametrize("prequantized", [False, True])
def test_an_automatic_map_counts_packed_bytes(prequantized, mixtral, checkpoint, tmp_path):
    source = (checkpoint, None) if prequantized else (mixtral, "int4")
    whole = load(checkpoint)
    size = whole.get_memory_footprint()
    options = {"device_map": "auto", "offload_folder": tmp_path / "offload"}
    roomy = load(
        *source, max_memory={"cpu": int(1.6 * size)}, **options
    )  # the float model is 4.8 x
    assert not any(each.is_meta for each in roomy.parameters())
    tight = load(*source, max_memory={"cpu": int(0.95 * size)}, **options)
    assert "disk" in tight.hf_device_map.values()
    assert torch.equal(logits(unfused(tight)), logits(unfused(whole)))


def test_cpu_offload_brings_packed_tensors_in_for_each_call(checkpoint):
    expected = logits(unfused(load(checkpoint)))
    model = cpu_offload(unfused(load(checkpoint)), torch.device("cpu"))
    assert all(each.is_meta for each in model.parameters())
    assert torch.equal(logits(model), expected)


def test_a_model_with_device_hooks_quantizes_and_dequantizes(mixtral):
    model = hf_quant.quantize(dispatch_model(load(mixtral), on_disk(), force_hooks=True))
    expected = load(mixtral, "int4")
    assert torch.equal(logits(unfused(model)), logits(unfused(expected)))
    assert relative_error(logits(model.dequantize()), logits(twin(expected))) < 1e-6
