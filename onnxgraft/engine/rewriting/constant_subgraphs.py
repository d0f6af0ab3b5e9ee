"""The part of a replacement that depends on constants alone, and is folded as a unit."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import NUMPY_TYPES, Tensor
from onnxgraft.ops.traits import DEQUANTIZE_OPS


class ConstantSubgraph(NamedTuple):
    nodes: set[Node]
    operands: set[Value]  # the constants that `nodes` read
    result_bytes: int  # of the results that other nodes read


def find_constant_subgraph(nodes: Sequence[Node]) -> ConstantSubgraph:
    """Return the foldable part of `nodes`, which are in topological order.

    It ends before a DequantizeLinear and before a Cast that widens a large tensor, which keep weights small on purpose.
    """
    folded: set[Node] = set()
    for node in nodes:
        is_constant = all(not value or value.const or value.producer in folded for value in node.inputs)
        if is_constant and node.op not in DEQUANTIZE_OPS and not _is_widening_cast(node):
            folded.add(node)
    operands = {value for node in folded for value in node.inputs if value and value.const}
    inner_inputs = {value for node in folded for value in node.inputs}
    outer_inputs = {value for node in nodes if node not in folded for value in node.inputs}
    results = (value for node in folded for value in node.outputs if value in outer_inputs or value not in inner_inputs)
    return ConstantSubgraph(folded, operands, sum(map(count_bytes, results)))


def find_budget_exempt_nodes(added: Sequence[Node], removed: Container[Node], is_lossy: bool) -> set[Node]:
    """Return the constant nodes among `added` if their results are no larger than the operands that they replace.

    An operand that other nodes than `removed` still read counts only for a lossy rule, which may trade size for speed.
    """
    if not any(
        value and value.const and value.const.size > Tensor.MAX_CACHED_ELEMENTS
        for node in added
        for value in node.inputs
    ):
        return set()
    subgraph = find_constant_subgraph(added)
    replaced = (value for value in subgraph.operands if is_lossy or all(node in removed for node in value.uses))
    return subgraph.nodes if subgraph.result_bytes <= sum(map(count_bytes, replaced)) else set()


def count_bytes(value: Value | None) -> int:
    if value is None or not value.dtype or value.shape is None:
        return 0
    return NUMPY_TYPES[value.dtype].itemsize * math.prod(dim for dim in value.shape if isinstance(dim, int))


def _is_widening_cast(node: Node) -> bool:
    return node.op == "Cast" and count_bytes(node.outputs[0]) > max(
        count_bytes(node.inputs[0]), Tensor.MAX_CACHED_ELEMENTS
    )
