"""Types of graph inputs, and of the control-flow operators."""

from contextlib import suppress

from onnx import TensorProto

from onnxgraft.model.dims import Dim, get_bounds
from onnxgraft.model.graph import Graph, Node, Value
from onnxgraft.ops.shapes.operands import (
    PartialShape,
    Shape,
    dtypes,
    get_content,
    get_dtype,
    get_input,
    get_optional_input,
    get_shape,
    has_unknowns,
    normalize_axis,
    require_known,
    require_proven,
    shapes,
)
from onnxgraft.ops.shapes.operators.content import contents
from onnxgraft.ops.shapes.refine import refine_type
from onnxgraft.ops.undecidable import UndecidableError


def infer_graph_inputs(graph: Graph) -> None:
    """Type the default values of `graph` and, if it is a subgraph, its inputs."""
    for value in graph.defaults.keys() - graph.inputs:  # not constant, but no caller can give them another shape
        refine_type(value, graph.defaults[value].dtype, graph.defaults[value].shape)
    if graph.owner is None:
        return
    with suppress(UndecidableError, LookupError, TypeError, ValueError):
        if graph.owner.op == "Loop":
            _infer_loop_inputs(graph.owner, graph)
        elif graph.owner.op == "Scan":
            _infer_scan_inputs(graph.owner, graph)


def _infer_loop_inputs(loop: Node, body: Graph) -> None:
    counter, condition, *carried = body.inputs
    # ONNX Runtime gives the counter the rank that the body declares.
    is_vector = counter.declared is not None and len(counter.declared.type.tensor_type.shape.dim) > 0
    refine_type(counter, TensorProto.INT64, None if is_vector else ())
    refine_type(condition, TensorProto.BOOL, None)
    for index, value in enumerate(carried, 2):
        refine_type(value, get_dtype(loop, index), None)  # even the rank may change from one iteration to the next


def _count_states(scan: Node) -> int:
    return len(scan.inputs) - int(scan.attrs["num_scan_inputs"])


def _get_scan_axis(scan: Node, attr: str, index: int, rank: int) -> int:
    return normalize_axis(scan.attrs[attr][index] if scan.attrs.get(attr) else 0, rank)


def _infer_scan_inputs(scan: Node, body: Graph) -> None:
    states = _count_states(scan)
    for index, value in enumerate(body.inputs):
        dims = get_input(scan, index).shape
        if dims is not None and index >= states:
            axis = _get_scan_axis(scan, "scan_input_axes", index - states, len(dims))
            dims = dims[:axis] + dims[axis + 1 :]
        refine_type(value, get_dtype(scan, index), dims)


def _get_subgraph_outputs(node: Node, attr: str = "body") -> list[Value]:
    body = node.attrs[attr]
    return require_known(body.outputs if isinstance(body, Graph) else None)


def _join_shapes(a: Shape | None, b: Shape | None) -> PartialShape | None:
    """The dimensions on which `a` and `b` agree."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def _get_branch_outputs(node: Node) -> list[tuple[Value, Value]]:
    """The two candidates for each output, which are the same if the condition is known."""
    then, otherwise = _get_subgraph_outputs(node, "then_branch"), _get_subgraph_outputs(node, "else_branch")
    condition = get_content(get_input(node))
    return list(zip(otherwise if condition == (0,) else then, then if condition == (1,) else otherwise, strict=True))


dtypes("If")(lambda node: [a.dtype or b.dtype for a, b in _get_branch_outputs(node)])
shapes("If")(lambda node: [_join_shapes(a.shape, b.shape) for a, b in _get_branch_outputs(node)])
contents("If")(
    lambda node: [require_known(_join_shapes(get_content(a), get_content(b))) for a, b in _get_branch_outputs(node)]
)
dtypes("Scan")(lambda node: [value.dtype for value in _get_subgraph_outputs(node)])
dtypes("Loop")(
    lambda node: [get_dtype(node, i + 2) or value.dtype for i, value in enumerate(_get_subgraph_outputs(node)[1:])]
)


def _stack_shape(dims: Shape | None, axis: int, count: Dim | None) -> PartialShape | None:
    """The shape of a body's output over all iterations. Its unknowns mean nothing outside the body."""
    if dims is None:
        return None
    outside = [None if has_unknowns(dim) else dim for dim in dims]
    return (*outside[:axis], count, *outside[axis:])


@shapes("Loop")
def _infer_loop_shape(node: Node) -> list[PartialShape | None]:
    results, carried = _get_subgraph_outputs(node)[1:], max(len(node.inputs) - 2, 0)
    finals = [
        _join_shapes(get_input(node, index + 2).shape, value.shape) for index, value in enumerate(results[:carried])
    ]
    limits = [get_content(value) for index in (0, 1) if (value := get_optional_input(node, index))]
    if not all(limit and get_bounds(limit[0])[0] > 0 for limit in limits):
        return finals  # after no iterations, even the rank of the scan outputs depends on the runtime
    return finals + [_stack_shape(value.shape, 0, None) for value in results[carried:]]


@shapes("Scan")
def _infer_scan_shape(node: Node) -> list[PartialShape | None]:
    states = _count_states(node)
    require_proven(states >= 0)
    output_shapes: list[PartialShape | None] = [get_input(node, index).shape for index in range(states)]
    scanned = get_shape(node, states)
    length = scanned[_get_scan_axis(node, "scan_input_axes", 0, len(scanned))]
    for index, value in enumerate(_get_subgraph_outputs(node)[states:]):
        axis = 0 if value.shape is None else _get_scan_axis(node, "scan_output_axes", index, len(value.shape) + 1)
        output_shapes.append(_stack_shape(value.shape, axis, length))
    return output_shapes
