"""Which weights are calibrated, and the formats in which they wait for their turn."""

from collections.abc import Collection
from dataclasses import replace

from ..nn.embedding import PackedEmbedding
from ..plan import Plan, layout_for
from ..plan.budget import Option


def calibrated_weights(plan: Plan) -> list[str]:
    """The weights whose method is "calibrated", and that can be.

    An embedding has no inputs to learn from, and a tied weight has to suit all of its modules.
    """

    def can_be_calibrated(name: str) -> bool:
        sites = [plan.sites[each] for each in plan.ties[name]]
        is_alone = len({site.module for site in sites}) == 1 and sites[0].name == name
        return is_alone and sites[0].kind is not PackedEmbedding

    asked = (name for name, recipe in plan.recipes.items() if recipe.method == "calibrated")
    return list(filter(can_be_calibrated, asked))


def draft_plan(target: Plan, replaceable: Collection[str]) -> Plan:
    """`target`, with int3 in place of int2 for the weights that will be replaced later.

    A 2-bit model that is not calibrated writes nonsense, and its gradients mean little.
    """
    options = {}
    for name in replaceable:
        recipe = target.recipes[name]
        if recipe.format.weights == "int2":
            recipe = recipe._replace(format=replace(recipe.format, weights="int3"))
            options[name] = Option(recipe, layout_for(target.sites[name], recipe))
    return target.with_options(options)
