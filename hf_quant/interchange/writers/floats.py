"""An ordinary float checkpoint, as the dequantized model's `save_pretrained` would write it."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from ...plan.export.families import TRANSPOSED_EXPERTS
from ..contents import Contents
from ..grouping import keys_by_value
from .base import Writer


class FloatWriter(Writer):
    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return as_floats(self.contents, [*self.contents.floats, *self.contents.manifest])

    def caveats(self) -> list[str]:
        return float_caveats(self.contents, self.contents.sites)


def as_floats(contents: Contents, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """These weights, decoded, under the keys and in the shapes of a float checkpoint."""

    def read(name: str) -> Tensor:
        return contents.decoded(name) if name in contents.manifest else contents.float_tensor(name)

    def turn(name: str, saved: dict[str, Tensor]) -> dict[str, Tensor]:
        is_turned = _is_read_transposed(contents, name) and not _is_square(contents, name)
        return {key: each.mT for key, each in saved.items()} if is_turned else saved

    keys = {name: contents.mapping.usual_name(name) for name in names}
    for together in keys_by_value(keys).values():
        saved = contents.mapping.save({name: read(name) for name in together})
        yield from turn(together[0], saved).items()


def float_caveats(contents: Contents, names: Iterable[str]) -> list[str]:
    """Transformers tells a transposed stack by its shape, so no square one suits it and vLLM."""
    return [
        f"vLLM will misread {name}: it takes these square float experts to be transposed."
        for name in names
        if _is_read_transposed(contents, name) and _is_square(contents, name)
    ][:1]


def _is_read_transposed(contents: Contents, name: str) -> bool:
    site = contents.sites.get(name)
    return site is not None and type(site.module).__name__ in TRANSPOSED_EXPERTS


def _is_square(contents: Contents, name: str) -> bool:
    rows, columns = contents.sites[name].matrix_shape[-2:]
    return rows == columns
