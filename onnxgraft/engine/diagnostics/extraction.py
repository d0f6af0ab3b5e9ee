"""Extracts a subgraph of a canonical model as a standalone model."""

from collections.abc import Iterable, Sequence

import onnx

from onnxgraft.engine.compiler.functions import is_static
from onnxgraft.engine.evaluation.context import Context
from onnxgraft.engine.rewriting.builder import InternalNode, collect_new_nodes
from onnxgraft.engine.rewriting.canonicalization import finalize_model
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.names import NamePool


def extract_model(context: Context, nodes: Sequence[Node]) -> Model:
    """Return a model of `nodes` and their constants. Other operands become inputs, and values used elsewhere outputs.

    Shape arithmetic and dequantisation of weights are included, because generated inputs could not replace them.
    """
    source, region_nodes, copier = context.model, _add_shape_arithmetic(nodes), _Copier()
    graph, names = Graph(), NamePool()
    copier.copy_nodes(region_nodes, graph)
    graph.inputs = [new for old, new in copier.values.items() if not old.const and old not in copier.defined]
    results = [
        value for node in nodes for value in node.outputs if value.exported or not value.uses.keys() <= set(nodes)
    ]
    graph.set_outputs([copier.values[value] for value in results or nodes[0].outputs[:1]])
    for prefix, values in ("input", graph.inputs), ("output", graph.outputs):
        for value in values:
            value.name = value.name if value.name and names.try_reserve(value.name) else names.make_unique(prefix)
            value.declared = _make_value_info(value)
    graph.output_infos = [value.declared for value in graph.outputs if value.declared]
    model = Model(graph, dict(source.opsets), source.ir_version, onnx.ModelProto(producer_name="onnxgraft"))
    model.source, model.weights_files = source.source, source.weights_files  # so that the writer protects them
    if any("." in node.op for node in model.iter_nodes()):
        model.functions = [copier.copy_graph(function) for function in source.functions]
        model.opaque_functions = source.opaque_functions
    model_context = Context(model, context.target, context.internal_operators)
    model_context.min_opset, model_context.max_opset = context.min_opset, context.max_opset
    return finalize_model(model_context)


def _add_shape_arithmetic(nodes: Sequence[Node]) -> list[Node]:
    region = list(nodes)
    seen = set(region)
    for node in region:
        for value in node.list_consumed_values():
            producer = value.producer
            if producer and producer not in seen and (value.content is not None or is_static(value)):
                is_in_subgraph = any(
                    producer.graph is graph for subgraph in node.list_subgraphs() for graph in subgraph.walk()
                )
                seen.add(producer)
                region += [] if is_in_subgraph else [producer]
    return region


def _make_value_info(value: Value) -> onnx.ValueInfoProto:
    """Return the inferred type of `value`, or its declared type if inference is incomplete."""
    if value.declared is not None and value.declared.HasField("type") and (not value.dtype or value.shape is None):
        return onnx.helper.make_value_info(value.name, value.declared.type)
    if not value.dtype:
        raise InputError(f"the match cannot be saved: the type of '{value.name}' is unknown")
    shape = (
        None if value.shape is None else [dim if isinstance(dim, int) else _format_dim_name(dim) for dim in value.shape]
    )
    return onnx.helper.make_tensor_value_info(value.name, value.dtype, shape)


def _format_dim_name(dim: object) -> str:
    """Return a `dim_param` for `dim`. Equal dimensions get equal names."""
    return str(dim).replace("?", "size")


class _Copier:
    def __init__(self) -> None:
        self.values: dict[Value, Value] = {}
        self.defined: set[Value] = set()

    def copy_value(self, old: Value) -> Value:
        if old not in self.values:
            new = self.values[old] = Value(old.name, old.const)
            new.dtype, new.shape, new.content, new.declared = old.dtype, old.shape, old.content, old.declared
        return self.values[old]

    def copy_nodes(self, nodes: Iterable[Node], graph: Graph) -> None:
        for node in nodes:
            self.defined.update(node.outputs)
            if isinstance(node, InternalNode):
                self._copy_expansion(node, graph)
                continue
            inputs = [value and self.copy_value(value) for value in node.inputs]
            attrs = {name: self.copy_graph(attr) if type(attr) is Graph else attr for name, attr in node.attrs.items()}
            new = graph.add(Node(node.op, inputs, attrs, [self.copy_value(value) for value in node.outputs]))
            new.proto, new.rule, new.order = node.proto, node.rule, node.order
            for subgraph in new.list_subgraphs():
                subgraph.owner = new

    def _copy_expansion(self, node: InternalNode, graph: Graph) -> None:
        inner = _Copier()
        inner.values = {
            old: self.copy_value(current)
            for old, current in zip(node.operands, node.inputs, strict=True)
            if old and current
        }
        inner.copy_nodes(collect_new_nodes(node.results, node.operands), graph)
        for result, output in zip(node.results, node.outputs, strict=False):
            graph.add(Node("Identity", [inner.copy_value(result)], {}, [self.copy_value(output)]))
        for new in graph.nodes:
            new.rule = new.rule or ("" if new.proto else node.rule)

    def copy_graph(self, old: Graph) -> Graph:
        new = Graph()
        self.defined.update(old.inputs, old.defaults)
        new.proto, new.output_infos, new.inputs = old.proto, old.output_infos, list(map(self.copy_value, old.inputs))
        new.defaults = {self.copy_value(value): tensor for value, tensor in old.defaults.items()}
        self.copy_nodes(old.nodes, new)
        new.set_outputs(list(map(self.copy_value, old.outputs)))
        return new
