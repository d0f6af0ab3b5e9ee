"""The operands of rule expressions, with their conversions, comparisons and arithmetic.

An operand is a number, a symbolic dimension, a string, None, a tuple, a NumPy array or a graph value. A constant graph
value is unwrapped to one of the others when its contents are needed. A comparison returns None if it is undecidable.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np

from onnxgraft.model import dims
from onnxgraft.model.dims import Sym
from onnxgraft.model.dtypes import DTYPE_CLASSES
from onnxgraft.model.graph import Value
from onnxgraft.model.tensor import NUMPY_TYPES, Array, Tensor
from onnxgraft.ops.undecidable import EVALUATION_ERRORS, UndecidableError

MAX_LIST_LENGTH = 65_536
MAX_TENSOR_ELEMENTS = 2**24  # for a tensor that an expression builds from smaller operands
FLOATING = DTYPE_CLASSES["floating"]


class LimitExceededError(Exception):
    """A rule exceeded one of the limits in docs/language.md."""


class Axis(int):
    """A non-negative axis of a tensor of rank `rank`. It also compares equal to its negative form."""

    rank: int


class RawAxes(tuple[Any]):
    """A negative axis, or a list with one, of a tensor of unknown rank. It equals only the identical number or list."""


class Attributes(dict[str, Any]):
    """The attributes that `**rest` binds. `significant` returns those that are not at their defaults."""

    significant: Callable[[], dict[str, Any]]


def unwrap_constant(operand: Any) -> Any:
    """Return the contents of a graph value: a number at rank 0, a tuple for an integer vector, else an array."""
    if type(operand) is not Value:
        return operand
    if operand.const is not None:
        return from_array(operand.const.to_array())
    if operand.content is None or operand.shape is None or len(operand.shape) > 1:
        subject = f"'{operand.name}'" if operand.name else "a new node's result"
        raise UndecidableError(f"{subject} is not known before run time")
    return operand.content if operand.shape else operand.content[0]


def from_array(array: Any) -> Any:
    array = np.asarray(array)
    if array.dtype.kind not in "biuOU":
        array = array.astype(
            np.float64 if array.size <= Tensor.MAX_CACHED_ELEMENTS or array.itemsize == 8 else np.float32, copy=False
        )
    if array.ndim == 1 and array.dtype.kind != "f" and array.size <= MAX_LIST_LENGTH:
        return tuple(array.tolist())
    return array if array.ndim else array.item()


def to_sequence(operand: Any) -> tuple[Any, ...]:
    operand = unwrap_constant(operand)
    if isinstance(operand, np.ndarray) and len(operand) <= MAX_LIST_LENGTH:
        return tuple(map(from_array, operand))
    if type(operand) is not tuple:
        raise TypeError(f"{operand!r} is not a list")
    return operand


def iter_partitions(elements: tuple[Any, ...], splat_flags: Sequence[bool]) -> Iterator[list[Any]]:
    """Yield each partition of `elements`: one element for each false entry of `splat_flags`, and a run for each true
    one.

    Shorter runs come first, from left to right.
    """
    if True not in splat_flags:
        yield from [list(elements)] if len(elements) == len(splat_flags) else ()
        return
    index = splat_flags.index(True)
    later = splat_flags[index + 1 :]
    longest = len(elements) - index - later.count(False)
    for width in range(0 if True in later else max(longest, 0), longest + 1):
        for others in iter_partitions(elements[index + width :], later):
            yield [*elements[:index], elements[index : index + width], *others]


def check_list_length(elements: list[Any]) -> tuple[Any, ...]:
    """Return `elements` as a tuple, or raise `LimitExceededError` if there are over `MAX_LIST_LENGTH`.

    Each occurrence of a nested list counts, since sharing would otherwise allow exponential growth.
    """
    lists: list[Any] = [elements]
    count = 0
    for nested_list in lists:
        if (count := count + len(nested_list)) > MAX_LIST_LENGTH:
            raise LimitExceededError(f"makes a list of over {MAX_LIST_LENGTH:,} items")
        if tuple in map(type, nested_list):
            lists += (element for element in nested_list if type(element) is tuple)
    return tuple(elements)


def check_tensor_size(shape: Iterable[int], allowance: int = 0) -> None:
    if math.prod(shape) > max(MAX_TENSOR_ELEMENTS, allowance):
        raise LimitExceededError(f"makes a constant of over {MAX_TENSOR_ELEMENTS:,} elements")


def cast_checked(operand: Any, dtype: int) -> Array:
    """Cast `operand` to `dtype`. Raises `UndecidableError` on overflow, truncation, or a scalar's underflow."""
    if type(operand) in (int, float):
        return _cast_number(operand, math.copysign(1, operand), dtype)
    return _cast_array(operand, dtype)


