"""`Reader`: the items of any data, one at a time."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from .cells import without_object_arrays
from .columns import Columns, listed, text_columns
from .conversations import is_conversation, make_conversation
from .items import Completion, Conversation, as_tensor, is_blank, is_list_of_ids, whole_characters
from .sources import file_records, object_records, path_of


class Reader:
    """Iterates over the items of some data. It reads lazily, as data may be huge or endless.

    Attributes:
        path: The file or folder that is read. None for data in memory.
        name: What messages call the data.
    """

    def __init__(
        self,
        data: Any,
        columns: Sequence[str] = (),
        option: str = "dataset_column=",
        encoding: str | None = None,
        splits: Sequence[str] = ("train",),
    ) -> None:
        """`option` is the argument or flag that gave `columns`, for messages.

        Of several splits, the first of `splits` that the data has is read.
        """
        self.path = path_of(data)
        self.name = str(self.path or "dataset")
        self._named, self._option = columns, option
        self._folder = self.path and (self.path if self.path.is_dir() else self.path.parent)
        self._columns = Columns(columns, option, self._folder)
        self._unused: set[Any] = set()
        if self.path:
            self._records = file_records(self.path, encoding, splits, text_columns(columns))
        else:
            self._records = object_records(data, splits)

    def __iter__(self) -> Iterator[Any]:
        for items in self.by_record():
            yield from items

    def by_record(self) -> Iterator[Iterable[Any]]:
        """The items of each record. A blank record has none."""
        for place, record in self._records:
            if isinstance(record, Mapping):
                yield self._columns.items(record, place)
            else:
                yield self._bare_items(record, place)

    def _bare_items(self, record: Any, place: str) -> Iterator[Any]:
        """The items of a record that has no columns."""
        record = without_object_arrays(record)
        is_list = isinstance(record, list | tuple)
        if is_blank(record):
            return
        if self._named:
            raise ValueError(f"{place} has no columns, so leave out {self._option}.")
        if isinstance(record, str):
            yield whole_characters(record)
        elif is_conversation(record):
            yield make_conversation(record, [], None, place, self._folder)
        elif is_list_of_ids(record):
            yield {"input_ids": as_tensor(list(record))}
        elif is_list and all(map(_is_example, record)):
            for each in record:
                yield from self._bare_items(each, place)
        elif isinstance(record, Completion | Conversation | Tensor) or not self.path:
            yield record if is_list else as_tensor(record)
        else:
            raise ValueError(f"{place} has no text, conversation or token ids, but {record!r:.80}")

    def ignore(self, names: Iterable[Any]) -> None:
        """Note that the caller has no use for these columns, which came beside token ids."""
        self._unused |= set(names)

    def warn_of_ignored_columns(self) -> None:
        """Name the columns that were not read, unless the user chose them. Call this last."""
        read = [name for name in self._columns.read if name not in self._unused]
        ignored = [name for name in self._columns.seen if name not in read]
        if ignored and not self._named:
            warnings.warn(
                f"hf_quant: {self.name} is read from {listed(read)}, and {listed(ignored)} "
                f"{'is' if len(ignored) == 1 else 'are'} ignored. {self._option} names the "
                "columns to read.",
                stacklevel=2,
            )


def _is_example(value: Any) -> bool:
    return isinstance(value, str) or is_conversation(value) or is_list_of_ids(value)
