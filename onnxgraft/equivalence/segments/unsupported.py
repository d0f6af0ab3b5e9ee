"""Find the nodes that a runtime cannot load, and the tensor types around them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import onnx
from onnx import helper

from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.io.encode import encode_model, to_proto
from onnxgraft.model.protos import find_schema, iter_nested, normalize_domain
from onnxgraft.runtimes import Backend, RunError, UnsupportedError, Worker

Types = dict[str, onnx.TypeProto]  # by value name


def infer_types(model: Model) -> Types:
    """Return the declared or inferred types in `model`, whose node outputs get unique names.

    An undeclared output of an operator without a schema is assumed to have the type of the node's first input.
    """
    proto = encode_model(model)[0]
    for node, node_proto in zip(model.graph.nodes, proto.graph.node, strict=False):
        for value, name in zip(node.outputs, node_proto.output, strict=False):
            value.name = name
    declared = _collect_types(proto)
    for graph in list(iter_nested(proto, onnx.GraphProto)):
        nodes = [stub for node_proto in graph.node for stub in _iter_inferable_nodes(node_proto, model, declared)]
        copies = onnx.GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(copies.node)
    if "" not in model.opsets:
        proto.opset_import.add(version=13)
    with suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    return _collect_types(proto)


def _iter_inferable_nodes(node: onnx.NodeProto, model: Model, declared: Types) -> Iterator[onnx.NodeProto]:
    domain = normalize_domain(node.domain)
    if find_schema(domain, node.op_type, model.opsets.get(domain, 1)):
        yield node
    elif source := next(filter(None, node.input), None):
        yield from (helper.make_node("Identity", [source], [name]) for name in node.output if name not in declared)


def _collect_types(proto: onnx.ModelProto) -> Types:
    return {info.name: info.type for info in iter_nested(proto, onnx.ValueInfoProto) if info.type.WhichOneof("value")}


def get_dtype(value: Value, types: Types) -> int:
    """Return the dtype of `value` according to `types`, or float32 if it is unknown."""
    declared_dtype = types[value.name].tensor_type.elem_type if value.name in types else 0
    return value.const.dtype if value.const else declared_dtype or onnx.TensorProto.FLOAT


def find_unsupported_nodes(model: Model, types: Types, worker: Worker, backend: Backend) -> list[Node]:
    """Return the main graph's nodes in `model` that `backend` has no kernel for, or whose subgraphs hold one."""
    results: dict[object, bool] = {}

    def is_unsupported(node: Node) -> bool:
        if subgraphs := node.list_subgraphs():
            return any(is_unsupported(inner) for subgraph in subgraphs for inner in subgraph.nodes)
        key = node.op, *(value and get_dtype(value, types) for value in (*node.inputs, *node.outputs))
        if key not in results:
            results[key] = _is_rejected(_extract_node(node, model, types), worker, backend)
        return results[key]

    return list(filter(is_unsupported, model.graph.nodes))


def _extract_node(node: Node, model: Model, types: Types) -> Model:
    """Return a model that holds only a copy of `node`, with the opsets and opaque functions of `model`."""
    graph = Graph()
    operands = [value and Value(f"input{index}") for index, value in enumerate(node.inputs)]
    for source, operand in zip(node.inputs, operands, strict=True):
        if source and operand:
            type_proto = types.get(source.name)
            if type_proto is None or type_proto.HasField("tensor_type"):
                type_proto = helper.make_tensor_type_proto(get_dtype(source, types), None)
            operand.declared = helper.make_value_info(operand.name, type_proto)
            graph.inputs.append(operand)
    copy = graph.add(Node(node.op, operands, node.attrs, [Value(f"output{value.index}") for value in node.outputs]))
    copy.proto = node.proto
    graph.set_outputs(copy.outputs[:1])
    graph.output_infos = [onnx.ValueInfoProto(name=value.name) for value in graph.outputs]
    return replace(model, graph=graph, functions=[], proto=onnx.ModelProto(), original=None)


def _is_rejected(model: Model, worker: Worker, backend: Backend) -> bool:
    try:
        worker.open(backend, to_proto(model).SerializeToString(), threads=1).close()
    except RunError as error:
        return isinstance(error, UnsupportedError)  # other errors can come from the guessed input types
    return False
