"""Copied as sitecustomize.py, this notes each kind of fused call that any process makes."""

import os
import sys
from pathlib import Path

from hf_quant_startup.imports import when_imported

MODULE = "hf_quant_kernels.ops.blocks"


def note_calls():
    for name, kind in list(vars(sys.modules[MODULE]).items()):
        if name.startswith("Fused") and "__call__" in vars(kind):
            kind.__call__ = noting(name, kind.__call__)


def noting(name, call):
    def noted(*arguments, **options):
        Path(os.environ["FUSED_CALLS"], name).touch()
        return call(*arguments, **options)

    return noted


when_imported(MODULE, note_calls)
