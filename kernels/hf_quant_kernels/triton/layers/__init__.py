"""Whole decoder layers for a few tokens, in about eight launches each.

| Module | Job |
|---|---|
| `stages.py` | a layer as a sequence of steps |
| `steps.py`, `products.py`, `attention.py` | each step's launches |
| `checking.py` | compares each step with the reference, and a replay with the steps |
| `stack.py` | runs the layers of a model, by replaying one recording for each kind of layer |
"""

from .stack import CapturedLayers

__all__ = ["CapturedLayers"]
