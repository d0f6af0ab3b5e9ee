"""Predicts the squared error of a set of choices, and corrects itself with each whole model that is measured."""

from collections.abc import Mapping, Sequence
from statistics import median

from onnxgraft.precision.knapsack import Knapsack, Option

_SWEEP_COUNT = 30
_MIN_COST = 1e-16


class ErrorModel:
    """Squared errors add, but the `options` of each site hold estimates from a single batch."""

    def __init__(self, options: Sequence[Sequence[Option]]) -> None:
        self._options = options
        self._observations: list[tuple[list[tuple[int, int]], float]] = []

    def observe(self, choices: Mapping[int, int], squared_error: float) -> None:
        """Record that `choices`, an option's index for each site's index, gave `squared_error`."""
        self._observations.append((list(choices.items()), max(squared_error, _MIN_COST)))

    def create_knapsack(self) -> Knapsack:
        """Return the problem with costs that explain every observation, by iterative proportional fitting.

        The difference between two models thus falls on the choices in which they differ. A choice that was never tried
        is scaled like the median one that was.
        """
        estimates = {key: self._get_estimate(key) for keys, _ in self._observations for key in keys}
        costs = dict(estimates)
        for _ in range(_SWEEP_COUNT):
            for keys, squared_error in self._observations:
                factor = squared_error / sum(costs[key] for key in keys)
                costs |= {key: costs[key] * factor for key in keys}
        scale = median(costs[key] / estimates[key] for key in costs) if costs else 1
        return Knapsack(
            [
                [Option(costs.get((site, index), option.cost * scale), option.gain) for index, option in enumerate(row)]
                for site, row in enumerate(self._options)
            ]
        )

    def create_pessimistic_knapsack(self) -> Knapsack:
        """Return the problem with all estimates scaled by the most that any observation exceeded its own.

        Errors that do not add, such as rare clipping, can mislead the fit of single choices.
        """
        scale = max(error / sum(map(self._get_estimate, keys)) for keys, error in self._observations)
        return Knapsack([[Option(option.cost * scale, option.gain) for option in row] for row in self._options])

    def _get_estimate(self, key: tuple[int, int]) -> float:
        """A choice that seemed exact must still be able to explain an error."""
        return max(self._options[key[0]][key[1]].cost, _MIN_COST)
