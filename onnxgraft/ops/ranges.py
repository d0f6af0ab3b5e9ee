"""Interval analysis: the least and greatest element that a tensor can hold, and whether it can hold NaN."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxgraft.model.dims import get_bounds
from onnxgraft.model.dtypes import DTYPE_CLASSES
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import NUMPY_TYPES
from onnxgraft.ops.traits import DATA_MOVEMENT_OPS, LAYER_NORM_OPS


class Range(NamedTuple):
    """`low` and `high` bound the elements that are not NaN."""

    low: float = -math.inf
    high: float = math.inf
    may_be_nan: bool = True

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return not self.may_be_nan and self.magnitude < math.inf


_UNBOUNDED = Range()
_MAX_VALUES = 256  # that one query visits
_MAX_CONSTANT_ELEMENTS = 2**30
_ROUNDING_MARGIN = 1.01  # for the bound of a sum of many terms

_FUNCTION_RANGES = {"Sigmoid": (0.0, 1.0), "Softmax": (0.0, 1.0)} | dict.fromkeys(("Tanh", "Sin", "Cos"), (-1.0, 1.0))
_FUNCTION_RANGES |= dict.fromkeys(("Exp", "Sqrt"), (0.0, math.inf))
# The inputs from which each element of the result is taken.
_SOURCE_INPUTS = {
    **dict.fromkeys((*DATA_MOVEMENT_OPS, "Cast", "ReduceMax", "ReduceMin", "Trilu"), slice(1)),
    **dict.fromkeys(("ScatterND", "ScatterElements", "Pad"), slice(0, 3, 2)),
    **dict.fromkeys(("Concat", "Clip"), slice(None)),
    "Where": slice(1, 3),
}
_MONOTONIC_OPS: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Min": min,
    "Max": max,
}


class RangeAnalysis:
    """Answers each query from the graph as it is. Only the statistics of constants are kept between queries."""

    def __init__(self) -> None:
        self._constant_ranges: dict[Value, Range] = {}
        self._column_norms: dict[Value, float] = {}
        self._ranges: dict[Value, Range] = {}

    def compute_range(self, value: Value) -> Range:
        self._ranges = {}
        return self._get_range(value)

    def _get_range(self, value: Value | None) -> Range:
        if value is None:
            return _UNBOUNDED
        if value not in self._ranges:
            self._ranges[value] = result = _UNBOUNDED
            if value.const is not None:
                if value not in self._constant_ranges:
                    self._constant_ranges[value] = _measure_constant(value)
                result = self._constant_ranges[value]
            elif value.producer and value.dtype in DTYPE_CLASSES["floating"] and len(self._ranges) < _MAX_VALUES:
                is_main_result = value.index == 0 or value.producer.op == "Split"
                result = self._infer_range(value.producer) if is_main_result else result
            self._ranges[value] = _round_to_dtype(result, value.dtype)
        return self._ranges[value]

    def _infer_range(self, node: Node) -> Range:
        op = node.op
        if op == "ConstantOfShape":
            return _measure_constant(Value(const=node.attrs["value"])) if "value" in node.attrs else Range(0, 0, False)
        if not node.inputs:
            return _UNBOUNDED
        if op in _SOURCE_INPUTS and node.attrs.get("reduction", "none") == "none":
            return self._join_sources(node)
        if (bound := self._bound_normalized(node)) is not None:
            return _create_symmetric_range(bound, True)
        if op == "MatMul":
            return self._bound_matmul(node)
        if op == "DequantizeLinear":
            source, scale = map(self._get_range, node.inputs[:2])
            return _create_symmetric_range((source.high - source.low) * 2 * scale.magnitude, scale.may_be_nan)
        if op == "RotaryEmbedding":
            source, cosines, sines = operands = [*map(self._get_range, node.inputs[:3])]
            bound = source.magnitude * max(cosines.magnitude + sines.magnitude, 1)
            return _create_symmetric_range(bound, not all(operand.is_finite for operand in operands))
        if _is_square(node):
            return Range(0.0, math.inf, self._get_range(node.inputs[0]).may_be_nan)
        if op in _MONOTONIC_OPS and len(node.inputs) == 2:
            return _combine_ranges(op, *map(self._get_range, node.inputs))
        if op == "Sum":
            return reduce(partial(_combine_ranges, "Add"), map(self._get_range, node.inputs))
        if op in (*_FUNCTION_RANGES, "Abs", "Neg", "Relu", "ReduceMean", "ReduceSum"):
            return _apply_function(op, self._get_range(node.inputs[0]))
        return _UNBOUNDED

    def _join_sources(self, node: Node) -> Range:
        sources = [self._get_range(source) for source in node.inputs[_SOURCE_INPUTS[node.op]] if source]
        if node.op in ("Pad", "Trilu"):
            sources.append(Range(0.0, 0.0, False))
        shape = node.inputs[0].shape if node.inputs[0] else None
        if node.op.startswith("Reduce") and (shape is None or any(get_bounds(dim)[0] < 1 for dim in shape)):
            identity = -math.inf if node.op == "ReduceMax" else math.inf
            sources.append(Range(identity, identity, False))
        lows, highs, may_be_nan = zip(*sources, strict=True)
        return Range(min(lows), max(highs), any(may_be_nan))

    def _bound_normalized(self, node: Node) -> float | None:
        """A bound on the L2 norm of each row of a normalisation's result, whatever its input; None for other nodes."""
        shape, source = node.outputs[0].shape, node.inputs[0]
        if node.op in LAYER_NORM_OPS and node.attrs.get("epsilon", 1) > 0:
            factor = sum(self._get_range(parameter).magnitude for parameter in node.inputs[1:] if parameter)
            shape = shape and shape[node.attrs.get("axis", -1) :]
        elif node.op == "Div" and (mean := self._find_mean_square(source, node.inputs[-1])) and mean.shape and shape:
            factor = 1
            shape = tuple(dim for dim, reduced in zip(shape, mean.shape, strict=False) if reduced == 1)
        else:
            return None
        # A dynamic dimension has no useful bound.
        return factor * math.sqrt(get_bounds(math.prod(shape))[1]) * _ROUNDING_MARGIN if shape else math.inf

    def _find_mean_square(self, source: Value | None, divisor: Value | None) -> Value | None:
        """The mean in a `divisor` of the form Sqrt(ReduceMean(source^2) + epsilon)."""
        root = divisor.producer if divisor else None
        total = root.inputs[0].producer if root and root.op == "Sqrt" and root.inputs[0] else None
        for mean, epsilon in permutations(total.inputs, 2) if total and total.op == "Add" else ():
            if not mean or not (node := mean.producer) or node.op != "ReduceMean" or not node.attrs.get("keepdims", 1):
                continue
            square = node.inputs[0] and node.inputs[0].producer
            if square and _is_square(square) and square.inputs[0] is source and self._get_range(epsilon).low > 0:
                return mean
        return None

    def _bound_matmul(self, node: Node) -> Range:
        """Bound the result of the MatMul `node` by the Cauchy-Schwarz inequality."""
        left, right = node.inputs
        if not left or not right or not left.shape:
            return _UNBOUNDED
        root_length = math.sqrt(get_bounds(left.shape[-1])[1])
        rows = self._get_range(left)
        row_norm = (
            self._bound_normalized(left.producer) if left.producer and left.producer.op in LAYER_NORM_OPS else None
        )
        if right.const is not None and len(right.const.shape) == 2 and right.dtype in DTYPE_CLASSES["floating"]:
            if right not in self._column_norms:
                self._column_norms[right] = _measure_column_norm(right)
            column_norm, is_finite = self._column_norms[right], math.isfinite(self._column_norms[right])
        else:
            columns = self._get_range(right)
            column_norm, is_finite = columns.magnitude * root_length, columns.is_finite
        bound = (row_norm or rows.magnitude * root_length) * column_norm * _ROUNDING_MARGIN
        result = _round_to_dtype(_create_symmetric_range(bound, False), node.outputs[0].dtype)
        return result._replace(may_be_nan=not (result.is_finite and rows.is_finite and is_finite))


