"""The main graph as ONNX Runtime's optimiser leaves it when it assigns nodes to providers."""

from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.traits import DEQUANTIZE_OPS, QUANTIZE_OPS, is_random
from onnxgraft.validators.graph_summary import GraphSummary
from onnxgraft.validators.islands import is_in_qdq_group


class RuntimeGraph:
    """`nodes` are the remaining nodes in topological order. The device never sees the `removed` ones by themselves."""

    def __init__(self, summary: GraphSummary) -> None:
        graph = summary.context.model.graph
        self.group_leaders: dict[Node, Node] = {}  # for the Q of a Q/DQ group, the operator that decides its placement
        self._sources: dict[Value, Value | None] = {}  # for the result of a bypassed node, its input
        main_nodes = [node for node in summary.sorted_nodes if node.graph is graph and node.outputs]
        has_groups = summary.target.qdq_groups
        for node in (node for node in main_nodes if node not in summary.folded):
            if _is_no_op(node) or (has_groups and _is_group_input(node)):
                self._sources[node.outputs[0]] = self.get_source(node.inputs[0])
            elif has_groups and (leader := _find_group_leader(node)):
                self.group_leaders[node] = leader
        live = set(map(self.get_source, graph.outputs))
        self.nodes: list[Node] = []
        for node in reversed(main_nodes):
            if node not in summary.folded and not live.isdisjoint(node.outputs):
                self.nodes.append(node)
                live.update(map(self.get_source, node.list_consumed_values()))
        self.nodes.reverse()
        self.removed = set(main_nodes).difference(self.nodes).union(self.group_leaders)

    def list_group_inputs(self, node: Node) -> list[Node]:
        """Return the DequantizeLinear nodes that are placed with `node`."""
        producers = (value.producer for value in node.inputs if value and value.producer in self.removed)
        return [producer for producer in producers if producer and producer.op in DEQUANTIZE_OPS]

    def get_source(self, value: Value | None) -> Value | None:
        return self._sources.get(value, value) if value else None


def _is_no_op(node: Node) -> bool:
    """Whether `node` copies its input, and the runtime removes it. It keeps most that name a graph output."""
    source, result = node.inputs[0] if node.inputs else None, node.outputs[0]
    if source is None or any(value.used for value in node.outputs[1:]):
        return False
    if result.exported:
        return node.op == "Identity" and bool(source.producer) and len(source.uses) == 1 and not source.exported
    if node.op in ("Cast", "Expand"):
        return source.dtype == result.dtype and source.shape is not None and source.shape == result.shape
    return node.base_op in ("Identity", "Dropout") and not is_random(node)


def _is_group_operator(node: Node) -> bool:
    return node.op not in (*QUANTIZE_OPS, *DEQUANTIZE_OPS) and bool(node.outputs[0].uses) and is_in_qdq_group(node)


def _is_group_input(node: Node) -> bool:
    result = node.outputs[0]
    return node.op in DEQUANTIZE_OPS and not result.exported and all(map(_is_group_operator, result.uses))


def _find_group_leader(node: Node) -> Node | None:
    producer = node.inputs[0].producer if node.op in QUANTIZE_OPS and node.inputs[0] else None
    return producer if producer and _is_group_operator(producer) else None
