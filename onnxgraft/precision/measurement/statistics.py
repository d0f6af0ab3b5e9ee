"""Accumulates the statistics that rules read with `stat`, one batch at a time."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from onnxgraft.model.tensor import Array
from onnxgraft.precision.plan import StatisticKey

_CLIP_FRACTIONS = np.geomspace(1 / 8, 1, 13)  # of the largest magnitude
_LEVEL_COUNT = 255
_GRAM_SHRINKAGE = 0.25  # added to the diagonal, relative to it, if there are as many samples as channels
_LARGEST = np.finfo(np.float32).max


def collect_statistics(keys: Iterable[StatisticKey], runs: Iterable[Mapping[str, Array]]) -> dict[StatisticKey, Array]:
    """Return a float32 vector for each of `keys`, from the values by name in each of `runs`.

    An infinity counts as the largest float32. A statistic is omitted if it is NaN or its length varies between runs.
    """
    pending, totals, counts = set(keys), dict[StatisticKey, Array](), dict[StatisticKey, int]()
    element_counts = Counter[StatisticKey]()
    for values in runs:
        for key in list(pending):
            if not (array := values[key.value]).size:
                continue
            with np.errstate(all="ignore"):
                result = _reduce_batch(array, key.kind, key.axis).astype(np.float64)
            total = totals.get(key)
            if total is not None and total.shape != result.shape:
                pending.remove(key)
                continue
            combine = {"absmax": np.maximum, "max": np.maximum, "min": np.minimum}.get(key.kind, np.add)
            element_counts[key] += array.size
            totals[key] = result if total is None else combine(total, result)
            counts[key] = counts.get(key, 0) + 1 if combine is np.add else 1
    statistics = {key: totals[key] / counts[key] for key in sorted(pending & totals.keys(), key=str)}
    for key, data in statistics.items():
        if key.kind == "gram":  # few samples overstate the correlations
            data[:: math.isqrt(data.size) + 1] *= 1 + _GRAM_SHRINKAGE * data.size / element_counts[key]
    return {
        key: np.clip(data, -_LARGEST, _LARGEST).astype(np.float32)
        for key, data in statistics.items()
        if not np.isnan(data).any()
    }


def _reduce_batch(array: Array, kind: str, axis: int | None) -> Array:
    rows = array.reshape(1, -1) if axis is None else np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
    rows = rows.astype(np.float32, copy=False)
    match kind:
        case "absmax":
            return np.asarray(np.maximum(rows.max(1), -rows.min(1)))
        case "mean_square":
            return np.asarray(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
        case "gram":
            return np.asarray(rows @ rows.T / rows.shape[1]).ravel()
        case "max" | "min" | "mean":
            return np.asarray(getattr(rows, kind)(1))
    sign = 1 if kind == "clip_high" else -1
    return np.array([sign * _find_clipping_limit(sign * row) for row in rows])


def _find_clipping_limit(values: Array) -> float:
    """Return the upper limit at which clipping and rounding `values` to 8 bits have the least squared error."""
    highest, depth = float(values.max()), max(-float(values.min()), 0.0)
    if not 0 < highest < np.inf:
        return max(highest, 0.0)
    limits = highest * _CLIP_FRACTIONS
    tail = values[values > limits[0]]
    clipping_errors = [np.square(tail[tail > limit] - limit, dtype=np.float64).sum() for limit in limits]
    rounding_errors = np.count_nonzero(values) * ((limits + depth) / _LEVEL_COUNT) ** 2 / 12
    return float(limits[np.argmin(clipping_errors + rounding_errors)])
