"""A spread of the sweep, and the models that read a layer's `.weight` themselves."""

import pytest
import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
)

from hf_quant import HfQuantConfig
from hf_quant.nn.linear import PackedLinear
from support import sweep
from support.backends import DTYPES, relative_error, tolerance
from support.tiny import TOKENS, load, logits, packed_entries, saved, tiny_model, twin
from support.tiny_configs import tiny_config

SPREAD = """aria_text bart bert bloom dbrx deepseek_v3 deepseek_v4 doge ergo falcon gemma3n_text
    gemma4_text gpt2 gpt_oss granitemoehybrid inkling_text jetmoe llama4_text longcat_flash
    muse_spark_text nemotron_h nllb-moe phimoe qwen2_moe qwen3_5_moe_text qwen3_vl_moe rwkv
    step3p7 switch_transformers zamba2 zaya"""
PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def assert_close(actual, expected, dtype=torch.float32, products=16):
    """The roundings of the products on the way to an output add in quadrature."""
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < tolerance(dtype) * products**0.5


def need_doge():
    try:
        logits(tiny_model("doge"))
    except TypeError:
        pytest.skip("the float Doge cannot run its experts in this version of Transformers")


def loaded(model_type, folder, auto=AutoModelForCausalLM, config="int4", **changes):
    model = load(saved(tiny_model(model_type, auto, **changes), folder), config, auto)
    assert {entry.backend for entry in packed_entries(model).values()} == {"native"}
    return model


@pytest.mark.filterwarnings("ignore:.*stay float")
@pytest.mark.parametrize("model_type", SPREAD.split())
def test_a_model_type(model_type, tmp_path):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("not in this version of Transformers")
    if model_type == "doge":
        need_doge()
    sweep.check(model_type, tmp_path)


def test_the_sweep_misses_no_family_with_experts():
    swept = {CONFIG_MAPPING[name].__module__.split(".")[-2] for name in sweep.model_types()}
    assert sweep.folders_with_experts() <= swept


@pytest.mark.parametrize(
    "settings",
    [{"weights": "int8", "activations": "int8"}, {"weights": "mxfp4"}, {"weights": "fp6_e3m2"}],
)
def test_experts_that_are_embeddings_take_the_layers_format(settings, tmp_path):
    need_doge()
    model = loaded("doge", tmp_path, config=HfQuantConfig(**settings))
    table, plain = (each.model.layers[0].mlp.up_embed for each in (model, twin(model)))
    assert "model.layers.0.mlp.up_embed.weight" in packed_entries(model)
    assert torch.equal(table(TOKENS % 16), plain(TOKENS % 16))
    assert torch.equal(logits(load(saved(model, tmp_path / "packed"))), logits(model))


@pytest.mark.parametrize("dtype", DTYPES)
def test_t5_generates(dtype, tmp_path):
    """T5 casts activations to the dtype of `wo.weight`, which is float32 in a float16 model."""
    model = loaded("t5", tmp_path, AutoModelForSeq2SeqLM, dtype=dtype)
    assert any(name.endswith(".wo.weight") for name in packed_entries(model))
    out = model.generate(
        TOKENS,
        decoder_start_token_id=0,
        min_new_tokens=6,
        max_new_tokens=6,
        output_logits=True,
        return_dict_in_generate=True,
    )
    # Rounding may break a tie the other way, so the twin scores the same tokens.
    with torch.no_grad():
        expected = twin(model)(TOKENS, decoder_input_ids=out.sequences[:, :-1]).logits
    assert_close(torch.stack(out.logits, 1), expected.float(), dtype)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "mamba", "mamba2", "jamba", "nemotron_h"])
def test_generating_from_a_cache(model_type, tmp_path):
    model = loaded(model_type, tmp_path)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    out, expected = (each.generate(TOKENS, **options) for each in (model, twin(model)))
    assert torch.equal(out.sequences, expected.sequences)
    assert_close(torch.stack(out.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("model_type", ["mamba", "mamba2", "jamba", "nemotron_h"])
def test_state_space_models(model_type, training, tmp_path):
    model = loaded(model_type, tmp_path)
    for projection in ("in_proj", "out_proj"):
        assert any(projection in name for name in packed_entries(model))
    results = []
    for each in (model, twin(model)):
        x = each.get_input_embeddings()(TOKENS).detach().requires_grad_()
        out = each.train(training)(inputs_embeds=x, labels=TOKENS, use_cache=False)
        results.append((out.logits, *torch.autograd.grad(out.loss, x)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:.*stay float")
@pytest.mark.parametrize("gradients", [False, True])
def test_siglip_with_its_pooling_head(gradients, tmp_path):
    """The head is a `MultiheadAttention`, which never calls its `out_proj`."""
    model = loaded("siglip", tmp_path, AutoModel)
    assert "vision_model.head.attention.out_proj.weight" in packed_entries(model)
    with torch.set_grad_enabled(gradients):
        out, expected = (each(TOKENS, PIXELS) for each in (model, twin(model)))
    assert_close(out.image_embeds, expected.image_embeds)
    assert_close(out.text_embeds, expected.text_embeds)


def look(model, pixels=PIXELS):
    patches = (pixels.shape[-1] // model.config.vision_config.patch_size) ** 2
    image = torch.full((len(TOKENS), patches), model.config.image_token_id)
    return logits(model, torch.cat([image, TOKENS], 1), pixel_values=pixels.to(model.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_vision_language_model_sees_its_image(dtype, tmp_path):
    model = loaded("llava", tmp_path, AutoModelForImageTextToText, dtype=dtype)
    plain, received = twin(model), {}
    layers = {name: each for name, each in model.named_modules() if isinstance(each, PackedLinear)}
    for name, layer in layers.items():
        layer.register_forward_pre_hook(lambda _, x, name=name: received.update({name: x[0].dtype}))
    assert_close(look(model), look(plain), dtype)
    assert received == dict.fromkeys(layers, dtype)
    for part in ("vision_tower", "multi_modal_projector", "language_model"):
        assert any(part in name for name in layers)
    assert relative_error(look(model, -PIXELS), look(model)) > 0.1


def test_skipping_a_nested_tower(tmp_path):
    config = HfQuantConfig(modules_to_not_convert=["vision_tower", "v_proj", "no_such_module"])
    with pytest.warns(UserWarning, match="'no_such_module' .* matches nothing"):
        model = loaded(
            "llava",
            tmp_path,
            AutoModelForImageTextToText,
            config,
            text_config=tiny_config("phi3"),
        )
    packed = packed_entries(model)
    assert not any("vision_tower" in name or "lm_head" in name for name in packed)
    assert "model.language_model.layers.0.self_attn.qkv_proj.weight" in packed
    assert "model.multi_modal_projector.linear_1.weight" in packed
    assert_close(look(model), look(twin(model)))
