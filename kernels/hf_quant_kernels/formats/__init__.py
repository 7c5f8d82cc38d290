"""What the bits mean. Nothing here depends on a backend or on how the numbers were picked."""

from .parts import PARTS
from .table import FAMILIES, PER_ROW, Format
from .weight import Layout, PackedWeight

__all__ = ["FAMILIES", "PARTS", "PER_ROW", "Format", "Layout", "PackedWeight"]
