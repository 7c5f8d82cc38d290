"""An ordinary float checkpoint, as the dequantized model's `save_pretrained` would write it."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from ..contents import Contents
from ..grouping import keys_by_value
from .base import Writer


class FloatWriter(Writer):
    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return as_floats(self.contents, [*self.contents.floats, *self.contents.manifest])


def as_floats(contents: Contents, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """These weights, decoded, under the keys and in the shapes of a float checkpoint."""

    def read(name: str) -> Tensor:
        return contents.decoded(name) if name in contents.manifest else contents.float_tensor(name)

    keys = {name: contents.mapping.usual_name(name) for name in names}
    for together in keys_by_value(keys).values():
        yield from contents.mapping.save({name: read(name) for name in together}).items()
