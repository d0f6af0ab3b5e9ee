"""Common subexpression elimination for shape arithmetic.

Exporters query a dimension from an arbitrary tensor at each use. This pass rebuilds all the shape arithmetic of a graph
from its symbolic results, and keeps the new nodes if their total cost is lower.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any

from onnx import TensorProto

from onnxgraft.engine.evaluation.context import Context
from onnxgraft.engine.evaluation.values import unwrap_constant
from onnxgraft.engine.passes.base import Pass
from onnxgraft.engine.rewriting.builder import Builder
from onnxgraft.model.dims import Dim, Sym
from onnxgraft.model.graph import Graph, Node, Value
from onnxgraft.ops.opsets import find_min_opset
from onnxgraft.ops.shapes.operators.content import contents
from onnxgraft.ops.undecidable import EVALUATION_ERRORS, UndecidableError

_SHAPE_QUERY_OPS = ("Shape", "Size")
_MAX_COSTED_NODES = 64  # nodes that are counted in the cost of one candidate

# A Shape consumer prevents the fusion of a tensor, which matters less if it has several consumers already.
_NODE_COST, _SHARED_SOURCE_PENALTY, _SOURCE_PENALTY = 2, 3, 6


class ShapeSubexpressionEliminator(Pass):
    def run_at_fixpoint(self) -> int:
        """Runs after the rules, which make most shape arithmetic unnecessary."""
        return sum(_rebuild_shape_arithmetic(self, graph) for graph in list(self.context.model.iter_graphs()))


def _rebuild_shape_arithmetic(graph_pass: Pass, graph: Graph) -> bool:
    editor, context = graph_pass.editor, graph_pass.context
    arithmetic = {node for node in graph.nodes if _is_arithmetic(node) and graph_pass.can_change(node)}
    if not arithmetic:
        return False
    context.graph = graph
    builder, pairs, orders = _ShapeBuilder(context), [], dict[Node, int]()
    for node in graph.sort():
        if node not in arithmetic:
            builder.add_dim_sources(node)
            continue
        old, new = node.outputs[0], builder.select_cheapest(node)
        if old.exported or not arithmetic.issuperset(old.uses):
            pairs.append((old, new))
            orders.update(dict.fromkeys(builder.commit(new), node.order))
    if sum(map(_get_node_cost, orders)) >= sum(map(_get_node_cost, arithmetic)):
        return False
    editor.substitute(graph, pairs, orders)
    for node, order in orders.items():
        node.order, node.rule = order, graph_pass.flag
    return True


def _is_arithmetic(node: Node) -> bool:
    if len(node.outputs) != 1 or node.outputs[0].content is None or not node.outputs[0].used:
        return False
    return node.op in contents and node.op != "If"


def _count_data_consumers(value: Value) -> int:
    return value.exported + sum(node.op not in _SHAPE_QUERY_OPS for node in value.uses)


def _get_source_penalty(value: Value | None) -> int:
    if not value or not value.producer:
        return 0
    return _SHARED_SOURCE_PENALTY if _count_data_consumers(value) > 1 else _SOURCE_PENALTY


def _get_node_cost(node: Node) -> int:
    return _NODE_COST + (_get_source_penalty(node.inputs[0]) if node.op in _SHAPE_QUERY_OPS else 0)


def _make_content_key(value: Value) -> Hashable:
    return value.dtype, value.shape, value.content


class _ShapeBuilder(Builder):
    """Builds shape arithmetic outside the graph, with one value for each distinct symbolic content."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, ())
        self._sources: dict[Dim, tuple[int, Value]] = {}  # by dimension: (penalty, value) of its best source
        self._uses_inputs_only = True
        self._committed_values: dict[Hashable, Value] = {}
        self._committed_nodes: set[Node] = set()
        self._candidate_values: dict[Hashable, Value] = {}  # those of the current candidate
        self._replacements: dict[Value | None, Value] = {}

    def add_dim_sources(self, node: Node) -> None:
        """Make the outputs of `node` available as sources of their dimensions."""
        for value in node.outputs:
            if value.shape and value.used:
                rank = _get_source_penalty(value) if _count_data_consumers(value) else _SOURCE_PENALTY + 1
                for dim in value.shape:
                    if type(dim) is Sym and (dim not in self._sources or rank < self._sources[dim][0]):
                        self._sources[dim] = rank, value

    def select_cheapest(self, node: Node) -> Value:
        old = node.outputs[0]
        self._replacements[old] = self._committed_values.get(_make_content_key(old)) or min(
            self._iter_candidates(node), key=self._estimate_cost
        )
        return self._replacements[old]

    def commit(self, value: Value) -> list[Node]:
        """Add `value` to the plan, and return the nodes that it needs beyond those already committed."""
        added = self._list_uncommitted_nodes(value)[::-1]
        self._committed_nodes.update(added)
        for node in added:
            self._committed_values.setdefault(_make_content_key(node.outputs[0]), node.outputs[0])
        return added

    def _iter_candidates(self, node: Node) -> Iterator[Value]:
        old = node.outputs[0]
        if old.dtype in (TensorProto.INT64, TensorProto.INT32):
            for self._uses_inputs_only in (True, False):
                self._candidate_values = {}
                with suppress(*EVALUATION_ERRORS):
                    yield self.build_value(unwrap_constant(old), old.dtype)
        copy = Value()
        copy.dtype, copy.shape, copy.content = old.dtype, old.shape, old.content
        inputs = [
            self._committed_values.get(_make_content_key(new), new) if (new := self._replacements.get(v)) else v
            for v in node.inputs
        ]
        Node(node.op, inputs, dict(node.attrs), [copy])
        yield copy

    def _estimate_cost(self, value: Value) -> int:
        return sum(map(_get_node_cost, self._list_uncommitted_nodes(value, _MAX_COSTED_NODES)))

    def _list_uncommitted_nodes(self, value: Value, max_count: float = math.inf) -> list[Node]:
        nodes, values = dict[Node, None](), [value]
        for pending in values:
            node = pending.producer
            if (
                node
                and not node.graph
                and node not in self._committed_nodes
                and node not in nodes
                and len(nodes) < max_count
            ):
                nodes[node] = None
                values += filter(None, node.inputs)
        return list(nodes)

    def _build_op(self, op: str, *args: Any, **attrs: Any) -> Value:
        node, context = self.build_node(op, args, attrs), self.context
        min_opset, value = find_min_opset(node, context.min_opset), node.outputs[0]
        is_supported = context.target.computes_shapes_on_cpu or context.target.supports(op)
        if value.content is None or min_opset is None or min_opset > context.max_opset or not is_supported:
            raise UndecidableError(f"{op} is not available for shape arithmetic")
        context.required_opset = max(context.required_opset, min_opset)
        return self._committed_values.get(_make_content_key(value)) or self._candidate_values.setdefault(
            _make_content_key(value), value
        )

    def _build_dim(self, dim: Dim) -> Value:
        return self._committed_values.get((TensorProto.INT64, (1,), (dim,))) or super()._build_dim(dim)

    def _build_scalar_dim(self, dim: Sym) -> Value:
        # From opset 15, Shape reads one dimension as cheaply as all, and that vector is more likely to be reused.
        if self.context.max_opset >= 15 or (TensorProto.INT64, (1,), (dim,)) in self._committed_values:
            return self._build_op("Squeeze", self._build_dim(dim), (0,))
        return super()._build_scalar_dim(dim)

    def _list_dim_sources(self, dims: tuple[Dim, ...]) -> list[Value]:
        return [] if self._uses_inputs_only else [self._sources[dim][1] for dim in dims if dim in self._sources]
