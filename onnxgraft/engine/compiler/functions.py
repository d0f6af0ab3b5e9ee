"""Implementations of the built-in functions that `dsl/vocabulary.py` declares."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import islice, zip_longest
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from onnxgraft.dsl.syntax import STATISTIC_KINDS
from onnxgraft.engine.compiler import layout
from onnxgraft.engine.evaluation import view
from onnxgraft.engine.evaluation.context import Context
from onnxgraft.engine.evaluation.values import (
    ARITHMETIC,
    FLOATING,
    check_list_length,
    check_tensor_size,
    compare_operands,
    evaluate_condition,
    from_array,
    make_elementwise,
    require_decided,
    to_sequence,
    unwrap_constant,
)
from onnxgraft.engine.rewriting.builder import Builder, make_constant
from onnxgraft.model import dims
from onnxgraft.model.dims import Dim, Sym
from onnxgraft.model.dtypes import DTYPE_CLASSES
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import NUMPY_TYPES, PACKED_BITS
from onnxgraft.ops.causality import bound_future_keys
from onnxgraft.ops.compensated_rounding import round_compensated
from onnxgraft.ops.nan_flow import is_inf_implied, is_nan_implied
from onnxgraft.ops.opsets import NEWEST_OPSET, get_schema
from onnxgraft.ops.sensitivity import may_be_divisor
from onnxgraft.ops.traits import is_random, parse_einsum_labels
from onnxgraft.ops.undecidable import ExplicitFailureError, UndecidableError

_MAX_STATIC_VALUES = 64  # values that `is_static` traverses
_MAX_SEARCHED_VALUES = 32  # values that `leads_to` and `comes_from` traverse


def get_shape(operand: Any) -> tuple[Dim, ...]:
    if type(operand) is not Value:
        if not isinstance(operand, int | float | Sym | np.ndarray) and type(operand) is not tuple:
            raise TypeError(f"{operand!r} has no shape")
        return (len(operand),) if type(operand) is tuple else np.shape(operand)  # type: ignore[arg-type]
    if operand.shape is None:
        raise UndecidableError(f"the shape of '{operand.name}' is unknown")
    return operand.shape


def get_dtype(operand: Any) -> int:
    if not _require_value(operand).dtype:
        raise UndecidableError(f"the type of '{operand.name}' is unknown")
    return int(operand.dtype)


def _require_value(operand: Any) -> Value:
    if type(operand) is not Value:
        raise TypeError(f"{operand!r} is not a value of the graph")
    return operand


def _get_producer(operand: Any) -> Node:
    if not (node := _require_value(operand).producer):
        raise UndecidableError(f"no node produces '{operand.name}'")
    return node


def is_const(operand: Any) -> bool:
    return operand.const is not None if type(operand) is Value else operand is not None and operand is not view.UNKNOWN


def is_static(operand: Any) -> bool:
    worklist = [_require_value(operand)]
    for value in worklist:
        if value.const is None:
            node = value.producer
            if node is None or is_random(node) or node.list_subgraphs() or len(worklist) > _MAX_STATIC_VALUES:
                return False
            worklist += (source for source in node.inputs if source and source not in worklist)
    return True


def _is_fixed(shape: Any) -> bool:
    shape = unwrap_constant(shape)
    return all(map(_is_fixed, shape)) if type(shape) is tuple else isinstance(shape, int)


def _broadcast_shapes(*shapes: Any) -> tuple[Dim, ...]:
    columns = list(zip_longest(*(to_sequence(shape)[::-1] for shape in shapes), fillvalue=1))[::-1]
    if any(len({dim for dim in column if isinstance(dim, int)} - {1}) > 1 for column in columns):
        raise ValueError("the shapes do not broadcast")
    return tuple(reduce(dims.broadcast_dims, column) for column in columns)


def _has_downstream_op(operand: Any, target_ops: Any, traversed_ops: Any) -> bool:
    target_ops, traversed_ops, values = to_sequence(target_ops), to_sequence(traversed_ops), [_require_value(operand)]
    for value in islice(values, _MAX_SEARCHED_VALUES):
        for node in value.uses:
            if node.op in target_ops:
                return True
            if node.op in traversed_ops:
                values += (output for output in node.outputs if output not in values)
    return False


def _has_upstream_op(operand: Any, target_ops: Any, traversed_ops: Any) -> bool:
    target_ops, traversed_ops, values = to_sequence(target_ops), to_sequence(traversed_ops), [_require_value(operand)]
    for node in (value.producer for value in islice(values, _MAX_SEARCHED_VALUES) if value.producer):
        if node.op in target_ops:
            return True
        if node.op in traversed_ops:
            values += (source for source in node.inputs if source and source.producer and source not in values)
    return False


def _get_dtype_info(dtype: int) -> Any:
    return ml_dtypes.finfo(NUMPY_TYPES[dtype]) if dtype in FLOATING else ml_dtypes.iinfo(NUMPY_TYPES[dtype])


def _make_limit_getter(name: str) -> Callable[[int], int | float]:
    return lambda dtype: from_array(getattr(_get_dtype_info(dtype), name))


def _make_finfo_getter(name: str) -> Callable[[int], float]:
    return lambda dtype: float(getattr(ml_dtypes.finfo(NUMPY_TYPES[dtype]), name))


def _is_lossless_cast(source: int, result: int) -> bool:
    numeric = DTYPE_CLASSES["numeric"]
    if source == result or source not in numeric or result not in numeric:
        return source == result or (source == TensorProto.BOOL and result in numeric)
    source_info, result_info = _get_dtype_info(source), _get_dtype_info(result)
    if source in FLOATING:
        return result in FLOATING and source_info.nmant <= result_info.nmant and source_info.nexp <= result_info.nexp
    if result in FLOATING:
        return bool(source_info.max <= 2 ** (result_info.nmant + 1))
    return bool(result_info.min <= source_info.min and source_info.max <= result_info.max)


def _make_tensor(values: Any, dtype: int, shape: Any = None) -> Value:
    values = unwrap_constant(values)
    if shape is not None:
        check_tensor_size(shape := to_sequence(shape), np.size(values))
        values = np.reshape(values, shape) if np.size(values) == math.prod(shape) else np.broadcast_to(values, shape)
    return make_constant(values, dtype)


def _make_range(*bounds: Any) -> tuple[int, ...]:
    return check_list_length(list(range(*map(unwrap_constant, bounds))[: 2**17]))


def _make_reduction(
    combine: Callable[[Any, Any], Any], array_function: Callable[[Any], Any], *start: Any
) -> Callable[..., Any]:
    def reduce_operands(*operands: Any) -> Any:
        if len(operands) == 1 and isinstance(contents := unwrap_constant(operands[0]), np.ndarray):
            return from_array(array_function(contents))
        if len(operands) == 1 and type(contents) is tuple:
            operands = contents
        return reduce(combine, map(unwrap_constant, operands), *start)

    return reduce_operands


def _make_extremum(
    dim_function: Callable[[Dim, Dim], Dim], number_function: Callable[[Any, Any], Any]
) -> Callable[[Any, Any], Any]:
    def select_extremum(a: Any, b: Any) -> Any:
        return (
            dim_function(a, b)
            if isinstance(a, int | Sym) and isinstance(b, int | Sym)
            else from_array(number_function(a, b))
        )

    return make_elementwise(select_extremum)


def _make_unary(scalar_function: Callable[[Any], Any], array_function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply_unary(operand: Any) -> Any:
        operand = unwrap_constant(operand)
        if isinstance(operand, np.ndarray):
            with np.errstate(all="ignore"):
                return from_array(array_function(operand))
        return tuple(map(apply_unary, operand)) if type(operand) is tuple else scalar_function(operand)

    return apply_unary


def _find_index(operands: Any, expected: Any) -> int:
    return [require_decided(compare_operands(element, "==", expected)) for element in to_sequence(operands)].index(True)


def _select_indices(operand: Any, indices: Any, axis: int) -> Any:
    contents, indices = np.asarray(unwrap_constant(operand)), unwrap_constant(indices)
    check_tensor_size((contents.size // max(1, contents.shape[axis]), np.size(indices)), contents.size)
    return from_array(np.take(contents, indices, axis))


def _is_finite(operand: Any) -> bool:
    return bool(np.all(np.isfinite(unwrap_constant(operand))))


def _raise_failure(reason: Any) -> None:
    raise ExplicitFailureError(reason)


def _get_statistic(context: Context, tensor: Any, kind: str, axis: int | None = None) -> Any:
    if kind not in STATISTIC_KINDS:
        raise ValueError(f"stat has no kind '{kind}'; it has {', '.join(STATISTIC_KINDS)}")
    kept_axis = None if axis is None else range(len(get_shape(tensor)))[axis]
    data = context.read_statistic(_require_value(tensor), kind, kept_axis)
    if data is None:
        raise UndecidableError(f"'{tensor.name}' has no statistics, which only --max-error and --precision collect")
    return from_array(data.reshape(()) if axis is None else data)


def _round_compensated(weights: Any, axis: int, gram: Any, bit_count: int, block_length: int) -> tuple[Value, ...]:
    if not (tensor := _require_value(weights).const):
        raise UndecidableError(f"'{weights.name}' is not a constant")
    parts = round_compensated(tensor, axis, np.asarray(unwrap_constant(gram)), bit_count, block_length)
    return tuple(Value(const=part) for part in parts)


def _get_attribute(context: Context, operand: Any, name: str) -> Any:
    node = _get_producer(operand)
    return view.get_attribute(node, name, context.get_signature(node.op))


def _are_input_dims(context: Context, shape: Any) -> bool:
    shape = unwrap_constant(shape)
    return all(map(Builder(context, ()).is_input_dim, shape if type(shape) is tuple else (shape,)))


def _is_supported(context: Context, op: str, dtype: int = 0) -> bool:
    target = context.target
    opset = min(context.max_opset, target.max_opset or NEWEST_OPSET)
    exists = get_schema(op, opset) is not None or get_schema(op, NEWEST_OPSET) is None
    kernel_opsets = target.find_kernel_opsets(op, dtype, min(opset, max(context.min_opset, context.required_opset)))
    return exists and target.supports(op, dtype) and bool(kernel_opsets) and kernel_opsets.start <= opset


def _get_target_limit(context: Context, name: str, op: str = "") -> float:
    return context.target.get_max_rank(op) if name == "rank" else context.target.get_limit(name)


IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "shape": get_shape,
    "rank": lambda operand: len(get_shape(operand)),
    "dtype": get_dtype,
    "size": lambda operand: math.prod(get_shape(operand)),
    "value": unwrap_constant,
    "item": view.get_scalar,
    "is_const": is_const,
    "is_static": is_static,
    "is_output": lambda operand: _require_value(operand).exported > 0,
    "op": lambda operand: node.op.removeprefix("onnxgraft.") if (node := _require_value(operand).producer) else None,
    "uses": lambda operand: len(_require_value(operand).uses) + operand.exported,
    "consumers": lambda operand: tuple(node.op.removeprefix("onnxgraft.") for node in _require_value(operand).uses),
    "operands": lambda operand: tuple(_get_producer(operand).inputs),
    "readers": lambda operand: tuple(result for node in _require_value(operand).uses for result in node.outputs),
    "may_be_divisor": lambda operand: may_be_divisor(_require_value(operand)),
    "leads_to": _has_downstream_op,
    "comes_from": _has_upstream_op,
    "is_fixed": _is_fixed,
    "fail": _raise_failure,
    "broadcast": _broadcast_shapes,
    "inserted_axes": layout.find_inserted_axes,
    "perm_before_reshape": layout.find_perm_before_reshape,
    "einsum_labels": lambda equation, ranks: parse_einsum_labels(str(equation), to_sequence(ranks)),
    "lowest": _make_limit_getter("min"),
    "highest": _make_limit_getter("max"),
    "tiny": _make_finfo_getter("tiny"),
    "epsilon": _make_finfo_getter("eps"),
    "bits": lambda dtype: PACKED_BITS.get(dtype, 8 * NUMPY_TYPES[dtype].itemsize),
    "lossless": _is_lossless_cast,
    "tensor": _make_tensor,
    "len": lambda operands: len(operands) if type(operands) is tuple else get_shape(operands)[0],
    "range": _make_range,
    "all": lambda operands: all(map(evaluate_condition, to_sequence(operands))),
    "any": lambda operands: any(map(evaluate_condition, to_sequence(operands))),
    "sum": _make_reduction(ARITHMETIC["+"], np.sum, 0),
    "prod": _make_reduction(ARITHMETIC["*"], np.prod, 1),
    "min": _make_reduction(_make_extremum(dims.compute_min, np.minimum), np.min),
    "max": _make_reduction(_make_extremum(dims.compute_max, np.maximum), np.max),
    "sorted": lambda operands: tuple(sorted(to_sequence(operands))),
    "argsort": lambda operands: tuple(sorted(range(len(listed := to_sequence(operands))), key=listed.__getitem__)),
    "flatten": lambda lists: check_list_length(
        [operand for operands in to_sequence(lists) for operand in to_sequence(operands)]
    ),
    "index": _find_index,
    "take": _select_indices,
    "abs": _make_unary(abs, np.abs),
    "sqrt": _make_unary(math.sqrt, np.sqrt),
    "exp": _make_unary(math.exp, np.exp),
    "log": _make_unary(math.log, np.log),
    "pow": make_elementwise(
        lambda x, y: from_array(np.float_power(x, y)) if np.ndim(x) or np.ndim(y) else math.pow(x, y)
    ),
    "floor": _make_unary(math.floor, np.floor),
    "ceil": _make_unary(math.ceil, np.ceil),
    "int": _make_unary(int, lambda array: array.astype(np.int64)),
    "float": _make_unary(float, lambda array: array.astype(np.float64)),
    "is_finite": _is_finite,
    "attr": _get_attribute,
    "least": lambda context, operand: context.ranges.compute_range(_require_value(operand)).low,
    "greatest": lambda context, operand: context.ranges.compute_range(_require_value(operand)).high,
    "round_compensated": _round_compensated,
    "stat": _get_statistic,
    "may_be_nan": lambda context, operand: context.ranges.compute_range(_require_value(operand)).may_be_nan,
    "nan_implies": lambda context, operand, rows: is_nan_implied(
        context.ranges, _require_value(operand), _require_value(rows)
    ),
    "inf_implies": lambda context, operand, rows: is_inf_implied(
        context.ranges, _require_value(operand), _require_value(rows)
    ),
    "greatest_in_future": lambda context, mask, row_count, offset: bound_future_keys(
        context.ranges, _require_value(mask), row_count, offset
    ),
    "has_interface": lambda context, flag: flag in context.model.interface_changes,
    "is_nonzero": layout.is_nonzero,
    "reshape_target": layout.find_reshape_target,
    "from_inputs": _are_input_dims,
    "supports": _is_supported,
    "limit": _get_target_limit,
}
