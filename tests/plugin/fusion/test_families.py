"""Tier 3: each family's fused layers against its float32 twin. A new family needs a case here."""

import functools
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForImageTextToText

from hf_quant.fusion.families import FAMILIES
from hf_quant_kernels.formats.table import FAMILIES as FORMATS
from support.fusion import (
    LEFT_PADDED,
    PROMPT,
    assert_generates_as_unfused,
    assert_same_steps,
    cast,
    lively_model,
    packed,
    step_errors,
    step_logits,
    unfused_copy,
)
from support.tiny import twin
from support.tiny_configs import rope, tiny_config

pytestmark = pytest.mark.filterwarnings("error:hf_quant is using")

STEPS, EXPERTS = 7, 4
run = functools.partial(step_logits, steps=STEPS, attention_mask=LEFT_PADDED)


class Case(NamedTuple):
    """`features` has, for each setting, a value that makes it act and one that does not."""

    model_type: str
    features: dict
    settings: dict = {}  # noqa: RUF012


def rotary(**settings):
    return {"rope_parameters": (rope(**settings)["rope_parameters"], rope()["rope_parameters"])}


WINDOW = {"sliding_window": (6, 64)}
BIAS = {"attention_bias": (True, False)}
EPSILON = {"rms_norm_eps": (0.1, 1e-6)}
QUERY_SCALE = {"query_pre_attn_scalar": (16, 32)}
MULTIPLIERS = {
    "residual_multiplier": (0.4, 1.0),
    "attention_multiplier": (0.25, 32**-0.5),
    "embedding_multiplier": (2.0, 1.0),
}
NORMALIZED, NOT_NORMALIZED = {"norm_topk_prob": (True, False)}, {"norm_topk_prob": (False, True)}
ONE_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
QWEN_SLIDING = {**ONE_SLIDING, "use_sliding_window": True}
ONE_DENSE, FEW_EXPERTS = {"mlp_only_layers": [0]}, {"num_experts": EXPERTS}

# A case's name begins with its row of FAMILIES.
CASES = {
    "llama": Case(
        "llama",
        BIAS | {"mlp_bias": (True, False)} | rotary(rope_type="dynamic", factor=8.0),
        {"max_position_embeddings": 7},
    ),
    "mistral": Case("mistral", WINDOW | {"hidden_act": ("relu", "silu")}),
    "ministral": Case("ministral", WINDOW, ONE_SLIDING),
    "qwen2": Case("qwen2", WINDOW | rotary(rope_type="yarn", factor=4.0), QWEN_SLIDING),
    "qwen3": Case("qwen3", WINDOW | BIAS, QWEN_SLIDING | {"head_dim": 48}),
    "phi3": Case(
        "phi3", WINDOW | rotary(partial_rotary_factor=0.75), {"resid_pdrop": 0.5, "embd_pdrop": 0.5}
    ),
    "gemma": Case("gemma", BIAS | {"rms_norm_eps": (8.0, 1e-6)}, {"head_dim": 64}),
    "gemma2": Case(
        "gemma2", WINDOW | QUERY_SCALE | {"attn_logit_softcapping": (1.5, None)}, ONE_SLIDING
    ),
    "gemma3": Case("gemma3_text", WINDOW | BIAS | QUERY_SCALE, ONE_SLIDING),
    "olmo2": Case("olmo2", BIAS),
    "olmo3": Case("olmo3", WINDOW, ONE_SLIDING),
    "smollm3": Case("smollm3", WINDOW | {"no_rope_layers": ([1, 0], [1, 1])}, QWEN_SLIDING),
    "granite": Case("granite", MULTIPLIERS | BIAS),
    "granitemoe": Case("granitemoe", MULTIPLIERS | {"num_experts_per_tok": (3, 2)}),
    "mixtral": Case("mixtral", WINDOW, {"router_jitter_noise": 0.5}),
    "qwen2_moe": Case("qwen2_moe", WINDOW | NOT_NORMALIZED, QWEN_SLIDING),
    "qwen2_moe with a dense layer": Case("qwen2_moe", NORMALIZED, ONE_DENSE),
    "qwen3_moe": Case("qwen3_moe", WINDOW | NORMALIZED, FEW_EXPERTS | {"use_sliding_window": True}),
    "qwen3_moe with a dense layer": Case("qwen3_moe", NOT_NORMALIZED, FEW_EXPERTS | ONE_DENSE),
    "olmoe": Case("olmoe", NOT_NORMALIZED | {"clip_qkv": (0.8, None)}),
    "olmoe normalized": Case("olmoe", NORMALIZED | BIAS),
}


