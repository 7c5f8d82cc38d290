"""Reading FP8 and MXFP4 checkpoints, against Transformers' own dequantizing loader."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import FineGrainedFP8Config, Mxfp4Config

from hf_quant import CheckpointError
from hf_quant.interchange.readers.base import NotExact
from support import published
from support.converted import write_checkpoint
from support.published import fp8_blocks, mxfp4_blocks, write_fp8
from support.reading import assert_reads, changed, layer, reader_of, reader_of_settings
from support.tiny import load, saved, tiny_model

UP = "model.layers.0.mlp.up_proj"
STACK = "model.layers.0.mlp.experts.gate_up_proj"
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
E8M0 = torch.float8_e8m0fnu


def weights(shapes):
    torch.manual_seed(0)
    return {key: torch.randn(shape) for key, shape in shapes.items()}


def test_fp8_is_as_transformers_decodes_it(tmp_path):
    floats = published.float_checkpoint(tmp_path / "float", num_hidden_layers=1)
    expected = write_fp8(tmp_path, *floats, block=(32, 64))
    model = load(tmp_path, FineGrainedFP8Config(dequantize=True), dtype=torch.float32)
    theirs = {key: model.get_parameter(key).detach() for key in expected}
    assert assert_reads(tmp_path, theirs) == {"fp8_e4m3 g64 float32-scales"}
    assert reader_of(tmp_path).dropped == ["FP8 activations"]


def test_mxfp4_is_as_transformers_decodes_it(tmp_path):
    saved(tiny_model("gpt_oss", dtype=torch.bfloat16), tmp_path / "float")
    expected = published.write_mxfp4(tmp_path, *published.read_checkpoint(tmp_path / "float"))
    model = load(tmp_path, Mxfp4Config(dequantize=True))
    theirs = {key: model.get_parameter(key).detach().float() for key in expected}
    assert assert_reads(tmp_path, theirs, is_transposed=True) == {"mxfp4 g32"}


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("block", "scale_dtype", "expected"),
    [
        ((128, 128), torch.float32, "fp8_e4m3 g128 float32-scales"),
        ((128, 128), torch.bfloat16, "fp8_e4m3 g128 float32-scales"),
        ((128, 128), torch.uint8, "fp8_e4m3 g128 float32-scales"),
        ((128, 128), E8M0, "fp8_e4m3 g128 float32-scales"),
        ((48, 48), torch.float32, None),
        (None, torch.float32, "fp8_e4m3 row float32-scales"),
    ],
)
def test_ragged_matrices_and_stacks(tmp_path, block, scale_dtype, expected, is_transposed):
    square = STACK.replace("gate_up", "down")
    floats = weights({f"{UP}.weight": (200, 300), STACK: (3, 260, 160), square: (2, 160, 160)})
    decoded = write_fp8(tmp_path, {}, floats, block, scale_dtype=scale_dtype)
    assert assert_reads(tmp_path, decoded, is_transposed=is_transposed) == {expected}


def test_a_stack_whose_shape_is_plain_is_read_whichever_way_round_it_was_expected(tmp_path):
    decoded = write_fp8(tmp_path, {}, weights({STACK: (2, 260, 160)}))[STACK]
    reader = reader_of(tmp_path)
    assert torch.equal(reader.decode(layer(STACK, 160, is_transposed=True)), decoded)
    assert torch.equal(reader.decode(layer(STACK, 260)), decoded.mT)


def test_a_square_conv1d_is_not_guessed_at(tmp_path):
    write_fp8(tmp_path, {}, weights({f"{UP}.weight": (64, 64)}), None)
    with pytest.raises(ValueError, match="square Conv1D"):
        reader_of(tmp_path).layout(layer(UP, 64, is_transposed=True))


@pytest.mark.parametrize(("key", "stack"), [(f"{UP}.weight", ()), (STACK, (2,))])
def test_scales_along_the_columns_do_not_pass_for_those_of_rows(tmp_path, key, stack):
    write_fp8(tmp_path, {}, weights({key: (*stack, 64, 64)}), None)
    changed(tmp_path, tmp_path, tensors={f"{key}_scale": torch.ones(*stack, 1, 64)})
    with pytest.raises(CheckpointError, match="is not FP8"):
        reader_of(tmp_path).layout(layer(key, 64))


def test_mxfp8(tmp_path):
    decoded = write_fp8(tmp_path, {}, weights({f"{UP}.weight": (8, 96)}), (1, 32), scale_dtype=E8M0)
    changed(tmp_path, tmp_path, {"quant_method": "mxfp8"})
    assert assert_reads(tmp_path, decoded) == {"fp8_e4m3 g32 bfloat16-scales"}


def test_fbgemm_rows(tmp_path):
    def store(key, weight):
        """Llama 4's stacks are transposed, and of their scales only gate_up_proj's."""
        matrices = weight.mT if weight.dim() == 3 else weight
        codes, scales, decoded = fp8_blocks(matrices, (1, matrices.shape[-1]))
        if weight.dim() == 3:
            codes, decoded, scales = codes.mT, decoded.mT, scales.mT if key == STACK else scales
        return {key: codes, f"{key}_scale": scales}, decoded

    shapes = {
        f"{UP}.weight": (8, 40),
        STACK: (2, 32, 48),
        STACK.replace("gate_up", "down"): (2, 24, 32),
    }
    settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    decoded = published.publish(tmp_path, {}, weights(shapes), settings, "proj", store)
    assert assert_reads(tmp_path, decoded, is_transposed=True) == {"fp8_e4m3 row float32-scales"}


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_other_eight_bit_floats_only_decode(tmp_path, dtype):
    decoded = write_fp8(tmp_path, {}, weights({f"{UP}.weight": (8, 160)}), dtype=dtype)
    changed(tmp_path, tmp_path, {"fmt": str(dtype).removeprefix("torch.float8_")})
    assert assert_reads(tmp_path, decoded) == {None}
    with pytest.raises(NotExact, match="no format for fp8_e"):
        reader_of(tmp_path).require_exact()


@pytest.mark.parametrize("experts", ["mxfp4 g32", "nvfp4 g16"])
def test_deepseek_v4_has_its_own_keys_and_four_bit_experts(tmp_path, experts):
    def store(key, weight):
        if "experts" not in key:
            codes, scales, decoded = fp8_blocks(weight, scale_dtype=E8M0)
        elif experts == "nvfp4 g16":
            return published.modelopt_nvfp4(key, weight)
        else:
            codes, scales, decoded = mxfp4_blocks(weight)
            codes, scales = codes.view(torch.int8), scales.view(E8M0)
        return {key: codes, published.beside(key, "scale"): scales}, decoded

    settings = BLOCKS | {"scale_fmt": "ue8m0"}
    if experts == "nvfp4 g16":
        named = {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}
        settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": named}
        settings |= {"ignore": ["*.attn.*"], "group_size": 16}
    keys = ("layers.0.attn.wq_a.weight", "layers.0.ffn.experts.0.w1.weight")
    # A scale beside a float weight is the model's own.
    floats = weights(dict.fromkeys(keys, (40, 256)) | {"a.weight": (4, 4), "a.scale": (4,)})
    decoded = published.publish(
        tmp_path, {"expert_dtype": "fp4"}, floats, settings, "layers", store
    )
    assert assert_reads(tmp_path, decoded) == {"fp8_e4m3 g128 float32-scales", experts}


def test_mimo_starts_new_blocks_at_each_head_of_its_keys(tmp_path):
    key = "model.layers.0.self_attn.k_proj.weight"
    codes, scales, decoded = (each.flatten(0, 1) for each in fp8_blocks(torch.randn(4, 192, 256)))
    config = {"model_type": "mimo_v2_flash", "head_dim": 192, "quantization_config": BLOCKS}
    tensors = {key: codes, f"{key}_scale_inv": scales}
    assert assert_reads(write_checkpoint(tmp_path, config, tensors), {key: decoded})
    write_checkpoint(tmp_path, config | {"model_type": "llama"}, tensors)
    with pytest.raises(CheckpointError, match=r"\(8, 2\), which is not block FP8"):
        reader_of(tmp_path).layout(layer(key, 256))


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("weight_scale_inv", torch.ones(3, 2), "is not block FP8"),
        ("weight_scale_inv", torch.ones(2, 3, dtype=torch.int32), "is not block FP8"),
        ("weight_scale", torch.ones(2, 3), "both weight_scale_inv and weight_scale"),
        ("weight_scale_2", torch.ones(()), "no such tensor"),
        ("weight", torch.ones(200, 300, dtype=torch.int8), "is not block FP8"),
        ("weight", torch.full((200, 300), torch.nan).to(torch.float8_e4m3fn), "NaN"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, part, tensor, message):
    write_fp8(tmp_path, {}, weights({f"{UP}.weight": (200, 300)}))
    reader = reader_of(changed(tmp_path, tmp_path, tensors={f"{UP}.{part}": tensor}))
    for ask in (reader.read, reader.decode):
        with pytest.raises(ValueError, match=f"{UP}.*{message}") as caught:
            ask(layer(UP, 300))
        assert not isinstance(caught.value, NotExact)


def test_a_tensor_of_unknown_meaning_is_left_for_the_caller_to_refuse(tmp_path):
    write_fp8(tmp_path, {}, weights({f"{UP}.weight": (8, 32)}))
    key = f"{UP}.weight_zero_point"
    reader = reader_of(changed(tmp_path, tmp_path, tensors={key: torch.ones(1)}))
    assert set(load_file(tmp_path / "model.safetensors")) - set(*reader.weights().values()) == {key}
    assert not reader.is_dropped(key)


@pytest.mark.parametrize(
    ("family", "name", "is_quantized"),
    [
        ("qwen3", "lm_head", False),
        ("qwen3", "model.visual.blocks.0.attn.proj", False),
        ("qwen3", "model.layers.0.self_attn.o_proj", True),
        ("mimo_v2_flash", "model.layers.0.self_attn.o_proj", False),
        ("deepseek_v32", "model.layers.0.self_attn.indexer.weights_proj", False),
        ("deepseek_v4", "model.layers.2.self_attn.compressor.indexer.kv_proj", False),
        ("deepseek_v4", "model.layers.2.self_attn.compressor.indexer.q_b_proj", True),
        ("step3p7", "model.language_model.layers.0.mlp.up_proj", False),
        ("step3p7", "model.language_model.layers.4.mlp.experts.down_proj", True),
    ],
)
def test_layers_that_stay_float_without_being_listed(family, name, is_quantized):
    reader = reader_of_settings(BLOCKS, model_type=family)
    assert (reader.expected_format(layer(name)) is not None) == is_quantized
