"""Checks that two results are as close as a numerics class guarantees."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnxgraft.catalogue.catalogue import Bound, Capability
from onnxgraft.equivalence.compare import EXACT, Tolerance, compare, compute_norm, compute_rms, iter_arrays
from onnxgraft.fuzzer.operator_traits import (
    APPROXIMATED_OPS,
    MASKABLE_OPS,
    RANDOM_OPS,
    TRANSCENDENTAL_OPS,
    has_operator,
)
from onnxgraft.fuzzer.oracle.masking import are_large_values_masks, restore_masks
from onnxgraft.fuzzer.oracle.noise_gain import NoiseGain
from onnxgraft.fuzzer.oracle.overflow import OverflowAnalysis, is_float_array
from onnxgraft.fuzzer.oracle.reference import Reference, find_rounded_values, is_pure_rounding
from onnxgraft.fuzzer.oracle.tracing import SessionFactory, Values
from onnxgraft.model.tensor import Array
from onnxgraft.runtimes import RunError

ERROR_FACTOR = 16  # a `rounding` rule's maximum error, relative to the original's
_DOUBLE_EPSILON = 1e-12  # float64 has no wider reference, and its kernels are imprecise
_PERTURBATION_COUNTS = (2, 6, 40)  # reference runs per round; a round follows only if mismatches remain
_ULPS = 4


class NumericsChecker:
    """Checks the numerics class of `capability` for the model `before` and its rewritten form `after`.

    `calibration` holds the feeds from which the rule's statistics were taken, and the values of `before` on them.
    """

    def __init__(
        self,
        capability: Capability,
        before: onnx.ModelProto,
        after: onnx.ModelProto,
        session_factory: SessionFactory,
        calibration: tuple[Values, Values] | None = None,
    ) -> None:
        self._numerics, self._bound = capability.numerics, capability.bound
        self._before, self._after, self._session_factory = before, after, session_factory
        self._reference: Reference | None = None
        self._calibration = calibration
        self._noise_gain: NoiseGain | None = None

    def find_violation(self, name: str, actual: Any, feeds: Values, traced: Values) -> str:
        """Describe how `actual` violates the class for the output `name`, or return "".

        `traced` holds the original's values on `feeds`.
        """
        expected = traced[name]
        if isinstance(expected, list) and isinstance(actual, list) and self._numerics != "exact":
            return compare(expected, actual).problem
        are_arrays = isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)
        if (
            not are_arrays
            or (expected.dtype, expected.shape) != (actual.dtype, actual.shape)
            or expected.dtype.kind in "OU"
        ):
            return compare(expected, actual, EXACT).problem
        if expected.tobytes() == actual.tobytes():
            return ""
        if self._numerics != "exact" and not self._depends_on_floats(name, feeds, traced):
            problem = compare(expected, actual, EXACT).problem
            return problem and f"{problem}; integers are exact in every class"
        if self._numerics == "lossy" and not self._has_bound(feeds, traced):
            return ""
        if self._numerics == "exact" and not self._has_float16_arithmetic(traced):
            # A transcendental function's last bit depends on the element's SIMD lane and on whether it is constant-
            # folded.
            tolerance = _ULPS * _get_epsilon(expected) * has_operator(self._before, TRANSCENDENTAL_OPS)
            problem = compare(expected, actual, Tolerance(rtol=tolerance, atol=tolerance / 2)).problem
            return problem and f"{problem}; the rule's class is exact"
        floats = [array for array in (*traced.values(), *feeds.values()) if is_float_array(array)]
        if self._bound and self._bound.inputs == "masked":
            actual = restore_masks(expected, actual)
        with np.errstate(all="ignore"):
            if self._is_within_l2(name, actual, feeds, traced):
                return ""
            mismatches, allowed_error = self._find_excess_errors(name, actual.astype(np.float64), feeds, traced, floats)
        if not mismatches.any():
            return ""
        position = tuple(int(index) for index in np.argwhere(mismatches)[0])
        return (
            f"differs in {mismatches.sum()} of {mismatches.size} elements; at {list(position)} "
            f"it is {actual[position]!s}, not {expected[position]!s} (within {allowed_error[position]:.2g})"
            f"{self._describe_l2(expected, actual)}"
        )

    def _depends_on_floats(self, name: str, feeds: Values, traced: Values) -> bool:
        """Return whether the value `name`, or one from whose elements it is computed, is floating-point."""
        graph = self._before.graph
        values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer} | feeds | traced
        ancestors = {name}
        for node in reversed(graph.node):
            if ancestors.intersection(node.output) and node.op_type not in ("Shape", "Size"):
                ancestors.update(filter(None, node.input))
                if any(attribute.HasField("g") for attribute in node.attribute):
                    return True
        return not all(array.dtype.kind in "biu" for other in ancestors for array in iter_arrays(values.get(other)))

    def _has_bound(self, feeds: Values, traced: Values) -> bool:
        """Return whether the capability has a bound that applies to `feeds`."""
        if not self._bound:
            return False
        if self._bound.inputs == "masked":
            return are_large_values_masks(self._before.graph, feeds, traced)
        if not self._calibration:
            return True
        is_finite = all(np.isfinite(array).all() for array in feeds.values() if is_float_array(array))
        return is_finite and (self._bound.inputs == "any" or feeds is self._calibration[0])

    def _is_within_l2(self, name: str, actual: Array, feeds: Values, traced: Values) -> bool:
        """Return whether the norm of the errors beyond `atol` and `rtol` is within the bound's `l2`."""
        bound, expected = self._bound, traced[name]
        if not bound or not bound.l2:
            return False
        expected = expected.astype(np.float64)
        element_bound = bound.atol + bound.rtol * np.where(np.isfinite(expected), np.abs(expected), 0)
        error_norm = np.linalg.norm(np.maximum(_compute_error(actual.astype(np.float64), expected) - element_bound, 0))
        limits = self._iter_l2_limits(name, bound.l2, feeds, traced)
        return bool(error_norm < np.inf) and any(error_norm <= limit for limit in limits)

    def _iter_l2_limits(self, name: str, l2: float, feeds: Values, traced: Values) -> Iterator[float]:
        """Yield the error norms that `l2` allows for the output `name`, the cheapest first.

        A calibrated rule may add constants for the scale of its samples, so their limits apply to smaller inputs too.
        """
        runs = [(feeds, traced, 1.0)]
        if self._calibration and self._calibration[0] is not feeds and (size := self._calibration[1][name].size):
            runs.append((*self._calibration, math.sqrt(traced[name].size / size)))
        for _, values, factor in runs:
            yield factor * l2 * compute_rms(values[name]) * math.sqrt(values[name].size)
        if len(runs) > 1:  # an activation may have hidden that scale in the samples' output
            scale = max((compute_rms(array) for array in runs[1][1].values() if is_float_array(array)), default=0)
            yield l2 * scale * math.sqrt(traced[name].size)
        self._noise_gain = self._noise_gain or NoiseGain(self._before, feeds, traced, self._session_factory)
        for inputs, values, factor in runs:
            yield factor * self._noise_gain.estimate_error_norm(name, l2, inputs, values)

    def _describe_l2(self, expected: Array, actual: Array) -> str:
        """Return a message suffix with the relative L2 error, if the bound has `l2` and that error is defined."""
        if not self._bound or not self._bound.l2 or not (norm := compute_norm(expected)):
            return ""
        with np.errstate(all="ignore"):
            error = np.linalg.norm(_compute_error(actual.astype(np.float64), expected.astype(np.float64))) / norm
        return f"; its relative L2 error is {error:.2g}, and the bound's l2 is {self._bound.l2:g}"

    def _has_float16_arithmetic(self, traced: Values) -> bool:
        """Return whether the original computes in 16 bits, where onnxruntime may skip rounding between operators."""
        return any(
            is_float_array(traced.get(name)) and traced[name].itemsize == 2
            for name in find_rounded_values(self._before.graph)
        )

    def _find_excess_errors(
        self, name: str, actual: Array, feeds: Values, traced: Values, floats: list[Array]
    ) -> tuple[Array, Array]:
        """Return which elements of `actual` exceed their allowed error, and that error."""
        expected, bound = traced[name].astype(np.float64), self._bound or Bound()
        epsilon = _get_epsilon(traced[name])
        magnitude = np.where(np.isfinite(expected), np.abs(expected), 0)
        min_error, bound_error = epsilon * (magnitude + compute_rms(traced[name])), bound.atol + bound.rtol * magnitude
        allowed_error = ERROR_FACTOR / 2 * min_error + bound_error
        mismatches = ~(
            (expected == actual)
            | (np.abs(actual - expected) <= allowed_error)
            | (np.isnan(expected) & np.isnan(actual))
        )
        if not mismatches.any():
            return np.asarray(mismatches), allowed_error
        has_attention = any(has_operator(model, MASKABLE_OPS) for model in (self._before, self._after))
        overflow = OverflowAnalysis(self._before.graph, feeds, traced, has_attention)
        if overflow.has_overflow() or overflow.has_underflow():
            return np.zeros_like(mismatches), allowed_error
        if overflow.is_nan_unspecified():
            mismatches &= ~np.isnan(expected)
        if epsilon and any(has_operator(model, APPROXIMATED_OPS) for model in (self._before, self._after)):
            min_error = min_error + max(epsilon, 1e-7) * max(1, *map(compute_rms, floats))
        try:
            self._reference = self._reference or Reference(self._before, feeds, traced, self._session_factory)
            runs = (run[name].astype(np.float64) for run in self._reference.iter_runs(feeds, traced))
            if (reference := next(runs)).shape != expected.shape:
                return np.zeros_like(mismatches), allowed_error
            if (
                has_operator(self._before, RANDOM_OPS)
                and _compute_error(next(self._reference.iter_runs(feeds, traced))[name], reference).any()
            ):
                return np.asarray(mismatches), np.asarray(allowed_error)  # randomness is not rounding error
            errors = [_compute_error(expected, reference)]
            for run_count in (0,) if is_pure_rounding(self._after.graph) else _PERTURBATION_COUNTS:
                errors += (
                    _compute_error(run, reference) for run in islice(runs, run_count) if run.shape == reference.shape
                )
                original_error = np.max(errors, axis=0)
                allowed_error = (
                    ERROR_FACTOR * (original_error + min_error + (compute_rms(original_error) if epsilon else 0))
                    + bound_error
                )
                mismatches &= ~(np.abs(actual - reference) <= allowed_error) & (allowed_error < np.inf)
                if not mismatches.any():
                    break
        except RunError:
            allowed_error = ERROR_FACTOR * min_error + bound_error
            mismatches &= ~(np.abs(actual - expected) <= allowed_error)
        return np.asarray(mismatches), np.asarray(allowed_error)


def _get_epsilon(array: Array) -> float:
    return max(float(ml_dtypes.finfo(array.dtype).eps), _DOUBLE_EPSILON) if is_float_array(array) else 0.0


def _compute_error(run: Array, reference: Array) -> Array:
    """Return the absolute error of `run` against `reference`, which is infinite where only one is NaN."""
    agree = (run == reference) | (np.isnan(run) & np.isnan(reference))
    return np.asarray(np.where(agree, 0, np.nan_to_num(np.abs(run - reference), nan=np.inf, posinf=np.inf)))
