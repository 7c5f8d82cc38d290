"""Between experts that other tools store as a Linear each, and Transformers' stacks of them."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ..nn.sites import Site

PER_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.(gate_proj|up_proj|down_proj)\.weight")
PIECES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def stack_name(key: str) -> str | None:
    """The stack that one expert's weight would belong to."""
    if match := PER_EXPERT.fullmatch(key):
        return f"{match[1]}.{'down_proj' if match[2] == 'down_proj' else 'gate_up_proj'}"
    return None


def has_halves(site: Site) -> bool:
    """Whether the gate's rows all come before the up projection's. GPT-OSS interleaves them."""
    return site.attribute in PIECES and getattr(site.module, "is_concatenated", True)


def piece_names(stack: str, experts: int) -> list[str]:
    """The name of each expert's Linears, in the order of the stack's rows."""
    path, _, attribute = stack.rpartition(".")
    return [f"{path}.{n}.{piece}.weight" for n in range(experts) for piece in PIECES[attribute]]


def merge(pieces: Mapping[str, Tensor], experts: int) -> Tensor:
    names = piece_names(stack_name(next(iter(pieces))) or "", experts)
    if odd := set(names) ^ set(pieces):
        raise ValueError(f"{min(odd)} is missing, or is not one of {experts} experts")
    return torch.cat([pieces[name] for name in names]).unflatten(0, (experts, -1))


def split(name: str, stack: Tensor) -> dict[str, Tensor]:
    names = piece_names(name, len(stack))
    return dict(zip(names, stack.flatten(0, 1).chunk(len(names)), strict=True))
