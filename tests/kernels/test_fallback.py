"""The `torch` backend as an accelerator's fallback, where waiting for the device costs most."""

import warnings

import pytest
import torch

from hf_quant_kernels import Format, Layout, choose
from hf_quant_kernels.reference import matmul
from hf_quant_kernels.selfcheck import sample_arguments, to_device
from support.backends import compact

FORMATS = [
    Format.of("int4", column_scale=True),
    Format.of("mxfp4"),
    compact(),
    Format.of("int8", activations="int8"),
]


@pytest.mark.parametrize("fmt", FORMATS[:3], ids=str)
def test_few_assignments_never_read_the_device(fmt):
    """Reading a meta tensor's values raises. The int8 product needs autocast, which meta lacks."""
    arguments = sample_arguments("experts", Layout(fmt, 7, 70, 8), torch.float32, 4)
    assert matmul.experts(*to_device(arguments, torch.device("meta"))).shape == (4, 7)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.parametrize("without_wait", [matmul.experts_row_by_row, matmul.experts_by_mask])
def test_the_ways_without_a_wait_give_the_grouped_product(without_wait, fmt):
    x, weight, _, bias = sample_arguments("experts", Layout(fmt, 7, 70, 8), torch.float32, 3)
    arguments = x, weight, torch.tensor([7, -1, 0, 7, 8, 1 << 40]), bias
    torch.testing.assert_close(without_wait(*arguments), matmul.experts(*arguments))


@pytest.fixture
def warnings_from(monkeypatch):
    """Chooses an operation's kernels for two sizes, as a prompt and its next token would."""
    monkeypatch.setattr(choose, "_reported_device_types", set())
    monkeypatch.setattr(choose, "_found", {})

    def find(op, device, backend="auto", dtype=torch.float32):
        layout = Layout(Format.of("int4"), 8, 64, 2 if op == "experts" else None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for rows in (9, 1):
                found = choose.find(op, torch.device(device), dtype, rows, layout, backend)
                assert found.implementation.name == "torch"
        return [str(each.message) for each in caught]

    return find


@pytest.mark.parametrize(("op", "device"), [("linear", "mps"), ("experts", "xpu")])
def test_a_device_without_kernels_warns_once(op, device, warnings_from):
    (message,) = warnings_from(op, f"{device}:0")
    assert f"no kernels for '{device}'" in message and 'device_map="cpu"' in message
    assert warnings_from("head", f"{device}:1") == []


def test_the_fallback_is_silent_where_it_is_asked_for_or_is_no_surprise(warnings_from):
    assert warnings_from("linear", "mps", backend="torch") == []
    assert warnings_from("dequantize", "mps") == []
    assert warnings_from("linear", "meta") == []
    assert warnings_from("linear", "cpu", dtype=torch.float64) == []
