"""The exchange as a communication hook of DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from .buckets import Part
from .exchange import GradientExchange, require_gradient


class Hook:
    def __init__(
        self, exchange: GradientExchange, model: DistributedDataParallel, scaler: GradScaler | None
    ) -> None:
        self.exchange, self.scaler = exchange, scaler
        self.overflowed: Tensor | None = None  # in any bucket of this step so far
        self.parts: dict[Tensor, Part] = {}
        named = dict(model.module.named_parameters())
        trained = {name: each for name, each in named.items() if each.requires_grad}
        for name, parameter in trained.items():
            require_gradient(name, parameter)
        dealt = 0
        # DDP's buckets also hold what was frozen after the model was wrapped.
        for name, parameter in (trained | named).items():
            groups = -(-parameter.numel() // exchange._group_size)
            self.parts[parameter] = Part(name, groups, dealt % exchange._network.size)
            dealt += groups
        if model.skip_all_reduce_unused_params:  # The hook might never see a step's last bucket.
            raise ValueError("Quantized gradients need skip_all_reduce_unused_params=False.")
        try:
            model.register_comm_hook(self, Hook.run)
        except RuntimeError as error:
            raise ValueError(
                f"DDP takes one communication hook, and refused ours: {error}"
            ) from error
        exchange._parameters = [(name, each.numel()) for name, each in trained.items()]

    @torch.no_grad()
    def run(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        flat = bucket.buffer()
        require_gradient("a gradient", flat)
        if self.exchange._network.size > 1:
            if flat.numel():
                self._average(flat, bucket.parameters())
            self._watch_for_overflow(flat, bucket.is_last())
        future: torch.futures.Future[Tensor]
        future = torch.futures.Future(devices=None if flat.is_cpu else [flat.device])
        future.set_result(flat)
        return future

    def _average(self, flat: Tensor, parameters: list[Tensor]) -> None:
        size, sizes = self.exchange._group_size, [each.numel() for each in parameters]
        gaps = [-each % size for each in sizes]
        rows = flat.float()
        if any(gaps):  # Gradients differ greatly in magnitude, so no two may share a group.
            zeros, pairs = rows.new_zeros(size), zip(rows.split(sizes), gaps, strict=True)
            rows = torch.cat([piece for each, gap in pairs for piece in (each, zeros[:gap])])
        # Errors are kept without the loss scale, and so stay right when it changes.
        scale = None if self.scaler is None else self.scaler.scale(rows.new_ones(()))
        rows = (rows if scale is None else rows / scale).view(-1, size)
        mean = self.exchange._all_reduce(rows, tuple(self.parts[each] for each in parameters))
        mean = (mean if scale is None else mean.mul_(scale)).view(-1)
        if any(gaps):
            lengths = [length for pair in zip(sizes, gaps, strict=True) for length in pair]
            mean = torch.cat(mean.split(lengths)[::2])
        flat.copy_(mean)

    def _watch_for_overflow(self, flat: Tensor, is_last: bool) -> None:
        """Drop the errors after a step that overflowed. All ranks see the same mean, and agree."""
        if not self.exchange._buckets.has_errors:
            return
        overflowed = ~flat.isfinite().all()
        if self.overflowed is not None:
            overflowed |= self.overflowed.to(flat.device)
        self.overflowed = None if is_last else overflowed
        if is_last:
            self.exchange._drop_all_errors_if(overflowed)


def find_ddp(model: object, remedy: str) -> DistributedDataParallel:
    inner = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(inner, DistributedDataParallel):
        raise TypeError(
            "Quantized gradients need DistributedDataParallel, but the model is a "
            f"{type(inner).__name__}. {remedy} FSDP, DeepSpeed and tensor parallelism are not "
            "supported."
        )
    return inner
