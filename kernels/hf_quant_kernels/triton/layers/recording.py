"""Records a stage of a layer, for any weights, cache and positions of the same kind."""

from typing import Any, NamedTuple

from torch import Tensor

from ...selfcheck import tensors_in
from .. import launch
from ..replay import Script, on_meta
from .attention import Cached, Place
from .stages import Block, Stage
from .steps import Steps


class Inputs(NamedTuple):
    """A stage's arguments, after its steps."""

    block: Block
    hidden: Tensor | None
    x: Tensor
    cached: Cached | None = None
    place: Place | None = None


def record(steps: Steps, stage: Stage, example: Inputs) -> Script:
    """The script is given the `numbers` of the inputs, and then the addresses of the results."""
    block, hidden, x, *changing = on_meta(example)
    cached, place = (None if each is None else _with_variables(each) for each in changing)
    inputs = Inputs(block, hidden, x, cached, place)
    with launch.recording() as launches:
        out = stage(steps, *inputs)
    return Script(launches, [*_listed(inputs), *out])


def numbers(inputs: Inputs) -> list[int]:
    return as_numbers(_listed(inputs))


def as_numbers(values: Any) -> list[int]:
    """Each tensor's address and each integer. None has no number."""
    return [
        each.data_ptr() if isinstance(each, Tensor) else each for each in values if each is not None
    ]


def _listed(inputs: Inputs) -> list[Any]:
    block, hidden, x, cached, place = inputs
    listed = *tensors_in(block), hidden, x, *(cached or ()), *(place or ())
    return [each for each in listed if each is not None]


def _with_variables(values: Any) -> Any:
    return values._make(launch.Variable() if isinstance(each, int) else each for each in values)