def features_of(case):
    return EPSILON | case.features


def awake_settings(case):
    awake = {name: values[0] for name, values in features_of(case).items()}
    return {"num_key_value_heads": 2, "tie_word_embeddings": False, **case.settings, **awake}


def float_model(case, attention="eager", **changes):
    return lively_model(case.model_type, attention=attention, **awake_settings(case) | changes)


def with_firm_routing(model):
    """Make the order of a token's experts depend only on the token, by wide margins.

    Rounding would otherwise send a token to another expert now and then, on either path, and that
    error would hide all others.
    """
    state = model.state_dict()
    routers = [name for name in state if name.endswith((".gate.weight", ".router.weight"))]
    for name, tensor in state.items() if routers else ():
        if name in routers:
            tensor.copy_(torch.eye(*tensor.shape)[torch.randperm(EXPERTS)])
        elif "embed_tokens" in name:
            tensor[:, :EXPERTS] = torch.rand(len(tensor), EXPERTS).argsort() / 2
        elif "o_proj" in name or "down_proj" in name:
            (tensor[:, :EXPERTS] if tensor.dim() == 3 else tensor[:EXPERTS]).zero_()
        elif "layernorm" in name:
            tensor[:EXPERTS] = 1
    return model


def assert_as_close_as_unfused(model, calls):
    expected = run(twin(model))
    assert_same_steps(run(model), expected)
    assert calls == {"layers": STEPS, "head": STEPS}
    for dtype in (torch.bfloat16, torch.float16):
        calls.clear()
        narrow = cast(model, dtype)
        fused, ordinary = (
            step_errors(run(each), expected) for each in (narrow, unfused_copy(narrow))
        )
        assert calls == {"layers": STEPS, "head": STEPS}
        assert (fused <= ordinary).all(), f"{dtype}: {fused / ordinary}"


def test_every_family_has_a_case():
    assert {name.split()[0] for name in CASES} == FAMILIES.keys()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", CASES)
def test_fused_layers_are_as_close_to_the_twin_at_every_step(name, attention, calls):
    try:
        model = float_model(CASES[name], attention)
    except ValueError as error:
        assert (name, attention) == ("gemma2", "sdpa"), error
        pytest.skip("this version of Transformers has no sdpa for a model with a soft cap")
    assert_as_close_as_unfused(packed(with_firm_routing(model)), calls)


@pytest.mark.parametrize("name", CASES)
def test_each_feature_of_a_case_changes_the_result(name):
    model = with_firm_routing(float_model(CASES[name]))
    expected, state = run(model), model.state_dict()
    for setting, (_, idle) in features_of(CASES[name]).items():
        other = float_model(CASES[name], **{setting: idle})
        other.load_state_dict(state, strict=False)
        assert step_errors(run(other), expected).max() > 0.02, setting
    for key, tensor in state.items():
        if key.startswith("model.layers.1.") and "norm" in key:
            tensor.copy_(tensor.flip(0))
            assert step_errors(run(model, steps=1), expected[:1]) > 0.005, key
            tensor.copy_(tensor.flip(0))


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe"])
def test_routing_that_depends_on_the_whole_hidden_state(name, calls):
    assert_generates_as_unfused(packed(float_model(CASES[name], "sdpa")))
    assert calls.take() == {"layers", "head"}