@lru_cache(maxsize=4096, typed=True)
def _cast_number(number: float, sign: float, dtype: int) -> Array:
    """`sign` keeps 0.0 and -0.0 apart in the cache."""
    return _cast_array(number, dtype)


def _cast_array(operand: Any, dtype: int) -> Array:
    source = np.asarray(operand)
    if source.dtype == object:
        raise TypeError(f"{operand!r} is not a constant")
    with np.errstate(all="ignore"):
        array = source.astype(NUMPY_TYPES[dtype])
        if dtype in FLOATING:
            is_preserved = np.isfinite(array) == np.isfinite(source)
            is_preserved &= source.size != 1 or (array != 0) == (source != 0)
        else:
            is_preserved = array == source
    if not np.all(is_preserved):
        raise UndecidableError(f"{operand!r} does not fit in {array.dtype}")
    return array


def evaluate_condition(operand: Any) -> bool:
    if type(operand) is bool:
        return operand
    operand = unwrap_constant(operand)
    if not isinstance(operand, int | Sym):
        raise TypeError(f"{operand!r} is neither true nor false")
    return require_decided(compare_operands(operand, "!=", 0))


def require_decided(result: bool | None) -> bool:
    if result is None:
        raise UndecidableError("it depends on dimensions that are only known at run time")
    return result


def combine_conjunction(results: Iterable[bool | None]) -> bool | None:
    conjunction: bool | None = True
    for result in results:
        if result is False:
            return False
        conjunction = conjunction and result
    return conjunction


def negate_ternary(result: bool | None) -> bool | None:
    return None if result is None else not result


_ATOMIC_TYPES = (int, Sym, str)


def are_identical(a: Any, b: Any) -> bool:
    """Whether `a` and `b` are provably the same, as a repeated pattern variable requires."""
    if a is b:
        return True
    if type(a) is Value and type(b) is Value:
        return bool(
            a.const and b.const and a.const.size <= Tensor.MAX_CACHED_ELEMENTS and a.const.is_identical(b.const)
        )
    try:
        if type(a) in _ATOMIC_TYPES and type(a) is type(b):
            return compare_operands(a, "==", b) is True
        a_shape, b_shape = (operand.shape if type(operand) is Value else np.shape(operand) for operand in (a, b))
        return a_shape == b_shape and compare_operands(a, "==", b) is True
    except EVALUATION_ERRORS:
        return False


