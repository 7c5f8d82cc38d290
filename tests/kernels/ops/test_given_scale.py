import itertools
import re

import pytest
import torch

from hf_quant import ops
from support.backends import DTYPES
from support.vectors import load, metadata

ONE = torch.tensor(1.0)


@pytest.mark.parametrize("case", load("quanto"), ids=lambda case: case["id"])
def test_matches_quanto(case):
    base, axis, scale = case["base"], case["axis"], case["scale"]
    if case["op"] == "quantize_symmetric":
        out = ops.quantize_symmetric(base, getattr(torch, case["dtype"]), axis, scale)
    else:
        size = case["group_size"]
        out = ops.quantize_affine(base, case["bits"], axis, size, scale, case["shift"])
    assert out.dtype == case["out"].dtype
    assert torch.equal(out.float(), case["out"].float())


@pytest.mark.parametrize("case", metadata("quanto", "errors"))
def test_refuses_what_quanto_refuses(namespace, case):
    base, axis = torch.ones(case["base_shape"]), case["axis"]
    if case["op"] == "quantize_symmetric":
        arguments = (base, torch.int8, axis, torch.ones(case["scale_shape"]))
    else:
        arguments = (base, 4, axis, case["group_size"], ONE, ONE - 1)
    # optimum-quanto lets this scale through, though it lies along the other axis.
    along_wrong_axis = axis == 0 and case.get("scale_shape") == [1, 6]
    if case["raises"] or along_wrong_axis:
        with pytest.raises(ValueError, match=r"got|size 1"):
            getattr(namespace, case["op"])(*arguments)
    else:
        assert getattr(namespace, case["op"])(*arguments).flatten().tolist() == [1] * 24


@pytest.mark.parametrize(("axis", "shape"), [(0, (1, 4)), (-1, (4, 1)), (0, (4,)), (0, (2, 1))])
def test_a_misplaced_scale_or_shift_is_refused_even_if_it_would_broadcast(namespace, axis, shape):
    base, misplaced, message = torch.ones(4, 4), torch.ones(shape), re.escape(f"got {shape}")
    with pytest.raises(ValueError, match=message):
        namespace.quantize_symmetric(base, torch.int8, axis, misplaced)
    with pytest.raises(ValueError, match=f"scale.*{message}"):
        namespace.quantize_affine(base, 4, axis, None, misplaced, ONE)
    with pytest.raises(ValueError, match=f"shift.*{message}"):
        namespace.quantize_affine(base, 4, axis, None, ONE, misplaced)


def test_other_bad_arguments(namespace):
    base = torch.ones(4, 6)
    with pytest.raises(ValueError, match=r"torch\.float16"):
        namespace.quantize_symmetric(base, torch.float16, None, ONE)
    for bits in (0, 9):
        with pytest.raises(ValueError, match=f"bits.*got {bits}"):
            namespace.quantize_affine(base, bits, 0, None, ONE, ONE)
    for size in (0, -1):
        with pytest.raises(ValueError, match=f"group_size.*got {size}"):
            namespace.quantize_affine(base, 4, 0, size, ONE, ONE)
    with pytest.raises(RuntimeError, match="scale on meta"):
        namespace.quantize_symmetric(base, torch.int8, 0, torch.ones(4, 1, device="meta"))


@pytest.mark.parametrize("name", ["uint8", "int16", "uint16", "int32", "uint32", "int64"])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_other_integers_round_to_even_and_saturate(name, dtype):
    codes = getattr(torch, name)
    low, high = torch.iinfo(codes).min, torch.iinfo(codes).max
    base = torch.tensor([0.5, 1.5, -2.5, 300, 2**15, -(2**15), 2**31, 2**63, -1e30, 1e30]).to(dtype)
    expected = [round(min(max(each, low), high)) for each in base.tolist()]
    assert ops.quantize_symmetric(base, codes, None, ONE).tolist() == expected
    assert ops.quantize_symmetric(base[:1] * 0, codes, None, ONE * 0).tolist() == [0]


def test_a_number_is_not_a_scale():
    with pytest.raises(TypeError, match="scale must be a tensor, got float"):
        ops.quantize_symmetric(torch.ones(4), torch.int8, None, 0.5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_ties_saturation_and_zero_scales(dtype):
    base = torch.tensor([0.5, 1.5, -2.5, 200, -200, torch.inf, -torch.inf, 0], dtype=dtype)
    rounded = ops.quantize_symmetric(base, torch.int8, None, ONE)
    assert rounded.tolist() == [0, 2, -2, 127, -128, 127, -128, 0]
    by_zero = ops.quantize_symmetric(base, torch.int8, None, ONE - 1)
    assert by_zero.tolist() == [127, 127, -128, 127, -128, 127, -128, 0]
    assert ops.quantize_affine(base, 3, 0, None, ONE, ONE).tolist() == [2, 2, 0, 7, 0, 7, 0, 1]
    shifted_after = ops.quantize_affine(base, 3, 0, None, ONE, ONE.byte())
    assert shifted_after.tolist() == [1, 3, 0, 7, 0, 7, 0, 1]


@pytest.mark.parametrize(
    ("name", "largest"), [("e4m3fn", 448), ("e5m2", 57344), ("e4m3fnuz", 240), ("e5m2fnuz", 57344)]
)
def test_float8_saturates(name, largest):
    base = torch.tensor([1e9, -torch.inf, 1.5])
    codes = ops.quantize_symmetric(base, getattr(torch, f"float8_{name}"), None, ONE)
    assert codes.float().tolist() == [largest, -largest, 1.5]


def test_groups_of_a_permuted_base_of_rank_three():
    base = torch.arange(60.0).view(5, 6, 2).permute(2, 1, 0)
    first = ops.quantize_affine(base, 8, 0, 10, ONE, ONE - 1)
    assert first.tolist() == base.reshape(6, 10).tolist()
    last = ops.quantize_affine(base, 8, -1, 4, ONE, ONE - 1)
    assert last.shape == (4, 15)
    for i, a, j in itertools.product(range(4), range(5), range(3)):
        assert last[i, a * 3 + j] == base.reshape(12, 5)[j * 4 + i, a]


def test_empty_and_scalar_bases():
    empty, scale = torch.ones(0, 8), torch.ones(0, 1)
    assert ops.quantize_symmetric(empty, torch.int8, 0, scale).shape == (0, 8)
    assert ops.quantize_affine(empty, 4, 0, 4, scale, scale).shape == (0, 4)
    assert ops.quantize_affine(empty, 4, -1, 4, scale.T, scale.T).shape == (4, 0)
    assert ops.quantize_symmetric(ONE * 3, torch.int8, None, ONE).tolist() == 3
    assert ops.quantize_affine(ONE * 3, 4, 0, None, ONE, ONE).tolist() == 4


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_codes_have_no_gradient(dtype):
    base = torch.tensor([1.0, -3.0], requires_grad=True)
    codes = ops.quantize_symmetric(base, dtype, None, ONE / 2)
    assert not codes.requires_grad
    assert codes.float().tolist() == [2, -6]
