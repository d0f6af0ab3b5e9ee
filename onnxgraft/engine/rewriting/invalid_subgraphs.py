"""Finds a node in a subgraph that would make runtimes reject the whole model.

A branch that never runs may hold an invalid node, such as a Squeeze of a dimension of 3. Runtimes reject it only if the
shapes and constants show this statically, and rewriting can make them do so.
"""

from onnxgraft.model.graph import Model, Node
from onnxgraft.ops.evaluate import can_trap
from onnxgraft.ops.shapes.fallback import is_contradictory


def find_invalid_subgraph_node(model: Model) -> Node | None:
    """Return the first such node, if any. `model` must have been converted from the canonical form."""
    subgraphs = (graph for graph in model.graph.walk() if graph.owner)
    nodes = (node for subgraph in subgraphs for node in subgraph.nodes)
    return next((node for node in nodes if _has_zero_divisor(node) or is_contradictory(node, model.opsets)), None)


def _has_zero_divisor(node: Node) -> bool:
    divisor = node.inputs[-1] if node.op in ("Div", "Mod") and node.inputs else None
    return bool(divisor and divisor.const and can_trap(node.op, [divisor.const]))
