"""The two-stage quantized reduce-scatter, and the all-reduce that is built on it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from hf_quant_kernels.checks import require_choice, require_tensors
from hf_quant_kernels.choose import require_backend
from hf_quant_kernels.formats.gradient_codec import BITS
from hf_quant_kernels.ops.gradient_codec import GradientCodec, Quantized

from .buckets import Bucket, Buckets, Part
from .network import Network

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SMALLEST_GROUP = 64  # With smaller groups, scales would be over a ninth of the 4-bit traffic.
STATE_VERSION = 1


class GradientExchange:
    """Averages tensors over ranks in 4 or 8 bits: within each node, and then across nodes.

    All ranks of `process_group` must make it together, with the same settings.

    Args:
        bits: 4 or 8.
        group_size: The values that share a scale: a multiple of 8, and 64 or more.
        loco: Whether each rounding's error is fed back in the following calls.
        err_beta: The share of the stored error that each call keeps, from 0 up to but not 1.
        reset_T: A tensor's errors are dropped once it has had more calls than this. None: never.
        devices_per_node: By default, found from the ranks' host names.
        process_group: By default, all processes, or this one alone if it is not distributed.
        backend: "auto", "triton" or "torch".
    """

    def __init__(
        self,
        *,
        bits: int = 4,
        group_size: int = 64,
        loco: bool = True,
        err_beta: float = 0.8,
        reset_T: int | None = 1024,
        devices_per_node: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        backend: str = "auto",
    ) -> None:
        require_choice("bits", bits, BITS)
        require_choice("loco", loco, (True, False))
        require_backend(backend)
        if type(group_size) is not int or group_size < SMALLEST_GROUP or group_size % 8:
            raise ValueError(
                f"group_size must be a multiple of 8, and {SMALLEST_GROUP} or more; "
                f"got {group_size!r}."
            )
        if type(err_beta) not in (int, float) or not 0 <= err_beta < 1:
            raise ValueError(f"err_beta must be at least 0 and less than 1, got {err_beta!r}.")
        for name, count in (("reset_T", reset_T), ("devices_per_node", devices_per_node)):
            if count is not None and (type(count) is not int or count < 1):
                raise ValueError(f"{name} must be None or a positive integer, got {count!r}.")
        # DeepSpeed's grid clamps the top code, which would shrink every positive gradient's mean.
        self._codec = GradientCodec(bits, "balanced", backend)
        self._group_size, self._beta, self._reset_after = group_size, err_beta, reset_T
        self._settings = {"bits": bits, "group_size": group_size, "loco": loco}
        self._network = Network(process_group, devices_per_node, self._settings)
        self._buckets = Buckets(self._network, group_size, loco)
        self._parameters: list[tuple[str, int]] = []  # of the model that has the hook, with sizes

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent to others so far: codes, scales and padding."""
        return self._network.bytes_sent

    @torch.no_grad()
    def reduce_scatter(self, tensor: Tensor, name: str) -> Tensor:
        """This rank's slice of the flattened mean over ranks, in the tensor's dtype.

        Slices hold ceil(numel / ranks) values, so the last ones may be short or empty. `name`
        selects the error buffers. If any rank's tensor is not finite, all slices are NaN.
        """
        require_gradient("tensor", tensor)
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}.")
        flat, network = tensor.reshape(-1), self._network
        if network.size == 1 or len(flat) == 0:
            return flat.clone()
        length = -(-len(flat) // network.size)
        slices = F.pad(flat.float(), (0, length * network.size - len(flat))).view(-1, length)
        rows = F.pad(slices, (0, -length % self._group_size)).view(-1, self._group_size)
        bucket = self._buckets.get((Part(name, len(rows), None),), tensor.device)
        groups = self._start(bucket, rows)
        # Spread a NaN to every group. Otherwise only the rank that owns its group would see it,
        # and the other ranks would take the optimizer step.
        groups.params.masked_fill_(groups.params.isnan().any(), torch.nan)
        for stage in range(len(network.stages) - 1):
            groups = self._reduce(bucket, groups, stage)
        peers = network.stages[-1]
        codes, params = network.all_to_all(groups, peers)
        pieces = self._codec.dequantize(codes, params / network.size, torch.float32)
        mean = pieces.view(len(peers), -1).sum(0).to(tensor.dtype)
        _drop_errors_if(~mean.isfinite().all(), bucket)
        return mean[: min(length, max(0, len(flat) - network.rank * length))]

    def reset(self) -> None:
        """Drop this rank's error buffers."""
        self._buckets.replace({})

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's error buffers, on the CPU. Every rank has its own to save."""
        return {"setup": self._setup(), "tensors": self._buckets.export()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the errors that the same rank saved, with the same settings and parameters."""
        if not isinstance(state, Mapping) or set(state) != {"setup", "tensors"}:
            raise ValueError("This is not the state_dict() of a GradientExchange.")
        for key, value in self._setup().items():
            saved = state["setup"].get(key)
            if saved != value and key == "parameters":
                raise ValueError("The error buffers were saved for other trainable parameters.")
            if saved != value:
                raise ValueError(f"The error buffers were saved with {key}={saved}, not {value}.")
        self._buckets.replace(state["tensors"])

    def _setup(self) -> dict[str, Any]:
        network = self._network
        return {
            "version": STATE_VERSION,
            "world_size": network.size,
            "devices_per_node": network.devices,
            "rank": network.rank,
            **self._settings,
            "parameters": list(self._parameters),
        }

    def _all_reduce(self, rows: Tensor, parts: tuple[Part, ...]) -> Tensor:
        """Average float32 groups. All ranks decode the same bytes, so they get the same result."""
        bucket = self._buckets.get(parts, rows.device)
        groups = self._start(bucket, rows)
        for stage in range(len(self._network.stages)):
            groups = self._reduce(bucket, groups, stage)
        codes, params = (each[bucket.gathered_rows] for each in self._network.all_gather(groups))
        return self._codec.dequantize(codes, params / self._network.size, torch.float32)

    def _drop_all_errors_if(self, condition: Tensor) -> None:
        for bucket in self._buckets.active.values():
            _drop_errors_if(condition, bucket)

    def _start(self, bucket: Bucket, rows: Tensor) -> Quantized:
        if self._reset_after is not None and bucket.calls > self._reset_after:
            bucket.calls = 0
            for each in bucket.errors:
                each.zero_()
        bucket.calls += 1
        error = bucket.errors[0] if bucket.errors else None
        return _keep_error(self._codec.quantize(rows, bucket.order, error, self._beta), bucket, 0)

    def _reduce(self, bucket: Bucket, groups: Quantized, stage: int) -> Quantized:
        """Trade pieces with the stage's ranks, add them in float32, and quantize the sum."""
        peers = self._network.stages[stage]
        codes, params = self._network.all_to_all(groups, peers)
        error = bucket.errors[stage + 1] if bucket.errors else None
        count = len(peers)
        total = self._codec.reduce(
            codes, params, count, len(codes) // count, torch.float32, error, self._beta
        )
        return _keep_error(total, bucket, stage + 1)


def require_gradient(name: str, tensor: Tensor) -> None:
    require_tensors(**{name: tensor})
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
        raise TypeError(
            f"The exchange takes dense float32, bfloat16 and float16 tensors, but {name} is "
            f"{tensor.dtype}, {tensor.layout}."
        )


def _keep_error(groups: Quantized, bucket: Bucket, index: int) -> Quantized:
    if groups.error is not None:
        bucket.errors[index] = groups.error
    return groups


def _drop_errors_if(condition: Tensor, bucket: Bucket) -> None:
    """Zero a bucket's errors if `condition` says that the step overflowed.

    Such a step also has huge finite values, whose errors would swamp the following steps. The
    condition stays on its device, so that the host does not wait.
    """
    for error in bucket.errors:
        error.masked_fill_(condition.to(error.device), 0)
