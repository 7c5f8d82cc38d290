"""What needs data: `method="calibrated"` and `target_bits`.

The model is first quantized without any, to a draft. The draft then runs on the data, and its
weights are replaced one at a time, so the float model is never in memory.
"""

from .pipeline import Refinement

__all__ = ["Refinement"]
