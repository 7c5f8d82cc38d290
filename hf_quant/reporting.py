"""`report(model)`: what was quantized, what runs it, what is fused, and why the rest is not."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from hf_quant_kernels.choose import choose
from hf_quant_kernels.implementation import BackendError, Request

from . import host
from .config import HfQuantConfig
from .fusion import FusionEntry, fusion_entries
from .kv_cache import CacheEntry, cache_entry
from .nn.module import part_names
from .nn.sites import Site
from .nn.ties import identity
from .plan import Plan, make_plan
from .plan.roles import Role, is_router

NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # a layer's or an expert's, within a name
VECTOR = "norms, biases and other small tensors"  # the reason why those are float


@dataclass(frozen=True)
class Entry:
    """One weight of a model. Small tensors, such as norms and biases, are entries too."""

    name: str
    format: str  # such as "int4 g32 asym col compact-scales", or a float dtype's name
    weights: int
    nbytes: int  # 0 for a tensor that an earlier entry shares
    backend: str | None = None  # what runs one token on the weight's device; None if it is float
    reason: str | None = None  # why it is float
    passed_over: dict[str, str] = field(default_factory=dict)  # faster backends, and why not


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table, in which entries that differ only in a layer's number share a line."""

    entries: tuple[Entry, ...]
    fusion: tuple[FusionEntry, ...] = ()
    kv_cache: CacheEntry | None = None  # None unless the model has that setting

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    def __repr__(self) -> str:
        alike: dict[tuple[str, ...], list[Entry]] = {}
        for entry in self.entries:
            name = NUMBER.sub("*", entry.name) if entry.reason != VECTOR else "(the rest)"
            alike.setdefault(
                (name, entry.format, entry.backend or "", entry.reason or ""), []
            ).append(entry)
        rows = [("weight", "count", "format", "size", "backend", "float because")]
        for (name, fmt, backend, reason), entries in sorted(
            alike.items(), key=lambda each: each[0][3] == VECTOR
        ):
            is_split = sum(key[0] == name for key in alike) > 1 and reason != VECTOR
            label = _numbered(name, entries) if is_split else name
            label = (label if len(entries) > 1 else entries[0].name).removesuffix(".weight")
            size = _size(sum(entry.nbytes for entry in entries))
            rows.append((label, str(len(entries)), fmt, size, backend, reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{side}{width}}"
                for cell, side, width in zip(row, "<><><<", widths, strict=True)
            ).rstrip()
            for row in rows
        ]
        return "\n".join(
            [*lines, "", *self._summary(), *self._cache_lines(), *self._fusion_lines()]
        )

    def _summary(self) -> Iterator[str]:
        packed = [entry for entry in self.entries if entry.backend and entry.nbytes]
        total = f"{_size(self.nbytes)} in all"
        if not packed:
            yield f"{total}; nothing is quantized."
            return
        count = sum(entry.weights for entry in packed)
        share = count / sum(entry.weights for entry in self.entries if entry.nbytes)
        bits = 8 * sum(entry.nbytes for entry in packed) / count
        yield f"{total}; {share:.1%} of the weights are quantized, at {bits:.2f} bits each."
        for backend, reason in sorted(
            {pair for entry in packed for pair in entry.passed_over.items()}
        ):
            yield f"Passed over {backend}: {reason}."

    def _cache_lines(self) -> Iterator[str]:
        cache = self.kv_cache
        if cache and cache.backend:
            yield (
                f"The {cache.format} cache takes {_size(cache.bytes_per_token)} a token, against "
                f"{_size(cache.float_bytes_per_token)} in float; {cache.backend} reads it."
            )
        elif cache:
            yield f"The {cache.format} cache cannot serve this model, as {cache.reason}."

    def _fusion_lines(self) -> Iterator[str]:
        alike: dict[tuple[str, str, int, str | None, str | None], list[str]] = {}
        for entry in self.fusion:
            pattern = NUMBER.sub("*", f"{entry.name}.")[:-1]
            key = pattern, entry.part, entry.tier, entry.backend, entry.reason
            alike.setdefault(key, []).append(entry.name)
        for (pattern, part, tier, backend, reason), names in alike.items():
            name = f"{pattern} x {len(names)}" if len(names) > 1 else names[0] or "the model"
            where = f"{part} (tier {tier}) in {name}"
            yield (
                f"Fused on {backend}: {where}." if backend else f"Not fused: {where}, as {reason}."
            )


def _numbered(pattern: str, entries: list[Entry]) -> str:
    """`pattern`, with the layers' numbers in place of its first star, as in {0-2,7}."""
    numbers = {int(found[0]) for entry in entries if (found := NUMBER.search(entry.name))}
    firsts, lasts = (sorted(n for n in numbers if n + step not in numbers) for step in (-1, 1))
    runs = (str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return pattern.replace("*", f"{{{','.join(runs)}}}", 1)


def report(model: nn.Module) -> Report:
    """Describe each weight of a model. `print` the result, or read its `entries`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"report takes a torch.nn.Module, not {type(model).__name__}.")
    configs = (
        getattr(host.quantizer_of(each), "quantization_config", None) for each in model.modules()
    )
    config = next((each for each in configs if isinstance(each, HfQuantConfig)), None)
    plan = make_plan(model, config or HfQuantConfig())
    packed = {name: site for name, site in plan.sites.items() if site.is_packed}
    owners = {part: site for site in packed.values() for part in part_names(site.name)}
    entries: dict[str, Entry] = {}
    seen: set[object] = set()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        site = owners.get(name)
        key = identity(site) if site else id(parameter)
        if site is None:
            nbytes = 0 if key in seen else parameter.numel() * parameter.element_size()
            reason = _why_float(name, parameter, plan, config)
            entries[name] = Entry(
                name,
                str(parameter.dtype).removeprefix("torch."),
                parameter.numel(),
                nbytes,
                reason=reason,
            )
        elif site.name not in entries:
            entries[site.name] = _packed_entry(site, parameter.device, is_shared=key in seen)
        seen.add(key)
    fusion = fusion_entries(model, config.fused) if config and packed else ()
    return Report(tuple(entries.values()), tuple(fusion), cache_entry(model))


def _packed_entry(site: Site, device: torch.device, is_shared: bool) -> Entry:
    slot, module = site.slot, site.module
    if device.type == "meta":  # An offloaded weight is brought to where its module runs.
        device = host.execution_device(module)
    try:
        chosen, passed_over = choose(
            Request(module.op, device, slot.dtype, 1, slot.shard or slot.layout), module.backend
        )
        backend = chosen.name
    except BackendError as error:
        backend, passed_over = "none", {module.backend: str(error).rstrip(".")}
    nbytes = 0 if is_shared else slot.layout.nbytes
    return Entry(
        site.name,
        str(slot.layout.format),
        math.prod(slot.shape),
        nbytes,
        backend,
        None,
        passed_over,
    )


def _why_float(name: str, parameter: Tensor, plan: Plan, config: HfQuantConfig | None) -> str:
    if name in plan.reasons:
        return plan.reasons[name]
    if name in plan.layouts:
        return (
            "float or absent in the checkpoint, or added since"
            if config
            else "the model is not quantized"
        )
    if sum(size > 1 for size in parameter.shape) < 2 or name.endswith("bias"):
        return VECTOR
    path, _, attribute = name.rpartition(".")
    if is_router(path.split("."), plan.model):
        return Role.ROUTER.value
    return f"no quantized form of {type(plan.model.get_submodule(path)).__name__}.{attribute}"


def _size(nbytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} B"
