"""Every reader on the files that its tool wrote, and the rules that the readers share."""

import json

import pytest
import torch
from safetensors.torch import load_file

from hf_quant import CheckpointError
from hf_quant.interchange.readers.base import NotExact
from support.reading import (
    CHECKPOINTS,
    assert_reads,
    changed,
    headers_only,
    is_refused,
    layer,
    reader_of,
    reader_of_settings,
)

UP = "model.layers.0.mlp.up_proj"
FP8_ROWS, INT8_ROWS = "fp8_e4m3 row float32-scales", "int8 row sym float32-scales"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"targets": ["Linear"], "weights": INT4}},
}
SETTINGS = [
    GPTQ,
    GPTQ | {"quant_method": "awq"},
    GPTQ | {"quant_method": "auto-round"},
    NVFP4,
    COMPRESSED,
    {"quant_method": "fp8"},
    {"quant_method": "mxfp4"},
    {"quant_method": "bitsandbytes", "load_in_8bit": True},
]


def weights_of(name):
    return load_file(CHECKPOINTS / f"{name}.safetensors")


@pytest.mark.parametrize(
    ("name", "formats", "dropped"),
    [
        ("gptqmodel_v2", {"int3 g32 asym", "int3 row asym"}, []),
        ("gptqmodel_moe", {"int4 g32 sym", "int4 row sym"}, []),
        ("autoawq", {"int4 g32 asym", "int4 row asym"}, []),
        ("autoround_default", {"int2 g32 sym", "int4 g32 sym", "int4 row sym", "int8 g32 sym"}, []),
        ("autoround_asymmetric", {"int2 g32 asym", "int3 g32 asym", "int3 row asym"}, []),
        ("autoround_default_awq", {"int4 g32 asym", "int4 row asym"}, []),
        ("autoround_mxfp4", {"mxfp4 g32"}, ["FP4 activations"]),
        ("modelopt_fp8", {FP8_ROWS}, ["FP8 activations", "the FP8 cache"]),
        ("modelopt_nvfp4", {"nvfp4 g16"}, ["FP4 activations"]),
        ("modelopt_llama4", {"nvfp4 g16"}, ["FP4 activations"]),
        (
            "modelopt_mixed",
            {"nvfp4 g16", "mxfp4 g32", FP8_ROWS}
            | {"fp8_e4m3 g32 float32-scales", "fp8_e4m3 g32 bfloat16-scales"},
            ["FP8 activations"],
        ),
        ("modelopt_sq", {None}, ["int8 activations"]),
        ("quark_fp8", {FP8_ROWS}, ["FP8 activations", "the quantized cache"]),
        ("bnb_nf4", {None}, []),
        ("bnb_fp4", {None}, []),
    ],
)
def test_weights_are_as_their_writer_decodes_them(name, formats, dropped):
    assert assert_reads(CHECKPOINTS / name, weights_of(name), is_transposed=True) == formats
    reader = reader_of(CHECKPOINTS / name)
    assert reader.dropped == dropped and is_refused(reader) == (formats == {None})


def test_bitsandbytes_int8_keeps_its_codes():
    """It multiplies by SCB and by a rounded 1 / 127, which is three roundings to our two."""
    assert assert_reads(CHECKPOINTS / "bnb_int8", weights_of("bnb_int8"), roundings=5) == {
        INT8_ROWS
    }


def test_modelopt_awq_decodes_with_the_scales_of_its_inputs():
    """Its own weights come from its simulation, which divides by a rounded 7 / largest.

    That is three roundings to the three of the stored scale, its product and the inputs' scale.
    """
    formats = assert_reads(CHECKPOINTS / "modelopt_awq", weights_of("modelopt_awq"), roundings=6)
    assert formats == {None, "int4 g32 sym float32-scales"}  # Some were folded into the norms.
    assert is_refused(reader_of(CHECKPOINTS / "modelopt_awq"))


def test_modelopt_is_known_without_a_quant_method():
    folder = CHECKPOINTS / "modelopt_nvfp4"
    usual, one = reader_of(folder), layer("model.layers.0.self_attn.q_proj", 64)
    bare = {key: each for key, each in usual.stored.quantization.items() if key != "quant_method"}
    for settings in (bare, json.loads((folder / "hf_quant_config.json").read_text())):
        reader = reader_of_settings(settings, usual.stored.tensors)
        assert torch.equal(reader.read(one).decode(), usual.decode(one))
        assert reader.expected_format(layer("lm_head")) is None


def test_old_awq_has_other_names_for_its_settings():
    usual = reader_of(CHECKPOINTS / "autoawq")
    old = {"quant_method": "awq", "zero_point": True, "q_group_size": 32, "w_bit": 4}
    reader = reader_of_settings(old | {"version": "GEMM"}, usual.stored.tensors)
    assert torch.equal(reader.decode(layer(UP, 64)), usual.decode(layer(UP, 64)))


def test_symmetric_gptq_may_store_the_middle_code_as_it_is(tmp_path):
    source = CHECKPOINTS / "autoround_gptq"
    stored = load_file(source / "model.safetensors")
    eights = {key: each + 0x11111111 for key, each in stored.items() if key.endswith("qzeros")}
    assert assert_reads(changed(source, tmp_path, tensors=eights), weights_of("autoround_gptq"))
    eights[f"{UP}.qzeros"][0, 0] = 0x77777777
    with pytest.raises(ValueError, match="not all 8"):
        reader_of(changed(source, tmp_path, tensors=eights)).decode(layer(UP, 64))


