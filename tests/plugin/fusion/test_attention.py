"""Tier 1: our attention and our float head, in models of no fused family."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import hf_quant
from hf_quant.fusion import attention, preparing
from hf_quant_kernels.blocks import Scoring
from support.backends import relative_error
from support.fusion import (
    FLOAT32_ROUNDING,
    LEFT_PADDED,
    PROMPT,
    assert_generates_as_unfused,
    cast,
    lively_model,
    needs,
    packed,
    packed_model,
    step_errors,
    step_logits,
    unfused_copy,
)
from support.sweep_generation import check_generation, tier_of
from support.tiny import logits, twin

pytestmark = pytest.mark.filterwarnings("error:hf_quant is using")

# A type that has each kind of eager attention, and the highest tier that it reaches.
EAGER_TYPES = {
    "llama": ("starcoder2", 1),
    "bart": ("bart", 1),
    "gpt_neox": ("gpt_neox", 1),
    "llama4": ("llama4_text", 2),
    "codegen": ("codegen", 1),
    "bigbird_pegasus": ("bigbird_pegasus", 1),
    "modernbert_decoder": ("modernbert-decoder", 1),
    "gemma2": ("vaultgemma", 2),
    "gpt_oss": ("gpt_oss", 2),
    "flint": ("flint", 2),
    "granite_swa": ("granite_swa", 2),
    "mimo_v2_flash": ("mimo_v2_flash", 2),
    "t5": ("t5", 1),
    "inkling": ("inkling_text", 1),
}


@pytest.mark.parametrize("family", attention.EAGER_KINDS)
def test_each_kind_of_eager_attention(family):
    model_type, tier = EAGER_TYPES[family]
    auto = AutoModelForSeq2SeqLM if family in ("bart", "t5") else AutoModelForCausalLM
    ran = check_generation(needs(model_type, "eager_attention_forward"), auto, ["eager"])["eager"]
    assert {"attention", "cache"} <= ran and tier_of(ran) == tier


@pytest.mark.parametrize("model_type", ["gpt2", "bart", "t5", "gemma3n_text", "deepseek_v32"])
def test_sdpa_with_other_layouts_masks_and_caches(model_type):
    auto = AutoModelForSeq2SeqLM if model_type in ("bart", "t5") else AutoModelForCausalLM
    assert {"attention", "cache"} <= check_generation(needs(model_type), auto, ["sdpa"])["sdpa"]


def test_a_soft_cap(calls):
    model = packed_model("vaultgemma", "eager", attn_logit_softcapping=0.2)
    assert_generates_as_unfused(model)
    assert calls["attention"] == 2 * 4
    uncapped = packed_model("vaultgemma", "eager", attn_logit_softcapping=None)
    assert step_errors(step_logits(uncapped), step_logits(model)).min() > 1e-3


def test_sdpa_with_a_soft_cap_is_reported_as_not_fused():
    model = packed_model("vaultgemma", "eager", attn_logit_softcapping=0.2)
    model.config._attn_implementation = "sdpa"
    entries = [each for each in hf_quant.report(model).fusion if "attention" in each.part]
    assert {each.reason for each in entries} == {"it gives sdpa a soft cap"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_attention_is_as_close_to_float32_in_16_bits(name, dtype, calls):
    """Most of a tier 1 model's rounding is not attention's, so the function is compared alone."""
    model = cast(packed_model("starcoder2", name, num_key_value_heads=2), dtype)
    marked, plain = (each.model.layers[0].self_attn for each in (model, unfused_copy(model)))
    function = hf_quant.host.attention_interface().get_interface(name, eager_attention())
    query, keys, values = (
        torch.randn(2, *shape, 32).to(dtype) for shape in [(4, 1), *[(2, 70)] * 2]
    )

    @torch.no_grad()
    def attend(module, dtype):
        tensors = (each.to(dtype) for each in (query, keys, values))
        return function(module, *tensors, None, scaling=0.3)[0]

    exact = attend(plain, torch.float32)
    assert relative_error(attend(marked, dtype), exact) <= relative_error(
        attend(plain, dtype), exact
    )
    assert calls == {"attention": 1}


def eager_attention():
    from transformers.models.starcoder2.modeling_starcoder2 import eager_attention_forward

    return eager_attention_forward


@pytest.mark.parametrize("name", ["sdpa", "eager"])
@pytest.mark.parametrize(("model_type", "call"), [("llama", "layers"), ("starcoder2", "attention")])
def test_logits_at_padding_are_the_same_too(model_type, call, name, calls):
    """A loss reads those of the last padded position, which sees no key."""
    model = packed_model(model_type, name)
    expected = logits(twin(model), PROMPT, attention_mask=LEFT_PADDED)
    actual = logits(model, PROMPT, attention_mask=LEFT_PADDED)
    assert calls.take() == {call, "head"}
    assert relative_error(actual, expected) < FLOAT32_ROUNDING
    narrow = logits(cast(model, torch.float16), PROMPT, attention_mask=LEFT_PADDED)
    assert calls.take() == {call, "head"}
    assert relative_error(narrow, expected) < 4 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize(("tokens", "expected"), [(16, {"attention", "head"}), (17, set())])
def test_only_a_few_queries_and_rows_are_taken(tokens, expected, calls):
    model, prompt = packed_model("gpt2"), torch.randint(20, 100, (1, tokens))
    assert relative_error(logits(model, prompt), logits(twin(model), prompt)) < FLOAT32_ROUNDING
    assert calls.take() == expected


def test_a_float_model_beside_a_fused_one_is_left_alone(calls):
    plain = lively_model()
    expected = step_logits(plain)
    step_logits(packed_model())
    calls.clear()
    assert torch.equal(step_logits(plain), expected) and not calls


def test_attention_that_differs_from_the_models_own_is_dropped(monkeypatch):
    """A wrong scale stands for a release of Transformers that has changed its function."""
    monkeypatch.setattr(attention, "_verdicts", {})
    monkeypatch.setattr(preparing, "_agreed", set())
    monkeypatch.setattr(attention, "Scoring", lambda scale, *rest: Scoring(3 * scale, *rest))
    model = packed_model("gpt2")
    with pytest.warns(UserWarning, match="fused GPT2Attention differs from its own code"):
        assert_generates_as_unfused(model)
    assert "our attention differs from its own" in str(hf_quant.report(model))


@pytest.mark.parametrize("case", ["large scores", "mostly padding"])
def test_rounding_in_the_models_own_attention_is_no_disagreement(case, calls, monkeypatch):
    monkeypatch.setattr(attention, "_verdicts", {})
    monkeypatch.setattr(preparing, "_agreed", set())
    model, mask = packed_model("starcoder2", "eager"), torch.ones_like(PROMPT)
    if case == "large scores":  # as in the first layer of Qwen2
        model.model.layers[0].self_attn.k_proj.bias.data *= 3000
        model.model.rotary_emb.inv_freq.zero_()
    else:
        mask[:, :-1] = 0
    dtype = torch.bfloat16 if case == "large scores" else torch.float16
    logits(cast(model, dtype), PROMPT, attention_mask=mask)
    assert calls["attention"] == 2 and all(attention._verdicts.values())


def test_the_head_with_a_bias(calls):
    model = packed(lively_model("phi"))
    assert model.lm_head.bias.any() and type(model.lm_head) is torch.nn.Linear
    x = torch.randn(2, 3, 128)
    with torch.no_grad():
        out = model.lm_head(x)
    assert type(out) is torch.Tensor and calls == {"head": 1}
    assert relative_error(out, x @ model.lm_head.weight.T + model.lm_head.bias) < 1e-6


@pytest.mark.parametrize("register", ["register_forward_pre_hook", "register_forward_hook"])
def test_a_hook_on_the_head_is_given_a_plain_tensor(register, calls):
    model, seen = packed_model(), []
    getattr(model.lm_head, register)(lambda _, inputs, *out: seen.append(type(inputs[0])))
    logits(model)
    assert seen == [torch.Tensor] and calls.take() == {"layers"}
