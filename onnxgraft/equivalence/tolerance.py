"""The tolerance for each value of one model."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np

from onnxgraft.equivalence.compare import (
    EXACT,
    Difference,
    Tolerance,
    compare,
    compute_rms,
    get_rounding_tolerance,
    is_float,
    iter_arrays,
)


@dataclass(frozen=True)
class LossyBound:
    """The error, on top of rounding, that a lossy rewrite may cause in `outputs`. The terms are those of `Bound`."""

    atol: float
    rtol: float
    outputs: frozenset[str]  # the graph outputs that depend on a rewritten value
    l2: float = 0.0


@dataclass(frozen=True)
class TolerancePolicy:
    explicit: Tolerance | None  # the user's tolerance, which replaces all others
    precision: np.dtype[Any] | None  # the coarsest dtype that the original computes in
    is_deep: bool  # whether the errors of many operations accumulate
    bound: LossyBound | None = None
    strict_names: frozenset[str] = frozenset()  # the values to which `bound` does not apply
    typical_rms: Mapping[str, float] = field(default_factory=dict)  # of each output, over all input sets

    def compare(self, name: str, expected: Any, actual: Any, noisy: Sequence[Any] = ()) -> Difference:
        """Compare `actual` with `expected` for the value `name`. `noisy` is as in `compare`."""
        first = next(iter_arrays(expected), None)
        tolerance = EXACT if first is None else self.get_tolerance(first.dtype, name)
        if (
            tolerance.l2
            and isinstance(expected, np.ndarray)
            and 0 < (rms := compute_rms(expected)) < self.typical_rms.get(name, 0)
        ):
            # A small output can cancel to near 0 on one input set, while its error does not.
            tolerance = replace(tolerance, l2=tolerance.l2 * self.typical_rms[name] / rms)
        return compare(expected, actual, tolerance, noisy)

    def get_tolerance(self, dtype: np.dtype[Any], name: str = "") -> Tolerance:
        """Return the tolerance for the value `name` of `dtype`; without `name`, the largest for any value."""
        if not is_float(dtype):
            return EXACT
        if self.explicit:
            return self.explicit
        tolerance = get_rounding_tolerance(dtype)
        if self.precision is not None:
            coarsest = get_rounding_tolerance(self.precision)
            factor = 1 if not self.is_deep else 2 if self.precision.itemsize == 2 else 4
            accumulated = Tolerance(coarsest.rtol * factor, coarsest.stol * factor, coarsest.atol)
            tolerance = Tolerance(*map(max, astuple(tolerance), astuple(accumulated), strict=True))
        if self.bound is None or name in self.strict_names:
            return tolerance
        bound = self.bound
        return Tolerance(tolerance.rtol + bound.rtol, tolerance.stol, tolerance.atol + bound.atol, bound.l2)
