import functools
import itertools
import math
import re

import pytest
import torch

from hf_quant import ops
from hf_quant_kernels.choose import find_kernel
from support.backends import BACKENDS, device_of, on, relative_error, tolerance
from support.vectors import load

NAMES = ["quant_gmm", "quant_gmm_v2", "npu_quant_gmm", "npu_quant_gmm_v2"]
OPTIONAL = ["offset", "per_token_scale", "bias"]
ACTIVATIONS = [
    lambda y: y,
    lambda y: y.clamp(min=0),
    lambda y: y / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))),
    lambda y: y / 2 * (1 + torch.erf(y / math.sqrt(2))),
    lambda y: y / (1 + torch.exp(-1.702 * y)),
    lambda y: y / (1 + torch.exp(-y)),
]
HUGE = 2**63 - 1

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def operands(counts=(3, 0, 5), depth=37, columns=19, spare=0):
    """Arguments of `quant_gmm_v2`, with results of about 1."""
    groups, rows = len(counts), sum(counts) + spare
    return {
        "x": torch.randint(-128, 128, (rows, depth), dtype=torch.int8),
        "weight": torch.randint(-128, 128, (groups, depth, columns), dtype=torch.int8),
        "scale": (torch.rand(groups, columns) + 0.5) / (5000 * math.sqrt(depth + 1)),
        "offset": torch.randn(groups, columns),
        "per_token_scale": torch.rand(rows) + 0.5,
        "bias": torch.randint(-9999, 9999, (groups, columns), dtype=torch.int32),
        "group_list": torch.tensor(counts, dtype=torch.int64),
    }


def row_by_row(given, act_type=0, dtype=torch.float64):
    """The definition, with int64 sums."""
    x, weight = given["x"].long(), given["weight"].long()
    out = torch.zeros(len(x), weight.shape[2], dtype=dtype)
    for row, group in enumerate(torch.repeat_interleave(given["group_list"])):
        sums = x[row] @ weight[group] + (given["bias"][group] if "bias" in given else 0)
        y = sums.to(dtype) * given["scale"][group].to(dtype)
        y = y * given["per_token_scale"][row] if "per_token_scale" in given else y
        y = y + given["offset"][group] if "offset" in given else y
        out[row] = ACTIVATIONS[act_type](y)
    return out


def run(given, backend="torch", name="quant_gmm_v2", **options):
    moved = {key: on(backend, value) for key, value in given.items()}
    return getattr(ops, name)(**moved, **options, backend=backend).cpu()


def run_kernel(given, backend, cumulative=False, act_type=0):
    """With no check of the group list, as on a GPU, and in float32, which hides no error."""
    rows = len(given["x"])
    kernel = find_kernel("quant_gmm", device_of(backend), torch.float32, rows, None, backend)
    tensors = (on(backend, given.get(key)) for key in operands())
    return kernel(*tensors, cumulative, torch.float32, act_type).cpu()


def assert_matches(out, expected):
    assert relative_error(out, expected) <= tolerance(out.dtype)


@every_backend
@pytest.mark.parametrize("case", load("grouped_matmul"), ids=lambda case: case["id"])
def test_matches_mindspeed(backend, case):
    given = {key: case[key] for key in ("x", "weight", "scale", *OPTIONAL) if key in case}
    options = {"output_dtype": getattr(torch, case["output_dtype"]), "act_type": case["act_type"]}
    for name in NAMES:
        given["group_list"] = case["group_sizes" if name.endswith("v2") else "group_ends"]
        torch.testing.assert_close(
            run(given, backend, name, **options), case["out"], rtol=0, atol=0
        )


@every_backend
@pytest.mark.parametrize("act_type", range(6))
def test_activations(backend, act_type):
    given = operands(spare=2)
    expected = row_by_row(given, act_type)
    assert_matches(run_kernel(given, backend, act_type=act_type), expected)
    assert_matches(run(given, backend, act_type=act_type, output_dtype=torch.float16), expected)


