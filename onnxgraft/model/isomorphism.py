"""Graph isomorphism of two models, ignoring names, annotations and node order."""

from typing import Any

from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.names import MAX_COPIED_ELEMENTS
from onnxgraft.model.tensor import Tensor


def are_isomorphic(first: Model, second: Model) -> bool:
    if (first.opsets, first.ir_version) != (second.opsets, second.ir_version):
        return False
    mapping: dict[Any, Any] = {}
    mapped_targets: set[Any] = set()
    worklist: list[tuple[Any, Any]] = [((first.graph, *first.functions), (second.graph, *second.functions))]
    while worklist:
        left, right = worklist.pop()
        if type(left) is type(right) and _has_identity(left):
            if mapping.get(left) is right:
                continue
            if left in mapping or right in mapped_targets:
                return False
            mapping[left] = right
            mapped_targets.add(right)
        if isinstance(left, Tensor) and isinstance(right, Tensor):
            if not left.is_identical(right):
                return False
        elif type(left) is type(right) and (left_children := _get_children(left)) is not None:
            if len(left_children) != len(right_children := _get_children(right) or ()):
                return False
            worklist += zip(left_children, right_children, strict=True)
        elif left != right:
            return False
    return all(node in mapping for node in first.iter_nodes())


def _has_identity(element: object) -> bool:
    """Small constants are compared by value, because the encoder may duplicate them."""
    return isinstance(element, Node | Graph) or (
        type(element) is Value and not (element.const and element.const.size <= MAX_COPIED_ELEMENTS)
    )


def _get_children(element: object) -> tuple[Any, ...] | None:
    match element:
        case Value():
            return element.const, element.producer, element.index
        case Node():
            return (
                element.op,
                len(element.outputs),
                element.inputs,
                sorted(element.attrs.items(), key=lambda pair: pair[0]),
            )
        case Graph():
            return len(element.nodes), element.outputs, element.inputs, list(element.defaults)
        case tuple() | list():
            return tuple(element)
    return None
