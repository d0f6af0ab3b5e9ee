"""Runs the rules for one node, and merges their results with the known facts."""

from collections.abc import Callable

from onnx import AttributeProto

from onnxgraft.model.graph import Node
from onnxgraft.ops.shapes.fallback import infer_by_schema
from onnxgraft.ops.shapes.operands import (
    INTEGER_RANGES,
    MAX_CONTENT,
    PartialShape,
    dtypes,
    get_dtype,
    multiply_dims,
    shapes,
)

# Importing these fills the registries.
from onnxgraft.ops.shapes.operators import arithmetic, contrib, control, movement, network, sequences  # noqa: F401
from onnxgraft.ops.shapes.operators.content import contents, wrap_to_dtype
from onnxgraft.ops.shapes.refine import merge_shapes, refine_type
from onnxgraft.ops.undecidable import EVALUATION_ERRORS


def infer_node(node: Node, opsets: dict[str, int]) -> None:
    """Set the dtype, shape and content of the outputs of `node`, as far as its inputs prove them."""
    shape_rule = shapes.get(node.op)
    # An attribute that stayed a proto may refer to one of the enclosing function, which only its caller knows.
    if shape_rule is None or (node.attrs and AttributeProto in map(type, node.attrs.values())):
        if not node.op.startswith("onnxgraft."):
            infer_by_schema(node, opsets)
        return
    types = _try_rule(type_rule, node) or 0 if (type_rule := dtypes.get(node.op)) else get_dtype(node)
    output_shapes = _try_rule(shape_rule, node)
    for index, value in enumerate(node.outputs):
        refine_type(value, _get_output_result(types, index) or 0, _get_output_result(output_shapes, index))
    if node.outputs and node.outputs[0].dtype in INTEGER_RANGES and node.op in contents:
        _infer_content(node)


def _infer_content(node: Node) -> None:
    element_counts = [None if value.shape is None else multiply_dims(value.shape) for value in node.outputs]
    if not all(type(size) is int and size <= MAX_CONTENT for size in element_counts):
        return
    if 0 in element_counts and not all(type(size) is int for value in node.outputs for size in value.shape or ()):
        return  # it is empty, but no constant has its shape
    results = _try_rule(contents[node.op], node)
    if results is None:
        return
    for index, value in enumerate(node.outputs):
        result: PartialShape | None = _get_output_result(results, index)
        if result is not None and len(result) == element_counts[index]:
            result = wrap_to_dtype(result, value)
            if not result or result.count(None) < len(result):
                value.content = merge_shapes(value.content, result, signed=True)


def _try_rule[T](rule: Callable[[Node], T], node: Node) -> T | None:
    try:
        return rule(node)
    except EVALUATION_ERRORS:  # rules index and unpack freely, so an invalid node shows as one of these
        return None


def _get_output_result[T](result: T | list[T], index: int) -> T | None:
    if isinstance(result, list):
        return result[index] if index < len(result) else None
    return result
