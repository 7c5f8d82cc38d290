"""Taking the batches through a model block by block, with float weights for one at a time."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from ..nn.sites import Site
from .batches import Batch
from .float_block import FloatBlock
from .forward import first_examples, run
from .paused_passes import PausedPass, pausing_at

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module, sites: list[Site]) -> dict[nn.Module, list[Site]]:
    """Group the sites by block.

    A block is an outermost member of a list of layers, such as a decoder layer. A module that is in
    no such list is a block by itself.
    """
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
    model: nn.Module,
    sites: list[Site],
    batches: list[Batch],
    read: Callable[[list[Site]], FloatBlock],
    finish: Callable[[FloatBlock], None],
) -> None:
    """`read` each block's sites in turn, run all the batches through it, and `finish` it."""
    blocks = find_blocks(model, sites)
    calls = _count_calls(model, list(blocks), batches[0])
    # A block that runs several times in a pass, as in ALBERT, gets other inputs each time. Those
    # blocks are handled last, in whole passes.
    reused = [site for module in blocks if calls[module] > 1 for site in blocks[module]]
    waiting = {module: own for module, own in blocks.items() if calls[module] <= 1}
    order = list(waiting)
    passes = [PausedPass(model, batch) for batch in batches if waiting]
    with pausing_at(order, passes):
        for each in passes:
            each.begin()
        while waiting and (paused := [each.block for each in passes if each.block is not None]):
            # A batch that is behind the others catches up first.
            module = min(paused, key=lambda each: (each in waiting, order.index(each)))
            block = read(waiting.pop(module, []))
            for waiter in [each for each in passes if each.block is module]:
                output = block.run(module, waiter.call, waiter.batch.mask)
                if waiting:
                    waiter.answer(output)
            finish(block)
            del block
    if reused:
        block = read(reused)
        for batch in batches:
            block.run(model, batch, batch.mask)
        finish(block)


def _count_calls(model: nn.Module, blocks: list[nn.Module], batch: Batch) -> dict[nn.Module, int]:
    calls: dict[nn.Module, int] = collections.Counter()

    def count(module: nn.Module, _: Any) -> None:
        calls[module] += 1

    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(count))
        # Two examples show a block that runs once for each, at little of a whole batch's cost.
        run(model, first_examples(batch, 2))
    return calls
