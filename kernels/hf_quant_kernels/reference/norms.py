"""The norm before a residual branch, and the one after it."""

import torch
from torch import Tensor

from ..blocks import Norm


def pre_norm(x: Tensor, norm: Norm) -> Tensor:
    """The norm of float32 `x` along its last axis."""
    runs = x.unflatten(-1, (-1, len(norm.weight)))
    runs = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + norm.epsilon)
    return (runs * (norm.offset + norm.weight.float())).flatten(-2)


def post_norm(residual: Tensor, branch: Tensor, norm: Norm | None, scale: float) -> Tensor:
    """Add a branch's float32 result to the residual, after its norm if it has one."""
    return residual + scale * (pre_norm(branch, norm) if norm else branch)
