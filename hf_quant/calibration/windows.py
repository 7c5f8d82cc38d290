"""Cutting a run of tokens into windows, each of which a model reads by itself."""

from collections.abc import Iterator, Sequence


def split_into_windows(
    ids: Sequence[int], length: int, before: Sequence[int] = (), after: Sequence[int] = ()
) -> Iterator[list[int]]:
    """Windows of up to `length` tokens, counting the special ones `before` and `after` each."""
    step = length - len(before) - len(after)
    for first in range(0, len(ids), step):
        yield [*before, *ids[first : first + step], *after]
