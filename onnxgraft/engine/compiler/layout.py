"""The built-in functions that analyse Reshape operations and non-zero dimensions."""

import operator
from itertools import accumulate
from typing import Any

from onnxgraft.engine.evaluation.context import Context
from onnxgraft.engine.evaluation.values import to_sequence, unwrap_constant
from onnxgraft.model.dims import Dim, get_bounds, get_factors
from onnxgraft.model.graph import Graph, Value
from onnxgraft.ops.shapes.constraints import iter_nonzero_dims


def collect_nonzero_dims(graph: Graph) -> set[Dim]:
    """The dimensions with which `graph` could not run if they were 0."""
    return {factor for node in graph.nodes for dim in iter_nonzero_dims(node) for factor in get_factors(dim)}


def is_nonzero(context: Context, dim: Any) -> bool:
    def is_nonzero_factor(factor: Dim) -> bool:
        low, high = get_bounds(factor)
        return (
            low > 0
            or high < 0
            or any(factor in context.nonzero_dims.get(graph, ()) for graph in context.list_enclosing_graphs())
        )

    return all(map(is_nonzero_factor, get_factors(unwrap_constant(dim))))


def is_nonempty(context: Context, value: Value) -> bool:
    """Whether `value` provably has elements."""
    return value.shape is not None and all(is_nonzero(context, dim) for dim in value.shape)


def find_reshape_target(context: Context, source: Any, result: Any) -> tuple[int, ...] | None:
    source, target = to_sequence(source), []
    for axis, dim in enumerate(result := to_sequence(result)):
        copied = axis < len(source) and source[axis] == dim
        target.append(dim if isinstance(dim, int) and dim > 0 else 0 if copied else -1)
    if -1 not in target:
        return tuple(target)
    other_dims = (dim for dim, entry in zip(result, target, strict=True) if entry != -1)
    return tuple(target) if target.count(-1) == 1 and all(is_nonzero(context, dim) for dim in other_dims) else None


def find_inserted_axes(source: Any, result: Any) -> tuple[int, ...] | None:
    remaining_dims, axes = list(to_sequence(source)), []
    for axis, dim in enumerate(to_sequence(result)):
        if remaining_dims and remaining_dims[0] == dim:
            del remaining_dims[0]
        elif dim == 1:
            axes.append(axis)
        else:
            return None
    return None if remaining_dims else tuple(axes)


def find_perm_before_reshape(source: Any, result: Any, perm: Any) -> tuple[int, ...] | None:
    """Return the permutation of `source` that is equivalent to a Reshape to `result` and then `perm`, or None.

    A Reshape splits and merges axes within groups, which end where the prefix products of both shapes are equal.
    """
    source, result = to_sequence(source), to_sequence(result)
    if 0 in source or 0 in result:
        return None
    ends = set(accumulate(source, operator.mul)) & set(accumulate(result, operator.mul))
    before, after = _assign_groups(source, ends), _assign_groups(result, ends)
    moved = [axis for axis in to_sequence(perm) if result[axis] != 1]
    order = list(dict.fromkeys(after[axis] for axis in moved))
    if moved != sorted(moved, key=lambda axis: (order.index(after[axis]), axis)):
        return None  # `perm` would split a group
    if set(order) != {group for group, dim in zip(before, source, strict=True) if dim != 1}:
        return None
    non_unit_axes = [axis for axis, dim in enumerate(source) if dim != 1]
    sorted_axes = iter(sorted(non_unit_axes, key=lambda axis: order.index(before[axis])))
    return tuple(axis if dim == 1 else next(sorted_axes) for axis, dim in enumerate(source))


def _assign_groups(shape: tuple[Dim, ...], ends: set[Dim]) -> list[int]:
    totals = accumulate(shape, operator.mul)
    return list(accumulate((dim != 1 and total in ends for dim, total in zip(shape, totals, strict=True)), initial=0))[
        :-1
    ]
