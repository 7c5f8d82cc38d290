"""Tier 2: MLP and MoE blocks that run fused in models whose layers do not."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from hf_quant.fusion.feed_forward import MOE_KINDS, ROUTER_KINDS, mlp_kind
from support.backends import relative_error
from support.fusion import (
    FLOAT32_ROUNDING,
    LEFT_PADDED,
    assert_same_steps,
    cast,
    lively_model,
    needs,
    packed,
    packed_model,
    step_logits,
    unfused_copy,
)
from support.tiny import twin

pytestmark = pytest.mark.filterwarnings("error:hf_quant is using")

GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
# A name begins with the model type. The first value of a feature makes it act.
CASES = {
    "gpt_oss": ({"sliding_window": 6}, {"swiglu_limit": (0.7, 7.0)}),
    "deepseek_v3": (
        GROUPS,
        {
            "topk_group": (2, 4),
            "routed_scaling_factor": (2.5, 1.0),
            "norm_topk_prob": (True, False),
        },
    ),
    "deepseek_v3 unnormalized": (
        GROUPS | {"n_shared_experts": 2},
        {"norm_topk_prob": (False, True)},
    ),
    "deepseek_v2": ({}, {"routed_scaling_factor": (2.5, 1.0)}),
    "jamba": ({}, {}),
    "flint": ({}, {"norm_topk_prob": (True, False)}),
    "mimo_v2_flash": ({}, {}),
    "qwen3_5_moe_text": ({}, {}),
}


def float_model(name, **changes):
    settings, features = CASES[name]
    awake = {setting: values[0] for setting, values in features.items()}
    # Jamba's router was a plain Linear in earlier releases.
    model_type = needs(name.split()[0], "JambaTopKRouter" if name == "jamba" else None)
    return lively_model(model_type, **settings | awake | changes)


def test_every_kind_of_block_and_router_has_a_case():
    in_tier_3 = {"mixtral", "granitemoe", "qwen2_moe", "qwen3_moe", "olmoe"}
    families = {name.partition(":")[0] for name in [*MOE_KINDS, *ROUTER_KINDS]}
    assert families - in_tier_3 == {name.split()[0].removesuffix("_text") for name in CASES}


@pytest.mark.filterwarnings("ignore:.*stay float")
@pytest.mark.parametrize("name", CASES)
def test_a_model_with_fused_experts_matches_its_twin(name, calls):
    model = packed(float_model(name))
    expected = step_logits(twin(model), attention_mask=LEFT_PADDED)
    assert_same_steps(step_logits(model, attention_mask=LEFT_PADDED), expected)
    assert calls.take() - {"mlp"} == {"moe", "attention", "head"}


def last_block(model):
    return model.model.layers[-1].mlp


@torch.no_grad()
def result(block, x):
    out = block(x)
    return out[0] if isinstance(out, tuple) else out


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][1]])
def test_each_feature_of_a_case_changes_the_result(name):
    x = torch.randn(2, 8, 128)
    expected = result(last_block(float_model(name)), x)
    for setting, (_, idle) in CASES[name][1].items():
        actual = result(last_block(float_model(name, **{setting: idle})), x)
        assert relative_error(actual, expected) > 0.02, setting


@pytest.mark.parametrize(
    ("name", "call"), [("gpt_oss", "moe"), ("deepseek_v3", "moe"), ("glm4", "mlp"), ("olmo", "mlp")]
)
def test_a_block_is_as_close_to_the_twin_in_16_bits(name, call, calls):
    """The median leaves out a token that rounding sends to another expert."""
    model = packed(float_model(name) if name in CASES else lively_model(name))
    for dtype in (torch.bfloat16, torch.float16):
        for rows in (1, 16, 40):
            x, narrow = torch.randn(1, rows, 128).to(dtype), last_block(cast(model, dtype))
            expected = result(last_block(twin(model)), x.float())
            fused, ordinary = (
                (result(each, x) - expected).norm(dim=-1).median()
                for each in (narrow, unfused_copy(narrow))
            )
            assert calls.take() == {call}
            assert fused <= ordinary


@torch.no_grad()
def test_gpt_oss_still_returns_its_routing_weights(calls):
    block, x = last_block(packed(float_model("gpt_oss"))), torch.randn(2, 3, 128)
    (out, scores), (expected, expected_scores) = block(x), unfused_copy(block)(x)
    assert calls == {"moe": 1}
    assert relative_error(out, expected) < FLOAT32_ROUNDING and torch.equal(scores, expected_scores)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("olmo", {"hidden_act": "mish"}),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}),
    ],
)
def test_a_block_that_no_kernel_has_runs_its_own_code(model_type, settings, calls):
    block, x = last_block(packed_model(model_type, **settings)), torch.randn(2, 3, 128)
    assert relative_error(result(block, x), result(unfused_copy(block), x)) < FLOAT32_ROUNDING
    assert calls.take() == ({"mlp"} if model_type == "deepseek_v2" else set())  # the shared expert


def reordered(self, x):
    up = self.up_proj(x)
    return self.down_proj(up * self.act_fn(self.gate_proj(x)))


def swapped(self, x):
    return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def clamped(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1e4)) * self.up_proj(x))


def scaled(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * 1.0001)


def dropped(self, x):
    return functional.dropout(self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)), 0.0)


def branching(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) if x else x


@pytest.mark.parametrize("forward", [reordered, swapped, clamped, scaled, dropped, branching])
def test_an_mlp_is_recognised_by_what_its_code_computes(forward):
    block = type("Block", (nn.Module,), {"forward": forward})()
    block.down_proj = nn.Linear(2, 2)
    assert (mlp_kind(block) is not None) == (forward is reordered)


def test_a_block_takes_any_leading_axes_and_strides(calls):
    block = last_block(packed_model("olmo"))
    ordinary = unfused_copy(copy.deepcopy(block))
    for x in (
        torch.randn(3, 128),
        torch.randn(2, 2, 3, 128),
        torch.randn(128, 4, 2).permute(2, 1, 0),
    ):
        assert relative_error(result(block, x), result(ordinary, x)) < FLOAT32_ROUNDING
        assert calls.take() == {"mlp"}
    assert result(block, torch.randn(2, 0, 128)).shape == (2, 0, 128) and not calls
