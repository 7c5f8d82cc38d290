"""The kernels for integer groups give the reference's bits."""

import pytest
import torch

from hf_quant_kernels import BackendError
from hf_quant_kernels.choose import find_kernel
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.selfcheck import tensors_in
from hf_quant_kernels.triton import guard
from hf_quant_kernels.triton.gradient_codec_variants import (
    READ_GROUP_SETTINGS,
    CodecSettings,
    small_group_arguments,
)
from support.backends import DTYPES, on
from support.triton_calls import DEVICE, names

MODES = ["symmetric", "asymmetric", "balanced"]


def compare(op, dtype, *arguments):
    kernel = find_kernel(op, DEVICE, dtype, 1, None, "triton")
    actual = [
        each.cpu() for each in tensors_in(kernel(*(on("triton", each) for each in arguments)))
    ]
    expected = tensors_in(OPERATIONS[op].reference(*arguments))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    return actual


@pytest.mark.parametrize("op", READ_GROUP_SETTINGS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "settings",
    [
        CodecSettings(4, "balanced", 64, torch.bfloat16, is_ordered=True),
        CodecSettings(8, "symmetric", 1, torch.float32),
        CodecSettings(4, "asymmetric", 2, is_regrouped=True),
        CodecSettings(8, "asymmetric", 513, torch.float16, is_regrouped=True),
        CodecSettings(4, "symmetric", 4128, torch.float16),
    ],
    ids=lambda settings: "-".join(map(str, settings[:3])),
)
def test_each_is_one_exact_launch(op, dtype, settings, launches):
    arguments = small_group_arguments(op, dtype, settings)
    # The first-use check must select the code that it stands for.
    read = READ_GROUP_SETTINGS[op](*arguments)
    assert read[:3] == settings[:3]
    assert READ_GROUP_SETTINGS[op](*small_group_arguments(op, dtype, read)) == read
    compare(op, dtype, *arguments)
    kernel = "dequantize_groups" if op == "group_dequantize" else "quantize_groups"
    assert names(launches)[-1] == kernel
    assert len(launches) == 1 or guard.needs_check(DEVICE)


@pytest.mark.parametrize("mode", MODES)
def test_a_sums_groups_may_cut_across_those_of_its_pieces(mode):
    packed = OPERATIONS["group_quantize"].reference(torch.randn(6, 10), None, None, 0, 4, mode)
    compare("group_reduce", torch.float16, *packed, 2, 5, torch.float16, None, 0, 4, mode)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # the interpreter's
@pytest.mark.parametrize(("mode", "size"), [*((mode, 6) for mode in MODES), ("asymmetric", 514)])
def test_extreme_groups(mode, size):
    """Only a group that is not finite decodes as NaN, and no error is left that is not finite."""
    peaks = [torch.nan, torch.inf, -torch.inf, 0, 1e-44, 1e-38, 1e-30, 1e-28, 3e38, 1]
    x = torch.zeros(len(peaks), size)
    x[:, -1] = torch.tensor(peaks)
    x[3:, 0] = -x[3:, -1]
    codes, params, error = compare(
        "group_quantize", x.dtype, x, None, torch.zeros_like(x), 0.5, 8, mode
    )
    (values,) = compare("group_dequantize", x.dtype, codes, params, x.dtype, 8, mode)
    assert values[:3].isnan().all()
    assert not error[:3].any()
    assert ((values - x)[3:].abs() <= x[3:, -1:] / 127 + 2.0**-100).all()
    assert error.isfinite().all()
    _, params = compare("group_reduce", x.dtype, codes, params, 2, 5, x.dtype, None, 0, 8, mode)
    assert params[:, 0].isnan().tolist() == [True, True, True, False, False]


def test_the_first_use_accepts_codes_that_are_all_zero(monkeypatch):
    monkeypatch.setattr(guard, "_verdicts", {})
    monkeypatch.setattr(guard, "needs_check", lambda device: True)
    codes, _ = compare(
        "group_quantize", torch.float32, torch.randn(3, 1), None, None, 0, 8, "asymmetric"
    )
    assert not codes.any()
    assert set(guard._verdicts.values()) == {None}


@pytest.mark.parametrize("wrong", [0, 1, 2], ids=["codes", "params", "error"])
def test_the_first_use_checks_every_result(wrong, monkeypatch):
    build = guard.build

    def spoiled(request, plan, settings):
        def kernel(*arguments):
            found = build(request, plan, settings)(*arguments)
            if settings.error_dtype is not None:  # a variant that only the call shows
                found[wrong] = found[wrong].flip(0)
            return found

        return kernel

    monkeypatch.setattr(guard, "_verdicts", {})
    monkeypatch.setattr(guard, "needs_check", lambda device: True)
    monkeypatch.setattr(guard, "build", spoiled)
    kernel = find_kernel("group_quantize", DEVICE, torch.float32, 1, None, "triton")
    x = torch.randn(3, 64, device=DEVICE)
    with pytest.raises(BackendError, match="group_quantize kernel differs from the reference"):
        kernel(x, None, torch.zeros_like(x), 0.8, 4, "balanced")
