"""Which ranks talk in each stage, and the messages between them."""

import itertools
import os
import socket
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_quant_kernels.ops.gradient_codec import Quantized


class Network:
    """Ranks as nodes by devices: rank = node * devices + device.

    Every stage runs on the caller's own process group, and sends nothing to ranks outside the
    stage. So no groups are made, and the caller's timeout and error handling hold throughout.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, devices: int | None, settings: dict[str, Any]
    ) -> None:
        """All ranks must call this together. It finds the nodes, and compares their settings."""
        self.group, self.bytes_sent = group, 0
        is_alone = group is None and not (dist.is_available() and dist.is_initialized())
        if is_alone and os.environ.get("WORLD_SIZE", "1") != "1":
            raise RuntimeError(
                "This process is one of several, by WORLD_SIZE, but has no process group. Call "
                "torch.distributed.init_process_group first."
            )
        self.rank, self.size = (
            (0, 1) if is_alone else (dist.get_rank(group), dist.get_world_size(group))
        )
        if self.rank < 0:
            raise ValueError("This process is not in process_group.")
        # torchrun numbers its agents, which tells apart containers that share a host name.
        place = socket.gethostname(), os.environ.get("GROUP_RANK")
        answers: list[Any] = [(place, {**settings, "devices_per_node": devices})] * self.size
        if self.size > 1:
            dist.all_gather_object(answers, answers[0], group)
        places, choices = zip(*answers, strict=True)
        for rank, choice in enumerate(choices):
            if choice != choices[0]:
                raise ValueError(
                    f"All ranks need the same settings. Rank 0 has {choices[0]}, and rank {rank} "
                    f"has {choice}."
                )
        self.devices = devices or devices_per_node(places)
        if self.size % self.devices:
            raise ValueError(f"devices_per_node={devices} does not divide {self.size} ranks.")
        device, ranks = self.rank % self.devices, range(self.size)
        within, across = ranks[self.rank - device :][: self.devices], ranks[device :: self.devices]
        # A stage of one rank would only add rounding.
        self.stages = [peers for peers in (within, across) if len(peers) > 1]

    def all_to_all(self, groups: Quantized, peers: range) -> tuple[Tensor, Tensor]:
        """Send piece i of the groups to peer i, and return the piece that each peer sent."""
        message = _join(groups, len(peers))
        received, counts = torch.empty_like(message), [int(r in peers) for r in range(self.size)]
        dist.all_to_all_single(received, message, counts, counts, self.group)
        self.bytes_sent += (len(peers) - 1) * message.shape[1]
        return _split(received, groups)

    def all_gather(self, groups: Quantized) -> tuple[Tensor, Tensor]:
        """The groups of all ranks, in order."""
        message = _join(groups, 1)
        received = message.new_empty((self.size, message.shape[1]))
        dist.all_gather(list(received), message[0], self.group)
        self.bytes_sent += (self.size - 1) * message.shape[1]
        return _split(received, groups)


def devices_per_node(places: Sequence[Hashable]) -> int:
    """How many consecutive ranks each node has. If nodes differ, 1, which means a single stage."""
    lengths = {len(list(run)) for _, run in itertools.groupby(places)}
    return lengths.pop() if len(lengths) == 1 else 1


def _join(groups: Quantized, pieces: int) -> Tensor:
    """Put each piece's codes and scales in one row of bytes, so that one collective sends both."""
    params = groups.params.view(pieces, -1).view(torch.int8)
    return torch.cat((groups.codes.view(pieces, -1), params), 1)


def _split(message: Tensor, like: Quantized) -> tuple[Tensor, Tensor]:
    width = like.codes.shape[1]
    edge = message.shape[1] // (width + 4) * width  # each group has one float32
    params = message[:, edge:].contiguous().view(torch.float32)
    return message[:, :edge].reshape(-1, width), params.view(-1, 1)
