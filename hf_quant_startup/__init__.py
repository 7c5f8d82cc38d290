"""Lets any program that uses Transformers open hf_quant's checkpoints, with no import.

Transformers has no entry point for quantizers, so hf_quant.pth calls `watch_transformers` as each
Python process starts. This package must therefore stay tiny, and import nothing but `sys`.
"""

import sys

from .imports import when_imported

QUANT_METHOD = "hf_quant"  # the package's name too
TABLES_MODULE = "transformers.quantizers.auto"
TABLES = ("AUTO_QUANTIZER_MAPPING", "AUTO_QUANTIZATION_CONFIG_MAPPING")


def watch_transformers() -> None:
    when_imported(TABLES_MODULE, _replace_tables)


class _ImportingTable(dict[str, type]):
    """One of Transformers' tables of quantizers, which imports hf_quant when asked for it."""

    def __contains__(self, method: object) -> bool:
        if method == QUANT_METHOD:
            # The import fills the tables. It asks this question itself as it does so, and
            # importing a package that is already under way returns at once.
            __import__(QUANT_METHOD)
        return super().__contains__(method)


def _replace_tables() -> None:
    names = vars(sys.modules[TABLES_MODULE])
    for name in TABLES:
        # A table that has gone, or that another package has replaced, is left alone.
        if type(names.get(name)) is dict:
            names[name] = _ImportingTable(names[name])
