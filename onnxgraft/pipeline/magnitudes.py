"""The largest magnitude of each value on sample inputs, for the rules and validators of a 16-bit target."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from onnxgraft.model.graph import Value
from onnxgraft.model.tensor import Array


class Magnitudes:
    """Answers `stat(x, "absmax")` by value name. `measure` is called once, at the first query."""

    def __init__(self, measure: Callable[[], Mapping[str, float]]) -> None:
        self._measure = measure
        self.recorded: dict[str, float] | None = None  # what `record_statistic` has read; None before its first call

    @cached_property
    def _by_name(self) -> Mapping[str, float]:
        return self._measure()

    def get_statistic(self, value: Value, kind: str, axis: int | None) -> Array | None:
        if kind != "absmax" or axis is not None or value.name not in self._by_name:
            return None
        return np.array([self._by_name[value.name]], np.float32)

    def record_statistic(self, value: Value, kind: str, axis: int | None) -> Array | None:
        """As `get_statistic`, and add the answer to `recorded`, from which a config replays the rewrite."""
        self.recorded = self.recorded or {}
        if (statistic := self.get_statistic(value, kind, axis)) is not None:
            self.recorded[value.name] = statistic.item()
        return statistic
