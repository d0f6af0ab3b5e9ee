"""Run a result on the recorded input sets, and decide whether it is equivalent to the original."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from onnxgraft.equivalence.compare import (
    Difference,
    Tolerance,
    compute_rms,
    is_float,
    is_vacuous,
    iter_arrays,
)
from onnxgraft.equivalence.inputs.generator import InputSet
from onnxgraft.equivalence.interface import get_output_specs
from onnxgraft.equivalence.recording import Recording, describe_error
from onnxgraft.equivalence.rounding import trace_rounding
from onnxgraft.equivalence.runner import ModelRunner
from onnxgraft.equivalence.segments.comparison import SegmentComparison, sample_noisy_outputs
from onnxgraft.equivalence.segments.cutting import find_ancestors
from onnxgraft.equivalence.tolerance import LossyBound, TolerancePolicy
from onnxgraft.equivalence.verification import Binding, OutputError, Verification
from onnxgraft.model.graph import Model
from onnxgraft.runtimes import OutOfMemoryError, RunError, UnavailableError, UnsupportedError

_DEVICE_PRECISIONS = {"f16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}


class ModelComparison:
    """Compares `result` with the `recording` of `original`."""

    def __init__(
        self,
        original: ModelRunner,
        result: ModelRunner,
        recording: Recording,
        explicit: Tolerance | None,
        bound: LossyBound | None,
        report_progress: Callable[[str], None],
    ) -> None:
        self._original, self._result, self._runs = original, result, recording.runs
        self._report_progress = report_progress
        self._rounding = trace_rounding(original.model)
        precision = _DEVICE_PRECISIONS.get(recording.precision, self._rounding.precision)
        strict_names = _find_strict_names(original.model, bound) if bound else frozenset()
        self._names = [spec.name for spec in get_output_specs(original.model)]
        typical_rms = self._measure_typical_rms() if bound and bound.l2 else {}
        self._policy = TolerancePolicy(explicit, precision, self._rounding.is_deep, bound, strict_names, typical_rms)
        self.is_unsupported = False  # whether the runtime lacks an operator or kernel of the result
        dtypes = {array.dtype for _, outputs in self._runs for array in iter_arrays(outputs)}
        self._report = Verification(
            "verified",
            tolerances={dtype.name: self._policy.get_tolerance(dtype) for dtype in sorted(dtypes, key=str)},
            bindings=tuple(Binding(input_set.dims, input_set.note) for input_set, _ in self._runs),
            backend=recording.backend,
        )

    def run(self, foreign_ok: bool) -> Verification:
        self._report_progress("running the result")
        actual_outputs, binding_suffix = [], ""
        try:
            with self._result.load() as session:
                for index, (input_set, _) in enumerate(self._runs):
                    binding_suffix = self._format_binding(index)
                    actual_outputs.append(session.run(input_set.feeds))
        except RunError as error:
            self.is_unsupported = isinstance(error, UnsupportedError)
            is_environmental = isinstance(error, OutOfMemoryError | UnavailableError)
            is_environmental |= foreign_ok and self.is_unsupported
            reason = f"the result does not run here{binding_suffix}: {describe_error(error)}"
            return replace(self._report, status="unverified" if is_environmental else "failed", reason=reason)

        table = [
            [*map(self._policy.compare, self._names, expected, actual, strict=True)]
            for (_, expected), actual in zip(self._runs, actual_outputs, strict=True)
        ]
        errors = {
            name: OutputError(
                max(difference.absolute for difference in column), max(difference.relative for difference in column)
            )
            for name, column in zip(self._names, zip(*table, strict=True), strict=True)
        }
        for (_, expected), actual in zip(self._runs, actual_outputs, strict=True):
            for name, before, after in zip(self._names, expected, actual, strict=True):
                errors[name].sums.add(before, after)
        self._report = replace(self._report, errors=errors, method="outputs")
        differing = [index for index, row in enumerate(table) if any(difference.problem for difference in row)]
        if differing:
            return self._explain_difference(
                differing, actual_outputs, self._describe_mismatch(differing[0], table[differing[0]])
            )
        if all(is_vacuous(outputs) for _, outputs in self._runs):
            reason = "every output of the original is empty, NaN or infinite, so the comparison is vacuous"
            return replace(self._report, status="unverified", reason=reason)
        return self._compare_before_discontinuities()

    def _measure_typical_rms(self) -> dict[str, float]:
        """Return, for each float output, the median over the input sets of its root mean square."""
        rms_values: dict[str, list[float]] = {}
        for _, outputs in self._runs:
            for name, output in zip(self._names, outputs, strict=True):
                if isinstance(output, np.ndarray) and output.size and is_float(output.dtype):
                    rms_values.setdefault(name, []).append(compute_rms(output))
        return {name: float(np.median(values)) for name, values in rms_values.items()}

    def _compare_before_discontinuities(self) -> Verification:
        """Compare the segments upstream of an ArgMax, Round or the like, which can mask a defect in its input."""
        if self._policy.explicit or self._policy.bound or not self._rounding.discontinuities:
            return self._report
        self._report_progress("comparing intermediate values")
        segments = self._create_segment_comparison([input_set for input_set, _ in self._runs[:2]])
        try:
            problem = segments.find_mismatch(before=self._rounding.discontinuities)
        except RunError:
            return self._report
        report = replace(self._report, method="outputs and pieces", segment_error=segments.max_error)
        report = report if segments.segment_count else self._report
        return replace(report, status="failed", reason=problem) if problem else report

    def _explain_difference(self, differing: list[int], actual_outputs: list[list[Any]], problem: str) -> Verification:
        """Classify the mismatches at the indices `differing`: amplified rounding passes if every segment agrees."""
        failed = replace(self._report, status="failed", reason=problem)
        if self._policy.explicit or any(
            _is_all_finite(self._runs[n][1]) and not _is_all_finite(actual_outputs[n]) for n in differing
        ):
            return failed
        input_sets = [self._runs[index][0] for index in differing]
        if names := self._find_directly_compared_outputs():
            self._report_progress("measuring the original's own rounding noise")
            noisy = sample_noisy_outputs(self._original, [input_set.feeds for input_set in input_sets])
            if not noisy:
                return failed
            for index, samples in zip(differing, noisy, strict=True):
                row = [
                    *map(
                        self._policy.compare,
                        self._names,
                        self._runs[index][1],
                        actual_outputs[index],
                        samples,
                        strict=True,
                    )
                ]
                row = [entry if name in names else Difference() for name, entry in zip(self._names, row, strict=True)]
                if any(difference.problem for difference in row):
                    return replace(failed, reason=self._describe_mismatch(index, row))
        self._report_progress("comparing intermediate values")
        segments = self._create_segment_comparison(input_sets)
        try:
            if mismatch := segments.find_mismatch():
                return replace(failed, reason=mismatch, method="pieces")
        except RunError as error:
            return replace(failed, reason=f"{problem}; comparing intermediate values failed: {describe_error(error)}")
        if segments.noisy_value:
            reason = (
                f"rounding alone changes '{segments.noisy_value}' completely, and the models share no values near it"
            )
            return replace(self._report, status="unverified", reason=reason, method="pieces")
        reason = f"rounding alone changes this model's output; all {segments.segment_count} rewritten segments agree"
        return replace(self._report, reason=reason, method="pieces", segment_error=segments.max_error)

    def _find_directly_compared_outputs(self) -> set[str]:
        """Return the outputs that must agree within rounding noise, even if every segment agrees.

        A discontinuous operator exempts all outputs, or under a lossy bound only those downstream of it.
        """
        discontinuities = set(self._rounding.discontinuities)
        if not self._policy.bound:
            return set() if discontinuities else set(self._names)
        graph = self._original.model.graph
        return {
            info.name
            for info, value in zip(graph.output_infos, graph.outputs, strict=True)
            if discontinuities.isdisjoint(find_ancestors([value], ())[0])
        }

    def _create_segment_comparison(self, input_sets: Sequence[InputSet]) -> SegmentComparison:
        return SegmentComparison(self._original, self._result, input_sets, replace(self._policy, is_deep=False))

    def _describe_mismatch(self, index: int, row: Sequence[Difference]) -> str:
        name, problem = next(
            (name, difference.problem) for name, difference in zip(self._names, row, strict=True) if difference.problem
        )
        return f"the output '{name}' {problem}{self._format_binding(index)}"

    def _format_binding(self, index: int) -> str:
        return f" ({binding})" if (binding := str(self._report.bindings[index])) else ""


def _find_strict_names(model: Model, bound: LossyBound) -> frozenset[str]:
    """Return the outputs of `model` that `bound` does not cover, and all values upstream of those."""
    graph = model.graph
    outputs = {info.name: value for info, value in zip(graph.output_infos, graph.outputs, strict=True)}
    strict_outputs = {name: value for name, value in outputs.items() if name not in bound.outputs}
    nodes = find_ancestors(list(strict_outputs.values()), ())[0]
    return frozenset({*strict_outputs, *(value.name for node in nodes for value in node.outputs)} - bound.outputs)


def _is_all_finite(outputs: list[Any]) -> bool:
    return all(np.isfinite(array).all() for array in iter_arrays(outputs) if is_float(array.dtype))
