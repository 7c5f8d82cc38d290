"""bfloat16 products that are taken in float32."""

import pytest
import torch

from hf_quant_cli import evaluation, wide_products
from hf_quant_cli.wide_products import WideProducts
from support.adapters import EXPERTS, adapted
from support.backends import relative_error
from support.tiny import quantized, tiny_model


def test_they_give_torchs_gradients():
    """A token near a tie could go to other experts, so this compares a block, not a model."""
    block = tiny_model("granitemoe", dtype=torch.bfloat16).model.layers[0].block_sparse_moe
    adapted(block, target_modules=[], target_parameters=EXPERTS)
    x = torch.randn(1, 20, 128, dtype=torch.bfloat16, requires_grad=True)
    trained = [x, *(each for each in block.parameters() if each.requires_grad)]

    def results():
        out = block(x)
        return out, *torch.autograd.grad(out.float().square().sum(), trained)

    expected = results()
    with WideProducts():
        actual = results()
    assert len(actual) == 6
    for ours, theirs in zip(actual, expected, strict=True):
        assert relative_error(ours, theirs) < 2 * torch.finfo(torch.bfloat16).eps


def test_a_bias_is_added_before_the_rounding(monkeypatch):
    monkeypatch.setattr(wide_products, "TILE", 100)
    # Whole numbers sum exactly in any order, and these sums are too long for bfloat16.
    x, weight, bias = (torch.randint(-50, 50, size).bfloat16() for size in ((5, 32), (9, 32), (9,)))
    with WideProducts():
        actual = torch.nn.functional.linear(x, weight, bias)
    assert torch.equal(actual, (x.double() @ weight.double().T + bias).bfloat16())


@pytest.mark.parametrize("is_quick", [True, False])
def test_eval_widens_the_original_only_where_bfloat16_is_slow(is_quick, monkeypatch):
    original, model = tiny_model(dtype=torch.bfloat16), quantized(tiny_model(dtype=torch.bfloat16))
    calls, real = [], wide_products.WIDE[torch.ops.aten.mm.default]
    monkeypatch.setattr(wide_products, "_has_quick_bfloat16", lambda: is_quick)
    monkeypatch.setitem(
        wide_products.WIDE, torch.ops.aten.mm.default, lambda *args: calls.append(1) or real(*args)
    )
    evaluation.compare(original, model, [torch.arange(20)])
    layers = sum(isinstance(each, torch.nn.Linear) for each in original.modules())
    assert len(calls) == (0 if is_quick else layers)
