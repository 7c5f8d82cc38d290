"""`target_bits`: the formats that each layer may take, and the share of the bytes that it gets."""

import contextlib
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hf_quant_kernels.formats import PER_ROW, Layout

from ..config import HfQuantConfig
from ..config.recipe import Recipe
from .layers import Plan, layout_for
from .roles import Role

WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (64, 128, 256, PER_ROW)
COMPACT_GROUP_SIZES = (16, 32, 64, PER_ROW)  # a whole row has a float scale, and is the smallest
# Other data would give other estimates. So what a layer would lose by leaving the uniform format
# counts this many times, and what it would gain is divided by this.
CAUTION = 1.15
TOLERANCE = 0.05  # how far the average bits per weight may miss the target without a warning


class Option(NamedTuple):
    recipe: Recipe
    layout: Layout

    @property
    def width(self) -> int:
        return self.layout.format.element.bits


class Budget:
    """The bytes that `target_bits` leaves for the layers whose format is not fixed.

    Device maps are made before any weight is read, so each layer is first given an allowance of
    bytes, at about the same bits per weight for all. Later, the layers on one device pool their
    allowances and divide them by need.
    """

    def __init__(self, plan: Plan, config: HfQuantConfig) -> None:
        assert config.target_bits is not None
        layouts = plan.distinct_layouts
        sizes = {name: math.prod(layout.shape) for name, layout in layouts.items()}
        self.options = {
            name: _options(plan, name, config) for name in layouts if _is_free(plan, name, config)
        }
        self.alternatives = {
            name: (*(each.layout for each in options), *_float_layouts(plan, name, config))
            for name, options in self.options.items()
        }
        self._uniform = {name: _uniform_layouts(plan, name, config) for name in self.options}
        fixed = sum(each.nbytes for name, each in layouts.items() if name not in self.options)
        least, most = (
            fixed + sum(each[end].layout.nbytes for each in self.options.values())
            for end in (0, -1)
        )
        self.target_bits = config.target_bits
        self.weights = sum(sizes.values())
        self.nbytes = config.target_bits * self.weights / 8
        if not least <= self.nbytes <= most + TOLERANCE * self.weights / 8:
            raise ValueError(
                f"target_bits={config.target_bits:g} is out of reach: with these settings the "
                f"model can have {math.ceil(800 * least / self.weights) / 100} to "
                f"{8 * most / self.weights:.2f} bits a weight."
            )
        share = min(1, (self.nbytes - least) / max(most - least, 1))
        self.allowances = {
            name: each[0].layout.nbytes + share * (each[-1].layout.nbytes - each[0].layout.nbytes)
            for name, each in self.options.items()
        }

    def even_share(self, name: str) -> Option:
        """The largest option within the layer's own allowance."""
        options = self.options[name]
        return [each for each in options if each.layout.nbytes <= self.allowances[name]][-1]

    def worth_measuring(self, name: str) -> list[Option]:
        """The options near the even share. The estimated loss of a much coarser one is too low."""
        width = self.even_share(name).width
        return [each for each in self.options[name] if width - 1 <= each.width <= width + 4]

    def allocate(self, losses: Mapping[str, Mapping[Option, float]]) -> dict[str, Option]:
        """Spend these layers' allowances, always on the step that saves most loss for each byte."""
        losses = {name: self._cautious(name, each) for name, each in losses.items()}
        chosen = {
            name: min(each, key=lambda one: one.layout.nbytes) for name, each in losses.items()
        }
        spare = sum(self.allowances[name] - each.layout.nbytes for name, each in chosen.items())
        steps: list[tuple[float, str, int, Option]] = []

        def offer(name: str) -> None:
            now, loss = chosen[name], losses[name]
            possible = [
                ((loss[option] - loss[now]) / cost, name, cost, option)
                for option in loss
                if 0 < (cost := option.layout.nbytes - now.layout.nbytes) <= spare
                and loss[option] <= loss[now]
            ]
            if possible:
                heapq.heappush(steps, min(possible, key=lambda step: step[:3]))

        for name in losses:
            offer(name)
        while steps:
            _, name, cost, option = heapq.heappop(steps)
            if cost <= spare:
                chosen[name], spare = option, spare - cost
            offer(name)
        return chosen

    def _cautious(self, name: str, losses: Mapping[Option, float]) -> Mapping[Option, float]:
        """The losses, biased towards the uniform format that is nearest the target in size."""
        uniform = [each for each in losses if each.layout in self._uniform[name]]
        if not uniform:
            return losses
        usual = losses[
            min(uniform, key=lambda each: abs(each.layout.nbytes - self.allowances[name]))
        ]
        return {
            option: usual + (loss - usual) * (CAUTION if loss > usual else 1 / CAUTION)
            for option, loss in losses.items()
        }


def _is_free(plan: Plan, name: str, config: HfQuantConfig) -> bool:
    """Whether the budget chooses this weight's format."""
    is_alone = plan.roles[name] is Role.LAYER and len(plan.ties[name]) == 1
    return is_alone and "weights" not in config.override_for(name)


def _options(plan: Plan, name: str, config: HfQuantConfig) -> list[Option]:
    """The formats that a layer may take, from the smallest to the largest."""
    options = {layout_for(plan.sites[name], each): each for each in _recipes(name, config)}
    return [
        Option(options[layout], layout) for layout in sorted(options, key=lambda each: each.nbytes)
    ]


def _float_layouts(plan: Plan, name: str, config: HfQuantConfig) -> Iterator[Layout]:
    """The options with float scales alone, which are those that release 1 chose among."""
    sizes = GROUP_SIZES if config.group_size is None else (config.group_size,)
    for width, size in itertools.product(WIDTHS, sizes):
        with contextlib.suppress(ValueError):  # an override's compact scales rule some out
            settings = {"weights": f"int{width}", "group_size": size, "compact_scales": False}
            yield layout_for(plan.sites[name], config.layer_recipe(name, **settings))


def _recipes(name: str, config: HfQuantConfig) -> Iterator[Recipe]:
    """Each width in each group size, with compact scales where that width alone would get them."""
    for uniform in _uniform_recipes(name, config):
        fmt = uniform.format
        sizes = COMPACT_GROUP_SIZES if fmt.is_compact else GROUP_SIZES
        for size in sizes if config.group_size is None else (config.group_size,):
            with contextlib.suppress(ValueError):  # an override's compact scales rule out a row
                yield config.layer_recipe(
                    name, weights=fmt.weights, group_size=size, compact_scales=fmt.is_compact
                )


def _uniform_recipes(name: str, config: HfQuantConfig) -> Iterator[Recipe]:
    """What the layer would get if the settings named one width in place of `target_bits`."""
    for width in WIDTHS:
        with contextlib.suppress(ValueError):  # an override's compact scales rule out int8
            yield config.layer_recipe(name, weights=f"int{width}")


def _uniform_layouts(plan: Plan, name: str, config: HfQuantConfig) -> set[Layout]:
    return {layout_for(plan.sites[name], each) for each in _uniform_recipes(name, config)}
