"""Reading data in the forms in which people have it, for calibration and for `hf-quant eval`.

Nothing here knows a model or a tokenizer. `sources.py` turns a file, a table or an iterable into
records, `columns.py` turns each record into the items of `items.py`, and `taking.py` keeps as many
as calibration can use.
"""

from .items import Completion, Conversation, count_tokens, token_ids
from .reading import Reader
from .taking import Items, take_items

__all__ = [
    "Completion",
    "Conversation",
    "Items",
    "Reader",
    "count_tokens",
    "take_items",
    "token_ids",
]
