"""Data propagation: the symbolic elements of small integer and bool tensors, such as those of shape arithmetic.

A rule runs only when its outputs have small, static shapes.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxgraft.model.dims import Dim, Sym, compare_dims, compute_max, compute_min, get_bounds
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import Array
from onnxgraft.ops.shapes.operands import (
    INTEGER_RANGES,
    PartialShape,
    RuleRegistry,
    get_content,
    get_elements,
    get_input,
    get_integers,
    get_shape,
    is_data_dependent,
    is_nonnegative,
    multiply_dims,
    require_known,
    require_proven,
    require_static,
)
from onnxgraft.ops.shapes.operators.movement import OPEN_ENDS, get_fill_value, get_selected_dims, get_slice_ranges
from onnxgraft.ops.traits import VIEW_OPS

contents: RuleRegistry[PartialShape | list[PartialShape]] = RuleRegistry()

# Operators that pass the elements of a shape on, or multiply them.
_SHAPE_PRODUCT_OPS = ("Cast", "Concat", "Gather", "Mul", "ReduceProd", "Slice", "Split", "Squeeze", "Unsqueeze")
_MAX_SHAPE_VALUES = 256  # that `_is_only_reshape_target` visits


def wrap_to_dtype(elements: PartialShape, value: Value) -> PartialShape:
    """Wrap the numbers in `elements` to the dtype of `value`, and discard expressions that might overflow it."""
    dtype = value.dtype
    low, high = INTEGER_RANGES[dtype]

    def wrap_element(element: Dim | None) -> Dim | None:
        if not isinstance(element, Sym):
            return None if element is None else (element - low) % (high - low + 1) + low
        lower, upper = get_bounds(element)
        if low <= lower and upper <= high:
            return element
        is_dimension = dtype == TensorProto.INT32 and len(element.terms) == 1 and not is_data_dependent(element)
        return element if is_dimension and _is_only_reshape_target(value) else None

    wrapped = tuple(
        [element if type(element) is int and low <= element <= high else wrap_element(element) for element in elements]
    )
    # An unknown element is taken to be an int64.
    return (None,) * len(elements) if dtype == TensorProto.UINT64 and None in wrapped else wrapped


def _is_only_reshape_target(value: Value) -> bool:
    """Whether `value` only ends up in Reshape targets, where an overflow fails the check of the element count.

    TensorFlow exports compute their shapes in int32.
    """
    values = [value]
    for current in values:
        if current.exported or len(values) > _MAX_SHAPE_VALUES:
            return False
        for node, position in current.uses.items():
            if node.op in _SHAPE_PRODUCT_OPS and (position == 0 or node.op in ("Concat", "Mul")):
                values += (output for output in node.outputs if output not in values)
            elif (node.op, position) != ("Reshape", 1):
                return False
    return True


def _get_array(node: Node, index: int = 0) -> Array:
    return np.array(get_elements(node, index), dtype=object).reshape(require_static(get_shape(node, index)))


def _get_output_shape(node: Node) -> tuple[int, ...]:
    return require_static(require_known(node.outputs[0].shape))


def _broadcast_elements(node: Node, index: int = 0) -> PartialShape:
    """The elements of the input at `index`, broadcast to the output's shape."""
    elements, output_shape = get_elements(node, index), _get_output_shape(node)
    (count,) = require_static([multiply_dims(output_shape)])
    if len(elements) in (1, count):
        return elements * count if len(elements) == 1 else elements
    return tuple(np.broadcast_to(_get_array(node, index), output_shape).flat)


contents("Shape")(get_selected_dims)
contents("Size")(lambda node: (multiply_dims(get_shape(node)),))
contents(VIEW_OPS)(lambda node: require_known(get_content(get_input(node))))
contents("Expand")(_broadcast_elements)
contents("Transpose")(lambda node: tuple(_get_array(node).transpose(node.attrs.get("perm") or None).flat))
contents("Tile")(lambda node: tuple(np.tile(_get_array(node), get_integers(node, 1)).flat))


@contents("ConstantOfShape")
def _infer_constant_of_shape_content(node: Node) -> PartialShape:
    return (int(get_fill_value(node).to_array().item()),) * require_static([multiply_dims(_get_output_shape(node))])[0]


@contents("Range")
def _infer_range_content(node: Node) -> PartialShape:
    (start,), (step,) = require_known(get_content(get_input(node))), get_integers(node, 2)
    return tuple(start + step * index for index in range(_get_output_shape(node)[0]))


@contents("Cast CastLike")
def _infer_cast_content(node: Node) -> PartialShape:
    elements = require_known(get_content(get_input(node)))
    to_bool = node.outputs[0].dtype == TensorProto.BOOL
    return tuple(_compare_elements(node, element, "!=", 0) for element in elements) if to_bool else elements


@contents("Concat")
def _infer_concat_content(node: Node) -> PartialShape:
    parts = range(len(node.inputs))
    if len(_get_output_shape(node)) == 1:
        return tuple([element for index in parts for element in get_elements(node, index)])
    return tuple(np.concatenate([_get_array(node, index) for index in parts], node.attrs["axis"]).flat)


@contents("Gather")
def _infer_gather_content(node: Node) -> PartialShape:
    elements, indices = require_known(get_content(get_input(node))), get_integers(node, 1)
    if len(get_shape(node)) == 1:
        return tuple([elements[index] for index in indices])
    return tuple(_get_array(node).take(indices, node.attrs.get("axis", 0)).flat)


