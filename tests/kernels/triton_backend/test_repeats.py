"""Bound calls, replayed in the interpreter from the bare addresses that a GPU would be given."""

import gc
import weakref

import pytest
import torch

from hf_quant_kernels import Layout
from hf_quant_kernels.formats.weight import PackedWeight
from hf_quant_kernels.ops.experts_block import experts_block
from hf_quant_kernels.ops.product import linear
from hf_quant_kernels.selfcheck import map_tensors, sample_arguments, tensors_in
from hf_quant_kernels.triton import guard
from support.triton_calls import INT4, W4A8, W8A8, assert_matches

BF16 = torch.bfloat16
DENSE, STACK = Layout(INT4, 9, 1104), Layout(INT4, 16, 40, 2)

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu replays on the GPU")


def bound(call, op, layout, dtype, rows):
    """Make a first call, and return other tensors of the same shapes."""
    first = sample_arguments(op, layout, dtype, rows)
    call(*first, "triton")
    return map_tensors(lambda tensor: tensor.flip(0) if tensor.dim() > 1 else tensor.clone(), first)


@pytest.mark.parametrize(
    ("fmt", "dtype", "rows", "kernels"),
    [
        (INT4, BF16, 1, ["one_row"]),
        (INT4, BF16, 16, ["few_rows"]),
        (INT4, torch.float32, 3, ["prepare", "many_rows", "add_parts"]),
        (W4A8, BF16, 3, ["prepare", "many_rows", "add_parts"]),
        (W8A8, BF16, 3, ["prepare", "grouped_matmul"]),
    ],
)
def test_a_linear_is_replayed(fmt, dtype, rows, kernels, replayed):
    arguments = bound(linear, "linear", Layout(fmt, *DENSE.shape), dtype, rows)
    assert_matches("linear", linear(*arguments, "triton"), arguments)
    assert replayed == kernels


@pytest.mark.parametrize(("rows", "launches"), [(2, 3), (12, 6)])
def test_an_experts_block_is_replayed(rows, launches, replayed):
    arguments = bound(experts_block, "experts_block", STACK, BF16, rows)
    assert_matches("experts_block", experts_block(*arguments, "triton"), arguments)
    assert len(replayed) == launches


def test_layers_of_one_shape_may_differ_in_their_bias(replayed):
    x, weight, bias = bound(linear, "linear", DENSE, BF16, 2)
    linear(x[None], weight, bias, "triton")
    for each in (None, bias, bias.float(), None):
        actual = linear(x[None], weight, each, "triton")
        assert actual.shape == (1, 2, DENSE.rows)
        assert_matches("linear", actual[0], (x, weight, each))
    assert len(replayed) == 4


def test_memory_that_the_kernel_was_not_compiled_for_takes_the_checked_path(replayed):
    x, weight, bias = bound(linear, "linear", DENSE, BF16, 2)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for each in (shifted, x.T.contiguous().T):
        assert_matches("linear", linear(each, weight, bias, "triton"), (x, weight, bias))
    with pytest.raises(ValueError, match="scales is"):
        linear(x, weight._replace(scales=weight.scales[1:].clone()), bias, "triton")
    with pytest.raises(ValueError, match="zeros is missing"):
        linear(x, weight._replace(zeros=None), bias, "triton")
    with pytest.raises(RuntimeError, match="qweight is on meta"):
        linear(x, PackedWeight.empty(DENSE, "meta"), bias, "triton")
    with pytest.raises(ValueError, match="Expected a bias"):
        linear(x, weight, bias[1:], "triton")
    assert not replayed


@pytest.mark.parametrize(
    ("call", "op", "layout"), [(linear, "linear", DENSE), (experts_block, "experts_block", STACK)]
)
def test_an_unchecked_kernel_is_not_replayed(call, op, layout, replayed, monkeypatch):
    monkeypatch.setattr(guard, "_verdicts", {})
    monkeypatch.setattr(guard, "needs_check", lambda device: True)
    monkeypatch.setattr(guard, "is_capturing", lambda device: True)
    arguments = bound(call, op, layout, BF16, 2)
    call(*arguments, "triton")
    monkeypatch.setattr(guard, "is_capturing", lambda device: False)
    call(*arguments, "triton")  # this one checks the kernel
    assert not replayed
    call(*arguments, "triton")
    assert replayed


def test_a_replay_keeps_no_tensor(replayed):
    arguments = bound(linear, "linear", DENSE, BF16, 2)
    alive = [weakref.ref(each) for each in tensors_in([linear(*arguments, "triton"), arguments])]
    del arguments
    gc.collect()
    assert replayed
    assert not any(each() is not None for each in alive)
