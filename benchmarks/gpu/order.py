"""The order in which steps start, so that a run that is cut short has answered the most."""

import re
from collections.abc import Iterable

from gpu.steps import Step

# Patterns for the steps' names. Eager steps come before those that wait for Inductor to compile.
ORDER = (
    "from_pretrained, generate eager",
    "^generate .* eager",
    "^generate .* static",
    "from_pretrained, generate static",
    "calibrated$",
    "LoRA$",
    "coded_attention",
    "^(?!time )",
    "^time ",
)


def in_order(steps: Iterable[Step]) -> list[Step]:
    def rank(step: Step) -> int:
        return next(i for i, pattern in enumerate(ORDER) if re.search(pattern, step[0]))

    return sorted(steps, key=rank)
