"""Proves that one tensor holds NaN only in samples in which another has a whole row of NaN.

In self-attention, keys and values are projections of one tensor. A NaN key then comes with a NaN row of values, which
makes every result of that sample NaN through 0 * NaN, so it does not matter whether the key is masked.
"""

import math
from collections.abc import Iterator

from onnxgraft.model.dtypes import DTYPE_CLASSES
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.ranges import RangeAnalysis
from onnxgraft.ops.shapes import get_content
from onnxgraft.ops.traits import ARITHMETIC_OPS, BROADCASTING_OPS, RESHAPE_OPS

type Axes = tuple[int, ...]

_MAX_VALUES = 128  # that one query visits
_PROPAGATING_OPS = (*ARITHMETIC_OPS, "Cast", "Identity", "Neg", "Expand", "RotaryEmbedding")
_INDEXING_OPS = ("Split", "Slice", "Gather", "GatherElements", "Concat")
_TRACED_OPS = (*_PROPAGATING_OPS, *RESHAPE_OPS, *_INDEXING_OPS, "Transpose", "MatMul")


def is_nan_implied(ranges: RangeAnalysis, value: Value, rows: Value) -> bool:
    """Whether `value` holds NaN only at indices of axis 0 at which each matrix of `rows` has a row of NaN."""
    if not ranges.compute_range(value).may_be_nan:
        return True
    return _is_implied(ranges, value, rows, allow_unbounded=False)


def is_inf_implied(ranges: RangeAnalysis, value: Value, rows: Value) -> bool:
    """Whether `value` is infinite, other than by overflow, only in samples in which `rows` has a non-finite row."""
    return ranges.compute_range(value).magnitude < math.inf or _is_implied(ranges, value, rows, allow_unbounded=True)


def _is_implied(ranges: RangeAnalysis, value: Value, rows: Value, allow_unbounded: bool) -> bool:
    """Whether all non-finite data in `value` comes from the MatMul input of which `rows` is a projection."""
    if not value.shape or not rows.shape or len(value.shape) != len(rows.shape) or len(rows.shape) < 2:
        return False
    batch_axes: Axes = () if len(rows.shape) == 2 or rows.shape[0] == 1 else (0,)
    projected = _find_projected_input(rows, (*batch_axes, len(rows.shape) - 2))
    if projected is None or (batch_axes and value.shape[0] != rows.shape[0]):
        return False
    origin = projected[0], projected[1][:-1]
    worklist = [(value, batch_axes)]
    for current, axes in worklist:
        if (current, axes) == origin:
            continue
        interval = ranges.compute_range(current)
        if interval.is_finite:
            continue
        # Arithmetic on bounded operands creates no NaN.
        node = current.producer
        if node is None or node.op not in _TRACED_OPS or len(worklist) > _MAX_VALUES:
            return False
        if interval.magnitude == math.inf and (not allow_unbounded or node.op == "Div"):
            return False
        for source, source_axes in _iter_sources(current, axes):
            if source_axes is not None and (source, source_axes) not in worklist:
                worklist.append((source, source_axes))
            elif source_axes is None and not ranges.compute_range(source).is_finite:
                return False
    return True


def _find_projected_input(value: Value, axes: Axes) -> tuple[Value, Axes] | None:
    """The input of the MatMul from which `value` is computed, if `axes` become all of its axes but the last.

    A NaN anywhere in a row of that input makes all the elements of `value` at those indices NaN.
    """
    for _ in range(_MAX_VALUES):
        node = value.producer
        if node is None or node.op not in _TRACED_OPS or node.op == "Concat":
            return None
        if node.op == "Expand" and (operand := node.inputs[0]) and _has_same_batch(operand, value, axes[:-1]):
            value = operand  # repeating the rows keeps each of them, or leaves no row that could matter
            continue
        sources = [
            (source, source_axes)
            for source, source_axes in _iter_sources(value, axes)
            if source_axes and source.const is None
        ]
        if not sources or (node.op == "Cast" and value.dtype not in DTYPE_CLASSES["floating"]):
            return None
        value, axes = sources[0]
        if node.op == "MatMul":
            other_dims = [dim for axis, dim in enumerate((value.shape or ())[:-1]) if axis not in axes]
            return (value, axes) if value is node.inputs[0] and all(dim == 1 for dim in other_dims) else None
    return None


def _has_same_batch(source: Value, result: Value, batch_axes: Axes) -> bool:
    if source.shape is None or result.shape is None or len(source.shape) != len(result.shape):
        return False
    return all(source.shape[axis] == result.shape[axis] for axis in batch_axes)


def _iter_sources(value: Value, axes: Axes) -> Iterator[tuple[Value, Axes | None]]:
    """The data inputs of `value`'s producer, each with the axes whose indices are those of `axes`, or with None."""
    node = value.producer
    assert node
    has_several = node.op in BROADCASTING_OPS or node.op in ("MatMul", "Concat", "RotaryEmbedding")
    for index, source in enumerate(node.inputs if has_several else node.inputs[:1]):
        if source is not None:
            mapped = [_map_axis(node, index, source, value, axis) for axis in axes]
            yield source, None if None in mapped else tuple(axis for axis in mapped if axis is not None)


def _map_axis(node: Node, index: int, source: Value, result: Value, axis: int) -> int | None:
    """The axis of `source`, the input at `index` of `node`, that becomes `axis` of `result` with its indices intact."""
    before, after = source.shape, result.shape
    if before is None or after is None:
        return None
    mapped: int | None = axis - len(after) + len(before)
    if node.op == "Transpose":
        mapped = node.attrs.get("perm", range(len(before))[::-1])[axis]
    elif node.op in RESHAPE_OPS:
        # The element count is unchanged, so two of the products before, along and after the axis prove the third.
        candidates = (
            source_axis
            for source_axis in range(len(before))
            if math.prod(before[:source_axis]) == math.prod(after[:axis])
        )
        trailing = math.prod(after[axis + 1 :])
        return next(
            (
                source_axis
                for source_axis in candidates
                if before[source_axis] == after[axis] or math.prod(before[source_axis + 1 :]) == trailing
            ),
            None,
        )
    elif node.op == "MatMul":
        is_own_axis = axis < len(after) - 2 or (axis == len(after) - 2 and index == 0)
        mapped = mapped if is_own_axis and len(before) > 1 else None
    elif node.op == "RotaryEmbedding":
        mapped = axis if index == 0 and axis < len(after) - 1 else None
    elif node.op == "Slice":
        sliced = get_content(node.inputs[3]) if len(node.inputs) > 3 and node.inputs[3] else None
        mapped = None if sliced is None or axis in sliced or axis - len(after) in sliced else axis
    elif node.op in _INDEXING_OPS:
        indexed = node.attrs.get("axis", 0) % len(before)
        mapped = axis if axis < indexed else mapped if axis - len(after) + len(before) > indexed else None
    return mapped if mapped is not None and mapped >= 0 and before[mapped] == after[axis] else None
