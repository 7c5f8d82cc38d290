"""Exports, read back by stock Transformers with the compressed-tensors package."""

import copy
import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoModelForSeq2SeqLM

import hf_quant
from hf_quant import CheckpointError, export
from support.backends import relative_error
from support.converted import read_checkpoint, same_bytes
from support.tiny import load, logits, quantized, same_tensors, saved, tiny_model, twin
from support.tiny_configs import tiny_config

# Many of these settings are ones that some server rejects, which test_export_rules.py checks.
pytestmark = pytest.mark.filterwarnings("ignore:hf_quant. (the export is exact|after an export)")


def portable(model_type, weights="int4", dtype=torch.float32, sizes=None, **settings):
    model = tiny_model(model_type, dtype=dtype, **(sizes or {}))
    return quantized(model, weights, portable=True, method="nearest", **settings)


def load_stock(folder, **options):
    model, info = load(folder, output_loading_info=True, **options)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert "hf_quant" not in (folder / "config.json").read_text()
    return model


def assert_decodes_to(stock, model):
    logits(stock)  # the library decompresses at the first call
    found = stock.state_dict()
    for name, weight in twin(model).state_dict().items():
        assert torch.equal(found[name], weight), name


def files(folder):
    return load_file(folder / "model.safetensors")


MIXED = {"q_proj": "int8", "layers.1.mlp": {"weights": "int3", "group_size": 32}, "o_proj": "int6"}


@pytest.mark.parametrize(
    ("model_type", "weights", "settings"),
    [
        ("llama", "int4", {"dtype": torch.bfloat16}),
        ("llama", "int2", {"symmetric": True, "dtype": torch.float16}),
        ("llama", "int5", {"group_size": -1, "sizes": {"intermediate_size": 100}}),
        ("llama", "int8", {"symmetric": False, "group_size": 16}),
        ("llama", "int4", {"overrides": MIXED, "modules_to_not_convert": ["v_proj"]}),
        ("llama", "int4", {"lm_head": "int6"}),
        ("llama", "int4", {"group_size": 128, "overrides": {"k_proj": {"group_size": 32}}}),
        ("llama", "mxfp6_e2m3", {"dtype": torch.bfloat16, "overrides": {"o_proj": "nvfp4"}}),
        ("llama", "nvfp4", {"dtype": torch.bfloat16}),
        ("mixtral", "mxfp4", {"dtype": torch.bfloat16, "overrides": {"self_attn": "fp8_e4m3"}}),
        ("mixtral", "int4", {"symmetric": True, "lm_head": "int8"}),
        ("qwen2", "int4", {"sizes": {"tie_word_embeddings": True}}),
        ("mixtral", "int4", {"symmetric": True, "sizes": {"num_local_experts": 12}}),
        ("qwen2_moe", "int4", {"symmetric": True, "overrides": {"self_attn": "int8"}}),
    ],
)
def test_stock_transformers_decodes_our_weights(tmp_path, model_type, weights, settings):
    model = portable(model_type, weights, **settings)
    export(model, tmp_path / "out")
    assert any(key.endswith("weight_packed") for key in files(tmp_path / "out"))
    assert_decodes_to(load_stock(tmp_path / "out"), model)

    export(saved(model, tmp_path / "ours", max_shard_size="50kB"), tmp_path / "streamed")
    assert same_tensors(files(tmp_path / "out"), files(tmp_path / "streamed"))


@pytest.mark.parametrize("skipped", [[], ["experts"]])
def test_llama4_experts_become_linears(tmp_path, skipped):
    model = portable("llama4_text", modules_to_not_convert=skipped)
    export(model, tmp_path)
    assert relative_error(logits(load_stock(tmp_path)), logits(model)) < 1e-5


def test_a_vision_model_has_its_usual_names_and_comes_back_as_we_save_it(tmp_path):
    auto, out = AutoModelForImageTextToText, tmp_path / "out"
    settings = {"portable": True, "method": "nearest", "overrides": {"q_proj": "int8"}}
    model = quantized(tiny_model("llava", auto), **settings)
    export(saved(model, tmp_path / "ours"), out)
    for prefix in ("language_model.model.", "vision_tower.vision_model."):
        assert any(key.startswith(prefix) for key in files(out))
    assert_decodes_to(load_stock(out, auto=auto), model)

    hf_quant.convert(out, tmp_path / "back")
    (_, ours), (config, back) = (read_checkpoint(tmp_path / name) for name in ("ours", "back"))
    assert same_bytes(back, ours)
    assert config["text_config"]["quantization_config"] == config["quantization_config"]


