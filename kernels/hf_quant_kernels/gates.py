"""The activation functions that kernels can apply. Each is a *gate*, and has one row in `GATES`.

Every backend takes its names and numbers from here. A new gate also needs its formula in
`apply_gate` (native/src/gates.h) and in `activate` (triton/device/numbers.py).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Gate(NamedTuple):
    number: int  # `act_type` in quant_gmm, and the value of the native library's `Gate` enum
    function: Callable[[Tensor], Tensor]
    config_names: tuple[str, ...]  # what a model's config calls it, as in `hidden_act`


GATES = {
    "relu": Gate(1, F.relu, ("relu",)),
    "gelu_tanh": Gate(2, partial(F.gelu, approximate="tanh"), ("gelu_new", "gelu_pytorch_tanh")),
    "gelu": Gate(3, F.gelu, ("gelu",)),
    "quick_gelu": Gate(4, lambda y: y * torch.sigmoid(1.702 * y), ("quick_gelu",)),
    "silu": Gate(5, F.silu, ("silu", "swish")),
}

# The gate's name for each `act_type`. Type 0 applies no gate.
GATE_NAMES = {0: "", **{gate.number: name for name, gate in GATES.items()}}


def activate(y: Tensor, act_type: int) -> Tensor:
    """`y` through the gate of this number, or unchanged for 0."""
    name = GATE_NAMES[int(act_type)]  # under torch.compile it may be a symbol, which has no hash
    return GATES[name].function(y) if name else y
