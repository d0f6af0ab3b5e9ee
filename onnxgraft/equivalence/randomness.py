"""Makes the random operators of two models draw the same numbers."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.tensor import NUMPY_TYPES, Array, Tensor
from onnxgraft.ops.traits import is_random

_TABLE_LENGTH = 65_521  # a prime, so that the rows of a longer result differ
_CAST_LIKE_OPSET = 15


def find_random_nodes(model: Model) -> list[Node]:
    return [node for node in model.iter_nodes() if node.outputs and not node.list_subgraphs() and is_random(node)]


def assign_seeds(nodes: Sequence[Node], counterparts: Sequence[Node]) -> None:
    """Seed `nodes` like their `counterparts`, paired by output name or, failing that, in order."""
    unpaired = dict.fromkeys(node for node in counterparts if any(value.used for value in node.outputs))
    by_name = {
        output.name: node for node in unpaired for consumer in node.outputs[0].uses for output in consumer.outputs
    }
    by_name |= {node.outputs[0].name: node for node in reversed(unpaired)}
    pairs = {}
    for node in nodes:
        if (counterpart := by_name.get(node.outputs[0].name)) in unpaired and counterpart.op == node.op:
            pairs[node] = counterpart
            del unpaired[counterpart]
    for index, node in enumerate(nodes):
        if node not in pairs and (counterpart := next((other for other in unpaired if other.op == node.op), None)):
            pairs[node] = counterpart
            del unpaired[counterpart]
        seed = pairs[node].attrs["seed"] if node in pairs else (104729 * (index + 1) + len(counterparts)) % 2**24
        node.attrs.setdefault("seed", int(seed) if node.op.endswith("Dropout") else float(seed))


def tabulate_random_nodes(model: Model) -> None:
    """Replace the seeded RandomNormalLike and RandomUniformLike nodes of the main graph by reads of a table.

    Every run then gets the same numbers, for which a session would otherwise have to be reopened.
    """
    graph = model.graph
    for node in list(graph.nodes) if model.opsets.get("", 0) >= _CAST_LIKE_OPSET else ():
        if node.op in ("RandomNormalLike", "RandomUniformLike") and (like := node.inputs[0]):
            add_node = partial(_add_node, graph)
            indices = add_node("Range", np.array(0), add_node("Size", like), np.array(1))
            flat = add_node("Gather", _draw_table(node), add_node("Mod", indices, np.array(_TABLE_LENGTH)))
            result = add_node("Reshape", flat, add_node("Shape", like), allowzero=1)
            dtype_source = np.zeros((), NUMPY_TYPES[node.attrs["dtype"]]) if "dtype" in node.attrs else like
            graph.replace(node.outputs[0], add_node("CastLike", result, dtype_source))
            graph.remove(node)


def _draw_table(node: Node) -> Array:
    attrs, generator = node.attrs, np.random.default_rng(np.float32(node.attrs["seed"]).view(np.uint32))
    if node.op == "RandomNormalLike":
        return np.asarray(attrs.get("mean", 0) + attrs.get("scale", 1) * generator.standard_normal(_TABLE_LENGTH))
    low, high = attrs.get("low", 0), attrs.get("high", 1)
    return np.asarray(low + (high - low) * generator.random(_TABLE_LENGTH))


def _add_node(graph: Graph, op: str, *operands: Value | Array, **attrs: object) -> Value:
    inputs = [entry if isinstance(entry, Value) else Value(const=Tensor.from_array(entry)) for entry in operands]
    return graph.add(Node(op, [*inputs], attrs, [Value()])).outputs[0]