@contents("Slice")
def _infer_slice_content(node: Node) -> PartialShape:
    array = _get_array(node)
    ranges = [slice(None)] * array.ndim
    for axis, *limits in get_slice_ranges(node):
        start, end, step = require_static(limits)
        require_proven(step > 0 or end not in OPEN_ENDS)
        ranges[axis] = slice(max(start, -array.shape[axis]), end, step)  # ONNX clamps a start to 0, Python to -1
    index: Any = (*ranges, ...)
    return tuple(array[index].flat)


@contents("Split")
def _infer_split_content(node: Node) -> list[PartialShape]:
    axis = node.attrs.get("axis", 0)
    ends = np.cumsum(require_static([require_known(value.shape)[axis] for value in node.outputs]))
    return [tuple(part.flat) for part in np.split(_get_array(node), ends[:-1], axis)]


@contents("Where")
def _infer_where_content(node: Node) -> PartialShape:
    rows = zip(_broadcast_elements(node), _broadcast_elements(node, 1), _broadcast_elements(node, 2), strict=True)
    return tuple([a if test == 1 or a == b else b if test == 0 else None for test, a, b in rows])


def _compare_elements(node: Node, a: Dim, op: str, b: Dim) -> int | None:
    result = compare_dims(a, op, b)
    if result is None and type(b) is int and b <= 0 and is_nonnegative(a, node):
        result = compare_dims(compute_max(a, 0), op, b)
    return None if result is None else int(result)


def _divide_truncating(node: Node, a: Dim, b: Dim) -> Dim | None:
    if not is_nonnegative(b, node):
        return _divide_truncating(node, -a, -b) if get_bounds(b)[1] <= 0 else None
    return a // b if is_nonnegative(a, node) else compute_max(a, 0) // b - compute_max(-a, 0) // b


def _compute_mod(node: Node, a: Dim, b: Dim) -> Dim | None:
    if not node.attrs.get("fmod"):
        return a % b
    require_proven(
        all(abs(element) < 2**53 for element in (a, b) if isinstance(element, int))
    )  # runtimes go through a double
    return a - b * require_known(_divide_truncating(node, a, b))


def _compute_power(node: Node, a: Dim, b: Dim) -> Dim | None:
    result = multiply_dims([a] * b) if isinstance(b, int) and 0 <= b <= 4 else None
    return None if isinstance(result, int) and abs(result) >= 2**31 else result  # runtimes go through a double


def _make_logical_rule(function: Callable[[int, int], int]) -> Callable[[Node, Dim, Dim], Dim | None]:
    def apply_function(node: Node, a: Dim, b: Dim) -> Dim | None:
        options = [(element,) if isinstance(element, int) else (0, 1) for element in (a, b)]
        results = {function(x, y) for x in options[0] for y in options[1]}
        return results.pop() if len(results) == 1 else None

    return apply_function


_BINARY: dict[str, Callable[[Node, Dim, Dim], Dim | None]] = {
    "Add": lambda node, a, b: a + b,
    "Sub": lambda node, a, b: a - b,
    "Mul": lambda node, a, b: a * b,
    "Div": _divide_truncating,
    "Mod": _compute_mod,
    "Pow": _compute_power,
    "Min": lambda node, a, b: compute_min(a, b),
    "Max": lambda node, a, b: compute_max(a, b),
    "Equal": lambda node, a, b: _compare_elements(node, a, "==", b),
    "Less": lambda node, a, b: _compare_elements(node, a, "<", b),
    "LessOrEqual": lambda node, a, b: _compare_elements(node, a, "<=", b),
    "Greater": lambda node, a, b: _compare_elements(node, a, ">", b),
    "GreaterOrEqual": lambda node, a, b: _compare_elements(node, a, ">=", b),
    "And": _make_logical_rule(operator.and_),
    "Or": _make_logical_rule(operator.or_),
    "Xor": _make_logical_rule(operator.xor),
}
_UNARY: dict[str, Callable[[Node, Dim], Dim | None]] = {
    "Neg": lambda node, a: -a,
    "Abs": lambda node, a: a if is_nonnegative(a, node) else compute_max(a, -a),
    "Not": lambda node, a: _compare_elements(node, a, "==", 0),
    "Relu": lambda node, a: compute_max(a, 0),
}
_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}


def _fold_elements(node: Node, op: str, elements: PartialShape) -> Dim | None:
    function = _BINARY[op]
    return reduce(lambda a, b: None if a is None or b is None else function(node, a, b), elements)


@contents(_BINARY)
def _infer_binary_content(node: Node) -> PartialShape:
    columns = [_broadcast_elements(node, index) for index in range(len(node.inputs))]
    return tuple([_fold_elements(node, node.op, row) for row in zip(*columns, strict=True)])


@contents(_UNARY)
def _infer_unary_content(node: Node) -> PartialShape:
    return tuple(_UNARY[node.op](node, element) for element in require_known(get_content(get_input(node))))


@contents(_REDUCTIONS)
def _infer_reduce_all_content(node: Node) -> PartialShape:
    require_proven(multiply_dims(_get_output_shape(node)) == 1)
    result = _fold_elements(node, _REDUCTIONS[node.op], require_known(get_content(get_input(node))))
    require_proven(not isinstance(result, int) or abs(result) < 2**31)  # runtimes may saturate, or sum in a double
    return (result,)
