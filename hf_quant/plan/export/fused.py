"""The layers that a server multiplies as one, and that therefore need one format."""

from collections.abc import Mapping

from ...nn.sites import Site

# Modules of one parent that vLLM or SGLang joins. A row applies where the parent has its first two.
SIBLINGS = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj", "g_proj", "output_gate_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("wk", "weights_proj"),
)


def fused_sets(sites: Mapping[str, Site]) -> dict[str, tuple[str, ...]]:
    """For each weight, those that it is fused with, in the model's order and with itself."""
    sets: dict[tuple[str, object], list[str]] = {}
    for name in sites:
        sets.setdefault(_fused_layer(name, sites), []).append(name)
    return {name: tuple(names) for names in sets.values() for name in names}


def is_stack(site: Site) -> bool:
    return len(site.matrix_shape) == 3


def _fused_layer(name: str, sites: Mapping[str, Site]) -> tuple[str, object]:
    path = name.rpartition(".")[0]
    if is_stack(sites[name]):  # One kernel runs all the projections of a block's experts.
        return path, "experts"
    leaf = path.rpartition(".")[2]
    parent = path.removesuffix(leaf)
    for row in SIBLINGS:
        if leaf in row and all(f"{parent}{each}.weight" in sites for each in row[:2]):
            return parent, row
    return name, None
