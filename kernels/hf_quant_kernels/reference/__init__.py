"""Plain PyTorch on any device: the definitions that the other backends are tested against.

`operations.py` says which function defines which operation.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "KERNELS":  # to be removed: use `operations.OPERATIONS[op].reference`
        raise AttributeError(name)
    table = importlib.import_module("hf_quant_kernels.operations").OPERATIONS
    return {op: row.reference for op, row in table.items()}
