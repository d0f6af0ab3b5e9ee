"""The multiple-choice knapsack: at most one option for each site, for the most gain within a total cost."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Option(NamedTuple):
    cost: float  # the predicted squared error; costs add
    gain: float


class _Upgrade(NamedTuple):
    site: int
    source: int | None  # the index of the option that it replaces
    target: int
    cost: float
    gain: float


class Knapsack:
    """Solves greedily over each site's convex hull, which is optimal but for the last upgrade that does not fit."""

    def __init__(self, sites: Sequence[Sequence[Option]]) -> None:
        self._sites = sites
        upgrades = [upgrade for index, options in enumerate(sites) for upgrade in _list_upgrades(index, options)]
        self._upgrades = sorted(upgrades, key=lambda upgrade: upgrade.cost / upgrade.gain)
        self.max_cost = sum(upgrade.cost for upgrade in upgrades)

    def solve(self, limit: float) -> dict[int, int]:
        """Return the index of the chosen option for each site that gets one, at a total cost of at most `limit`."""
        choices: dict[int, int] = {}
        remaining = math.inf if limit >= self.max_cost else limit
        for upgrade in self._upgrades:
            if choices.get(upgrade.site) == upgrade.source and upgrade.cost <= remaining:
                choices[upgrade.site] = upgrade.target
                remaining -= upgrade.cost
        return choices

    def sum_options(self, choices: dict[int, int]) -> Option:
        options = [self._sites[site][index] for site, index in choices.items()]
        return Option(sum(option.cost for option in options), sum(option.gain for option in options))

    def list_frontier(self) -> list[Option]:
        """Return the total cost and gain after each upgrade."""
        costs = accumulate(upgrade.cost for upgrade in self._upgrades)
        gains = accumulate(upgrade.gain for upgrade in self._upgrades)
        return list(map(Option, costs, gains, strict=True))


def _list_upgrades(site: int, options: Sequence[Option]) -> list[_Upgrade]:
    upgrades: list[_Upgrade] = []
    source, current = None, Option(0.0, 0.0)
    while steps := [
        _Upgrade(site, source, index, max(option.cost - current.cost, 0.0), option.gain - current.gain)
        for index, option in enumerate(options)
        if option.gain > current.gain and option.cost < math.inf
    ]:
        upgrades.append(best := min(steps, key=lambda step: (step.cost / step.gain, -step.gain)))
        source, current = best.target, options[best.target]
    return upgrades
