"""Error metrics between two models' outputs, accumulated over any number of input sets in constant memory."""

import math
import operator
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from onnxgraft.equivalence.compare import is_float, iter_arrays

_CHUNK_ELEMENTS = 2**13  # that are widened to float64 at a time, and stay in the cache


@dataclass
class ErrorSums:
    """The sums behind the metrics of one output. Elements that are the same NaN or infinity in both are skipped."""

    expected_squares: float = 0.0
    actual_squares: float = 0.0
    error_squares: float = 0.0  # infinite once shapes or non-finite elements differ
    row_count: int = 0
    differing_row_count: int = 0

    def __add__(self, other: ErrorSums) -> ErrorSums:
        return ErrorSums(*map(operator.add, astuple(self), astuple(other), strict=True))

    def add(self, expected: Any, actual: Any, counts_rows: bool = True) -> None:
        """Add one run, in which the output is `actual` instead of `expected`. `top1_agreement` needs `counts_rows`."""
        expected_arrays, actual_arrays = list(iter_arrays(expected)), list(iter_arrays(actual))
        if [array.shape for array in expected_arrays] != [array.shape for array in actual_arrays]:
            self.error_squares = math.inf
            self.row_count, self.differing_row_count = self.row_count + 1, self.differing_row_count + 1
            return
        for before, after in zip(expected_arrays, actual_arrays, strict=True):
            if before.dtype.kind not in "OUc":
                self._add_squares(before.ravel(), after.ravel())
            if counts_rows:
                if is_float(before.dtype) and before.ndim and before.size:
                    before, after = before.argmax(-1), after.argmax(-1)
                self.row_count += before.size
                self.differing_row_count += int(np.count_nonzero(before != after))

    @np.errstate(all="ignore")
    def _add_squares(self, expected: Any, actual: Any) -> None:
        for start in range(0, expected.size, _CHUNK_ELEMENTS):
            before, after = (array[start : start + _CHUNK_ELEMENTS].astype(np.float64) for array in (expected, actual))
            if not math.isfinite((error := after - before) @ error):
                is_finite = np.isfinite(before) & np.isfinite(after)
                if not np.array_equal(before[~is_finite], after[~is_finite], equal_nan=True):
                    self.error_squares = math.inf
                before, after, error = before[is_finite], after[is_finite], error[is_finite]
            self.expected_squares += float(before @ before)
            self.actual_squares += float(after @ after)
            self.error_squares += float(error @ error)

    @property
    def relative_l2(self) -> float:
        """The L2 norm of the error, over that of the expected values."""
        if not self.error_squares or not self.expected_squares:
            return math.inf if self.error_squares else 0.0
        return math.sqrt(self.error_squares / self.expected_squares)

    @property
    def cosine(self) -> float:
        """The cosine similarity of all expected and all actual values, each as one vector."""
        norms = math.sqrt(self.expected_squares * self.actual_squares)
        if not self.error_squares or not norms or self.error_squares == math.inf:
            return 0.0 if self.error_squares else 1.0
        return min((self.expected_squares + self.actual_squares - self.error_squares) / (2 * norms), 1.0)

    @property
    def top1_agreement(self) -> float:
        """The share of rows whose largest element has the same index; for labels, the share that is equal."""
        return 1 - self.differing_row_count / max(self.row_count, 1)


def compute_relative_l2(expected: Any, actual: Any) -> float:
    sums = ErrorSums()
    sums.add(expected, actual, counts_rows=False)
    return sums.relative_l2
