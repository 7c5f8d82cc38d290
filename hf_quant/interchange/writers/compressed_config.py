"""The `quantization_config` of a compressed-tensors checkpoint."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from hf_quant_kernels.formats import PER_ROW

from ...plan.export.outline import Outline
from ...plan.export.schemes import Scheme
from ..readers.compressed_tensors import INT8_ACTIVATIONS

EVERY_EXPERT = r"re:.*\bexperts\.\d+\.\w+$"
# Servers move the head into a language model of its own, and rename only targets with a dot.
HEAD, ANY_HEAD = "lm_head.weight", r"re:.*\.lm_head$"
BLOCK = re.compile(r"\w+\.\d+\.")  # such as "layers.3."


def quantization_config(outline: Outline, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """`state` is that of the float model."""
    by_scheme: dict[Scheme, list[str]] = {}
    for name, scheme in outline.schemes.items():
        by_scheme.setdefault(scheme, []).append(name)
    groups = [
        {"targets": _group_targets(outline, by_scheme[scheme]), **_describe(scheme)}
        for scheme in sorted(by_scheme, key=_rank)
    ]
    # Every float matrix is listed, since a router is a Linear to a server even where it is a
    # bare parameter in Transformers.
    floats = [
        name
        for name, tensor in state.items()
        if name not in outline.schemes
        and (name in outline.stacks or (name.endswith(".weight") and tensor.dim() == 2))
    ]
    formats = {scheme.storage for scheme in by_scheme}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _targets(outline, floats),
    }


def _rank(scheme: Scheme) -> tuple[int, int]:
    """Transformers reads all experts in the first scheme that names any. If that is the widest,
    the others' codes are too few for it, so that it raises and does not misread them."""
    return -scheme.format.element.bits, scheme.symmetric


def _describe(scheme: Scheme) -> dict[str, Any]:
    fmt, per_row = scheme.format, scheme.group_size == PER_ROW
    weights = {
        "num_bits": fmt.element.bits,
        "type": "float" if fmt.element.is_float else "int",
        "dynamic": False,
        "symmetric": fmt.symmetric,
        "strategy": "channel" if per_row else "tensor_group" if fmt.is_nvfp4 else "group",
        "group_size": None if per_row else fmt.group_size,
    }
    if fmt.is_fixed:
        weights["scale_dtype"] = "torch.float8_e4m3fn" if fmt.is_nvfp4 else "torch.uint8"
    inputs = INT8_ACTIVATIONS if fmt.activations else None
    return {"format": scheme.storage, "weights": weights, "input_activations": inputs}


def _group_targets(outline: Outline, names: list[str]) -> list[str]:
    """Servers name and fuse modules in their own ways, so a class is the surest target."""
    if not outline.is_uniform or outline.layers.isdisjoint(names):
        return _targets(outline, names)
    named = set(names) - outline.layers
    if len(names) < len(outline.schemes):  # Among several groups, Transformers looks for these.
        named |= outline.layers.intersection(outline.stacks)
    return ["Linear", *_targets(outline, named)]


def _targets(outline: Outline, names: Iterable[str]) -> list[str]:
    """Transformers matches the model's name for a module, and servers match the checkpoint's."""
    are_experts_alike = len({outline.schemes.get(name) for name in outline.stacks}) == 1
    targets = set()
    for name in names:
        both = (name, outline.mapping.usual_name(name))
        if name == HEAD:
            targets |= {"lm_head", ANY_HEAD}
        elif name not in outline.stacks:
            targets |= {each.removesuffix(".weight") for each in both}
        elif are_experts_alike:
            targets.add(EVERY_EXPERT)
        else:
            targets |= set(map(_experts_of_block, both))
    return sorted(targets)


def _experts_of_block(stack: str) -> str:
    """A pattern that leaves out the module names on which families and servers differ."""
    block = BLOCK.search(stack)
    return EVERY_EXPERT.replace(".*", rf".*\b{re.escape(block[0] if block else '')}.*", 1)
