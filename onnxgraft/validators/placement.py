"""Predicts how ONNX Runtime splits the main graph between a device and the CPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import NUMPY_TYPES
from onnxgraft.ops.traits import DEQUANTIZE_OPS, QUANTIZE_OPS
from onnxgraft.validators.finding import NodeLocation
from onnxgraft.validators.graph_summary import GraphSummary, format_type, has_fixed_shape
from onnxgraft.validators.runtime_graph import RuntimeGraph

_GROUP_REASON = "in the Q/DQ group of a node on the CPU"


class Transfer(NamedTuple):
    """An intermediate value that is copied between the device and the host in each run."""

    value: str
    type: str
    direction: str  # "to-host" or "to-device"
    byte_count: int | None  # None if its shape is dynamic


@dataclass(frozen=True)
class Placement:
    partition_count: int  # the device's runs of nodes, between which it waits for the CPU
    cpu_nodes: tuple[NodeLocation, ...]
    transfers: tuple[Transfer, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "partition_count": self.partition_count,
            "cpu_nodes": [location.to_json() for location in self.cpu_nodes],
            "transfers": [transfer._asdict() for transfer in self.transfers],
        }


def predict_placement(summary: GraphSummary, runtime_graph: RuntimeGraph, reasons: Mapping[Node, str]) -> Placement:
    """Place the nodes that the runtime's optimiser leaves. `reasons` has those that validators put on the CPU.

    As in ONNX Runtime, a partition grows until every remaining node depends on a CPU node that reads its results.
    """
    target = summary.target
    cpu_nodes: dict[Node, str] = {}
    levels: dict[Node, int] = {}  # the number of transfers to the host on the longest path to each node
    transfers: dict[tuple[Value, bool], None] = {}  # with whether the value goes to the host
    for node in runtime_graph.nodes:
        leader = runtime_graph.group_leaders.get(node)
        if leader in cpu_nodes:
            cpu_nodes[node] = _GROUP_REASON
        elif target.offloads_io_quantization and _is_io_quantization(node):
            cpu_nodes[node] = "the provider leaves the quantisation of inputs and outputs to the CPU"
        elif not leader and (reason := reasons.get(node) or _describe_dynamic_shape(summary, node)):
            cpu_nodes |= dict.fromkeys(runtime_graph.list_group_inputs(node), _GROUP_REASON) | {node: reason}
        levels[node] = 0
        for index, value in enumerate(map(runtime_graph.get_source, _list_operands(node))):
            if value and (producer := value.producer) and producer in levels:
                is_on_host = producer in cpu_nodes or (bool(target.host_inputs) and producer.op in ("Shape", "Size"))
                is_read_on_host = node in cpu_nodes or index in target.host_inputs.get(node.base_op, ())
                if is_on_host != is_read_on_host:
                    transfers[value, is_read_on_host] = None
                levels[node] = max(levels[node], levels[producer] + (is_read_on_host and not is_on_host))
    return Placement(
        len({level for node, level in levels.items() if node not in cpu_nodes}),
        tuple(NodeLocation.from_node(node, reason).detach() for node, reason in cpu_nodes.items()),
        tuple(_make_transfer(*transfer) for transfer in transfers),
    )


def _list_operands(node: Node) -> list[Value | None]:
    """Return the inputs of `node` at their indices, then the values that its subgraphs consume."""
    return [*node.inputs, *(value for value in node.list_consumed_values() if value not in node.inputs)]


def _is_io_quantization(node: Node) -> bool:
    if node.op in QUANTIZE_OPS:
        return node.graph is not None and node.inputs[0] in node.graph.inputs
    return node.op in DEQUANTIZE_OPS and bool(node.outputs[0].exported)


def _describe_dynamic_shape(summary: GraphSummary, node: Node) -> str:
    if summary.target.dynamic_shapes:
        return ""
    values = (*node.inputs, *(value for value in node.outputs if value.used))
    dynamic = next(
        (value for value in values if value and value.shape is not None and not has_fixed_shape(value)), None
    )
    return f"dynamic shape {format_type(dynamic)}" if dynamic else ""


def _make_transfer(value: Value, is_to_host: bool) -> Transfer:
    byte_count = None
    if has_fixed_shape(value) and value.dtype in NUMPY_TYPES:
        byte_count = math.prod(dim for dim in value.shape or () if type(dim) is int) * NUMPY_TYPES[value.dtype].itemsize
    return Transfer(value.name, format_type(value), "to-host" if is_to_host else "to-device", byte_count)
