"""Calling the Triton kernels, and the reference beside them."""

import torch

from hf_quant_kernels import Format, Layout, Request
from hf_quant_kernels.choose import find_kernel, size_class
from hf_quant_kernels.formats.weight import PackedWeight
from hf_quant_kernels.operations import OPERATIONS
from support.backends import device_of, on, relative_error, tolerance

DEVICE = device_of("triton")
INT4 = Format.of("int4", column_scale=True)
W8A8 = Format.of("int8", column_scale=True, activations="int8")
W4A8 = Format.of("int4", column_scale=True, activations="int8")


def request_for(op, layout, dtype=torch.float32, rows=1, device=DEVICE):
    return Request(op, device, dtype, size_class(rows), layout, named=True)


def run(op, layout, dtype, rows, arguments):
    kernel = find_kernel(op, DEVICE, dtype, rows, layout, "triton")
    return kernel(*(on("triton", each) for each in arguments)).cpu()


def assert_matches(op, actual, arguments):
    expected = OPERATIONS[op].reference(*arguments)
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < tolerance(actual.dtype)


def names(launches):
    return [launcher.function.__name__ for launcher, _, _ in launches]


def unspecialized(launcher):
    function = launcher.function  # the interpreter keeps the decorator's arguments as they came
    return set(getattr(function, "kwargs", vars(function))["do_not_specialize"])


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def meta_weight(layout: Layout):
    return PackedWeight.empty(layout, "meta")
