"""Finds floating-point nodes that are left inside a quantised graph."""

from collections.abc import Callable, Iterator, Sequence

from onnxgraft.model.dtypes import DTYPE_CLASSES
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.traits import (
    DEQUANTIZE_OPS,
    QUANTIZE_OPS,
)
from onnxgraft.validators.finding import NodeLocation
from onnxgraft.validators.graph_summary import GraphSummary


def find_islands(summary: GraphSummary) -> Iterator[NodeLocation]:
    """Yield the floating-point nodes between a DQ and a Q that are in no DQ, operator, Q group."""
    dequantizers = (node for op in DEQUANTIZE_OPS for node in summary.nodes_by_op.get(op, ()))
    start_nodes = [node for node in dequantizers if not node.inputs[0].const]  # type: ignore[union-attr]
    if not start_nodes:
        return
    downstream = _collect_reachable(
        start_nodes, lambda node: [consumer for value in node.outputs for consumer in value.uses]
    )
    end_nodes = [node for op in QUANTIZE_OPS for node in summary.nodes_by_op.get(op, ())]
    upstream = _collect_reachable(
        end_nodes, lambda node: [value.producer for value in node.inputs if value and value.producer]
    )
    for node in summary.nodes:
        if node in downstream and node in upstream and _is_floating(node.outputs[0]) and not is_in_qdq_group(node):
            yield NodeLocation.from_node(node)


def _collect_reachable(start_nodes: Sequence[Node], get_neighbours: Callable[[Node], list[Node]]) -> set[Node]:
    """Return the nodes that `get_neighbours` reaches from `start_nodes` without crossing a Q or DQ node."""
    reachable, worklist = set[Node](), list(start_nodes)
    while worklist:
        unvisited = {
            node for node in get_neighbours(worklist.pop()) if node.op not in (*QUANTIZE_OPS, *DEQUANTIZE_OPS)
        } - reachable
        reachable |= unvisited
        worklist += unvisited
    return reachable


def _is_floating(value: Value) -> bool:
    return value.dtype in DTYPE_CLASSES["floating"]


def is_in_qdq_group(node: Node) -> bool:
    """Whether `node` is in a QDQ group. A trailing Relu or Clip is in it, since devices fold it into the Q."""
    producer = node.inputs[0].producer if node.op in ("Relu", "Clip") and node.inputs[0] else None
    compute_node = producer if producer and producer.op not in DEQUANTIZE_OPS else node
    activations = (value for value in compute_node.inputs if value and _is_floating(value) and not value.const)
    consumers = [consumer for consumer in node.outputs[0].uses if consumer.op not in ("Shape", "Size")]
    if len(consumers) == 1 and consumers[0].op in ("Relu", "Clip"):
        consumers = list(consumers[0].outputs[0].uses)
    return all(value.producer and value.producer.op in DEQUANTIZE_OPS for value in activations) and all(
        consumer.op in QUANTIZE_OPS for consumer in consumers
    )