def test_activation_order_decodes(tmp_path):
    """Shuffling a layer's inputs, with their groups, must shuffle its decoded columns alike."""
    source, one = CHECKPOINTS / "autoround_gptq", layer(UP, 64)
    order = torch.randperm(8, generator=torch.Generator().manual_seed(0))  # A word has 8 inputs.
    columns = torch.arange(64).view(8, 8)[order].flatten()
    qweight = load_file(source / "model.safetensors")[f"{UP}.qweight"]
    tensors = {f"{UP}.qweight": qweight[order], f"{UP}.g_idx": (columns // 32).int()}
    reader = reader_of(changed(source, tmp_path / "a", {"desc_act": True}, tensors))
    expected = weights_of("autoround_gptq")[f"{UP}.weight"][:, columns]
    assert torch.equal(reader.decode(one).half(), expected)
    unsaid = reader_of(changed(source, tmp_path / "b", tensors=tensors))
    remote = headers_only(reader)
    for ask in (reader.layout, reader.read, remote.layout, remote.expected_format, unsaid.read):
        with pytest.raises(NotExact, match="not in group order"):
            ask(one)
    tensors[f"{UP}.g_idx"][0] = 2
    with pytest.raises(CheckpointError, match="groups that have no scale"):
        reader_of(changed(source, tmp_path / "c", tensors=tensors)).decode(one)


@pytest.mark.parametrize(
    ("name", "part", "tensor", "message"),
    [
        ("bnb_int8", "weight_format", torch.tensor(2, dtype=torch.uint8), "tiled"),
        ("bnb_nf4", "weight.quant_state.bitsandbytes__nf4", torch.ones(4).byte(), "damaged"),
        ("bnb_nf4", "weight.nested_absmax", None, "absmax is torch.uint8"),
        ("bnb_fp4", "weight.absmax", torch.ones(3), r"absmax is torch.float32 \(3,\)"),
        ("modelopt_sq", "pre_quant_scale", torch.ones(3), r"pre_quant_scale is .*\(3,\)"),
        ("modelopt_fp8", "weight_scale", torch.tensor(torch.inf), "infinite"),
    ],
)
def test_what_cannot_be_decoded_is_not_called_inexact(tmp_path, name, part, tensor, message):
    reader = reader_of(changed(CHECKPOINTS / name, tmp_path, tensors={f"{UP}.{part}": tensor}))
    with pytest.raises(ValueError, match=f"{UP}.*{message}") as caught:
        reader.decode(layer(UP, 64))
    assert not isinstance(caught.value, NotExact)


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: each["quant_method"])
def test_only_unknown_settings_that_could_change_the_weights_refuse(settings):
    notes = {"provider": "me", "transformers_version": "5", "run": {"steps": 3}, "rotation": None}
    expert = layer("model.layers.0.mlp.experts.0.up_proj")
    usual = reader_of_settings(settings).expected_format(expert)
    assert reader_of_settings(settings | notes).expected_format(expert) == usual
    for name, value in {
        "rotation_config": {"size": 32},
        "weight_layout": "tiles",
        "lora_rank": 32,
        "swizzled_scales": True,
        "recipe": {"steps": ["hadamard"]},
        "extras": {"zero_offset": 1},
    }.items():
        with pytest.raises(ValueError, match=f"{name} = .* could change"):
            reader_of_settings(settings | {name: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 4, "group_size": 64}, "MLX's quantized weights: hf_quant reads gptq, awq"),
        ({"name": "mine"}, "no quant_method: hf_quant reads gptq"),
        (NVFP4 | {"quant_algo": "NVFP4_SVD"}, "quant_algo = 'NVFP4_SVD'"),
        (NVFP4 | {"quant_algo": None}, "names a format"),
        (NVFP4 | {"has_zero_point": True}, "has_zero_point"),
        (NVFP4 | {"quantized_layers": {"a": {"quant_algo": "FP8", "new": 1}}}, "new = 1"),
        (NVFP4 | {"ignore": [1]}, "not a list of names"),
        (COMPRESSED | {"config_groups": {"a": {"weights": INT4 | {"new": 1}}}}, "new = 1"),
        (COMPRESSED | {"ignore": ["re:("]}, "not a regular expression"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two sizes"),
        (GPTQ | {"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type = 'mx_fp'"),
        (GPTQ | {"quant_method": "auto-round", "sym": False}, "ambiguous"),
    ],
)
def test_settings_that_cannot_be_read_are_named(settings, message):
    with pytest.raises(ValueError, match=f"Cannot read .*{message}") as caught:
        reader_of_settings(settings, quantization=settings)
    assert not isinstance(caught.value, NotExact)


@pytest.mark.parametrize(
    ("settings", "quantized", "floats"),
    [
        (
            GPTQ | {"pack_impl": "cpu", "dynamic": {"-:.*attn.*": {}}},
            [UP],
            ["m.0.attn.q", "lm_head"],
        ),
        (GPTQ | {"lm_head": True}, ["lm_head"], ["visual.blocks.0.fc1"]),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, [UP], ["m.0.mlp.down_proj"]),
        (GPTQ | {"quant_method": "awq", "modules_to_not_convert": ["up"]}, [UP], ["m.0.up"]),
        (
            NVFP4 | {"ignore": ["m.1.*", "m.2.attn*"]},
            ["m.10.up", "m.2.up"],
            ["m.1.up", "m.2.attn.q"],
        ),
        (COMPRESSED | {"ignore": ["re:.*attn"]}, [UP, "lm_head"], ["m.0.attn.q", "visual.0.fc"]),
        (COMPRESSED | {"ignore": ["visual.0.fc"]}, ["visual.1.fc"], ["visual.0.fc"]),
        ({"quant_method": "mxfp4"}, ["m.0.mlp.experts.down_proj"], [UP]),
    ],
)
def test_the_settings_say_which_layers_are_quantized(settings, quantized, floats):
    reader = reader_of_settings(settings)
    assert [name for name in quantized + floats if reader.expected_format(layer(name))] == quantized
