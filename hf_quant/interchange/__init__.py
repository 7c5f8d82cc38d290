"""To and from other tools' checkpoints. docs/interchange.md says what each way can hold."""

from .converting import convert
from .exporting import export

__all__ = ["convert", "export"]
