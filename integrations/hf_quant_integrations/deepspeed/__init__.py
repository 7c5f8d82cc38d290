"""DeepSpeed's quantizer operators, under DeepSpeed's names. DeepSpeed need not be installed."""

from .builder import QuantizerBuilder
from .quantizer import Quantizer

__all__ = ["Quantizer", "QuantizerBuilder"]