@every_backend
@pytest.mark.parametrize("act_type", range(6))
def test_activations_far_from_zero(backend, act_type):
    given = operands()
    given["scale"] *= torch.logspace(0, 30, 19)
    out, expected = run_kernel(given, backend, act_type=act_type), row_by_row(given, act_type)
    torch.testing.assert_close(out, expected.float(), rtol=1e-5, atol=1e-5)


@every_backend
def test_every_set_of_optional_operands(backend):
    for size in range(4):
        for absent in itertools.combinations(OPTIONAL, size):
            given = {key: value for key, value in operands().items() if key not in absent}
            out = run(given, backend)
            assert out.dtype == torch.bfloat16
            assert_matches(out, row_by_row(given))


@every_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_floating_operands_of_other_dtypes(backend, dtype):
    given = {key: t.to(dtype) if t.is_floating_point() else t for key, t in operands().items()}
    widened = {key: t.float() if t.is_floating_point() else t for key, t in given.items()}
    assert torch.equal(run(given, backend), run(widened, backend))


@every_backend
@pytest.mark.parametrize(
    ("counts", "depth", "columns", "spare"),
    [
        ((1,), 1, 1, 0),
        ((70,), 130, 67, 0),
        ((0, 0, 1, 0, 33, 2, 0), 64, 16, 5),
        ((0, 0), 8, 8, 3),
        ((2, 1), 600, 3, 1),
    ],
)
def test_ragged_shapes(backend, counts, depth, columns, spare):
    given = operands(counts, depth, columns, spare)
    out = run_kernel(given, backend)
    assert_matches(out, row_by_row(given))
    assert not out[sum(counts) :].any()


@every_backend
@pytest.mark.parametrize("transposed", [False, True])
def test_extreme_operands_sum_exactly(backend, transposed):
    # The sums pass 2**24, and the bias cancels all but their last digits.
    x = torch.tensor([[-128], [127], [-128], [127]], dtype=torch.int8).repeat(1, 1101)
    weight = torch.tensor([-128, 127], dtype=torch.int8).repeat(4, 1101, 1)
    bias = (3 - x[:, :1].int() * weight[:, 0].int() * 1101).int()
    given = {"x": x, "weight": weight.mT.contiguous().mT if transposed else weight, "bias": bias}
    given |= {"scale": torch.ones(4, 2), "group_list": torch.ones(4, dtype=torch.int64)}
    assert run(given, backend).tolist() == [[3, 3]] * 4
    with torch.autocast(device_of(backend).type):
        assert run(given, backend).tolist() == [[3, 3]] * 4


@every_backend
def test_int8_output_rounds_to_even_and_saturates(backend):
    scale = torch.tensor([[0.5, 1.5, 2.5, -0.5, -3.5, 127.5, -129, 1e30, -torch.inf, torch.nan]])
    given = {"x": torch.ones(1, 1).char(), "weight": torch.ones(1, 1, 10).char(), "scale": scale}
    out = run(given, backend, output_dtype=torch.int8)
    assert out.dtype == torch.int8
    assert out.tolist() == [[0, 2, 2, 0, -4, 127, -128, 127, -128, 0]]


@every_backend
def test_int8_output_with_every_operand(backend):
    # Powers of two make every step exact, so the float64 result rounds the same way.
    given = operands(spare=1)
    given["scale"] = 2.0 ** torch.randint(-10, -7, (3, 19))
    given["per_token_scale"] = 2.0 ** torch.randint(-1, 2, (9,))
    given["offset"] = torch.randint(-40, 40, (3, 19)) / 2
    expected = row_by_row(given, act_type=1).round().clamp(-128, 127).char()
    assert torch.equal(run(given, backend, output_dtype=torch.int8, act_type=1), expected)


@every_backend
@pytest.mark.parametrize("act_type", range(6))
def test_a_nan_scale_reaches_only_its_own_row(backend, act_type):
    given = operands(spare=1)
    given["per_token_scale"][[2, 8]] = torch.nan
    out = run(given, backend, act_type=act_type)
    assert out.isnan().sum(1).tolist() == [0, 0, 19, 0, 0, 0, 0, 0, 0]


