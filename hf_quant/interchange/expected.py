"""What a checkpoint's settings alone say of its weights, for when its files are not at hand."""

from transformers import PreTrainedModel

from hf_quant_kernels.formats import Layout

from .. import host
from ..config.manifest import Manifest
from ..plan import Plan
from ..plan.roles import Role
from .foreign_weights import describe_layer
from .readers.base import Reader

NEVER_QUANTIZED = (Role.TOKEN_EMBEDDING, Role.OTHER_EMBEDDING, Role.ROUTER)


def expected_manifest(reader: Reader, model: PreTrainedModel) -> Manifest:
    """The layout that each weight of a meta model should have. Only the files can confirm it."""
    plan, mapping, manifest = Plan.empty(model), host.KeyMapping(model), {}
    for name, site in plan.sites.items():
        if plan.roles[name] in NEVER_QUANTIZED or len(plan.ties[name]) > 1:
            continue
        *stack, rows, columns = site.matrix_shape
        key = mapping.usual_name(name).replace("*", "0")  # The first expert stands for all.
        if fmt := reader.expected_format(describe_layer(model, name, key, site.matrix_shape)):
            manifest[name] = Layout(fmt, rows, columns, *stack)
    return manifest
