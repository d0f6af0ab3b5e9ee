"""A match or its replacement as a model of its own, on which its local error and time are measured."""

from collections.abc import Hashable, Mapping, Sequence

from onnx import ModelProto, ValueInfoProto

from onnxgraft.engine import find_constant_subgraph
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.tensor import Array, Tensor
from onnxgraft.ops.evaluate import evaluate_node
from onnxgraft.ops.opsets import convert_to_opset, find_min_opset
from onnxgraft.precision.sites import list_operands

_MAX_SHARED_ELEMENTS = 2**14


def build_fragment(
    nodes: list[Node], results: Sequence[Value], values: Mapping[str, Array], opsets: Mapping[str, int]
) -> tuple[bytes, dict[str, Array]]:
    """Return a serialised model of `nodes` that outputs `results`, and its feeds from `values`."""
    graph, copies, constant_nodes = Graph(), dict[Value | None, Value](), find_constant_subgraph(nodes).nodes
    shared_constants: dict[Hashable, Value] = {}

    def share_constant(tensor: Tensor | None) -> Value:
        """Return one value for equal constants, so that the runtime finds the common subexpressions of siblings."""
        assert tensor
        if tensor.size > _MAX_SHARED_ELEMENTS:
            return Value(const=tensor)
        key = (tensor.dtype, tensor.shape, bytes(tensor.to_raw_bytes()))
        return shared_constants.setdefault(key, Value(const=tensor))

    forwarded = [value for value in results if value.producer not in nodes and not value.const]
    for operand in list_operands(nodes) + forwarded:
        if operand not in copies:
            copies[operand] = source = Value(operand.name)
            source.dtype, source.shape = operand.dtype, values[operand.name].shape
            graph.inputs.append(source)
    last_readers = {value: node for node in nodes for value in node.inputs if value not in results}
    for node in nodes:
        inputs = [value and (copies.get(value) or share_constant(value.const)) for value in node.inputs]
        copy = Node(node.op, inputs, dict(node.attrs), [Value() for _ in node.outputs])
        for output, original in zip(copy.outputs, node.outputs, strict=True):
            output.dtype, output.shape = original.dtype, original.shape
        if node in constant_nodes and (tensors := evaluate_node(copy, opsets)):
            # Each constant is read once or twice here, so it is not worth recomputing.
            constants = [share_constant(Tensor.from_array(tensor.to_array())) for tensor in tensors]
            copies.update(zip(node.outputs, constants, strict=True))
            copy.inputs.clear()  # so that only a few of the intermediates of large weights are in memory at a time
            for value in node.inputs:
                if last_readers.get(value) is node:
                    copies.pop(value, None)
        else:
            copies.update(zip(node.outputs, graph.add(copy).outputs, strict=True))
    graph.set_outputs([copies.get(value) or share_constant(value.const) for value in results])
    graph.output_infos = [ValueInfoProto(name=f"result/{index}") for index in range(len(results))]
    model_opset = opsets.get("", 13)
    opset = max((find_min_opset(node, model_opset) or model_opset for node in graph.nodes), default=model_opset)
    for node in graph.nodes:
        convert_to_opset(node, opset)
    domains = {node.op.rpartition(".")[0]: 1 for node in graph.nodes}
    model = Model(graph, {**domains, **opsets, "": opset}, ir_version=0, proto=ModelProto(), describes_all=False)
    return to_proto(model).SerializeToString(), {value.name: values[value.name] for value in graph.inputs}