@every_backend
@pytest.mark.parametrize(
    "view",
    [
        lambda weight: weight[:3, :19, :37].mT,
        lambda weight: weight[1:4, 2:39, 5:24],
        lambda weight: weight[::2, :74:2, :57:3],
        lambda weight: weight[:1, :37, :19].expand(3, -1, -1),
        lambda weight: weight.view(37, -1, 3)[:, :19].permute(2, 0, 1),
    ],
    ids=["transposed", "sliced", "strided", "expanded", "groups_last"],
)
def test_operands_of_any_strides(backend, view):
    given = {key: torch.stack((t, t), -1) for key, t in operands().items()}
    given = {key: on(backend, t)[..., 0] for key, t in given.items()}
    given["weight"] = view(on(backend, torch.randint(-128, 128, (6, 74, 57), dtype=torch.int8)))
    expected = row_by_row({key: t.cpu() for key, t in given.items()})
    assert_matches(run(given, backend, output_dtype=torch.float16), expected)


@every_backend
@pytest.mark.parametrize(
    ("cumulative", "group_list", "counts"),
    [
        (True, [5, 2, 7], [5, 0, 2]),
        (True, [-4, 3, -1], [0, 3, 0]),
        (True, [2, 99, 4], [2, 6, 0]),
        (True, [-HUGE - 1, 2**32 + 1, HUGE], [0, 8, 0]),
        (False, [3, -2, 4], [3, 0, 4]),
        (False, [6, 6, 6], [6, 2, 0]),
        (False, [1, HUGE, HUGE], [1, 7, 0]),
        (False, [-HUGE - 1, -(2**32) + 3, 2**32], [0, 0, 8]),
    ],
)
def test_kernels_clamp_a_bad_group_list(backend, cumulative, group_list, counts):
    given = operands(counts, spare=8 - sum(counts))
    out = run_kernel(given | {"group_list": torch.tensor(group_list)}, backend, cumulative)
    assert_matches(out, row_by_row(given))
    assert not out[sum(counts) :].any()


@pytest.mark.parametrize(
    ("counts", "depth", "columns", "spare"),
    [((0, 0), 4, 3, 0), ((2, 1), 4, 0, 0), ((2, 1), 0, 3, 1), ((), 4, 3, 2)],
    ids=["M", "N", "K", "E"],
)
def test_an_empty_dimension(counts, depth, columns, spare):
    given = operands(counts, depth, columns, spare)
    assert_matches(run(given), row_by_row(given))


@pytest.mark.parametrize("name", NAMES)
def test_group_list_type_says_what_the_list_holds(namespace, name):
    given, grad = operands(), torch.randn(8, 19).half()
    scale = given["scale"].requires_grad_()
    expected = row_by_row(given)
    (expected_grad,) = torch.autograd.grad(expected, scale, grad.double())
    call = functools.partial(getattr(namespace, name), output_dtype=torch.float16, act_type=None)
    ends, counts = [3, 3, 8], [3, 0, 5]
    for kind, values in ((0, ends), (1, counts), (None, counts if "v2" in name else ends)):
        out = call(**given | {"group_list": torch.tensor(values)}, group_list_type=kind)
        assert_matches(out, expected)
        assert_matches(torch.autograd.grad(out, scale, grad)[0], expected_grad)
    with pytest.raises(ValueError, match="group_list_type"):
        call(**given, group_list_type=2)


def test_one_group_needs_no_list(namespace):
    given = operands((4,))
    expected = row_by_row(given)
    del given["group_list"]
    for name in NAMES:
        assert_matches(getattr(namespace, name)(**given), expected)


@pytest.mark.parametrize("act_type", range(6))
def test_gradients_of_the_floating_operands(act_type):
    given, grad = operands(spare=2), torch.randn(10, 19).half()
    floats = [t.requires_grad_() for t in given.values() if t.is_floating_point()]
    expected = torch.autograd.grad(row_by_row(given, act_type), floats, grad.double())
    for name, group_list in (("quant_gmm", [3, 3, 8]), ("quant_gmm_v2", [3, 0, 5])):
        given["group_list"] = torch.tensor(group_list)
        out = run(given, name=name, act_type=act_type, output_dtype=torch.float16)
        for actual, wanted in zip(torch.autograd.grad(out, floats, grad), expected, strict=True):
            assert_matches(actual, wanted)


