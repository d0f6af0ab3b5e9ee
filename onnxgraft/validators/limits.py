"""Checks a graph against the parts of a target's profile. A validator names one of these as its `limit`."""

import math
from collections.abc import Callable, Iterator

from onnx import TensorProto

from onnxgraft.engine import has_form_at_opset
from onnxgraft.model.graph import Node, Value, get_base_op
from onnxgraft.ops.traits import (
    DEQUANTIZE_OPS,
    PUBLISHED_DOMAINS,
    has_constant_inputs,
    is_random,
)
from onnxgraft.validators.decoders import find_all_logits, find_copied_cache
from onnxgraft.validators.finding import NodeLocation
from onnxgraft.validators.graph_summary import GraphSummary, format_type, has_fixed_shape
from onnxgraft.validators.islands import find_islands

_MAX_HOST_CONSTANT_ELEMENTS = 100  # ONNX Runtime keeps a constant up to this size on the CPU with its consumers
_HALF_DTYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def _iter_ranked_values(node: Node) -> Iterator[Value]:
    return (value for value in (*node.inputs, *node.outputs) if value and value.shape is not None)


def _check_operators(summary: GraphSummary) -> Iterator[NodeLocation]:
    return (NodeLocation.from_node(node, reason) for node, reason in summary.unsupported.items())


def _check_domains(summary: GraphSummary) -> Iterator[NodeLocation]:
    for op, nodes in summary.nodes_by_op.items():
        domain = op.rpartition(".")[0]
        if domain not in PUBLISHED_DOMAINS and not summary.target.can_run(op) and op not in summary.local_operators:
            yield from map(NodeLocation.from_node, nodes)


def _check_opset(summary: GraphSummary) -> Iterator[NodeLocation]:
    context, model = summary.context, summary.context.model
    max_opset = min(context.max_opset, summary.target.max_opset or context.max_opset)
    if "" in model.opsets and context.min_opset > max_opset:
        yield NodeLocation("model", "", f"opset {context.min_opset}, above {max_opset}")
    if model.ir_version > (max_ir_version := summary.target.get_limit("ir_version")):
        yield NodeLocation("model", "", f"IR version {model.ir_version}, above {max_ir_version}")
    if model.opsets.get("", max_opset) > max_opset:
        yield from (
            NodeLocation.from_node(node, f"not in opset {max_opset}")
            for node in summary.nodes
            if not has_form_at_opset(node, max_opset)
        )


def _check_rank(summary: GraphSummary) -> Iterator[NodeLocation]:
    for op, nodes in summary.nodes_by_op.items():
        max_rank = summary.target.get_max_rank(get_base_op(op))
        for node in nodes if max_rank < math.inf else ():
            if (rank := max((len(value.shape or ()) for value in _iter_ranked_values(node)), default=0)) > max_rank:
                yield NodeLocation.from_node(node, f"rank {rank}, above {max_rank}")


def _check_dimension(summary: GraphSummary) -> Iterator[NodeLocation]:
    max_dim = summary.target.get_limit("dimension")
    for node in summary.nodes if max_dim < math.inf else ():
        oversized = (
            value
            for value in _iter_ranked_values(node)
            for dim in value.shape or ()
            if type(dim) is int and dim > max_dim
        )
        if value := next(oversized, None):
            yield NodeLocation.from_node(node, f"{format_type(value)}, with a dimension above {max_dim}")


def _check_dynamic_inputs(summary: GraphSummary) -> Iterator[NodeLocation]:
    return (NodeLocation("input", value.name, format_type(value)) for value in summary.dynamic_inputs)


def _check_static_inputs(summary: GraphSummary) -> Iterator[NodeLocation]:
    return iter(()) if summary.target.dynamic_shapes else _check_dynamic_inputs(summary)


def _check_static_nodes(summary: GraphSummary) -> Iterator[NodeLocation]:
    """Yield the first nodes whose output shape depends on data. Nothing is reported until the inputs are static."""
    if summary.target.dynamic_shapes or summary.dynamic_inputs:
        return
    for node in summary.nodes:
        dynamic_outputs = [
            value for value in node.outputs if value.used and value.shape is not None and not has_fixed_shape(value)
        ]
        if dynamic_outputs and all(has_fixed_shape(value) for value in node.inputs if value):
            yield NodeLocation.from_node(node, format_type(dynamic_outputs[0]))


def _check_host_placement(summary: GraphSummary) -> Iterator[NodeLocation]:
    """Yield the nodes that ONNX Runtime keeps on the CPU, to avoid copies, because all their inputs are there."""
    host_inputs, inputs = summary.target.host_inputs, set(summary.context.model.graph.inputs)
    on_host: set[Value] = set()

    def is_on_host(node: Node, index: int, value: Value) -> bool:
        if value.dtype in _HALF_DTYPES:
            return False
        if value in inputs or (value.const and value.const.size <= _MAX_HOST_CONSTANT_ELEMENTS):
            return True
        return value in on_host and index not in host_inputs.get(node.base_op, ())

    for node in summary.sorted_nodes if host_inputs else ():
        operands = [(index, value) for index, value in enumerate(node.inputs) if value]
        if node in summary.unsupported:
            if any(value in on_host for _, value in operands):
                on_host.update(node.outputs)
        elif any(value in on_host for _, value in operands) and all(is_on_host(node, *operand) for operand in operands):
            on_host.update(node.outputs)
            yield NodeLocation.from_node(node)
        elif node.op in ("Shape", "Size"):
            on_host.update(node.outputs)


def _check_shapes(summary: GraphSummary) -> Iterator[NodeLocation]:
    """Yield the inputs without a rank, and the first nodes whose output rank is unknown."""
    inputs = summary.context.model.graph.inputs
    yield from (NodeLocation("input", value.name, "no rank") for value in inputs if value.dtype and value.shape is None)
    for node in summary.nodes:
        value = node.outputs[0]
        is_unranked = value.shape is None and value.used and (value.dtype or "." in node.op) and node.inputs
        if is_unranked and all(operand.shape is not None for operand in node.inputs if operand):
            yield NodeLocation.from_node(node, "no rank")


def _check_constants(summary: GraphSummary) -> Iterator[NodeLocation]:
    for node in summary.nodes:
        is_foldable = has_constant_inputs(node) and node.inputs and node.op not in DEQUANTIZE_OPS
        if is_foldable and not node.list_subgraphs() and not is_random(node):
            yield NodeLocation.from_node(node, format_type(node.outputs[0]))


CHECKS: dict[str, Callable[[GraphSummary], Iterator[NodeLocation]]] = {
    "operators": _check_operators,
    "domains": _check_domains,
    "opset": _check_opset,
    "rank": _check_rank,
    "dimension": _check_dimension,
    "static-inputs": _check_static_inputs,
    "dynamic-inputs": _check_dynamic_inputs,
    "static-nodes": _check_static_nodes,
    "host": _check_host_placement,
    "shapes": _check_shapes,
    "constants": _check_constants,
    "islands": find_islands,
    "all-logits": find_all_logits,
    "copied-cache": find_copied_cache,
}
