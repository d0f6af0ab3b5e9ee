"""What a choice gains, as far as the graph alone tells: bytes, and cost units of a target that does not run here."""

from collections import Counter

from onnxgraft.catalogue.targets import Target
from onnxgraft.engine import count_bytes, estimate_cost, find_constant_subgraph
from onnxgraft.model.graph import Node
from onnxgraft.model.tensor import NUMPY_TYPES, Tensor
from onnxgraft.ops.traits import DEQUANTIZE_OPS, QUANTIZE_OPS
from onnxgraft.precision.sites import Choice

_CONVERSION_OPS = (*QUANTIZE_OPS, *DEQUANTIZE_OPS, "Cast")


def count_bytes_saved(choice: Choice) -> float:
    """Return by how much `choice` shrinks the constants. One with several consumers is divided among them."""
    subgraph = find_constant_subgraph(choice.added)
    before = {value for node in choice.removed for value in node.inputs if value and value.const}
    kept = {value for node in choice.added if node not in subgraph.nodes for value in node.inputs}
    weights = (value for value in subgraph.operands if value.const and value.const.size > Tensor.MAX_CACHED_ELEMENTS)
    consumer_count = max((len(value.uses) for value in weights), default=1)
    shares = {value: sum(node in choice.removed for node in value.uses) / len(value.uses) for value in before - kept}
    saved = sum(value.const.nbytes * share for value, share in shares.items() if value.const)
    return saved - subgraph.result_bytes / max(consumer_count, 1)


def count_weight_bytes(nodes: list[Node]) -> int:
    """Return the bytes of the constants, folded or not, that the run-time nodes among `nodes` read whole."""
    run_time_nodes = _list_run_time_nodes(nodes)
    inputs = {value for node in run_time_nodes if node.op != "Gather" for value in node.inputs if value}
    constants = (
        value for value in inputs if value.const or (value.producer in nodes and value.producer not in run_time_nodes)
    )
    return sum(map(count_bytes, constants))


def changes_only_constants(choice: Choice) -> bool:
    """Whether `choice` leaves the same operators to run, once a runtime has folded what depends on constants alone."""
    return Counter(node.op for node in _list_run_time_nodes(choice.added)) == Counter(
        node.op for node in choice.removed
    )


def estimate_cost_saved(choice: Choice, target: Target) -> float:
    """Return the cost that `choice` saves on `target`, for each element of its result."""
    before = sum(_estimate_typed_cost(node, target) for node in choice.removed)
    return before - sum(_estimate_typed_cost(node, target) for node in _list_run_time_nodes(choice.added))


def _list_run_time_nodes(nodes: list[Node]) -> list[Node]:
    constant_nodes = set[Node]()
    for node in nodes:
        if all(not value or value.const or value.producer in constant_nodes for value in node.inputs):
            constant_nodes.add(node)
    return [node for node in nodes if node not in constant_nodes]


def _estimate_typed_cost(node: Node, target: Target) -> float:
    """Scale the cost of `node` by the width of its first input. Conversions between sites cancel, so are free."""
    source = node.inputs[0] if node.inputs else None
    if node.op in _CONVERSION_OPS or source is None or not source.dtype:
        return 0
    if source.producer and source.producer.op in DEQUANTIZE_OPS:
        source = source.producer.inputs[0] or source
    return estimate_cost(node, target) * NUMPY_TYPES[source.dtype].itemsize
