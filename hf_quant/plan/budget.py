"""`target_bits`: the formats that each layer may take, and the share of the bytes that it gets."""

import contextlib
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from hf_quant_kernels.formats import PER_ROW, Layout

from ..config import HfQuantConfig
from ..config.recipe import Recipe
from .export.fitting import count_faults, has_own_format
from .export.fused import fused_sets, is_stack
from .export.limits import MARLIN_WIDTHS
from .export.schemes import SERVED_GROUP_SIZES
from .layers import Plan, layout_for
from .roles import Role

WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (64, 128, 256, PER_ROW)
COMPACT_GROUP_SIZES = (16, 32, 64, PER_ROW)  # whole rows are the smallest, with float scales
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


Unit = tuple[str, ...]  # layers that get one format; only `portable` puts several together
Choice = tuple[Option, ...]  # an option for each layer of a unit


class Budget:
    """The bytes that `target_bits` leaves for the layers whose format is not fixed.

    Device maps are made before any weight is read, so each layer is first given an allowance of
    bytes, at about the same bits per weight for all. Later, the layers on one device pool their
    allowances and divide them by need.
    """

    def __init__(self, plan: Plan, config: HfQuantConfig) -> None:
        assert config.target_bits is not None
        layouts = plan.distinct_layouts
        self.target_bits = config.target_bits
        self.weights = sum(math.prod(layout.shape) for layout in layouts.values())
        self.nbytes = config.target_bits * self.weights / 8
        self.units = _units(plan, config)
        fixed = sum(each.nbytes for name, each in layouts.items() if name not in self.units)
        # Every server takes Marlin's widths, so the others serve only a target beyond their reach.
        for widths in (MARLIN_WIDTHS, WIDTHS) if config.portable else (WIDTHS,):
            self._choices = {
                unit: _choices(plan, unit, config, widths)
                for unit in dict.fromkeys(self.units.values())
            }
            least, most = (
                fixed + sum(_nbytes(each[end]) for each in self._choices.values())
                for end in (0, -1)
            )
            if least <= self.nbytes <= most + TOLERANCE * self.weights / 8:
                break
        else:
            raise ValueError(
                f"target_bits={config.target_bits:g} is out of reach: with these settings the "
                f"model can have {math.ceil(800 * least / self.weights) / 100} to "
                f"{8 * most / self.weights:.2f} bits a weight."
            )
        self.options = {
            name: [choice[unit.index(name)] for choice in self._choices[unit]]
            for name, unit in self.units.items()
        }
        self.alternatives = {
            name: (*(each.layout for each in options), *_float_layouts(plan, name, config))
            for name, options in self.options.items()
        }
        self._uniform = {name: _uniform_layouts(plan, name, config) for name in self.options}
        share = min(1, (self.nbytes - least) / max(most - least, 1))
        self.allowances = {
            name: each[0].layout.nbytes + share * (each[-1].layout.nbytes - each[0].layout.nbytes)
            for name, each in self.options.items()
        }

    def even_share(self, name: str) -> Option:
        """The layer's part of the largest choice within its unit's own allowance."""
        unit = self.units[name]
        allowance = sum(self.allowances[each] for each in unit)
        within = [each for each in self._choices[unit] if _nbytes(each) <= allowance]
        return within[-1][unit.index(name)]

    def worth_measuring(self, name: str) -> list[Option]:
        """The options near the even share. The estimated loss of a much coarser one is too low."""
        width = self.even_share(name).width
        return [each for each in self.options[name] if width - 1 <= each.width <= width + 4]

    def allocate(self, measured: Mapping[str, Mapping[Option, float]]) -> dict[str, Option]:
        """Spend these layers' allowances, always on the step that saves most loss for each byte."""
        losses = self._losses_of_units(measured)
        chosen = {unit: min(each, key=_nbytes) for unit, each in losses.items()}
        spare = sum(self.allowances[name] for name in measured) - sum(map(_nbytes, chosen.values()))
        steps: list[tuple[float, Unit, int, Choice]] = []

        def offer(unit: Unit) -> None:
            now, loss = chosen[unit], losses[unit]
            possible = [
                ((loss[choice] - loss[now]) / cost, unit, cost, choice)
                for choice in loss
                if 0 < (cost := _nbytes(choice) - _nbytes(now)) <= spare
                and loss[choice] <= loss[now]
            ]
            if possible:
                heapq.heappush(steps, min(possible, key=lambda step: step[:3]))

        for unit in losses:
            offer(unit)
        while steps:
            _, unit, cost, choice = heapq.heappop(steps)
            if cost <= spare:
                chosen[unit], spare = choice, spare - cost
            offer(unit)
        return {
            name: option
            for unit, choice in chosen.items()
            for name, option in zip(unit, choice, strict=True)
        }

    def _losses_of_units(
        self, measured: Mapping[str, Mapping[Option, float]]
    ) -> dict[Unit, dict[Choice, float]]:
        """The summed loss of each choice that was measured for all of a unit's given layers."""
        losses = {name: self._cautious(name, each) for name, each in measured.items()}
        units = (tuple(each for each in self.units[name] if each in losses) for name in losses)
        return {
            unit: {
                choice: sum(losses[name][each] for name, each in zip(unit, choice, strict=True))
                for choice in zip(*(self.options[name] for name in unit), strict=True)
                if all(each in losses[name] for name, each in zip(unit, choice, strict=True))
            }
            for unit in dict.fromkeys(units)
        }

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


