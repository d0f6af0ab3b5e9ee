"""What a precision search may lose, and how that loss is measured."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

from onnxgraft.equivalence.compare import is_float
from onnxgraft.equivalence.interface import TensorSpec
from onnxgraft.equivalence.metrics import ErrorSums
from onnxgraft.errors import InputError, format_suggestion

Outputs = Mapping[str, Any]  # of one run, by name
MetricFunction = Callable[[Outputs, Outputs], float]  # of the original's and the result's outputs; 0 is best

METRICS: dict[str, Callable[[ErrorSums], float]] = {
    "l2": lambda sums: sums.relative_l2,
    "cosine": lambda sums: 1 - sums.cosine,
    "top1": lambda sums: 1 - sums.top1_agreement,
}


# Samples tend to be more alike than later inputs are, so the margin of a norm does not shrink with their number.
_NORM_MARGIN = 1  # standard deviations between runs
_RATE_MARGIN = 2  # standard errors, for a metric that may be as coarse as right or wrong in one run
_ASSUMED_SPREAD = 0.1  # the standard deviation between runs, relative to the error, if there is only one


class Measurement(NamedTuple):
    error: float
    upper_bound: float  # on the error that more batches of the same kind would show; this must fit the budget
    sums: dict[str, ErrorSums]  # by output; empty if the model does not run


@dataclass(frozen=True)
class Budget:
    max_error: float | None  # None applies every candidate
    metric: str | MetricFunction
    outputs: tuple[str, ...]

    @property
    def metric_name(self) -> str:
        return self.metric if isinstance(self.metric, str) else getattr(self.metric, "__name__", "a function")

    def estimate_l2(self, error: float) -> float:
        """Return the relative L2 error that roughly corresponds to `error` in this metric."""
        return math.sqrt(2 * error) if self.metric == "cosine" else error

    def measure(self, runs: Iterable[tuple[Outputs, Outputs]]) -> Measurement:
        """Measure `runs` of expected and actual outputs.

        A built-in metric gives the error of the worst output over all runs, and a function its mean over the runs.
        """
        totals, run_errors = {name: ErrorSums() for name in self.outputs}, list[float]()
        for expected, actual in runs:
            sums = {name: ErrorSums() for name in self.outputs}
            for name in self.outputs:
                sums[name].add(expected[name], actual[name])
                totals[name] += sums[name]
            if isinstance(self.metric, str):
                run_errors.append(max(map(METRICS[self.metric], sums.values())))
            else:
                selected = ({name: run[name] for name in sums} for run in (expected, actual))
                run_errors.append(float(self.metric(*selected)))
        is_builtin = isinstance(self.metric, str)
        error = max(map(METRICS[str(self.metric)], totals.values())) if is_builtin else fmean(run_errors)
        if not math.isfinite(error):
            return Measurement(math.inf, math.inf, totals)
        finite_errors = list(filter(math.isfinite, run_errors))  # a run whose expected output is 0 has no scale
        spread = stdev(finite_errors) if len(finite_errors) > 1 else _ASSUMED_SPREAD * error
        margin = _NORM_MARGIN if self.metric in ("l2", "cosine") else _RATE_MARGIN / math.sqrt(len(run_errors))
        return Measurement(error, error + margin * spread, totals)


def create_budget(
    max_error: float | None, metric: str | MetricFunction, names: Sequence[str], specs: Sequence[TensorSpec]
) -> Budget:
    """Validate the options against the output `specs`. Without `names`, all outputs that suit `metric` are measured."""
    if max_error is not None and not 0 <= max_error < math.inf:
        raise InputError(f"max_error must be finite and non-negative, but is {max_error}")
    if not callable(metric) and metric not in METRICS:
        raise InputError(f"unknown metric '{metric}'; choose {', '.join(METRICS)}")
    all_names = [spec.name for spec in specs]
    for name in names:
        if name not in all_names:
            raise InputError(
                f"the model has no output '{name}'{format_suggestion(name, all_names) or f'; it has {all_names}'}"
            )
    takes_labels = callable(metric) or metric == "top1" or max_error is None
    outputs = names or [spec.name for spec in specs if takes_labels or is_float(spec.dtype)]
    if not outputs:
        raise InputError(f"the model has no floating-point output for the metric {metric}; use --metric top1")
    return Budget(max_error, metric, tuple(outputs))