@pytest.mark.parametrize(
    ("weights", "symmetric"), [("int8", True), ("int4", True), ("int4", False)]
)
def test_int8_activations_are_declared(tmp_path, weights, symmetric):
    model = portable("llama", weights, activations="int8", symmetric=symmetric)
    export(model, tmp_path)
    stock = load_stock(tmp_path)
    assert_decodes_to(stock, model)
    inputs = stock.model.layers[0].mlp.up_proj.quantization_scheme.input_activations
    assert (inputs.num_bits, inputs.strategy, inputs.dynamic) == (8, "token", True)


@pytest.mark.parametrize("settings", [{}, {"weights": "int8", "activations": "int8"}])
def test_experts_that_transformers_cannot_read_warn_and_lose_nothing(tmp_path, settings):
    model = portable("mixtral", **settings)
    with pytest.warns(UserWarning, match="symmetric=True"):
        export(model, tmp_path / "out")
    assert "model.layers.1.block_sparse_moe.experts.3.w3.weight_scale" in files(tmp_path / "out")
    hf_quant.convert(tmp_path / "out", tmp_path / "back")
    assert same_tensors(load(tmp_path / "back").state_dict(), model.state_dict())
    with pytest.raises(RuntimeError, match="conversion"):  # rather than give wrong experts
        load(tmp_path / "out")


@pytest.mark.parametrize("second", ["int8", {"group_size": 32}])
def test_transformers_raises_on_blocks_of_experts_in_two_formats(tmp_path, second):
    model = portable("mixtral", symmetric=True, overrides={"layers.1": second})
    with pytest.warns(UserWarning, match="Transformers will not load.*all blocks in one format"):
        export(model, tmp_path / "out")
    hf_quant.convert(tmp_path / "out", tmp_path / "back")
    assert same_tensors(load(tmp_path / "back").state_dict(), model.state_dict())
    with pytest.raises(RuntimeError, match="conversion"):
        load(tmp_path / "out")


def qwen3_vl():
    text = tiny_config("qwen3_vl_moe_text", num_experts=4, num_hidden_layers=1)
    model = tiny_model("qwen3_vl_moe", AutoModelForImageTextToText, text_config=text)
    return quantized(model, portable=True, method="nearest")


@pytest.mark.parametrize("model_type", ["granitemoe", "gemma4_text", "qwen3_vl_moe"])
def test_stacked_experts_are_written_one_by_one_and_come_back(tmp_path, model_type):
    model = qwen3_vl() if "vl" in model_type else portable(model_type)
    auto = type(model)
    with pytest.warns(UserWarning, match="Transformers will not load.*only as floats"):
        export(model, tmp_path / "out")
    assert any(key.endswith("experts.3.up_proj.weight_packed") for key in files(tmp_path / "out"))
    hf_quant.convert(tmp_path / "out", tmp_path / "back")
    assert same_tensors(load(tmp_path / "back", auto=auto).state_dict(), model.state_dict())


def test_qwen3_vls_float_experts_are_transposed_as_published(tmp_path):
    auto, stack = AutoModelForImageTextToText, "model.language_model.layers.0.mlp.experts"
    model = qwen3_vl()
    with pytest.warns(UserWarning, match="vLLM will misread .*gate_up_proj.*square"):
        export(model, tmp_path, to="float")
    assert files(tmp_path)[f"{stack}.down_proj"].shape == (4, 64, 128)
    assert same_tensors(load(tmp_path, auto=auto).state_dict(), twin(model).state_dict())


def test_a_quantized_embedding_is_named_and_comes_back(tmp_path):
    model = portable("llama", embeddings="int8")
    with pytest.warns(UserWarning, match="SGLang and Transformers will not load model.embed_"):
        export(model, tmp_path / "out")
    hf_quant.convert(tmp_path / "out", tmp_path / "back")
    assert same_tensors(load(tmp_path / "back").state_dict(), model.state_dict())


def test_a_model_with_no_float_parameter_is_exported_in_its_dtype(tmp_path):
    sizes = {"tie_word_embeddings": False}
    export(
        portable("olmo", "int8", torch.bfloat16, sizes, embeddings="int8", lm_head="int8"), tmp_path
    )
    assert read_checkpoint(tmp_path)[0]["dtype"] == "bfloat16"


def test_a_head_in_the_layers_format_is_named(tmp_path):
    export(portable("llama", "int8", lm_head="int8"), tmp_path)
    (group,) = read_checkpoint(tmp_path)[0]["quantization_config"]["config_groups"].values()
    assert group["targets"][:2] == ["Linear", "lm_head"]