@pytest.mark.parametrize(
    ("name", "group_list", "culprit"),
    [
        ("quant_gmm", [5, 2, 8], 1),
        ("quant_gmm", [-1, 2, 8], 0),
        ("npu_quant_gmm", [1, 2, 9], 2),
        ("quant_gmm_v2", [3, -1, 2], 1),
        ("quant_gmm_v2", [3, 3, 3], 2),
        ("npu_quant_gmm_v2", [2, HUGE, HUGE], 1),
    ],
)
def test_a_bad_group_list_on_the_cpu_raises(namespace, name, group_list, culprit):
    message = re.escape(f"group_list[{culprit}] is {group_list[culprit]},")
    with pytest.raises(ValueError, match=message):
        getattr(namespace, name)(**operands() | {"group_list": torch.tensor(group_list)})


@pytest.mark.parametrize(
    ("key", "spoil", "error", "message"),
    [
        ("x", torch.Tensor.byte, ValueError, "x: torch.uint8"),
        ("x", lambda x: x[None], ValueError, "(1, 8, 37)"),
        ("x", lambda x: x[:, 1:], ValueError, "(8, 36) and (3, 37, 19)"),
        ("weight", torch.Tensor.half, ValueError, "weight: torch.float16"),
        ("weight", lambda weight: weight[0], ValueError, "(37, 19)"),
        ("weight", lambda weight: weight.to("meta"), RuntimeError, "weight on meta"),
        ("scale", torch.Tensor.long, ValueError, "scale: torch.int64"),
        ("scale", lambda scale: scale[0], ValueError, "scale of shape (3, 19), got (19,)"),
        ("offset", lambda offset: offset.T, ValueError, "got (19, 3)"),
        ("per_token_scale", lambda scale: scale[:, None], ValueError, "got (8, 1)"),
        ("bias", torch.Tensor.float, ValueError, "bias: torch.float32"),
        ("bias", lambda bias: bias[:2], ValueError, "got (2, 19)"),
        ("group_list", torch.Tensor.int, TypeError, "got torch.int32"),
        ("group_list", lambda counts: counts[None], ValueError, "got (1, 3)"),
        ("group_list", lambda counts: counts[:2], ValueError, "got (2,)"),
        ("group_list", lambda counts: counts.to("meta"), RuntimeError, "group_list on meta"),
        ("group_list", lambda _: None, ValueError, "group_list is required"),
        ("output_dtype", lambda _: torch.float32, ValueError, "output_dtype: torch.float32"),
        ("act_type", lambda _: 6, ValueError, "got 6"),
        ("act_type", lambda _: -1, ValueError, "got -1"),
        ("backend", lambda _: "npu", ValueError, "backend: 'npu'"),
    ],
)
def test_bad_arguments(namespace, key, spoil, error, message):
    given = operands()
    with pytest.raises(error, match=re.escape(message)):
        namespace.quant_gmm_v2(**given | {key: spoil(given.get(key))})


@pytest.mark.parametrize("key", ["x", "weight", "scale", *OPTIONAL, "group_list"])
def test_an_operand_that_is_no_tensor(key):
    with pytest.raises(TypeError, match=f"{key} must be a tensor, got list"):
        ops.quant_gmm(**operands() | {key: [3, 3, 8]})


def test_a_sum_that_could_overflow_is_refused():
    x = torch.full((1, 2**17), -128, dtype=torch.int8)
    weight, scale = x[..., None], torch.tensor([[2.0**-31]])
    assert ops.quant_gmm(x[:, 1:], weight[:, 1:], scale).item() == 1
    with pytest.raises(ValueError, match="got 131072"):
        ops.quant_gmm(x, weight, scale)
