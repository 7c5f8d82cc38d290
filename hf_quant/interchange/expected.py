"""What a checkpoint's settings alone say of its weights, for when its files are not at hand."""

import re

from transformers import PreTrainedModel

from hf_quant_kernels.formats import Layout

from .. import host
from ..config.manifest import Manifest
from ..plan import Plan
from ..plan.roles import Role
from .foreign_weights import describe_layer
from .readers.base import Reader

LEFT_FLOAT = (Role.TOKEN_EMBEDDING, Role.OTHER_EMBEDDING, Role.ROUTER, Role.RESCALED)


def expected_manifest(reader: Reader, model: PreTrainedModel) -> Manifest:
    """The layout that each weight of a meta model should have. Only the files can confirm it."""
    plan, mapping, manifest = Plan.empty(model), host.KeyMapping(model), {}
    for name, site in plan.sites.items():
        if plan.roles[name] in LEFT_FLOAT or len(plan.ties[name]) > 1:
            continue
        *stack, rows, columns = site.matrix_shape
        key = _likely_key(mapping, name)
        if fmt := reader.expected_format(describe_layer(model, name, key, site.matrix_shape)):
            manifest[name] = Layout(fmt, rows, columns, *stack)
    return manifest


def _likely_key(mapping: host.KeyMapping, name: str) -> str:
    key = mapping.usual_name(name).replace("*", "0")  # The first expert stands for all.
    # Undoing a renaming that is meant for one tower can rename another's layers too, as in Kimi.
    plainer = re.sub(r"\w+(?=\.\d+\.)", "layers", key, count=1)
    return plainer if ".layers." in name and mapping.own_name(plainer) == name else key
