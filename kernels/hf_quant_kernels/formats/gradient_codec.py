"""The gradient codec's format: groups of integers, as DeepSpeed packs activations and gradients.

    value = code * params[group, 0] + params[group, 1]

Codes are two's complement, and at 4 bits the first of a pair is the high nibble. Parameters are
float32, and only the mode "asymmetric" has the second. Let L = 2 ** (bits - 1). The modes
"symmetric" and "asymmetric" map a group's range onto -L..L, and clamp L, which has no code, to
L - 1. The mode "balanced" maps the range onto 1-L..L-1, and so clamps nothing.
"""

BITS = (4, 8)
# A group whose half range is smaller is treated as constant, because 1 / step could overflow.
SMALLEST_RADIUS = 2.0**-100


def reach(bits: int, mode: str) -> float:
    """The number of steps between the middle of a group's range and either end."""
    return 2.0 ** (bits - 1) - (mode == "balanced")


def param_count(mode: str) -> int:
    return 2 if mode == "asymmetric" else 1
