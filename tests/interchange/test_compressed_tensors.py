"""Converting files that the compressed-tensors package writes."""

import re

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from torch import nn

from hf_quant import convert
from support.converted import assert_holds, converted, read_checkpoint, write_checkpoint
from support.tiny import packed_entries, saved, tiny_model

UP = "model.layers.0.mlp.up_proj"
TOKENS_INT8 = {"num_bits": 8, "strategy": "token", "dynamic": True}
MX = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}


def group(bits, *targets, inputs=None, **weights):
    weights = {"num_bits": bits, **(weights or {"group_size": 32})}
    return {"targets": list(targets or ["Linear"]), "weights": weights, "input_activations": inputs}


def float_checkpoint(folder, model_type="llama", **sizes):
    model = tiny_model(model_type, num_hidden_layers=1, **sizes)
    return read_checkpoint(saved(model, folder))


def compress(folder, config, tensors, *groups):
    """Quantize each projection, as a Linear, with random scales. Returns the decoded weights."""
    tree = nn.Module()
    for key in [key for key in tensors if re.search(r"(proj|w\d)\.weight", key)]:
        *path, leaf, _ = key.split(".")
        parent = tree
        for part in path:
            parent = parent._modules.setdefault(part, nn.Module())
        parent.add_module(leaf, nn.Linear(1, 1, bias=False))
        linear = getattr(parent, leaf)
        linear.weight = nn.Parameter(tensors[key])
        linear.out_features, linear.in_features = tensors[key].shape
    rest = {key: each for key, each in tensors.items() if key not in tree.state_dict()}
    settings = QuantizationConfig(config_groups={f"g{i}": each for i, each in enumerate(groups)})
    apply_quantization_config(tree, settings, show_progress=False)
    for linear in (each for each in tree.modules() if isinstance(each, nn.Linear)):
        weights = linear.quantization_scheme.weights
        scale = linear.weight_scale.data.float().uniform_(0.05, 0.15) / 2**weights.num_bits
        linear.weight_scale.data = scale.log2().round().exp2() if weights.type == "float" else scale
        if not weights.symmetric:
            linear.weight_zero_point.data.random_(-(2**weights.num_bits) // 2, 2)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    compressor.update_config(write_checkpoint(folder, config, rest | tree.state_dict()))
    compressor.decompress_model(tree)
    return {key: each for key, each in tree.state_dict().items() if key.endswith(".weight")}


def test_every_integer_and_float_scheme(tmp_path):
    groups = {
        "int2 g16 asym": group(2, "re:.*q_proj", group_size=16, symmetric=False),
        "int3 row asym": group(3, "re:.*k_proj", strategy="channel", symmetric=False),
        "int5 g32 sym": group(5, "Linear"),
        "int8 row sym": group(8, "re:.*o_proj", strategy="tensor"),
        "fp8_e4m3 g128": group(
            8, "re:.*mlp.*", type="float", strategy="block", block_structure=[48, 128]
        ),
        "mxfp4 g32": group(4, UP, **MX),
        "mxfp6_e2m3 g32": group(6, UP.replace("up", "gate"), **MX),
    }
    expected = compress(tmp_path, *float_checkpoint(tmp_path), *groups.values())
    model = converted(tmp_path, tmp_path / "out")
    formats = {
        each.format.removesuffix(" float32-scales") for each in packed_entries(model).values()
    }
    assert formats == set(groups)
    assert_holds(model, expected, tmp_path / "twin")


def test_dynamic_int8_activations_are_kept(tmp_path):
    groups = group(8, strategy="channel", inputs=TOKENS_INT8), group(4, UP, inputs=TOKENS_INT8)
    expected = compress(tmp_path, *float_checkpoint(tmp_path), *groups)
    model = converted(tmp_path, tmp_path / "out")
    assert all(each.format.endswith("act-int8") for each in packed_entries(model).values())
    assert_holds(model, expected, tmp_path / "twin", tolerance=0.05)  # the twin's are float


def test_twelve_experts_are_stacked_in_order(tmp_path):
    source = float_checkpoint(tmp_path, "mixtral", num_local_experts=12)
    expected = compress(tmp_path, *source, group(4, group_size=32, symmetric=False))
    assert_holds(converted(tmp_path, tmp_path / "out"), expected, tmp_path / "twin")


def test_experts_are_stacked_where_transformers_has_no_rule(tmp_path):
    config, tensors = float_checkpoint(tmp_path, "llama4_text", layer_types=["full_attention"])
    experts = "model.layers.0.feed_forward.experts"
    gate, up = tensors.pop(f"{experts}.gate_up_proj").mT.chunk(2, 1)
    stacks = {"gate": gate, "up": up, "down": tensors.pop(f"{experts}.down_proj").mT}
    for name, stack in stacks.items():
        tensors |= {
            f"{experts}.{i}.{name}_proj.weight": each.contiguous() for i, each in enumerate(stack)
        }
    decoded = compress(tmp_path, config, tensors, group(4))
    gate, up, down = (
        torch.stack([decoded.pop(f"{experts}.{i}.{name}_proj.weight").T for i in range(len(stack))])
        for name, stack in stacks.items()
    )
    decoded |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 2), f"{experts}.down_proj": down}
    assert_holds(converted(tmp_path, tmp_path / "out"), decoded, tmp_path / "twin")


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    compress(folder, *float_checkpoint(folder), group(4))
    return folder


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("transform_config", {"config_groups": {"R1": {}}}, "transform_config"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config.format"),
        ("weight_layout", "tiled", "weight_layout = 'tiled'"),
        ("format", "nvfp4-pack-quantized", "nvfp4"),
        ("weights", {"num_bits": 9, "strategy": "channel"}, "no int9"),
        ("weights", {"num_bits": 4, "strategy": "tensor_group"}, "tensor_group"),
        ("weights", {"num_bits": 8, "strategy": "group", "group_size": 32}, "weight_packed is"),
    ],
)
def test_settings_that_cannot_be_held_are_named(int4, tmp_path, path, value, message):
    config, tensors = read_checkpoint(int4)
    settings = config["quantization_config"]
    (scheme,) = settings["config_groups"].values()
    (scheme if path in (*scheme, "output_activations") else settings)[path] = value
    with pytest.raises(ValueError, match=message):
        convert(write_checkpoint(tmp_path, config, tensors), tmp_path / "out")


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{UP}.input_scale", torch.ones(1), "no place"),
        ("model.layers.0.self_attn.k_scale", torch.ones(1), "no place"),
        (f"{UP}.weight_zero_point", torch.ones(192, 4, dtype=torch.int8), "not all 0"),
    ],
)
def test_tensors_that_the_config_does_not_mention_are_named(int4, tmp_path, key, tensor, message):
    config, tensors = read_checkpoint(int4)
    with pytest.raises(ValueError, match=f"{key}.*{message}"):
        convert(write_checkpoint(tmp_path, config, tensors | {key: tensor}), tmp_path / "out")
