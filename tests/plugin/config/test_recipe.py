"""What an override inherits from the top-level settings."""

import itertools

import pytest

from hf_quant.config.recipe import WEIGHTS, inherit, make_recipe
from hf_quant_kernels.formats.table import ACTIVATIONS

VALUES = {"group_size": (-1, 16, 32, 64), "symmetric": (True, False), "activations": ACTIVATIONS}


@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_setting_is_inherited_exactly_if_the_new_format_can_have_it(weights):
    pairs = (itertools.product([name], values) for name, values in VALUES.items())
    for name, value in itertools.chain(*pairs):
        base = {"weights": "int4", **dict.fromkeys(VALUES), name: value}
        inherited = inherit(base, {"weights": weights})
        recipe = make_recipe(**inherited)
        if inherited[name] == value:
            assert getattr(recipe.format, name) == value
        else:
            with pytest.raises(ValueError, match=name):
                make_recipe(weights, **{name: value})
