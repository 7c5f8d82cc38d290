"""Which loaders reject an export that is exact, and why.

`scripts/check-vllm` tests the rules for vLLM 0.35 both ways. Those for SGLang 1.0 follow its
source. Both are for NVIDIA GPUs, without tensor parallelism.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from hf_quant_kernels.formats import PER_ROW, Layout

from ...config import matches
from ..roles import Role
from . import families
from .fused import is_stack
from .outline import Outline
from .schemes import SERVED_GROUP_SIZES, Scheme

VLLM, SGLANG, TRANSFORMERS = "vLLM", "SGLang", "Transformers"
SERVERS = (VLLM, SGLANG)
MARLIN_WIDTHS = (4, 8)
# Marlin multiplies in tiles that are this long on one side, and twice as long on the other.
MARLIN_TILE = 64
WORD = 32  # Integer codes and zero points are packed into words of this many bits.
RAGGED_ZEROS = "the zero points of so many rows do not fill whole words, so it needs symmetric=True"


class Limit(NamedTuple):
    loader: str
    name: str  # the weight that it cannot load
    why: str


def find_limits(outline: Outline) -> list[Limit]:
    limits = [
        *_limits_by_role(outline),
        *_limits_by_name(outline),
        *_limits_of_all_experts(outline),
    ]
    for fused in outline.fused:
        names = [name for name in fused if name in outline.schemes]
        schemes = {outline.schemes.get(name) for name in fused}
        site, scheme = outline.sites[names[0]], outline.schemes[names[0]]
        layouts = [outline.layouts[name] for name in names]
        if len(schemes) > 1:
            reasons = [(server, split_reason(fused)) for server in SERVERS]
        elif isinstance(site.module, nn.Embedding):
            reasons = list(_embedding_reasons(scheme, layouts[0]))
        else:
            reasons = list(server_reasons(scheme, layouts, is_stack(site)))
        limits += [Limit(loader, names[0], why) for loader, why in reasons]
    return limits


def split_reason(fused: Sequence[str]) -> str:
    short = [name.removesuffix(".weight").rpartition(".")[2] for name in fused]
    return f"servers fuse {', '.join(short)}, so these need one format or must all be float"


def describe(limits: Iterable[Limit]) -> list[str]:
    """A sentence for each reason, with the loaders that it holds for and the first such weight."""
    by_reason: dict[str, list[Limit]] = {}
    for limit in limits:
        by_reason.setdefault(limit.why, []).append(limit)
    return [
        f"{' and '.join(dict.fromkeys(each.loader for each in found))} will not load "
        f"{found[0].name}: {why}."
        for why, found in by_reason.items()
    ]


def caveats(outline: Outline) -> list[str]:
    """All that the user should know about where the export will load."""
    sentences = describe(find_limits(outline))
    if families.family_of(outline.model) is None:
        sentences.append(f"vLLM is not known to load a quantized {type(outline.model).__name__}.")
    return sentences


def server_reasons(
    scheme: Scheme, layouts: Sequence[Layout], are_experts: bool
) -> Iterator[tuple[str, str]]:
    """Each server that rejects these fused Linears or experts, with its reason."""
    fmt = scheme.format
    if fmt.element.is_float:
        if fmt.weights == "mxfp6_e2m3":
            yield SGLANG, "it has no MXFP6"
        if are_experts and fmt.element.bits != 4:
            yield from ((each, f"experts cannot be {fmt.weights}") for each in SERVERS)
        return
    if fmt.activations and are_experts:
        yield SGLANG, "its experts take no int8 activations"
        if not fmt.is_w8a8:
            yield VLLM, "its experts take int8 activations only with symmetric int8 in whole rows"
    elif fmt.activations and not fmt.is_w8a8:
        yield SGLANG, "it takes int8 activations only with symmetric int8 in whole rows"
    if scheme.storage != "pack-quantized":
        return
    bits, size = fmt.element.bits, fmt.group_size
    if bits not in MARLIN_WIDTHS:
        yield SGLANG, "it takes integers of 4 or 8 bits only"
    if size not in (*SERVED_GROUP_SIZES, PER_ROW):
        yield SGLANG, "it takes a group_size of 32, 64, 128 or -1 only"
    yield from _expert_reasons(scheme, layouts) if are_experts else _linear_reasons(layouts)


def _linear_reasons(layouts: Sequence[Layout]) -> Iterator[tuple[str, str]]:
    columns = layouts[0].columns
    if len(layouts) > 1 and any(map(_has_ragged_zeros, layouts)):
        yield from ((each, RAGGED_ZEROS) for each in SERVERS)
    row_tiles = -(-sum(each.rows for each in layouts) // MARLIN_TILE)
    if columns % MARLIN_TILE or (row_tiles % 2 and columns % (2 * MARLIN_TILE)):
        yield SGLANG, "its kernel needs inputs in multiples of 64, and one side in multiples of 128"


def _expert_reasons(scheme: Scheme, layouts: Sequence[Layout]) -> Iterator[tuple[str, str]]:
    bits, hidden = scheme.format.element.bits, layouts[0].columns
    if any(each.columns * bits % WORD for each in layouts):
        yield from ((each, "an expert's rows of codes must fill whole words") for each in SERVERS)
    if bits == 8 and not scheme.symmetric:
        yield VLLM, "its int8 experts need symmetric=True"
    fits_marlin = bits in MARLIN_WIDTHS and hidden % (2 * MARLIN_TILE) == 0
    if scheme.group_size == PER_ROW and not fits_marlin:
        why = "experts need a group_size, unless they have 4 or 8 bits and a width that 128 divides"
        yield VLLM, why


def _embedding_reasons(scheme: Scheme, layout: Layout) -> Iterator[tuple[str, str]]:
    element = scheme.format.element
    yield from ((each, "it is a quantized embedding") for each in (SGLANG, TRANSFORMERS))
    fills_words = WORD % element.bits == 0 and layout.columns * element.bits % WORD == 0
    if element.is_float or not scheme.symmetric or not fills_words:
        yield VLLM, "its embeddings are symmetric int2, int4 or int8, in rows of whole words"


def _limits_by_role(outline: Outline) -> Iterator[Limit]:
    roles = outline.roles
    for name, layout in outline.layouts.items():
        if why := families.why_float(outline.model, name, roles[name]):
            yield Limit(VLLM, name, why)
        if roles[name] is Role.OUTPUT_HEAD and _has_ragged_zeros(layout):
            yield Limit(VLLM, name, RAGGED_ZEROS)


def _limits_by_name(outline: Outline) -> Iterator[Limit]:
    """A module that vLLM cannot find by name takes the scheme of "Linear", or else stays float."""
    family = families.family_of(outline.model)
    for pattern in family.unnamed if family else ():
        why = f"it takes {pattern} quantized if all layers have one format, and otherwise float"
        for name, role in outline.roles.items():
            is_misread = (name in outline.schemes) != outline.is_uniform
            if role is Role.LAYER and matches(pattern, name) and is_misread:
                yield Limit(VLLM, name, why)


def _has_ragged_zeros(layout: Layout) -> bool:
    """Zero points are packed down the rows, so only whole words of them can be joined or padded."""
    return not layout.format.symmetric and layout.rows * layout.format.element.bits % WORD > 0


def _limits_of_all_experts(outline: Outline) -> Iterator[Limit]:
    is_mixed = len({each.storage for each in outline.schemes.values()}) > 1
    for name in outline.stacks:
        scheme = outline.schemes.get(name)
        if scheme and is_mixed and scheme.storage == "pack-quantized":
            why = "beside integer experts, it takes no W8A8 layer and no floating-point format"
            yield Limit(SGLANG, name, why)
        if reason := _why_not_in_transformers(outline, name, scheme):
            yield Limit(TRANSFORMERS, name, reason)


def _why_not_in_transformers(outline: Outline, stack: str, scheme: Scheme | None) -> str | None:
    if outline.is_split_for_servers(stack):
        why = "it reads this family's experts only as floats, and leaves these random"
        return why if scheme else None
    if not outline.is_merged_by_transformers(stack):
        return None
    if not scheme or not scheme.symmetric or scheme.activations:
        return "it needs experts to be quantized, with symmetric=True and no activations"
    if scheme.format.is_nvfp4:
        return "it leaves out the scale of an NVFP4 expert's matrix, and so misreads it"
    if scheme != outline.schemes.get(outline.stacks[0]):
        return "it reads the experts of all blocks in one format"
    return None
