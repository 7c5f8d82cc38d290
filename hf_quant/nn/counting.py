"""Answers for code that takes a model's parameters for float weights."""

from collections.abc import Iterable, Iterator

from torch import nn


def with_a_float_first(parameters: Iterable[nn.Parameter]) -> Iterator[nn.Parameter]:
    """The same parameters, for a library that takes the first one's dtype for the model's.

    A packed embedding puts integers there. Only those change places, so the order of the trainable
    parameters, on which an optimizer's saved state depends, stays as it is.
    """
    rest, passed = iter(parameters), []
    for parameter in rest:
        if parameter.is_floating_point():
            yield parameter
            break
        passed.append(parameter)
    yield from passed
    yield from rest
