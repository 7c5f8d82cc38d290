"""What a weight does in its model, which decides whether it is quantized by default."""

import re
from enum import Enum

import torch
from torch import nn

from .. import host
from ..nn.embedding import PackedEmbedding
from ..nn.linear import PackedLinear
from ..nn.sites import Site

# Not "MoeGated", as in Qwen3_5MoeGatedDeltaNet, which is an attention layer.
ROUTER_CLASS = re.compile(r"Router|(Top[Kk]|Mo[Ee])Gat(e|ing)(?![a-z])")
GATE_NAME = re.compile(r"(\w*(experts?|moe)_)?gate")
HEAD_NAME = re.compile(r"(\w+_)?(heads?|classifier|score|cls|predictions)|qa_outputs")
# The model divides these layers' weights in place while it runs. The key is the parent's class.
RESCALED_IN_PLACE = {"RwkvSelfAttention": "output", "RwkvFeedForward": "value"}
# These modules keep one expert in each row of an embedding table, which is most of the model.
EXPERTS_AS_EMBEDDINGS = ("DogeCDMoE",)


class Role(Enum):
    """Each value is the reason that `report` gives for leaving such a weight float."""

    LAYER = ""
    TOKEN_EMBEDDING = "token embedding; set embeddings= to quantize it"
    OUTPUT_HEAD = "output head; set lm_head= to quantize it"
    OTHER_EMBEDDING = "not the token embedding"
    TASK_HEAD = "task head"
    ROUTER = "router: a small error would pick other experts"
    RESCALED = "the model rescales this weight in place"
    SENTENCE_STAGE = "sentence-transformers saves and loads this stage itself, as floats"
    FLOAT32 = "the model keeps it in float32"


def find_roles(model: nn.Module, sites: dict[str, Site]) -> dict[str, Role]:
    inputs, outputs = (
        _ask_submodels(model, f"get_{side}_embeddings") for side in ("input", "output")
    )
    is_transformers_model = any(True for _ in host.submodels(model))
    base = getattr(model, "base_model", model)
    in_base = set(map(id, base.modules())) if isinstance(base, nn.Module) else set()

    def role(site: Site) -> Role:
        path = site.name.split(".")[:-1]
        leaf = path[-1] if path else ""
        if is_sentence_stage(site.parent):
            return Role.SENTENCE_STAGE
        if site.kind is PackedEmbedding and type(site.parent).__name__ not in EXPERTS_AS_EMBEDDINGS:
            is_tokens = (
                id(site.module) in inputs
                or leaf.startswith("embed_tokens")
                or not is_transformers_model
            )
            return Role.TOKEN_EMBEDDING if is_tokens else Role.OTHER_EMBEDDING
        if site.kind is PackedLinear:
            if id(site.module) in outputs or leaf == "lm_head":
                return Role.OUTPUT_HEAD
            if is_router(path, model):
                return Role.ROUTER
            if id(site.module) not in in_base and _is_task_head(path):
                return Role.TASK_HEAD
            if RESCALED_IN_PLACE.get(type(site.parent).__name__) == leaf:
                return Role.RESCALED
        # A weight that stays float32 only in a float16 model needs range and not precision, and
        # packing keeps the range. So the question is what stays float32 in a bfloat16 model.
        return (
            Role.FLOAT32
            if host.is_kept_in_float32(model, site.name, torch.bfloat16)
            else Role.LAYER
        )

    return {name: role(site) for name, site in sites.items()}


def _ask_submodels(model: nn.Module, getter: str) -> set[int]:
    found: set[int] = set()
    for _, submodel in host.submodels(model):
        try:
            module = getattr(submodel, getter)()
        except (NotImplementedError, AttributeError):  # the model has no such embeddings
            continue
        if isinstance(module, nn.Module):
            found.update(map(id, module.modules()))
    return found


def is_sentence_stage(module: nn.Module | None) -> bool:
    return any(
        each.__module__.startswith("sentence_transformers.") for each in type(module).__mro__
    )


def _is_task_head(path: list[str]) -> bool:
    return len(path) == 1 or any(HEAD_NAME.fullmatch(part) for part in path)


def is_router(path: list[str], model: nn.Module) -> bool:
    """Whether the module at `path` is, or lies within, a router, which picks experts."""
    module = model
    for part in filter(None, path):
        parent, module = module, module.get_submodule(part)
        if "router" in part.split("_") or ROUTER_CLASS.search(type(module).__name__):
            return True
        # "gate" also names half of a gated MLP; a router is the one that stands beside experts.
        if GATE_NAME.fullmatch(part) and any("expert" in name for name in parent._modules):
            return True
    return False
