"""Integer groups, as DeepSpeed packs activations and gradients.

    value = code * params[group, 0] + params[group, 1]

Codes are two's complement, and at 4 bits the first of a pair is the high nibble. Parameters are
float32, and only "asymmetric" has the second. With L = 2 ** (bits - 1), a group's range is spread
over -L..L and the top code is clamped away, except in "balanced", which spreads it over 1-L..L-1.
"""

BITS = (4, 8)
# A narrower range counts as none: the reciprocal of its step could overflow.
SMALLEST_RADIUS = 2.0**-100


def reach(bits: int, mode: str) -> float:
    """The steps between the middle of a group's range and either end."""
    return 2.0 ** (bits - 1) - (mode == "balanced")


def param_count(mode: str) -> int:
    return 2 if mode == "asymmetric" else 1
