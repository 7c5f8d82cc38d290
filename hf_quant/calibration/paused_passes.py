"""Forward passes that pause at each block, so that all can go through a model side by side.

Each batch runs the model's own `forward` in a thread, which waits whenever it reaches a block. So
this needs to know nothing of what an architecture does between its blocks. Only one thread runs at
a time, so results are repeatable.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any

import torch
from torch import nn

from .. import host
from . import forward
from .batches import Batch


class _Abandoned(BaseException):
    """Unwinds a pass whose result is not needed."""


class PausedPass(threading.Thread):
    """One pass. While it is paused, `block` is the module that it wants to call with `call`."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__(daemon=True)
        self._model, self.batch = model, batch
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._pauses: SimpleQueue[BaseException | None] = SimpleQueue()
        self.block: nn.Module | None = None
        self.call = Batch((), {})

    def begin(self) -> None:
        self.start()
        self._wait()

    def answer(self, output: Any) -> None:
        """Run on to the next block, or to the end, with `output` as this block's."""
        self._answers.put(output)
        self._wait()

    def abandon(self) -> None:
        if self.is_alive():
            self._answers.put(_Abandoned)
            self.join()

    def _wait(self) -> None:
        if error := self._pauses.get():
            raise error

    def run(self) -> None:
        error = None
        try:
            with torch.no_grad():
                forward.run(self._model, self.batch)
        except _Abandoned:
            pass
        except BaseException as raised:
            error = raised
        self._pauses.put(error)

    def pause(self, block: nn.Module, call: Batch) -> Any:
        self.block, self.call = block, call
        self._pauses.put(None)
        answer = self._answers.get()
        self.block, self.call = None, Batch((), {})
        if answer is _Abandoned:
            raise _Abandoned
        return answer


@contextlib.contextmanager
def pausing_at(blocks: Iterable[nn.Module], passes: Iterable[PausedPass]) -> Iterator[None]:
    """Within this, passes pause at the blocks. Any other thread calls them as usual."""

    def call(block: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        thread = threading.current_thread()
        if isinstance(thread, PausedPass):
            return thread.pause(block, Batch(args, kwargs))
        return original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for block in blocks:
            paused = functools.partial(call, block, block.forward)
            paused.__wrapped__ = block.forward  # type: ignore[attr-defined]
            stack.enter_context(host.replaced(block, "forward", paused))
        for each in passes:
            stack.callback(each.abandon)
        yield
