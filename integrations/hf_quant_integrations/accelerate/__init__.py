"""Quantized gradient exchange, for DDP under torchrun, Accelerate or Trainer."""

from .exchange import GradientExchange
from .install import quantize_gradients

__all__ = ["GradientExchange", "quantize_gradients"]
