"""What `export` asks of the writer of a format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..contents import Contents


class Writer(ABC):
    """The constructor makes every refusal that needs no weight's values."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents

    @abstractmethod
    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor of the new checkpoint, with its key, made one at a time."""

    def config_changes(self) -> dict[str, Any]:
        """What the float model's config gains."""
        return {}

    def caveats(self) -> list[str]:
        """Sentences for the user, about the loaders that cannot read the result."""
        return []
