"""The kernels that quantize, against the code that defines their result."""

from collections.abc import Iterator
from typing import Any

import torch

from gpu.steps import Machine, Result, Step, require_close
from hf_quant.config.recipe import make_recipe
from hf_quant.methods import quantize_weight, whole_stack
from hf_quant.methods.search import Search
from hf_quant_kernels.choose import find_kernel
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.selfcheck import sample_arguments, tensors_in, to_device

SEARCHES: list[dict[str, Any]] = [
    {"weights": "int4"},
    {"weights": "int4", "portable": True},
    {"weights": "int3", "group_size": 96},
    {"weights": "int8"},
    {"weights": "fp6_e3m2"},
]


def method_steps(machine: Machine) -> Iterator[Step]:
    for settings in [] if machine.tiny else SEARCHES:  # tests/plugin/methods has the tiny ones
        yield f"kernel search {settings}", searched_stack, settings
    for settings in ({}, *OPERATIONS["round_columns"].variants):
        yield f"kernel round_columns {settings}", rounded_columns, settings


def searched_stack(machine: Machine, settings: dict[str, Any]) -> Result:
    """Near ties let two correct searches pick different grids, so their errors are compared."""
    shape = (2, 17, 384) if machine.tiny else (3, 131, 4224)
    weight = (torch.randn(shape) * (torch.randn(shape[-1]) / 2).exp()).bfloat16()
    recipe = make_recipe(**settings)._replace(backend="torch")
    layout, method = recipe.layout(shape, weight.dtype), Search(recipe.portable, "triton")
    moved = weight.to(machine.device)
    _, packed = whole_stack.search(moved, layout, method)
    if packed is None or not whole_stack.can_search(moved, layout, method):
        raise AssertionError("an ordinary weight would take the slower route")
    expected = quantize_weight("weight", weight, layout, recipe)
    errors = ((each.decode().cpu() - weight).norm() for each in (packed, expected))
    return {"error": require_close(*errors, 1e-3)}


def rounded_columns(machine: Machine, settings: dict[str, Any]) -> Result:
    """The sample's sums are exact, so the values and the errors must be too."""
    ours, theirs = (
        sample_arguments("round_columns", None, torch.float32, 1, **settings) for _ in range(2)
    )
    ours = to_device(ours, machine.device)
    kernel = find_kernel("round_columns", machine.device, torch.float32, 1, None, "triton")
    actual = tensors_in([kernel(*ours), ours])
    expected = tensors_in([OPERATIONS["round_columns"].reference(*theirs), theirs])
    return {"error": max(require_close(*pair, 0) for pair in zip(actual, expected, strict=True))}