def _create_symmetric_range(bound: float, may_be_nan: bool) -> Range:
    return Range(-bound, bound, may_be_nan) if bound < math.inf else _UNBOUNDED


def _combine_ranges(op: str, left: Range, right: Range) -> Range:
    if op == "Div" and right.low <= 0 <= right.high:
        return _UNBOUNDED
    ends = [_MONOTONIC_OPS[op](a, b) for a, b in product(left[:2], right[:2])]
    if any(map(math.isnan, ends)):
        return _UNBOUNDED
    multiplies_infinity_by_zero = op == "Mul" and any(
        a.magnitude == math.inf and b.low <= 0 <= b.high for a, b in permutations((left, right))
    )
    return Range(min(ends), max(ends), left.may_be_nan or right.may_be_nan or multiplies_infinity_by_zero)


def _apply_function(op: str, source: Range) -> Range:
    match op:
        case "Neg":
            return Range(-source.high, -source.low, source.may_be_nan)
        case "Abs":
            return Range(0.0, source.magnitude, source.may_be_nan)
        case "Relu":
            return Range(max(source.low, 0.0), max(source.high, 0.0), source.may_be_nan)
        case "ReduceMean" | "ReduceSum":
            return Range(0.0 if source.low >= 0 else -math.inf)
    return Range(*_FUNCTION_RANGES[op], not source.is_finite or (op == "Sqrt" and source.low < 0))


def _is_square(node: Node) -> bool:
    if node.op not in ("Mul", "Pow") or len(node.inputs) != 2 or not (second := node.inputs[1]):
        return False
    return second is node.inputs[0] if node.op == "Mul" else _measure_constant(second)[:2] == (2.0, 2.0)


def _measure_constant(value: Value) -> Range:
    tensor = value.const
    if tensor is None or not 0 < tensor.size <= _MAX_CONSTANT_ELEMENTS or tensor.dtype not in DTYPE_CLASSES["numeric"]:
        return _UNBOUNDED
    array = tensor.to_array()
    low, high = float(np.min(array)), float(np.max(array))
    return _UNBOUNDED if math.isnan(low) or math.isnan(high) else Range(low, high, False)


def _measure_column_norm(matrix: Value) -> float:
    """The largest L2 norm of a column of the constant `matrix`."""
    if matrix.const is None or matrix.const.size > _MAX_CONSTANT_ELEMENTS:
        return math.inf
    array = matrix.const.to_array()
    array = array if array.itemsize >= 4 else array.astype(np.float32)
    with np.errstate(all="ignore"):
        # The squares of numbers under 1e-18 may underflow.
        return math.sqrt(np.einsum("kn,kn->n", array, array).max(initial=0)) + 1e-18 * len(array)


@lru_cache(maxsize=1024)
def _round_to_dtype(interval: Range, dtype: int) -> Range:
    if dtype in DTYPE_CLASSES["floating"]:
        with np.errstate(over="ignore"):
            low, high = np.array(interval[:2]).astype(NUMPY_TYPES[dtype])
        return Range(float(low), float(high), interval.may_be_nan)
    if dtype in DTYPE_CLASSES["integer"]:
        limits = np.iinfo(NUMPY_TYPES[dtype])
        return Range(max(interval.low, float(limits.min)), min(interval.high, float(limits.max)), False)
    return Range(0.0, 1.0, False) if dtype == TensorProto.BOOL else _UNBOUNDED