SETTINGS = {
    **{name: {"weights": name} for name in FORMATS},
    **{
        f"the default int{bits}": {"weights": f"int{bits}", "method": "search"}
        for bits in (3, 4, 6)
    },
    "compact groups of 16": {"compact_scales": True, "group_size": 16},
    "release 1's default": {"method": "search", "compact_scales": False},
    "symmetric groups of 32": {"symmetric": True, "group_size": 32},
    "portable": {"portable": True},
    "mixed": {"overrides": {"k_proj": "int8", "o_proj": "mxfp4", "*up_proj": "fp6_e3m2"}},
    "some float matrices": {"modules_to_not_convert": ["k_proj", "up_proj", "down_proj"]},
    "a float layer": {"modules_to_not_convert": ["layers.1"]},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_every_format(name, calls):
    model = with_firm_routing(float_model(CASES["qwen2_moe with a dense layer"], "sdpa"))
    assert_as_close_as_unfused(packed(model, **SETTINGS[name]), calls)


@pytest.mark.parametrize(
    ("weights", "method"), [("int4", "search"), ("int4", "nearest"), ("int8", "nearest")]
)
def test_int8_activations(weights, method, calls):
    """The last bit of an activation can change its code, so the paths agree only that closely."""
    model = with_firm_routing(float_model(CASES["qwen2_moe with a dense layer"], "sdpa"))
    model = packed(model, weights, method=method, activations="int8")
    fused, ordinary, exact = run(model), run(unfused_copy(model)), run(twin(model))
    assert calls.take() == {"layers", "head"}
    rounding = step_errors(ordinary, exact).mean()
    assert rounding > 1e-3 and step_errors(fused, ordinary).mean() < rounding / 2


def test_emulated_activations_keep_tier_1(calls):
    model = packed(lively_model(), "mxfp4", activations="mxfp6_e2m3")
    assert step_errors(run(model), run(unfused_copy(model))).median() < 1e-5
    assert calls.take() == {"attention", "head"}


@pytest.mark.parametrize(("weights", "method"), [("int8", "nearest"), ("int4", "search")])
def test_a_packed_head_and_embedding(weights, method, calls):
    model = packed(lively_model(tie_word_embeddings=True), embeddings=weights, method=method)
    assert_same_steps(run(model), run(twin(model)))
    assert calls == {"layers": STEPS}


PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
IDEFICS = {"scale_factor": 1}, {"pixel_values": PIXELS[:, None]}
# Each model's settings, and its inputs beside four image tokens.
VLMS = {
    "llava": ({}, {}),
    "gemma3": (
        {"mm_tokens_per_image": 4},
        {"token_type_ids": torch.tensor([[1] * 4 + [0] * 5] * 2)},
    ),
    "paligemma": ({}, {"token_type_ids": torch.tensor([[0] * 7 + [1] * 2] * 2)}),
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS,
    "mistral3": ({"spatial_merge_size": 1}, {"image_sizes": torch.tensor([[32, 32]] * 2)}),
}


def with_image(model):
    return torch.cat([torch.full((2, 4), model.config.image_token_id), PROMPT], 1)


@pytest.mark.filterwarnings("ignore:.*stay float")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_inside_llava(family, calls):
    text = tiny_config(CASES[family].model_type, **awake_settings(CASES[family]))
    model = packed(lively_model("llava", AutoModelForImageTextToText, "eager", text_config=text))
    assert_generates_as_unfused(model, prompt=with_image(model), pixel_values=PIXELS, steps=2)
    assert calls.take() == {"layers", "head"}


@pytest.mark.filterwarnings("ignore:.*stay float")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", VLMS)
def test_the_language_model_of_a_vlm(model_type, attention, calls):
    """Gemma 3 and PaliGemma let an image's tokens see later ones."""
    settings, inputs = VLMS[model_type]
    if model_type == "gemma3":
        text = tiny_config("gemma3_text", sliding_window=6, **ONE_SLIDING)
        settings = settings | {"text_config": text}
    model = packed(lively_model(model_type, AutoModelForImageTextToText, attention, **settings))
    prompt, inputs = with_image(model), {"pixel_values": PIXELS, **inputs}
    expected = step_logits(twin(model), prompt, **inputs)
    assert_same_steps(step_logits(model, prompt, **inputs), expected)
    assert calls["layers"] == 2 + 3  # the prompt's 18 rows take a call for each layer
    inputs["pixel_values"] = -inputs["pixel_values"]
    assert step_errors(step_logits(model, prompt, **inputs), expected).min() > 1e-3
