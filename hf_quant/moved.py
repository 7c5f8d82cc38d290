"""The earlier names of modules that have moved.

A pickle finds each class by the module that defined it when the pickle was written. Python imports
this package before it looks for such a module, so an alias in `sys.modules` is found in time.
"""

import importlib
import sys

MOVED_MODULES = {
    "hf_quant.checkpoint.manifest": "hf_quant.config.manifest",
    "hf_quant.nn.other_experts": "hf_quant.nn.families",
}


def alias_moved_modules() -> None:
    for old, new in MOVED_MODULES.items():
        sys.modules[old] = importlib.import_module(new)
