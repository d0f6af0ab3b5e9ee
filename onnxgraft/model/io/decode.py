"""Turns a ModelProto into a Model."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from onnxgraft.errors import InputError
from onnxgraft.model import protos
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.io.tensor_loader import TensorLoader
from onnxgraft.model.tensor import SparseTensor, Tensor

MAX_NESTING = 30  # subgraph depth; protobuf cannot parse much more

Scope = Mapping[str, Value]

_PLAIN_ATTRIBUTES: dict[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.INT: lambda attr: attr.i,
    AttributeProto.FLOAT: lambda attr: attr.f,
    AttributeProto.STRING: lambda attr: attr.s.decode(),
    AttributeProto.INTS: lambda attr: tuple(attr.ints),
    AttributeProto.FLOATS: lambda attr: tuple(attr.floats),
    AttributeProto.STRINGS: lambda attr: tuple(element.decode() for element in attr.strings),
}
_CONSTANT_TYPES = {"value_int": np.int64, "value_float": np.float32, "value_string": object}


def decode_model(proto: onnx.ModelProto, weights: TensorLoader | None = None) -> Model:
    """Decode `proto`, which the result refers to. It is modified only to embed data that `weights` loads from disk."""
    if not proto.HasField("graph"):
        raise InputError("not an ONNX model: it has no graph")
    opsets = protos.get_opsets(proto)
    if not opsets:  # a file that is truncated right after its graph still parses
        raise InputError("it imports no opset; the file may be cut off")
    decoder = Decoder(weights or TensorLoader(), proto.ir_version)
    with protos.pause_gc():
        preserved_names = protos.collect_training_names(proto) | protos.collect_annotated_names(
            proto.graph.quantization_annotation
        )
        model = Model(decoder.decode_graph(proto.graph, {}, preserved_names), opsets, proto.ir_version, proto)
        model.interface_changes = protos.get_interface_changes(proto)
        local_functions = {(function.domain, function.name) for function in proto.functions}
        for function in proto.functions:
            if _is_compatible_with_opsets(function, opsets, local_functions):
                model.functions.append(decoder.decode_function(function))
                opsets.update(protos.get_opsets(function) | opsets)
            else:
                model.opaque_functions.append(function)
    if not all(isinstance(domain, str) and 0 <= version < 2**31 for domain, version in opsets.items()):
        raise InputError(f"its opset imports are malformed: {opsets}")
    for part in (*proto.training_info, *model.opaque_functions):
        decoder.weights.inline_data(part)
    model.weights_files = [file.path for file in decoder.weights.files.values()]
    return model


def _is_compatible_with_opsets(
    function: onnx.FunctionProto, opsets: dict[str, int], local_functions: set[tuple[str, str]]
) -> bool:
    """Whether each node of `function` has the same schema at `opsets` as at the function's own opsets."""
    differing_opsets = {
        domain: own for domain, own in protos.get_opsets(function).items() if opsets.get(domain, own) != own
    }
    for node in protos.iter_nested(function, onnx.NodeProto) if differing_opsets else ():
        domain = protos.normalize_domain(node.domain)
        if (
            domain in differing_opsets
            and (node.domain, node.op_type) not in local_functions
            and protos.format_op_name(domain, node.op_type) != "Constant"
        ):
            own, model_schema = (
                protos.find_schema(domain, node.op_type, versions[domain]) for versions in (differing_opsets, opsets)
            )
            if own is None or model_schema is None or own.since_version != model_schema.since_version:
                return False
    return True


def get_constant_tensor(attrs: dict[str, Any]) -> Tensor | None:
    """The value of a Constant node with `attrs`, or None if it is sparse or refers to a function attribute."""
    if len(attrs) != 1:
        return None
    [(name, value)] = attrs.items()
    if name == "value" and isinstance(value, Tensor):
        return value
    dtype = _CONSTANT_TYPES.get(name.removesuffix("s"))
    elements = value if isinstance(value, tuple) else (value,)
    if dtype is None or not all(isinstance(element, str if dtype is object else int | float) for element in elements):
        return None
    return Tensor.from_array(np.array(value, dtype))


