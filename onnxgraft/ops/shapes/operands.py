"""The registries of shape rules, and input accessors that raise `UndecidableError` when a fact is missing."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from onnx import TensorProto

from onnxgraft.model.dims import Dim, Sym, broadcast_dims, compute_max, get_bounds, list_leaves
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.undecidable import UndecidableError

MAX_CONTENT = 64  # elements

INTEGER_RANGES: dict[int, tuple[int, int]] = {TensorProto.BOOL: (0, 1)} | {
    getattr(TensorProto, name.upper()): (int(np.iinfo(name).min), int(np.iinfo(name).max))
    for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
}

Shape = tuple[Dim, ...]
PartialShape = tuple[Dim | None, ...]  # None stands for a fresh unknown


class RuleRegistry[T](dict[str, Callable[[Node], T]]):
    """Rules by operator. `@registry("A B")` or `@registry(("A", "B"))` registers one for both operators."""

    def __call__(
        self, ops: str | Iterable[str], domain: str = ""
    ) -> Callable[[Callable[[Node], T]], Callable[[Node], T]]:
        def add_rule(rule: Callable[[Node], T]) -> Callable[[Node], T]:
            names = ops.split() if isinstance(ops, str) else ops
            self.update({f"{domain}.{op}" if domain else op: rule for op in names})
            return rule

        return add_rule


# A rule returns one result for all outputs or a list with one for each.
dtypes: RuleRegistry[int | list[int]] = (
    RuleRegistry()
)  # an operator with only a shape rule keeps its first input's type
shapes: RuleRegistry[PartialShape | list[PartialShape | None]] = RuleRegistry()


def get_content(value: Value) -> tuple[Dim, ...] | None:
    """The flat elements of `value`, a small integer or bool tensor, constant or computed. Bools are 0 and 1."""
    const = value.const
    if const is None:
        return value.content
    if const.dtype not in INTEGER_RANGES or const.size > MAX_CONTENT:
        return None
    flat = const.to_array().ravel().tolist()
    return tuple(map(int, flat) if const.dtype == TensorProto.BOOL else flat)


def require_known[T](fact: T | None) -> T:
    if fact is None:
        raise UndecidableError
    return fact


def require_proven(condition: object) -> None:
    if not condition:
        raise UndecidableError


def get_optional_input(node: Node, index: int) -> Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def get_input(node: Node, index: int = 0) -> Value:
    return require_known(node.inputs[index])


def get_dtype(node: Node, index: int = 0) -> int:
    return value.dtype if index < len(node.inputs) and (value := node.inputs[index]) else 0


def get_shape(node: Node, index: int = 0) -> Shape:
    value = node.inputs[index]
    if value is None or value.shape is None:
        raise UndecidableError
    return value.shape


def get_shape_of_rank(node: Node, index: int, rank: int) -> PartialShape:
    """The shape of the input at `index`, or `rank` unknown dimensions if it has none."""
    input_shape = get_input(node, index).shape
    return (None,) * rank if input_shape is None else input_shape


def require_static(dims: Sequence[Dim | None]) -> tuple[int, ...]:
    for dim in dims:
        if type(dim) is not int:
            raise UndecidableError
    return cast("tuple[int, ...]", dims)


def get_elements(node: Node, index: int = 0) -> PartialShape:
    """The elements of the small input at `index`. Only their count must be known."""
    content = get_content(get_input(node, index))
    if content is not None:
        return content
    count = require_static([multiply_dims(get_shape(node, index))])[0]
    require_proven(count <= MAX_CONTENT)
    return (None,) * count


def get_integers(node: Node, index: int, default: Iterable[int] = ()) -> tuple[int, ...]:
    """The elements of the input at `index`, which must all be static, or `default` if it is omitted."""
    value = get_optional_input(node, index)
    return tuple(default) if value is None else require_static(require_known(get_content(value)))


def get_constant(node: Node, index: int) -> list[Any]:
    """The elements of the constant input at `index`, of any dtype."""
    const = require_known(get_input(node, index).const)
    require_proven(const.size <= const.MAX_CACHED_ELEMENTS)
    return list(const.to_array().ravel().tolist())


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise UndecidableError
    return axis % rank


def replace_dim(dims: PartialShape, axis: int, dim: Dim | None) -> PartialShape:
    axis = normalize_axis(axis, len(dims))
    return (*dims[:axis], dim, *dims[axis + 1 :])


def multiply_dims(dims: Iterable[Dim | None]) -> Dim | None:
    total: Dim = 1
    for dim in dims:
        if dim is None:
            return None
        total *= dim
    return total


def divide_ceil(a: Dim, b: int) -> Dim:
    require_proven(b > 0)
    return a if b == 1 else (a + (b - 1)) // b


def broadcast_shapes(a: Shape, b: Shape) -> Shape:
    if not b or a == b:
        return a
    extra = len(a) - len(b)
    if extra < 0:
        a, b, extra = b, a, -extra
    return a[:extra] + tuple(map(broadcast_dims, a[extra:], b, strict=True))


def has_unknowns(dim: Dim) -> bool:
    """Whether `dim` depends on an unknown, and not only on input dimensions."""
    return isinstance(dim, Sym) and any(leaf.kind == "unknown" for leaf in list_leaves(dim))


def is_data_dependent(dim: Dim) -> bool:
    """Whether `dim` depends on tensor data that is not known to be a dimension."""
    return isinstance(dim, Sym) and any(leaf.bounds[0] < 0 for leaf in list_leaves(dim))


def select_simplest(dims: Iterable[Dim]) -> Dim:
    """The simplest of the equal expressions `dims`; the first in a tie."""
    return min(dims, key=lambda dim: (has_unknowns(dim), dim.weight if isinstance(dim, Sym) else 0))


def is_nonnegative_if(dim: Dim, premise: Dim) -> bool:
    """Whether `dim` is at least 0 whenever `premise` is, as n - 1 is whenever 2*n - 1 is."""
    if isinstance(dim, int) or isinstance(premise, int) or dim.terms[0][1] != premise.terms[0][1]:
        return False
    a, b = dim.terms[0][0], premise.terms[0][0]
    return dim == premise or (a * b > 0 and get_bounds(abs(b) * (dim + 1) - abs(a) * premise)[0] > 0)


def is_nonnegative(dim: Dim, node: Node) -> bool:
    """Whether `dim` is at least 0 when `node` runs.

    Bounds cannot prove it for n - 2, say, but it holds if a tensor that `node` depends on has that dimension.
    """
    low, high = get_bounds(dim)
    if low >= 0 or high < 0:
        return low >= 0
    worklist = [node]
    for _, current in zip(range(64), worklist, strict=False):
        for value in filter(None, current.inputs):
            if any(is_nonnegative_if(dim, size) for size in value.shape or ()):
                return True
            if value.producer and value.content and value.producer not in worklist:
                worklist.append(value.producer)
    return False


def clamp_nonnegative(dim: Dim, node: Node) -> Dim:
    return dim if is_nonnegative(dim, node) else compute_max(dim, 0)
