"""Bounds the part of an attention mask that covers future keys: those in column j of row i with j > i + offset."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxgraft.model.dims import Dim, compare_dims, get_bounds
from onnxgraft.model.dtypes import DTYPE_CLASSES
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import NUMPY_TYPES
from onnxgraft.ops.ranges import RangeAnalysis
from onnxgraft.ops.shapes import get_content
from onnxgraft.ops.shapes.operators.movement import get_slice_ranges

_MAX_VALUES = 128  # that one query visits
_MAX_CONSTANT_ELEMENTS = 2**26
_VIEW_OPS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ROW_AXIS, _COLUMN_AXIS = -2, -1

Interval = tuple[float, float]
_UNBOUNDED: Interval = (-math.inf, math.inf)

# Each comparison in terms of `a > b`: whether the operands are swapped, and the result negated.
_COMPARISONS = {
    "Greater": (False, False),
    "Less": (True, False),
    "LessOrEqual": (False, True),
    "GreaterOrEqual": (True, True),
}
_MONOTONIC_OPS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_MONOTONIC_OPS |= {"And": np.minimum, "Min": np.minimum, "Or": np.maximum, "Max": np.maximum}


class _Positions(NamedTuple):
    """A tensor whose element is `start` plus its index along the negative `axis`."""

    start: Dim
    axis: int


def bound_future_keys(ranges: RangeAnalysis, mask: Value, row_count: Dim, offset: Dim) -> float:
    """Return an upper bound on `mask` over the future keys, for `row_count` queries and `row_count + offset` keys."""
    if row_count == 1:  # no key is in the future
        return -math.inf
    return _FutureAnalysis(ranges, row_count, offset).get_interval(mask)[1]


class _FutureAnalysis:
    """Follows only values whose last two axes are indexed as those of the mask, or provably broadcast."""

    def __init__(self, ranges: RangeAnalysis, row_count: Dim, offset: Dim) -> None:
        self._ranges, self._offset = ranges, offset
        self._lengths = {_ROW_AXIS: row_count, _COLUMN_AXIS: row_count + offset}
        self._intervals: dict[Value, Interval] = {}

    def get_interval(self, value: Value | None) -> Interval:
        if value is None or len(self._intervals) > _MAX_VALUES:
            return _UNBOUNDED
        if value not in self._intervals:
            self._intervals[value] = _UNBOUNDED
            interval = self._infer_interval(value) if self._is_aligned(value) else None
            self._intervals[value] = interval or self._ranges.compute_range(value)[:2]
        return self._intervals[value]

    def _is_aligned(self, value: Value) -> bool:
        shape = value.shape
        return shape is not None and all(
            len(shape) < -axis or shape[axis] in (1, length) for axis, length in self._lengths.items()
        )

    def _infer_interval(self, value: Value) -> Interval | None:
        if value.const is not None:
            is_whole = _get_last_dims(value) == (*self._lengths.values(),)
            return self._bound_constant(value, self._offset) if is_whole else None
        if not (node := value.producer) or not node.inputs or not (source := node.inputs[0]):
            return None
        if node.op in _COMPARISONS:
            return self._compare_positions(node)
        if node.op == "Expand" or (node.op in _VIEW_OPS and _get_last_dims(source) == _get_last_dims(value)):
            return self.get_interval(source)
        if node.op == "Slice":
            return self._bound_slice(node)
        if node.op == "Trilu":
            return self._bound_triangle(node)
        if node.op in ("Where", "Not", "Cast", "Equal", *_MONOTONIC_OPS):
            return _apply_elementwise(node, [*map(self.get_interval, node.inputs)])
        return None

    def _compare_positions(self, node: Node) -> Interval | None:
        is_swapped, is_negated = _COMPARISONS[node.op]
        left, right = map(self._find_positions, node.inputs[:: -1 if is_swapped else 1])
        if not left or not right or left.axis == right.axis:
            return None
        # Over the future keys, column - row is at least offset + 1.
        if left.axis == _COLUMN_AXIS and compare_dims(left.start + self._offset + 1, ">", right.start):
            return (0, 0) if is_negated else (1, 1)
        if left.axis == _ROW_AXIS and compare_dims(left.start, "<=", right.start + self._offset + 1):
            return (1, 1) if is_negated else (0, 0)
        return None

    def _find_positions(self, value: Value | None) -> _Positions | None:
        if not value or not value.shape or not self._is_aligned(value):
            return None
        for axis, length in self._lengths.items():
            is_vector = len(value.shape) >= -axis and value.shape[axis] == length == math.prod(value.shape)
            if is_vector and (start := _find_range_start(value)) is not None:
                return _Positions(start, axis)
        node = value.producer
        return self._find_positions(node.inputs[0]) if node and node.op == "Expand" else None

    def _bound_triangle(self, node: Node) -> Interval | None:
        diagonal = _get_scalar(node.inputs[1]) if len(node.inputs) > 1 and node.inputs[1] else 0
        if diagonal is None or _get_last_dims(node.outputs[0]) != (*self._lengths.values(),):
            return None
        if node.attrs.get("upper", 1):
            return self.get_interval(node.inputs[0]) if compare_dims(diagonal, "<=", self._offset + 1) else None
        return (0, 0) if compare_dims(diagonal, "<=", self._offset) else None

    def _bound_slice(self, node: Node) -> Interval | None:
        """Bound Slices that take a block of a constant matrix, as in a causal mask of the maximum length."""
        value, offset = node.outputs[0], self._offset
        if _get_last_dims(value) != (*self._lengths.values(),):
            return None
        while value.producer and value.producer.op == "Slice":
            source = value.producer.inputs[0]
            if not source or not source.shape:
                return None
            for axis, start, _, step in get_slice_ranges(value.producer):
                if start is None or get_bounds(start)[0] < 0 or step != 1:
                    return None
                offset += start * {_COLUMN_AXIS: 1, _ROW_AXIS: -1}.get(axis % len(source.shape) - len(source.shape), 0)
            value = source
        return self._bound_constant(value, offset)

    @staticmethod
    def _bound_constant(value: Value, offset: Dim) -> Interval | None:
        tensor = value.const
        if not tensor or not isinstance(offset, int) or len(tensor.shape) < 2 or tensor.size > _MAX_CONSTANT_ELEMENTS:
            return None
        future = tensor.to_array()[..., ~np.tri(tensor.shape[-2], tensor.shape[-1], offset, bool)]
        return _make_interval([float(future.min()), float(future.max())]) if future.size else None


def _get_last_dims(value: Value) -> tuple[Dim, ...] | None:
    return None if value.shape is None else (1, 1, *value.shape)[-2:]


def _get_scalar(value: Value | None) -> Dim | None:
    content = get_content(value) if value and value.shape is not None and math.prod(value.shape) == 1 else None
    return content[0] if content else None


def _find_range_start(value: Value | None) -> Dim | None:
    """Return `start` if the int64 elements of `value`, in order, are start, start + 1, and so on."""
    if not value or value.dtype != TensorProto.INT64:
        return None
    if value.const is not None:
        flat = value.const.to_array().ravel() if 0 < value.const.size <= _MAX_CONSTANT_ELEMENTS else None
        return int(flat[0]) if flat is not None and np.all(np.diff(flat) == 1) else None
    if not (node := value.producer):
        return None
    if node.op == "Range":
        return _get_scalar(node.inputs[0]) if _get_scalar(node.inputs[2]) == 1 else None
    for operand, other in (node.inputs, node.inputs[::-1]) if node.op == "Add" else ():
        if (shift := _get_scalar(other)) is not None and (start := _find_range_start(operand)) is not None:
            return start + shift
    return _find_range_start(node.inputs[0]) if node.op in _VIEW_OPS else None


def _make_interval(candidates: list[float]) -> Interval | None:
    return None if any(map(math.isnan, candidates)) else (min(candidates), max(candidates))


def _apply_elementwise(node: Node, operands: list[Interval]) -> Interval | None:
    dtype, (low, high) = node.outputs[0].dtype, operands[0]
    if node.op == "Where":
        return _make_interval([*(operands[1] if high else ()), *(() if low else operands[2])])
    if node.op == "Not":
        return 1 - high, 1 - low
    if node.op == "Equal":
        other_low, other_high = operands[1]
        return (
            (1, 1)
            if low == high == other_low == other_high
            else (0, 0)
            if high < other_low or other_high < low
            else None
        )
    if node.op == "Cast" and dtype == TensorProto.BOOL:
        return (1, 1) if low > 0 or high < 0 else (0, 0) if low == high == 0 else None
    if node.op != "Cast" and len(operands) != 2:
        return None
    with np.errstate(all="ignore"):
        ends = [low, high] if node.op == "Cast" else [_MONOTONIC_OPS[node.op](a, b) for a, b in product(*operands)]
        if dtype in DTYPE_CLASSES["floating"]:
            return _make_interval(np.array(ends, float).astype(NUMPY_TYPES[dtype]).astype(float).tolist())
    return _make_interval([*map(float, ends)]) if all(end in (0, 1) for end in ends) else None  # no integer overflow