def compare_operands(a: Any, op: str, b: Any) -> bool | None:
    """Evaluate `a op b`, or return None if it is undecidable. A scalar is compared with every element of a list or
    tensor.
    """
    if op in ("in", "not in"):
        absent = combine_conjunction(negate_ternary(compare_operands(a, "==", operand)) for operand in to_sequence(b))
        return absent if op == "not in" else negate_ternary(absent)
    kind, other = type(a), type(b)
    if kind is other and kind in (int, str, float):
        return dims.COMPARISONS[op](a, b)
    if kind in (int, Sym) and other in (int, Sym):
        return dims.compare_dims(a, op, b)
    if kind is tuple and other is tuple and op in ("==", "!="):
        equal = len(a) == len(b) and combine_conjunction(map(compare_operands, a, repeat("=="), b))
        return equal if op == "==" else negate_ternary(equal)
    if op in ("==", "!=") and (opaque_result := _compare_opaque(a, b)) is not NotImplemented:
        return opaque_result if op == "==" else negate_ternary(opaque_result)
    a, b = unwrap_constant(_round_like(a, b)), unwrap_constant(_round_like(b, a))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        if np.ndim(a) and np.ndim(b) and op in ("==", "!="):
            return np.array_equal(a, b) == (op == "==")
        return bool(np.all(dims.COMPARISONS[op](a, b)))
    if type(a) is tuple and type(b) is tuple and op in ("==", "!="):
        return compare_operands(a, op, b)
    if type(a) is tuple or type(b) is tuple:
        return combine_conjunction(compare_operands(x, op, y) for x, y in _iter_pairs(a, b))
    if type(a) is Sym or type(b) is Sym:
        return dims.compare_dims(_to_dim(a), op, _to_dim(b))
    if op in ("==", "!=") and (type(a) is Axis) != (type(b) is Axis):
        a, b = (a, b) if type(a) is Axis else (b, a)
        b = b + a.rank if b < 0 else b
    return bool(dims.COMPARISONS[op](a, b))


def _compare_opaque(a: Any, b: Any) -> Any:
    """Return whether `a` equals `b` if they have no elements to compare, and NotImplemented otherwise."""
    if a is None or b is None:
        return a is b
    if type(a) is Value and type(b) is Value:
        return NotImplemented if a.const and b.const and a is not b else a is b
    if type(a) is RawAxes or type(b) is RawAxes:
        return (a[0] if type(a) is RawAxes else a) == (b[0] if type(b) is RawAxes else b) or None
    if type(a) is Attributes and type(b) is Attributes:
        a_attributes, b_attributes = a.significant(), b.significant()
        return a_attributes.keys() == b_attributes.keys() and all(
            are_identical(value, b_attributes[name]) for name, value in a_attributes.items()
        )
    return NotImplemented


def _round_like(number: Any, other: Any) -> Any:
    """Round a float `number` to the dtype of the graph value `other` with which it is compared."""
    if type(number) is float and type(other) is Value and other.dtype in FLOATING:
        try:
            return float(cast_checked(number, other.dtype))
        except UndecidableError:
            pass
    return number


def _to_dim(number: Any) -> dims.Dim:
    if not isinstance(number, int | Sym):
        raise UndecidableError(f"{number!r} cannot be combined with a symbolic dimension")
    return number if isinstance(number, Sym) else int(number)


def _iter_pairs(a: Any, b: Any) -> Iterable[tuple[Any, Any]]:
    if type(a) is tuple and type(b) is tuple:
        return zip(a, b, strict=True)
    return ((x, b) for x in a) if type(a) is tuple else ((a, y) for y in b)


def make_elementwise(combine: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Extend the scalar function `combine` to lists and tensors."""

    def apply_elementwise(a: Any, b: Any) -> Any:
        a, b = unwrap_constant(a), unwrap_constant(b)
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            check_tensor_size(np.broadcast_shapes(np.shape(a), np.shape(b)), max(np.size(a), np.size(b)))
            with np.errstate(all="ignore"):
                return from_array(combine(_cast_integers_to_int64(a), _cast_integers_to_int64(b)))
        if type(a) is tuple or type(b) is tuple:
            return tuple(apply_elementwise(x, y) for x, y in _iter_pairs(a, b))
        if type(a) is Sym or type(b) is Sym:
            return combine(_to_dim(a), _to_dim(b))
        result = combine(a + 0, b + 0)  # raises TypeError for a string or None
        if type(result) is int and result.bit_length() > 256:
            raise LimitExceededError("makes an integer of over 256 bits")
        return result

    return apply_elementwise


def _cast_integers_to_int64(operand: Any) -> Any:
    return operand.astype(np.int64) if isinstance(operand, np.ndarray) and operand.dtype.kind in "biu" else operand


ARITHMETIC = {
    "+": make_elementwise(operator.add),
    "-": make_elementwise(operator.sub),
    "*": make_elementwise(operator.mul),
    "/": make_elementwise(operator.truediv),
    "//": make_elementwise(operator.floordiv),
    "%": make_elementwise(operator.mod),
}
