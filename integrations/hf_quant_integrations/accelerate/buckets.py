"""Where each group of values travels, and the error that its rounding leaves in each stage.

A group lies within one tensor, and its owner depends on that tensor alone. DDP may therefore deal
the tensors into new buckets at any time: the errors follow them, and no result changes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .network import Network

# Half of float32's memory, with its range. Rounding an error by 0.4% costs nothing.
ERROR_DTYPE = torch.bfloat16


class Part(NamedTuple):
    """One tensor of a bucket."""

    name: str
    groups: int
    # Groups are dealt to the ranks in turn, starting here, and their mean goes back to all.
    # With None, each rank owns one consecutive slice, and keeps it.
    first_owner: int | None

    def owners(self, ranks: int) -> Tensor:
        index = torch.arange(self.groups, device="cpu")
        if self.first_owner is None:
            return index // (self.groups // ranks)
        return (index + self.first_owner) % ranks


class Bucket:
    """Tensors that travel together, as an equal share of rows for each rank."""

    def __init__(self, parts: tuple[Part, ...], network: Network, device: torch.device) -> None:
        self.parts, self.network = parts, network
        owners, place, self.share = self._deal()
        # Once gathered, the shares are in the order of the ranks.
        self.gathered_rows = (owners * self.share + place).to(device)
        # Spare rows repeat the first group, and are never read.
        order = torch.zeros(network.size * self.share, dtype=torch.int64, device="cpu")
        order[self._sent_rows(owners, place)] = torch.arange(len(owners), device="cpu")
        self.order = order.to(device)
        self.errors: list[Tensor] = []  # one for each rounding, or none without feedback
        self.calls = 0

    def _deal(self) -> tuple[Tensor, Tensor, int]:
        """Each group's owner and place in the owner's share, and the length of a share."""
        owners = torch.cat([part.owners(self.network.size) for part in self.parts])
        counts = owners.bincount(minlength=self.network.size)
        place = owners.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[owners]
        return owners, place, int(counts.max())

    def _sent_rows(self, owners: Tensor, place: Tensor) -> Tensor:
        """Order the groups by device and then by node, so that each stage sends whole slices."""
        devices = self.network.devices
        nodes = self.network.size // devices
        return (owners % devices * nodes + owners // devices) * self.share + place

    def roundings(self) -> Iterator[tuple[int, list[Tensor]]]:
        """For each rounding on this rank: how many rows it has, and which are each part's."""
        owners, place, _ = self._deal()
        count = len(self.order)
        rows = list(self._sent_rows(owners, place).split([part.groups for part in self.parts]))
        yield count, rows
        is_gathered = self.parts[0].first_owner is not None
        for peers in self.network.stages if is_gathered else self.network.stages[:-1]:
            count //= len(peers)
            mine = peers.index(self.network.rank)
            rows = [each[each // count == mine] % count for each in rows]
            yield count, rows


class Buckets:
    """The buckets in use, and the errors of tensors that are in none for now."""

    def __init__(self, network: Network, group_size: int, has_errors: bool) -> None:
        self.network, self.group_size, self.has_errors = network, group_size, has_errors
        self.active: dict[tuple[Part, ...], Bucket] = {}
        self.parked: dict[str, dict[str, Any]] = {}

    def get(self, parts: tuple[Part, ...], device: torch.device) -> Bucket:
        bucket = self.active.get(parts)
        if bucket is None or bucket.order.device != device:
            names = {part.name for part in parts}
            for old in [old for old in self.active if any(part.name in names for part in old)]:
                self.parked |= _take_errors(self.active.pop(old))
            bucket = Bucket(parts, self.network, device)
            if self.has_errors:
                self._give_errors(bucket)
            self.active[parts] = bucket
        return bucket

    def _give_errors(self, bucket: Bucket) -> None:
        saved = [self.parked.get(part.name) for part in bucket.parts]
        for part, entry in zip(bucket.parts, saved, strict=True):
            if entry and (entry["groups"], entry["first_owner"]) != part[1:]:
                raise ValueError(
                    f"The error buffers named {part.name!r} belong to a tensor of another size or "
                    "use. Give each tensor a name of its own, or call reset()."
                )
        for index, (count, rows) in enumerate(bucket.roundings()):
            error = bucket.order.new_zeros((count, self.group_size), dtype=ERROR_DTYPE)
            for entry, held in zip(saved, rows, strict=True):
                if entry:
                    error[held.to(error.device)] = entry["errors"][index].to(error)
            bucket.errors.append(error)
        bucket.calls = max((entry["calls"] for entry in saved if entry), default=0)
        for part in bucket.parts:
            self.parked.pop(part.name, None)

    def export(self) -> dict[str, dict[str, Any]]:
        """Each tensor's errors, on the CPU. Later steps do not change them."""
        entries = dict(self.parked)
        for bucket in self.active.values():
            entries |= _take_errors(bucket)
        return entries

    def replace(self, entries: dict[str, dict[str, Any]]) -> None:
        self.active, self.parked = {}, dict(entries)


def _take_errors(bucket: Bucket) -> dict[str, dict[str, Any]]:
    if not bucket.errors:
        return {}
    errors = [each.cpu() for each in bucket.errors]
    stages = [rows for _, rows in bucket.roundings()]
    return {
        part.name: {
            "groups": part.groups,
            "first_owner": part.first_owner,
            "calls": bucket.calls,
            "errors": [error[rows[index]] for error, rows in zip(errors, stages, strict=True)],
        }
        for index, part in enumerate(bucket.parts)
    }
