"""Which columns of a row are read, and what they make together."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from .cells import column_key, is_unread_list, plain_cell
from .conversations import is_conversation, make_conversation
from .items import Completion, as_tensor, is_blank, is_list_of_ids, token_ids, whole_characters

COMPLETION = ("prompt", "completion")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
# A row is read from the first of these that it has and that is not empty.
USUAL_COLUMNS = (
    *(("input_ids",), ("text",)),
    *((name,) for name in CHAT_COLUMNS),
    *(COMPLETION, ("prompt",)),
)
IMAGE_COLUMNS = ("images", "image")

Row = Mapping[Any, Any]


class Columns:
    """Turns the rows of one data set into items, and remembers which columns it has read.

    Attributes:
        seen, read: The names of all columns so far, and of those that were read, in order.
    """

    def __init__(self, named: Sequence[str], option: str, folder: Path | None) -> None:
        """The user has given the `named` columns through the argument or flag `option`."""
        self._named, self._option, self._folder = tuple(named), option, folder
        self._guessed: Any = None
        self.seen: dict[Any, None] = {}
        self.read: dict[Any, None] = {}

    def items(self, row: Row, place: str) -> Iterator[Any]:
        """The row's item, none if it is blank, or several if it is a batch of rows."""
        row = {name: plain_cell(name, value) for name, value in row.items()}
        self.seen |= dict.fromkeys(row)
        names = self._choose(row, place)
        if not names:
            self.read |= dict.fromkeys(row)
            yield {name: as_tensor(value) for name, value in row.items()}
        elif _holds_rows(row[names[0]]):
            for each in _split(row, len(row[names[0]])):
                yield from self.items(each, place)
        else:
            self.read |= dict.fromkeys(names)
            if filled := [name for name in names if not is_blank(row[name])]:
                yield self._item(row, filled, place)

    def _choose(self, row: Row, place: str) -> list[Any]:
        """The columns to read. With none, the row is a batch of a model's inputs as it stands."""
        if self._named:
            if absent := [name for name in self._named if _find(row, name) is None]:
                raise ValueError(f"{place} has no column {absent[0]!r:.80}, only {listed(row)}.")
            return [_find(row, name) for name in self._named]
        found = ([_find(row, name) for name in names] for names in USUAL_COLUMNS)
        if usual := [names for names in found if None not in names and _is_data(row, names[0])]:
            filled = (names for names in usual if not all(is_blank(row[each]) for each in names))
            return next(filled, usual[0])
        if self._guessed is not None and self._guessed in row:
            return [self._guessed]
        texts = [name for name, value in row.items() if _may_be_text(value)]
        if any(isinstance(each, Tensor) and each.dim() for each in tree_leaves(row)):
            return []
        if not texts and any(isinstance(as_tensor(each), Tensor) for each in row.values()):
            return []
        if len(texts) == 1 and not self.read:
            self._guessed = texts[0]
            return texts
        raise ValueError(
            f'{place} has no column "text", "messages", "prompt" or "input_ids", only '
            f"{listed(row)}. Name the one to read with {self._option}."
        )

    def _item(self, row: Row, names: list[Any], place: str) -> Any:
        values = [row[name] for name in names]
        if unread := [name for name in names if is_unread_list(name, row[name])]:
            raise ValueError(
                f"{place} has a list in its column {unread[0]!r:.80} that is neither JSON nor "
                f"Python: {row[unread[0]]!r:.80}. Dataset.to_csv writes lists so. Save the data "
                "with to_json or to_parquet instead."
            )
        others = [name for name in names if not self._is_text(name, row[name])]
        if not others:
            texts = [whole_characters(each) for each in values]
            is_completion = tuple(map(column_key, names)) == COMPLETION
            return Completion(*texts) if is_completion else "\n".join(texts)
        if any(map(is_conversation, values)):
            return self._conversation(row, names, place)
        if len(names) == 1 and token_ids(ids := as_tensor(values[0])) is not None:
            # Only the model can tell which of the other columns are inputs, so all are kept.
            is_usual = column_key(names[0]) == "input_ids" and not self._named
            kept = [name for name in row if is_usual or name == "attention_mask"]
            self.read |= dict.fromkeys(kept)
            inputs = {name: as_tensor(row[name]) for name in kept if name != names[0]}
            return {"input_ids": ids, **inputs}
        raise ValueError(
            f"{place} has no text, conversation or token ids in its column {others[0]!r:.80}, but "
            f"{row[others[0]]!r:.80}"
        )

    def _is_text(self, name: Any, value: Any) -> bool:
        """A string where messages or ids belong is a mistake, unless the user names its column."""
        is_misplaced = not self._named and column_key(name) in ("input_ids", *CHAT_COLUMNS)
        return isinstance(value, str) and not is_misplaced

    def _conversation(self, row: Row, names: list[Any], place: str) -> Any:
        messages: list[Any] = []
        for name in names:
            if isinstance(row[name], str):
                messages.append({"role": "assistant" if messages else "user", "content": row[name]})
            elif is_conversation(row[name]):
                messages += row[name]
            else:
                raise ValueError(f"{place} has no messages in its column {name!r:.80}.")
        images = self._read_beside(row, IMAGE_COLUMNS)
        images = images if isinstance(images, list) else [images]
        tools = self._read_beside(row, ["tools"])
        return make_conversation(messages, images, tools, place, self._folder)

    def _read_beside(self, row: Row, choices: Sequence[str]) -> Any:
        """The first of these columns that is filled, or an empty list."""
        for name in filter(None, (_find(row, each) for each in choices)):
            self.read[name] = None
            if not is_blank(row[name]):
                return row[name]
        return []


def text_columns(named: Sequence[str]) -> Sequence[str]:
    """The columns that hold text even where it spells a number, as an answer may."""
    return named or ("text", *COMPLETION)


def has_usual_column(row: Row) -> bool:
    return any(_find(row, names[0]) is not None for names in USUAL_COLUMNS)


def listed(names: Any, most: int = 12) -> str:
    """Columns' names, for a message."""
    shown = ", ".join(f"{name!r:.40}" for name in list(names)[:most]) or "an empty row"
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def _find(row: Row, wanted: str) -> Any:
    """The row's own spelling of a column's name, as a spreadsheet may call it "Text"."""
    if wanted in row:
        return wanted
    return next((name for name in row if column_key(name) == column_key(wanted)), None)


def _is_data(row: Row, name: Any) -> bool:
    """False for a column with a usual name, such as "text", that is a module's tensor argument."""
    value = as_tensor(row[name])
    if not isinstance(value, Tensor) or not value.numel():
        return True
    return column_key(name) == "input_ids" and token_ids(value) is not None


def _may_be_text(value: Any) -> bool:
    cells = value if _holds_rows(value) else [value]
    return all(each is None or isinstance(each, str) or is_conversation(each) for each in cells)


def _holds_rows(value: Any) -> bool:
    """Whether this is a whole column, as in a slice of a data set or a data loader's batch."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if all(each is None or isinstance(each, str) or is_conversation(each) for each in value):
        return True
    # Lists of ids that are equally long are a batch that a model can read as it is.
    is_ids = all(each == [] or is_list_of_ids(each) for each in value if isinstance(each, list))
    is_nested = all(isinstance(each, list) or getattr(each, "ndim", 0) == 1 for each in value)
    return is_nested and is_ids and len(set(map(len, value))) > 1


def _split(batch: Row, count: int) -> Iterator[Row]:
    def is_column(value: Any) -> bool:
        is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        return is_sequence and len(value) == count

    for index in range(count):
        yield {name: value[index] if is_column(value) else value for name, value in batch.items()}
