"""Checks a result on a device that computes in 16 bits, against the outputs that the CPU gives."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onnx import helper

from onnxgraft.equivalence.compare import compare, is_float, iter_arrays
from onnxgraft.equivalence.inputs.generator import InputSet
from onnxgraft.equivalence.interface import get_output_specs
from onnxgraft.equivalence.recording import describe_error
from onnxgraft.equivalence.runner import ModelRunner
from onnxgraft.equivalence.verification import Binding, OutputError, Verification
from onnxgraft.model.graph import Model
from onnxgraft.runtimes import Feeds, OutOfMemoryError, RunError, TimedOutError, UnavailableError

MAX_DEVICE_ERROR = 0.03  # the relative L2 error of an output that 16-bit arithmetic may cause
_MAX_ERROR_RATIO = 2  # above that error, the result's over the original's on the same device
_MAX_RUN_COUNT = 4

Runs = Sequence[tuple[InputSet, list[Any]]]  # inputs, and the outputs on the CPU


@dataclass
class _Measurement:
    errors: dict[str, OutputError] = field(default_factory=dict)
    run_count: int = 0
    backend: str = ""
    failure: RunError | None = None

    @property
    def error(self) -> float:
        """The relative L2 error of the worst output; infinite if the model did not run."""
        return math.inf if self.failure else max((error.relative_l2 for error in self.errors.values()), default=0.0)

    @property
    def is_inconclusive(self) -> bool:
        return isinstance(self.failure, TimedOutError | OutOfMemoryError | UnavailableError)

    def describe(self) -> str:
        if self.failure:
            return f"does not run ({describe_error(self.failure)})"
        return f"has a relative L2 error of {self.error:.2g}"


def check_on_device(
    original: ModelRunner, original_runs: Runs, result: ModelRunner, result_runs: Runs, timeout_seconds: float
) -> Verification:
    """Run `result` on its backend and, only if it is inaccurate there, `original` too, within `timeout_seconds`.

    The status is "failed" for a defect that `original` does not have there, and "unverified" for one that it has too.
    """
    start_time = time.monotonic()
    deadline = start_time + timeout_seconds
    actual = _measure_error(result, result_runs[:_MAX_RUN_COUNT], start_time + timeout_seconds / 3, deadline)
    bindings = tuple(Binding(input_set.dims, input_set.note) for input_set, _ in result_runs[: actual.run_count])
    report = Verification(
        "verified",
        errors=actual.errors,
        bindings=bindings,
        backend=actual.backend,
        method="outputs" if bindings else "none",
    )
    if actual.error <= MAX_DEVICE_ERROR:
        return report
    report = replace(report, status="unverified", reason=f"the result {actual.describe()}")
    expected = actual
    if not actual.is_inconclusive:
        expected = _measure_error(
            original, original_runs[: actual.run_count + bool(actual.failure)], deadline, deadline
        )
        report = replace(report, reason=f"{report.reason}, and the original {expected.describe()}")
    if isinstance(expected.failure, TimedOutError):
        subject = (
            "the result did not finish"
            if expected is actual
            else f"the result {actual.describe()}, and the original did not finish"
        )
        return replace(report, reason=f"{subject} within {timeout_seconds:g} s", advice="raise --device-timeout")
    is_regression = not expected.is_inconclusive and actual.error > _MAX_ERROR_RATIO * expected.error
    return replace(report, status="failed") if is_regression else report


def _measure_error(runner: ModelRunner, runs: Runs, last_start_time: float, deadline: float) -> _Measurement:
    """Compare `runs` in order. After the first, none starts past `last_start_time`. All work stops at `deadline`."""
    measurement, worker = _Measurement(), runner.worker
    names = [spec.name for spec in get_output_specs(runner.model)]
    try:
        while measurement.run_count < len(runs):
            # Such devices compile for static shapes, so the model is loaded again when the shapes change.
            shapes = _get_shapes(runs[measurement.run_count][0].feeds)
            worker.timeout = max(deadline - time.monotonic(), 0)
            with runner.load(partial(_declare_input_shapes, shapes=shapes), optimize=True) as session:
                measurement.backend = str(session.info)
                for input_set, expected_outputs in runs[measurement.run_count :]:
                    if _get_shapes(input_set.feeds) != shapes:
                        break
                    worker.timeout = max(deadline - time.monotonic(), 0)
                    _add_errors(measurement.errors, names, expected_outputs, session.run(input_set.feeds))
                    measurement.run_count += 1
                    if time.monotonic() > last_start_time:
                        return measurement
    except RunError as error:
        if not (isinstance(error, TimedOutError) and measurement.run_count and last_start_time < deadline):
            measurement.failure = error
    return measurement


def _get_shapes(feeds: Feeds) -> dict[str, tuple[int, ...]]:
    return {name: feed.shape for name, feed in feeds.items() if hasattr(feed, "shape")}


def _declare_input_shapes(model: Model, shapes: dict[str, tuple[int, ...]]) -> None:
    for value in model.graph.inputs:
        if value.name in shapes and value.declared and value.declared.type.HasField("tensor_type"):
            dtype = value.declared.type.tensor_type.elem_type
            value.declared = helper.make_tensor_value_info(value.name, dtype, shapes[value.name])


def _add_errors(errors: dict[str, OutputError], names: Sequence[str], expected: list[Any], actual: list[Any]) -> None:
    """Merge one run's errors into `errors`. Integers, which rounding may flip, count only if no float exists."""
    has_floats = [any(is_float(array.dtype) for array in iter_arrays(output)) for output in expected]
    for name, before, after, has_float in zip(names, expected, actual, has_floats, strict=True):
        if has_float or not any(has_floats):
            difference = compare(before, after)
            error = OutputError(difference.absolute, difference.relative)
            error.sums.add(before, after)
            errors[name] = errors[name].merge(error) if name in errors else error
