"""Compare two values: container kind, shape, dtype, the positions of NaN and infinity, and the elements."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from onnxgraft.model.tensor import Array

MASK_MAGNITUDE = 1e8  # a magnitude from this up represents infinity, and is excluded from a tensor's scale
HALF_MASK_MAGNITUDE = 9e3  # the same for 16-bit floats
_RELATIVE_TOLERANCES = {"float64": 1e-10, "float32": 3e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
_NOISE_FACTOR = 2
_NOISE_DOMINATED_ERROR = 0.02  # mean relative error
_SCALE_SAMPLE_COUNT = 2**14  # elements that estimate a scale


@dataclass(frozen=True)
class Tolerance:
    """An element passes if `|actual - expected| <= atol + rtol * |expected| + stol * estimate_scale(expected)`.

    A tensor also passes if the norm of its errors beyond that is at most `l2` times the norm of `expected`.
    """

    rtol: float = 0.0
    stol: float = 0.0
    atol: float = 0.0
    l2: float = 0.0

    def __str__(self) -> str:
        terms = {"": self.atol, " * |value|": self.rtol, " * scale": self.stol, " * norm": self.l2}
        return " + ".join(f"{factor:.3g}{unit}" for unit, factor in terms.items() if factor > 1e-30) or "exact"


EXACT = Tolerance()


@dataclass(frozen=True)
class Difference:
    problem: str = ""  # empty if the two agree
    absolute: float = 0.0  # the largest error among the elements that are finite in both
    relative: float = 0.0  # the largest error over `|expected| + scale`
    is_noise_dominated: bool = False  # it passes only because rounding noise is comparable to the values


def is_float(dtype: DTypeLike) -> bool:
    return "float" in np.dtype(dtype).name or np.dtype(dtype).kind == "c"


def get_rounding_tolerance(dtype: DTypeLike) -> Tolerance:
    """Return the error that reordering the operations of a well-conditioned computation in `dtype` may cause."""
    if not is_float(dtype):
        return EXACT
    info = ml_dtypes.finfo(dtype)
    relative = _RELATIVE_TOLERANCES.get(info.dtype.name, float(info.eps))
    return Tolerance(relative, relative, 2 * float(info.smallest_subnormal) if info.bits <= 16 else float(info.tiny))


def estimate_scale(array: Array) -> float:
    """Return the magnitude of a typical element of `array`, which bounds the error of one that cancels to near 0.

    It is the root mean square, lowered where large elements (a mask, pixels beside scores) would dominate small ones.
    """
    flat = np.ravel(array)
    if flat.size > _SCALE_SAMPLE_COUNT:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_SCALE_SAMPLE_COUNT)]
    magnitudes = np.abs(_widen_array(flat))
    magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < MASK_MAGNITUDE)]
    if not magnitudes.size:
        return 0.0
    rms = math.sqrt(np.mean(np.square(magnitudes, dtype=np.float64)))
    return min(rms, max(16 * float(np.quantile(magnitudes, 0.25)), rms / 100))


def compute_rms(array: Array) -> float:
    """Return the root mean square of the elements of `array` that are finite and not masks."""
    magnitudes = _list_unmasked_magnitudes(array)
    return float(np.sqrt(magnitudes @ magnitudes / magnitudes.size)) if magnitudes.size else 0.0


def compute_norm(array: Array) -> float:
    """Return the L2 norm of the finite elements of `array`."""
    return float(np.linalg.norm(np.asarray(array, np.float64)[np.isfinite(array)]))


def _list_unmasked_magnitudes(array: Array) -> Array:
    magnitudes = np.abs(np.asarray(array, np.complex128 if array.dtype.kind == "c" else np.float64))
    return np.asarray(magnitudes[magnitudes < (MASK_MAGNITUDE if array.itemsize > 2 else HALF_MASK_MAGNITUDE)])


def compare(expected: Any, actual: Any, tolerance: Tolerance | None = None, noisy: Sequence[Any] = ()) -> Difference:
    """Compare tensors, sequences, maps or optionals. `tolerance` applies to floats, and defaults to their dtype's.

    `noisy` holds samples of `expected` that differ from it by rounding alone. Errors also pass if they are no more
    numerous than the errors in those samples, and at most twice as large.
    """
    if _describe_kind(expected) != _describe_kind(actual):
        return Difference(f"is {_describe_kind(actual)}, not {_describe_kind(expected)}")
    if expected is None:
        return Difference()
    if not isinstance(expected, list | dict):
        return _compare_arrays(np.asarray(expected), np.asarray(actual), tolerance, noisy)
    if isinstance(expected, dict):
        if expected.keys() != actual.keys():
            return Difference(f"has the keys {sorted(actual)}, not {sorted(expected)}")
        expected, actual = [np.array([mapping[key] for key in expected]) for mapping in (expected, actual)]
        return compare(
            expected, actual, tolerance or get_rounding_tolerance(np.float32)
        )  # runtimes widen a map's floats
    noisy = [sample for sample in noisy if _describe_kind(sample) == _describe_kind(expected)]
    differences = [
        compare(element, actual[i], tolerance, [sample[i] for sample in noisy]) for i, element in enumerate(expected)
    ]
    return Difference(
        next((f"item {i} {difference.problem}" for i, difference in enumerate(differences) if difference.problem), ""),
        max((difference.absolute for difference in differences), default=0.0),
        max((difference.relative for difference in differences), default=0.0),
        any(difference.is_noise_dominated for difference in differences),
    )


def iter_arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, list):
        for element in value:
            yield from iter_arrays(element)
    elif value is not None:
        yield np.array(list(value.values())) if isinstance(value, dict) else np.asarray(value)


def is_vacuous(value: Any) -> bool:
    """Whether `value` has no finite element, so that equality with it is no evidence."""
    return not any(np.isfinite(a).any() if is_float(a.dtype) else a.size for a in iter_arrays(value))


def _describe_kind(value: Any) -> str:
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return "absent" if value is None else "a map" if isinstance(value, dict) else "a tensor"


def _widen_array(array: Array) -> Array:
    return array if array.dtype.kind in "fc" and array.itemsize >= 4 else array.astype(np.float32)


def _compare_arrays(expected: Array, actual: Array, tolerance: Tolerance | None, noisy: Sequence[Any]) -> Difference:
    if expected.dtype != actual.dtype and not {expected.dtype.kind, actual.dtype.kind} <= {"O", "U"}:
        return Difference(f"has type {actual.dtype}, not {expected.dtype}")
    if expected.shape != actual.shape:
        return Difference(f"has shape {list(actual.shape)}, not {list(expected.shape)}")
    unequal = np.ravel(expected != actual)
    if not unequal.any():
        return Difference()
    if expected.dtype.kind in "OU":
        return Difference(_describe_mismatch(expected, actual, unequal, int(unequal.argmax())))

    expected_values, scale = _widen_array(expected).ravel(), estimate_scale(expected)
    with np.errstate(all="ignore"):
        error = _compute_errors(expected, actual)
        allowed = (tolerance or get_rounding_tolerance(expected.dtype)) if is_float(expected.dtype) else EXACT
        magnitude = np.abs(expected_values)
        magnitude[~np.isfinite(magnitude)] = 0
        excess = error - (allowed.rtol * magnitude + (allowed.atol + allowed.stol * scale))
        error[error == np.inf] = 0
        ratios = error / (magnitude + (scale or 1))
        absolute, relative = float(error.max()), float(ratios.max())
        mismatches = excess > 0
        if allowed.l2:
            max_norm = allowed.l2 * np.linalg.norm(_list_unmasked_magnitudes(expected))
            mismatches &= np.linalg.norm(excess[mismatches].astype(np.float64)) > max_norm
        if not mismatches.any() or _is_within_noise(excess[mismatches], expected, noisy):
            return Difference(
                "",
                absolute,
                relative,
                is_noise_dominated=bool(
                    mismatches.any() and ratios[mismatches].sum() > _NOISE_DOMINATED_ERROR * mismatches.size
                ),
            )
    return Difference(_describe_mismatch(expected, actual, mismatches, int(excess.argmax())), absolute, relative)


def _compute_errors(expected: Array, actual: Array) -> Array:
    """Return flat absolute errors, infinite where only one of `expected` and `actual` is NaN or infinite."""
    if not is_float(expected.dtype):  # large integers that differ can be equal as floats
        distance = np.abs(expected.astype(np.float64) - actual.astype(np.float64))
        return np.ravel(np.maximum(distance, expected != actual))
    expected, actual = _widen_array(expected).ravel(), _widen_array(actual).ravel()
    error: Array = np.abs(expected - actual)
    if (undefined := np.isnan(error)).any():
        expected, actual = expected[undefined], actual[undefined]
        error[undefined] = np.where((expected == actual) | (np.isnan(expected) & np.isnan(actual)), 0, np.inf)
    return error


def _is_within_noise(excess: Array, expected: Array, noisy: Sequence[Any]) -> bool:
    """Compare sorted `excess` with sorted noise, so that a few noisy elements cannot justify errors in all others."""
    draws = [_compute_errors(expected, sample) for sample in noisy if np.shape(sample) == expected.shape]
    if not draws:
        return False
    noise = np.sort(np.nan_to_num(np.max(draws, axis=0), posinf=0))[-excess.size :]
    return bool((np.sort(excess) <= _NOISE_FACTOR * noise).all())


def _describe_mismatch(expected: Array, actual: Array, mismatches: Array, worst_index: int) -> str:
    index = [int(i) for i in np.unravel_index(worst_index, expected.shape)]
    return (
        f"differs in {np.count_nonzero(mismatches)} of {expected.size} elements; "
        f"at {index} it is {actual.flat[worst_index]!s}, not {expected.flat[worst_index]!s}"
    )
