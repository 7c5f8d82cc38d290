"""What a backend is asked, and how it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from .formats import Layout

Kernel = Callable[..., Any]
LARGEST_SIZE_CLASS = 4096


@dataclass(frozen=True)
class Request:
    """One kind of call. The answer to it is cached, so it must depend on nothing else.

    `op` names a row of `hf_quant_kernels.operations`, which gives each kernel's signature.
    `layout` is that of the packed weight, for the operations that take one.
    """

    op: str
    device: torch.device
    dtype: torch.dtype
    rows: int  # of the result, rounded up to a power of two, and LARGEST_SIZE_CLASS at most
    layout: Layout | None = None
    named: bool = False  # the caller asked for this backend, so accept even if it is slow here

    @property
    def capability(self) -> tuple[int, int] | None:
        """The GPU's compute capability; None on other devices."""
        return torch.cuda.get_device_capability(self.device) if self.device.type == "cuda" else None


class BackendError(RuntimeError):
    """The backend that was asked for by name cannot run."""


class NotFusable(Exception):
    """A block or a call cannot be fused. The message says why, in words that a user can read."""


class FailedCheck(NotFusable):
    """A captured kernel failed its first-use check. Capturing its block again is then refused."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotFusable(reason)


class Fault(str):
    """A reason to refuse that should not arise, such as a failed build. "auto" warns of it once."""


class Implementation(ABC):
    """A backend. Among those that accept a request, the one of highest `rank` runs it."""

    name: str
    rank: int
    # The operations that this backend is asked about. None means all but those marked `opt_in`.
    operations: Collection[str] | None = None

    @abstractmethod
    def refusal(self, request: Request) -> str | None:
        """Why this backend cannot serve the request, or None if it can."""

    @abstractmethod
    def kernel(self, request: Request) -> Kernel:
        """The function for an accepted request. It must keep no tensor: offload moves them."""

    def bind(self, request: Request, *example: Any) -> Kernel | None:
        """A quicker function for calls that repeat `example`, or None to use `kernel` for them.

        Decoding makes the same few small calls for every token, and checking one can cost as much
        as running it. So after the first has been checked, the backend that accepted it may work
        out once whatever follows from its shapes. Today "linear", "head" and "experts_block" ask.

        `example` holds the kernel's arguments as the operator got them: `x` may have any leading
        axes, which the result must then have too. The function is called with arguments like
        these, *unchecked*. It can rely on the shape, dtype and device of `x`, the weights' layouts,
        the gate, and the shapes and dtypes of ids and routing weights. It must verify the rest
        (strides, the bias, the weights' tensors), and return None if it cannot run the call, which
        then takes the checked path. Like a kernel, it must keep no tensor.
        """
        return None

    def may_fuse(self, request: Request) -> bool:
        """False if this accepted product is faster alone than within a fused operation."""
        return True

    def capture(self, request: Request, block: Any) -> Kernel:
        """The kernel of a fused operation, with its second argument fixed as `block`.

        Unlike a kernel, the result may keep the block's tensors and their addresses. The caller
        drops it as soon as one of those tensors is replaced or moved, but not when one is edited
        in place, so it must keep no copy of their values.

        This may raise NotFusable for a block that the backend cannot run. So may the result, for a
        call, but only before it has written anything.
        """
        kernel = self.kernel(request)
        return lambda x, *rest: kernel(x, block, *rest)
