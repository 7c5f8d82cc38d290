"""The comparison with the reference, and the samples that it runs on."""

from typing import NamedTuple

import pytest
import torch

from hf_quant_kernels import Format, Layout, PackedWeight, Request
from hf_quant_kernels.operations import OPERATIONS, Operation
from hf_quant_kernels.selfcheck import disagreement, sample_arguments, tensors_in

CPU = torch.device("cpu")
MATRIX = Layout(Format.of("int4", column_scale=True), 8, 64)
STACK = Layout(MATRIX.format, 8, 64, 2)


@pytest.mark.parametrize("op", OPERATIONS)
def test_a_sample_depends_on_no_global_state_and_changes_none(op):
    layout = STACK if op.startswith("experts") else MATRIX
    for settings in ({}, *OPERATIONS[op].variants):
        expected = sample_arguments(op, layout, torch.float32, 4, **settings)
        state = torch.manual_seed(1).get_state()
        torch.set_default_dtype(torch.bfloat16)
        try:
            with torch.device("meta"):
                actual = sample_arguments(op, layout, torch.float32, 4, **settings)
        finally:
            torch.set_default_dtype(torch.float32)
        torch.testing.assert_close(tensors_in(actual), tensors_in(expected), rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("settings", [{}, *OPERATIONS["fit_grids"].variants], ids=str)
def test_the_searchs_sample_has_no_near_tie(settings):
    """Noise of many float32 steps, as another compiler's rounding would add, must pass."""

    def noisy(groups, *rest):
        return OPERATIONS["fit_grids"].reference(
            groups * (1 + 1e-5 * torch.randn_like(groups)), *rest
        )

    arguments = sample_arguments("fit_grids", None, torch.float32, 1, **settings)
    for _ in range(20):
        assert disagreement(Request("fit_grids", CPU, torch.float32, 1), noisy, arguments) is None


class Cache(NamedTuple):
    rows: torch.Tensor
    weights: list[PackedWeight]


def append(x, cache):
    cache.rows[5] = x @ cache.weights[0].decode().T
    return x.sum(), {"last": cache.rows[5].clone()}


@pytest.fixture
def check(monkeypatch):
    """Compare a kernel for an operation that has nested arguments and writes into one."""

    def sample(make):
        return make.normal(64), Cache(make.normal(100_000, 8), [make.weight(MATRIX)])

    monkeypatch.setitem(OPERATIONS, "append", Operation("append", append, sample))
    arguments = sample_arguments("append", None, torch.float32, 1)
    yield lambda kernel: disagreement(Request("append", CPU, torch.float32, 1), kernel, arguments)
    fresh = sample_arguments("append", None, torch.float32, 1)
    torch.testing.assert_close(tensors_in(arguments), tensors_in(fresh), rtol=0, atol=0)


def test_a_kernel_may_write_what_the_reference_writes(check):
    assert check(append) is None


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, cache, out: cache.rows[5].mul_(1.1),
        lambda x, cache, out: cache.rows[6].zero_(),
        lambda x, cache, out: x[0].neg_(),
        lambda x, cache, out: cache.weights[0].qweight[0].zero_(),
        lambda x, cache, out: out[1]["last"][0].fill_(torch.nan),
    ],
    ids=["wrong row", "extra row", "input", "weight", "nested result"],
)
def test_a_wrong_write_is_a_fault(spoil, check):
    def kernel(x, cache):
        out = append(x, cache)
        spoil(x, cache, out)
        return out

    assert "its append kernel differs from the reference" in check(kernel)


def test_a_missing_result_or_an_error_is_a_fault(check):
    assert "returns shapes [()] in place of [(), (8,)]" in check(lambda *given: append(*given)[0])
    assert "its append kernel failed (TypeError" in check(lambda: None)