def test_routers_and_float_experts_are_ignored(tmp_path):
    model = portable("granitemoe", modules_to_not_convert=["experts"])
    export(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert {"lm_head", "model.layers.0.block_sparse_moe.router.layer"} <= set(config["ignore"])
    assert_decodes_to(load_stock(tmp_path), model)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"portable": False, "method": "search"}, "q_proj.*column scale.*portable=True"),
        ("llama", {"portable": False}, "q_proj.*zero points.*portable=True"),
        (
            "llama",
            {"portable": False, "method": "search", "compact_scales": False},
            "q_proj.*column scale.*portable=True",
        ),
        (
            "mixtral",
            {"portable": False, "compact_scales": True},
            "q_proj.*scales are compact.*portable=True and without compact_scales",
        ),
        ("llama", {"weights": "fp6_e3m2"}, "q_proj.*fp6_e3m2.*an integer format"),
        ("llama", {"weights": "fp8_e4m3", "group_size": 32}, "q_proj.*group_size=-1"),
        ("llama", {"weights": "nvfp4", "portable": False}, "k_proj.*one NVFP4 scale.*portable"),
        ("llama", {"activations": "mxfp4"}, "q_proj.*act-mxfp4"),
        ("gemma", {"embeddings": "int8"}, "embed_tokens.*tied"),
        ("gpt2", {}, "c_attn.*Conv1D.*modules_to_not_convert"),
        ("gpt_oss", {}, "gate_up_proj.*only as floats"),
        ("mixtral", {"overrides": {"down_proj": "int8"}}, "gate_up_proj.*a block's experts alike"),
    ],
)
def test_what_is_not_exact_is_refused(tmp_path, model_type, settings, message):
    model = quantized(tiny_model(model_type), **{"portable": True, "method": "nearest"} | settings)
    with pytest.raises(ValueError, match=message):
        export(model, tmp_path / "out")
    assert os.listdir(tmp_path) == []


def test_scales_that_the_models_dtype_would_round_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"round its float32 scales to bfloat16"):
        export(portable("llama").to(torch.bfloat16), tmp_path)


@pytest.mark.filterwarnings("ignore:hf_quant.*stay float")
@pytest.mark.parametrize(
    ("model_type", "options", "settings"),
    [
        ("mixtral", {"dtype": torch.bfloat16}, {"weights": "fp6_e3m2"}),
        ("gpt2", {}, {"embeddings": "int8", "method": "search"}),
        ("gpt_oss", {}, {"weights": "mxfp4"}),
        ("mixtral", {}, {"compact_scales": True, "embeddings": "int4"}),
        ("kimi_k25", {"auto": AutoModelForImageTextToText}, {}),  # renamings that have a state
        ("t5", {"auto": AutoModelForSeq2SeqLM, "dtype": torch.float16}, {}),
    ],
)
def test_a_float_export_is_the_twins_checkpoint(tmp_path, model_type, options, settings):
    model = quantized(tiny_model(model_type, **options), **{"method": "nearest"} | settings)
    model = load(saved(model, tmp_path / "ours"), auto=type(model))  # T5 then keeps some float32
    before = copy.deepcopy(model.state_dict())
    expected = saved(twin(model), tmp_path / "twin")
    (tmp_path / "ours/tokenizer.json").write_text("{}")
    for name, source in (("loaded", model), ("streamed", tmp_path / "ours")):
        export(source, tmp_path / name, to="float")
        assert same_tensors(files(tmp_path / name), files(expected))
        for file in ("config.json", "generation_config.json"):
            found, wanted = (
                json.loads((each / file).read_text()) for each in (tmp_path / name, expected)
            )
            assert found == wanted
    assert (tmp_path / "streamed/tokenizer.json").exists()
    assert same_tensors(model.state_dict(), before)


def test_bad_arguments_are_named(tmp_path):
    out, model = tmp_path / "out", portable("llama")
    ours, plain = saved(model, tmp_path / "ours"), saved(twin(model), tmp_path / "plain")
    for arguments, error, message in [
        ((model, out, "gguf"), ValueError, "Invalid to: 'gguf'"),
        ((model, ours), FileExistsError, "not empty"),
        ((tmp_path / "absent", out), FileNotFoundError, "absent"),
        ((plain, out), ValueError, "Quantize it first"),
        ((twin(model), out), ValueError, "Quantize it first"),
        ((torch.nn.Linear(1, 1), out), TypeError, "not Linear"),
        ((load(ours, device_map={"": "disk"}, offload_folder=plain), out), ValueError, "offloaded"),
    ]:
        with pytest.raises(error, match=message):
            export(*arguments)
    assert sorted(os.listdir(tmp_path)) == ["ours", "plain"]


@pytest.mark.parametrize(
    "lost", ["mlp.up_proj.qweight", "mlp.up_proj.zeros", "input_layernorm.weight"]
)
def test_a_damaged_checkpoint_is_not_exported(tmp_path, lost):
    ours = saved(portable("llama"), tmp_path / "ours")
    tensors = {key: each for key, each in files(ours).items() if not key.endswith(f"1.{lost}")}
    save_file(tensors, ours / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"lacks model.layers.1.{lost.rpartition('.')[0]}"):
        export(ours, tmp_path / "out", to="float")
    assert os.listdir(tmp_path) == ["ours"]
