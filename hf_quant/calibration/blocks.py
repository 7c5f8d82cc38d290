"""Taking the batches through a model block by block, as the float and as the quantized model."""

import collections
import contextlib
from collections.abc import Callable, Generator
from typing import Any

from torch import nn

from ..nn.convert import Site
from .data import Batch, run
from .replay import Block, Example
from .streams import Stream, pausing_at

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module, sites: list[Site]) -> dict[nn.Module, list[Site]]:
    """The outermost members of the model's lists of layers, and any module that is in none."""
    blocks: dict[nn.Module, list[Site]] = {}
    for site in sites:
        module = model
        for part in site.name.split(".")[:-1]:
            parent, module = module, module.get_submodule(part)
            if isinstance(parent, CONTAINERS) and type(module).forward is not nn.Module.forward:
                break
        blocks.setdefault(module, []).append(site)
    return blocks


def visit_blocks(
    model: nn.Module, sites: list[Site], batches: list[Batch], prepare: Callable[[list[Site]], Any]
) -> Generator[list[Site], None, None]:
    """Calibrate each block's sites in turn, and yield them. `prepare(sites)` gives the `Block`."""
    blocks = find_blocks(model, sites)
    calls = _count_calls(model, list(blocks), batches[0])
    # A block that is used many times has many kinds of input, which only a whole pass shows.
    reused = [site for module in blocks if calls[module] > 1 for site in blocks[module]]
    waiting = {module: own for module, own in blocks.items() if calls[module] <= 1}
    order = list(waiting)
    pairs = [(Stream(model, batch), Stream(model, batch)) for batch in batches if waiting]
    with pausing_at(order, (stream for pair in pairs for stream in pair)):
        for pair in pairs:
            for stream in pair:
                stream.begin()
        while waiting and (paused := {stream.block for pair in pairs for stream in pair} - {None}):
            # A batch that is behind the others catches up first.
            module = min(paused, key=lambda each: (each in waiting, order.index(each)))  # type: ignore[arg-type]
            assert module is not None
            here = [pair for pair in pairs if all(stream.block is module for stream in pair)]
            if module not in waiting or not here:
                for stream in (each for pair in pairs for each in pair if each.block is module):
                    stream.answer(module.forward(*stream.call.args, **stream.call.kwargs))
                continue
            own = waiting.pop(module)
            block: Block = prepare(own)
            examples = [
                Example(first.call, second.call, first.batch.mask) for first, second in here
            ]
            outputs = block.calibrate(module, examples)
            del block, examples
            yield own
            for original, quantized in here if waiting else ():
                original.answer(outputs.pop(0))
                quantized.answer(module.forward(*quantized.call.args, **quantized.call.kwargs))
    if reused:
        prepare(reused).calibrate(
            model, [Example(each, each, each.mask) for each in batches], False
        )
        yield reused


def _count_calls(model: nn.Module, blocks: list[nn.Module], batch: Batch) -> dict[nn.Module, int]:
    calls: dict[nn.Module, int] = collections.Counter()

    def count(module: nn.Module, _: Any) -> None:
        calls[module] += 1

    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(count))
        run(model, batch)
    return calls
