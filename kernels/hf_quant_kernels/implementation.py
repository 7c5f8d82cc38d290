"""What a backend is asked, and how it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .formats import Layout

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Request:
    """One kind of call. The answer to it is cached, so it must depend on nothing else.

    `op` names the kernel. With packed weights (`layout` is theirs; N is its rows, K its columns):

    - "linear", "head": `(x [M, K], weight, bias [N] | None) -> [M, N]`
    - "experts": `(x [T, K], weight, expert_ids int64 [S], bias [E, N] | None) -> [S, N]`.
      S is a multiple of T, and row s multiplies `x[s // (S // T)]` by expert `expert_ids[s]`.
      A row whose id lies outside 0..E-1 is zero.
    - "embedding": `(ids int64 [M], weight, dtype) -> [M, K]`
    - "dequantize": `(weight, dtype) -> layout.shape`
    - "input_gradient": `(grad [M, N], weight, expert_ids int64 [M] | None) -> [M, K]`
    - "experts_block": `(x [T, K], up, down, expert_ids int64 [T, k], routing [T, k], gate)
      -> [T, down's rows]`: both projections, the gate and the weighted sum. `layout` is up's.

    Tensors arrive checked, contiguous, not empty and on `device`. Products have the dtype of `x`,
    which is `dtype`; the bias may have another. Where the format has int8 activations the kernel
    quantizes them; MX activations arrive already rounded. Other operators have no `layout`, and
    `reference/` holds their signatures.
    """

    op: str
    device: torch.device
    dtype: torch.dtype
    rows: int  # M or S, rounded up to a power of two, and 4096 at most
    layout: Layout | None = None
    named: bool = False  # the caller asked for this backend, so accept even if it is slow here

    @property
    def capability(self) -> tuple[int, int] | None:
        """The GPU's compute capability; None on other devices."""
        return torch.cuda.get_device_capability(self.device) if self.device.type == "cuda" else None


class BackendError(RuntimeError):
    """The backend that was asked for by name cannot run."""


class Fault(str):
    """A reason to refuse that should not arise, such as a failed build. "auto" warns of it once."""


class Implementation(ABC):
    """A backend. Among those that accept a request, the one of highest `rank` runs it."""

    name: str
    rank: int

    @abstractmethod
    def refusal(self, request: Request) -> str | None:
        """Why this backend cannot serve the request, or None if it can."""

    @abstractmethod
    def kernel(self, request: Request) -> Kernel:
        """The function for an accepted request. It must keep no tensor: offload moves them."""