class Decoder:
    """Decodes the graphs of one model."""

    def __init__(self, weights: TensorLoader, ir_version: int) -> None:
        self.weights = weights
        self.overridable = ir_version >= 4  # before, every initializer had to be listed as an input
        self.depth = 0

    def decode_graph(self, proto: onnx.GraphProto, outer: Scope, preserved_names: Set[str] = frozenset()) -> Graph:
        """`preserved_names` are referenced by training graphs or annotations, so their values must not be rewritten."""
        self.depth += 1
        if self.depth > MAX_NESTING + 1:
            raise InputError(f"its graphs are nested more than {MAX_NESTING} deep")
        graph = Graph()
        graph.proto = proto
        scope: dict[str, Value] = {}
        self._add_sources(
            graph, proto, scope, preserved_names | protos.collect_annotated_names(proto.quantization_annotation)
        )
        graph.output_infos = list(proto.output)
        self._add_nodes(graph, proto, scope, outer)
        if preserved_names:  # treated as outputs, so that no rewrite removes them; the encoder omits them
            unlisted_names = sorted(preserved_names & scope.keys() - {info.name for info in proto.output})
            unlisted_names = [name for name in unlisted_names if scope[name].producer or scope[name].const]
            graph.set_outputs(graph.outputs + [scope[name] for name in unlisted_names])
            graph.output_infos += [scope[name].declared or onnx.ValueInfoProto(name=name) for name in unlisted_names]
        self.depth -= 1
        return graph

    def decode_function(self, proto: onnx.FunctionProto) -> Graph:
        graph = Graph()
        graph.proto = proto
        scope: dict[str, Value] = {}
        graph.inputs = [_define_value(scope, name) for name in proto.input]
        graph.output_infos = [onnx.ValueInfoProto(name=_check_name(name)) for name in proto.output]
        self._add_nodes(graph, proto, scope, {})
        for name in proto.attribute:
            _check_name(name)
        for default in proto.attribute_proto:
            self.weights.inline_data(default)
        return graph

    def decode_attribute(self, attr: AttributeProto, scope: Scope) -> Any:
        if attr.ref_attr_name:
            return attr
        if decode_plain := _PLAIN_ATTRIBUTES.get(attr.type):
            try:
                return decode_plain(attr)
            except UnicodeDecodeError:
                return attr
        match attr.type:
            case AttributeProto.TENSOR:
                return self.weights.load_tensor(attr.t)
            case AttributeProto.TENSORS:
                return tuple(map(self.weights.load_tensor, attr.tensors))
            case AttributeProto.GRAPH:
                return self.decode_graph(attr.g, scope)
            case AttributeProto.GRAPHS:
                return tuple(self.decode_graph(body, scope) for body in attr.graphs)
            case AttributeProto.UNDEFINED:
                raise InputError(f"attribute '{attr.name}' has no type")
        self.weights.inline_data(attr)
        return attr

    def _add_sources(
        self, graph: Graph, proto: onnx.GraphProto, scope: dict[str, Value], preserved_names: Set[str]
    ) -> None:
        """Define the graph's inputs and initializers."""
        initializers = [(initializer.name, self.weights.load_tensor(initializer)) for initializer in proto.initializer]
        for sparse in proto.sparse_initializer:
            self.weights.inline_data(sparse)
            initializers.append((sparse.values.name, SparseTensor(sparse)))
        input_names = {info.name for info in proto.input} if self.overridable else set()
        tensors: dict[str, Tensor] = {}
        for name, tensor in initializers:  # runtimes accept a repeated one, and an unnamed one, which nothing can read
            if name and not tensors.setdefault(name, tensor).is_identical(tensor):
                raise InputError(f"the value '{name}' is defined twice, by initializers that differ")
        for name, tensor in tensors.items():
            if name in input_names or name in preserved_names or isinstance(tensor, SparseTensor):
                graph.defaults[_define_value(scope, name)] = tensor
            else:
                _define_value(scope, name, tensor)
        initialized = dict(scope)
        for info in proto.input:
            default = initialized.pop(info.name, None)
            if default is None or self.overridable:
                graph.inputs.append(default or _define_value(scope, info.name))
            scope[info.name].declared = info

    def _add_nodes(
        self, graph: Graph, proto: onnx.GraphProto | onnx.FunctionProto, scope: dict[str, Value], outer: Scope
    ) -> None:
        nodes = self._define_outputs(proto, scope)  # first, since the file's order may not be topological
        visible = ChainMap(scope, outer) if outer else scope  # type: ignore[arg-type]
        is_sorted = True
        for order, (node, source) in enumerate(nodes):
            try:
                node.inputs = [visible[name] if name else None for name in source.input[:]]
            except KeyError as error:
                raise InputError(f"a {node.op} node reads {error}, which nothing defines") from None
            for value in node.inputs:
                if value is not None and value.producer is not None and value.producer.graph is None:
                    is_sorted = False
            if attributes := source.attribute:
                node.attrs = {_check_name(attr.name): self.decode_attribute(attr, visible) for attr in attributes}
                for body in node.list_subgraphs():
                    body.owner, is_sorted = node, False
            node.order = order
            graph.add(node)
        try:
            graph.set_outputs([visible[info.name] for info in graph.output_infos])
        except KeyError as error:
            raise InputError(f"nothing defines the graph output {error}") from None
        for info in (*graph.output_infos, *proto.value_info):
            if (value := scope.get(info.name)) and value.declared is None and info.HasField("type"):
                value.declared = info
        if not is_sorted:
            graph.sort()

    def _define_outputs(
        self, proto: onnx.GraphProto | onnx.FunctionProto, scope: dict[str, Value]
    ) -> list[tuple[Node, onnx.NodeProto]]:
        """Define the constants of `proto` in `scope`, and create its other nodes without inputs and attributes."""
        nodes = []
        for source in proto.node:
            op, names = protos.format_op_name(_check_name(source.domain), _check_name(source.op_type)), source.output[:]
            if op == "Constant" and len(names) == 1 and names[0]:
                tensor = get_constant_tensor(
                    {_check_name(attr.name): self.decode_attribute(attr, {}) for attr in source.attribute}
                )
                if tensor is not None:
                    if source.doc_string or source.metadata_props:
                        tensor.metadata_source = source
                    _define_value(scope, names[0], tensor)
                    continue
            node = Node(op, [], {}, [_define_value(scope, name) if name else Value() for name in names])
            node.proto = source
            nodes.append((node, source))
        return nodes


def _define_value(scope: dict[str, Value], name: str, const: Tensor | None = None) -> Value:
    if name in scope:
        raise InputError(f"the value '{name}' is defined twice")
    if not name:
        raise InputError("an input has no name")
    value = scope[name] = Value(_check_name(name), const)
    return value


def _check_name(name: str) -> str:
    if type(name) is not str:  # protobuf returns bytes for invalid UTF-8
        raise InputError(f"the name {name!r} is not UTF-8")
    return name