def _nbytes(choice: Choice) -> int:
    return sum(each.layout.nbytes for each in choice)


def _units(plan: Plan, config: HfQuantConfig) -> dict[str, Unit]:
    """The unit of each weight whose format the budget chooses."""
    sets = fused_sets(plan.sites) if config.portable else {}
    units = {
        name: tuple(each for each in sets.get(name, (name,)) if each in plan.layouts)
        for name in plan.distinct_layouts
    }
    return {
        name: unit
        for name, unit in units.items()
        if all(_is_free(plan, each, config) for each in unit)
    }


def _is_free(plan: Plan, name: str, config: HfQuantConfig) -> bool:
    is_alone = plan.roles[name] is Role.LAYER and len(plan.ties[name]) == 1
    return is_alone and not has_own_format(name, config)


def _choices(plan: Plan, unit: Unit, config: HfQuantConfig, widths: Iterable[int]) -> list[Choice]:
    """The formats that a unit may take, from the smallest to the largest."""
    by_layouts: dict[tuple[Layout, ...], Choice] = {}
    for recipes in zip(*(_recipes(name, config, widths) for name in unit), strict=True):
        layouts = tuple(map(layout_for, (plan.sites[name] for name in unit), recipes))
        by_layouts[layouts] = tuple(map(Option, recipes, layouts))
    if config.portable:
        are_experts = is_stack(plan.sites[unit[0]])
        faults = {each: count_faults(each, are_experts) for each in by_layouts}
        fewest = min(faults.values())
        by_layouts = {each: by_layouts[each] for each in faults if faults[each] == fewest}
    return sorted(by_layouts.values(), key=_nbytes)


def _float_layouts(plan: Plan, name: str, config: HfQuantConfig) -> Iterator[Layout]:
    """The options with float scales alone, which are those that release 1 chose among."""
    sizes = GROUP_SIZES if config.group_size is None else (config.group_size,)
    for width, size in itertools.product(WIDTHS, sizes):
        with contextlib.suppress(ValueError):  # an override's compact scales rule some out
            settings = {"weights": f"int{width}", "group_size": size, "compact_scales": False}
            yield layout_for(plan.sites[name], config.layer_recipe(name, **settings))


def _recipes(name: str, config: HfQuantConfig, widths: Iterable[int]) -> Iterator[Recipe]:
    """Each width in each group size, with compact scales where that width alone would get them."""
    float_sizes = (*SERVED_GROUP_SIZES, PER_ROW) if config.portable else GROUP_SIZES
    for uniform in _uniform_recipes(name, config, widths):
        fmt = uniform.format
        sizes = COMPACT_GROUP_SIZES if fmt.is_compact else float_sizes
        for size in sizes if config.group_size is None else (config.group_size,):
            with contextlib.suppress(ValueError):  # an override's compact scales rule out a row
                yield config.layer_recipe(
                    name, weights=fmt.weights, group_size=size, compact_scales=fmt.is_compact
                )


def _uniform_recipes(name: str, config: HfQuantConfig, widths: Iterable[int]) -> Iterator[Recipe]:
    """What the layer would get if the settings named one width in place of `target_bits`."""
    for width in widths:
        with contextlib.suppress(ValueError):  # an override's compact scales rule out int8
            yield config.layer_recipe(name, weights=f"int{width}")


def _uniform_layouts(plan: Plan, name: str, config: HfQuantConfig) -> set[Layout]:
    return {layout_for(plan.sites[name], each) for each in _uniform_recipes(name, config, WIDTHS)}
