"""The steps that need data: `method="calibrated"` and `target_bits`.

The model is first quantized without data, which gives the *draft*. The draft then runs on the data,
and its weights are replaced one at a time, so the whole float model is never in memory.
`pipeline.py` lists the stages.
"""

from .pipeline import Refinement, plan_refinement

__all__ = ["Refinement", "plan_refinement"]
