"""Turns a Model into a ModelProto."""

from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper

from onnxgraft.errors import GraftError
from onnxgraft.model import protos
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.io.annotations import Annotator
from onnxgraft.model.names import NameAssignment, NamePool
from onnxgraft.model.tensor import LARGE_TENSOR_BYTES, SparseTensor, Tensor

RULE_KEY = "onnxgraft.rule"
METADATA_IR = 10  # the first IR version with metadata on nodes and tensors, and value_info in functions
FALLBACK_OPSET = 13  # for an Identity in a model that has no standard operator

DeferredTensors = list[tuple[TensorProto, Tensor]]

_REBUILT = {"graph", "functions", "opset_import", "node", "input", "output", "value_info"}
_REBUILT |= {"initializer", "sparse_initializer"}
_INTEGERS = int | np.integer | np.bool_
_ATTRIBUTE_TYPES: list[tuple[Any, int, int]] = [
    (float | np.floating | _INTEGERS, AttributeProto.FLOAT, AttributeProto.FLOATS),
    (str, AttributeProto.STRING, AttributeProto.STRINGS),
    (Tensor, AttributeProto.TENSOR, AttributeProto.TENSORS),
    (Graph, AttributeProto.GRAPH, AttributeProto.GRAPHS),
]


def to_proto(model: Model) -> onnx.ModelProto:
    """The proto of `model`, with its weights inline."""
    proto, deferred_tensors = encode_model(model)
    for target, tensor in deferred_tensors:
        target.raw_data = bytes(tensor.to_raw_bytes())
    return proto


def compute_ir_version(model: Model) -> int:
    """At least 4, from which an initializer need not be listed as an input, and at least what the opsets need."""
    imports = [helper.make_opsetid(domain, version) for domain, version in model.opsets.items()]
    return max(4, model.ir_version, helper.find_min_ir_version_for(imports, ignore_unknown=True))


def encode_model(model: Model) -> tuple[onnx.ModelProto, DeferredTensors]:
    """The proto of `model` without the data of its large tensors, and the tensor protos that lack it."""
    model = model.original or model
    proto = onnx.ModelProto()
    protos.copy_fields(model.proto, proto, _REBUILT)
    imports = [helper.make_opsetid(domain, version) for domain, version in model.opsets.items()]
    proto.ir_version = compute_ir_version(model)
    if model.interface_changes:
        entry = next((entry for entry in proto.metadata_props if entry.key == protos.INTERFACE_KEY), None)
        (entry or proto.metadata_props.add(key=protos.INTERFACE_KEY)).value = " ".join(model.interface_changes)
    encoder = _Encoder(model, proto.ir_version)
    with protos.pause_gc():
        encoder.encode_main_graph(proto.graph)
        for function in model.functions:
            encoder.encode_function(function, proto.functions.add())
    if encoder.added_standard_op and "" not in model.opsets:
        imports.append(helper.make_opsetid("", FALLBACK_OPSET))
        proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for(imports[-1:]))
    for opset_import in (proto.opset_import, *(function.opset_import for function in proto.functions)):
        opset_import.extend(imports)
    proto.functions.extend(model.opaque_functions)
    return proto, encoder.deferred_tensors


def get_recorded_rule(node: onnx.NodeProto) -> str | None:
    """The FLAG/RULE that created `node`, from its metadata or, before `METADATA_IR`, its doc string."""
    rules = [entry.value for entry in node.metadata_props if entry.key == RULE_KEY]
    lines = protos.decode_text(node.doc_string).splitlines()
    rules += [line.removeprefix(f"{RULE_KEY}:").strip() for line in lines if line.startswith(f"{RULE_KEY}:")]
    return next(iter(rules), None)


class _Encoder:
    names: NameAssignment  # these are reset for the main graph and for each function
    node_names: NamePool
    name_keeping_nodes: set[Node]  # the nodes that keep the name they were read with
    in_function: bool

    def __init__(self, model: Model, ir_version: int) -> None:
        self.model = model
        self.has_metadata = ir_version >= METADATA_IR
        self.deferred_tensors: DeferredTensors = []
        self.added_standard_op = False
        self.annotator = Annotator(model)

    def encode_main_graph(self, out: onnx.GraphProto) -> None:
        graph, source = self.model.graph, self.model.proto.graph
        preserved_names = protos.collect_training_names(self.model.proto) | protos.collect_annotated_names(
            source.quantization_annotation
        )
        self._assign_names(graph, preserved_names)
        self._encode_graph(graph, out, unlisted=preserved_names - {info.name for info in source.output})

    def encode_function(self, graph: Graph, out: onnx.FunctionProto) -> None:
        self._assign_names(graph, set())
        if graph.proto is not None:
            protos.copy_fields(graph.proto, out, _REBUILT)
        out.input.extend(self.names.values[value] for value in graph.inputs)
        out.output.extend(self.names.outputs[graph])
        self._encode_contents(graph, out)
        for value in dict.fromkeys((*graph.inputs, *graph.outputs)):
            if value.declared is not None and value.declared.name == self.names.values.get(value):
                out.value_info.append(value.declared)
        if not self.has_metadata:
            out.ClearField("value_info")

    def _assign_names(self, top: Graph, reserved: set[str]) -> None:
        self.in_function = top is not self.model.graph
        self.names = NameAssignment(top, reserved, self._can_omit_output)
        self.node_names = NamePool()
        self.name_keeping_nodes = {
            node
            for graph in self.names.outputs
            for node in graph.nodes
            if node.proto is not None and (not (name := node.proto.name) or self.node_names.try_reserve(name))
        }

    def _encode_graph(self, graph: Graph, out: onnx.GraphProto, unlisted: set[str] | None = None) -> None:
        values = self.names.values
        if graph.proto is not None:
            protos.copy_fields(graph.proto, out, _REBUILT)
        out.name = out.name or "graph"
        for value in graph.inputs:
            if value.declared is None:
                self.annotator.annotate(value, values[value], out.input.add())
            else:
                _copy_as(value.declared, values[value], out.input.add())
        for value, tensor in graph.defaults.items():
            if isinstance(tensor, SparseTensor):
                out.sparse_initializer.append(tensor.proto)
                out.sparse_initializer[-1].values.name = values[value]
            else:
                self._encode_tensor(tensor, out.initializer.add(name=values[value]))
        self._encode_contents(graph, out)
        inputs = set(graph.inputs)
        for value in graph.defaults:
            if value.declared is not None and value not in inputs and not value.exported:
                _copy_as(value.declared, values[value], out.value_info.add())
        for info, name in zip(graph.output_infos, self.names.outputs[graph], strict=True):
            if not unlisted or name not in unlisted:
                _copy_as(info, name, out.output.add())
            elif info.HasField("type"):
                _copy_as(info, name, out.value_info.add())

    def _encode_contents(self, graph: Graph, out: onnx.GraphProto | onnx.FunctionProto) -> None:
        """Write the constants, nodes and value_info."""
        values, constants = self.names.values, self.names.constants[graph]
        outer_copies = {value: values[value] for value in constants if value in values}
        values.update(constants.items())
        for value, name in constants.items():
            self._encode_constant(value, name, out)
        output_names = set(self.names.outputs[graph])
        try:
            for node in graph.nodes:
                self._encode_node(node, out.node.add())
                for value in node.outputs:
                    if self.annotator.is_annotated(value) and (name := values[value]) and name not in output_names:
                        self.annotator.annotate(value, name, out.value_info.add())
            for name, value in dict(zip(self.names.outputs[graph], graph.outputs, strict=True)).items():
                if values[value] != name:
                    self._add_identity(values[value], name, out)
        except KeyError as error:
            raise GraftError(f"the graph reads {error}, which nothing defines any more") from None
        values.update(outer_copies.items())

    def _encode_constant(self, value: Value, name: str, out: onnx.GraphProto | onnx.FunctionProto) -> None:
        assert value.const is not None
        if isinstance(out, onnx.FunctionProto) or self.in_function:
            self.added_standard_op = True
            node = out.node.add(op_type="Constant", output=[name])
            self._encode_tensor(value.const, node.attribute.add(name="value", type=AttributeProto.TENSOR).t)
        else:
            self._encode_tensor(value.const, out.initializer.add(name=name))
        if value.declared is not None and (value.declared.doc_string or value.declared.metadata_props):
            self.annotator.annotate(value, name, out.value_info.add())

    def _add_identity(self, source: str, name: str, out: onnx.GraphProto | onnx.FunctionProto) -> None:
        self.added_standard_op = True
        out.node.add(
            op_type="Identity", input=[source], output=[name], name=self.node_names.make_unique(f"{name}/Identity")
        )

    def _encode_node(self, node: Node, out: onnx.NodeProto) -> None:
        values, source = self.names.values, node.proto
        inputs, outputs = [values[value] for value in node.inputs], [values[value] for value in node.outputs]
        if source is not None:
            out.CopyFrom(source)
            del out.input[:], out.output[:], out.attribute[:]
        elif schema := self._find_schema(node):  # some kernels count their arguments
            for names, min_count in (inputs, schema.min_input), (outputs, schema.min_output):
                while len(names) > min_count and not names[-1]:
                    names.pop()
        if source is None or source.op_type != node.op or source.domain:
            domain, op_type = protos.get_domain_and_type(node)
            if (domain, op_type) != (out.domain, out.op_type):
                out.op_type = op_type
                out.ClearField("overload")
                out.ClearField("domain")
                if domain:
                    out.domain = domain
        out.input.extend(inputs)
        out.output.extend(outputs)
        if node not in self.name_keeping_nodes:
            # Not "_": ONNX Runtime's quantiser names its nodes VALUE_ReduceMax, VALUE_QuantizeLinear and so on.
            out.name = self.node_names.make_unique(f"{next(filter(None, outputs), 'node')}/{out.op_type}")
        if node.attrs:
            original_attrs = {attr.name: attr for attr in source.attribute} if source is not None else {}
            for name, value in node.attrs.items():
                self._encode_attribute(node, name, value, original_attrs.get(name), out.attribute.add())
        if node.rule:
            self._record_rule(node.rule, out)

    def _record_rule(self, rule: str, out: onnx.NodeProto) -> None:
        if self.has_metadata:
            existing_entry = next((entry for entry in out.metadata_props if entry.key == RULE_KEY), None)
            (existing_entry or out.metadata_props.add(key=RULE_KEY)).value = rule
        else:
            other_lines = [
                line for line in protos.decode_text(out.doc_string).splitlines() if not line.startswith(f"{RULE_KEY}:")
            ]
            out.doc_string = "\n".join([*other_lines, f"{RULE_KEY}: {rule}"])

    def _encode_attribute(
        self, node: Node, name: str, value: Any, original: AttributeProto | None, out: AttributeProto
    ) -> None:
        if isinstance(value, AttributeProto):
            out.CopyFrom(value)
            out.name = name
            return
        if original is not None and original.doc_string:
            out.doc_string = protos.decode_text(original.doc_string)
        out.name = name
        out.type = attribute_type = self._infer_attribute_type(node, name, value, original)
        match attribute_type:
            case AttributeProto.INT:
                out.i = int(value)
            case AttributeProto.FLOAT:
                out.f = value
            case AttributeProto.INTS:
                out.ints.extend(map(int, value))
            case AttributeProto.FLOATS:
                out.floats.extend(value)
            case AttributeProto.STRING:
                out.s = value.encode()
            case AttributeProto.STRINGS:
                out.strings.extend(element.encode() for element in value)
            case AttributeProto.TENSOR:
                self._encode_tensor(value, out.t)
            case AttributeProto.GRAPH:
                self._encode_graph(value, out.g)
            case AttributeProto.TENSORS:
                for tensor in value:
                    self._encode_tensor(tensor, out.tensors.add())
            case AttributeProto.GRAPHS:
                for body in value:
                    self._encode_graph(body, out.graphs.add())

    def _infer_attribute_type(self, node: Node, name: str, value: Any, original: AttributeProto | None) -> Any:
        is_list = isinstance(value, tuple)
        elements = value if is_list else (value,)
        if all(
            isinstance(element, _INTEGERS) for element in elements
        ):  # these may stand for floats, or be an empty list
            if original is not None:
                declared: int = original.type
            elif (schema := self._find_schema(node)) and (formal := schema.attributes.get(name)):
                declared = formal.type.value  # type: ignore[attr-defined]
            else:
                declared = AttributeProto.UNDEFINED
            if declared == (AttributeProto.FLOATS if is_list else AttributeProto.FLOAT) or (declared and not elements):
                return declared
            return AttributeProto.INTS if is_list else AttributeProto.INT
        for python_type, scalar_type, list_type in _ATTRIBUTE_TYPES:
            if isinstance(elements[0], python_type):
                return list_type if is_list else scalar_type
        raise GraftError(f"attribute '{name}' of a {node.op} node cannot be {value!r}")

    def _encode_tensor(self, tensor: Tensor, out: TensorProto) -> None:
        out.data_type = tensor.dtype
        out.dims.extend(tensor.shape)
        if (notes := tensor.metadata_source) is not None:
            if notes.doc_string:
                out.doc_string = protos.decode_text(notes.doc_string)
            out.metadata_props.extend(notes.metadata_props)
        if tensor.dtype == TensorProto.STRING:
            out.string_data.extend(tensor.encode_strings())
        elif tensor.raw_byte_count < LARGE_TENSOR_BYTES:
            out.raw_data = bytes(tensor.to_raw_bytes())
        else:
            self.deferred_tensors.append((out, tensor))

    def _find_schema(self, node: Node) -> onnx.defs.OpSchema | None:
        domain, op_type = protos.get_domain_and_type(node)
        return protos.find_schema(domain, op_type, self.model.opsets.get(domain, 1))

    def _can_omit_output(self, node: Node, index: int) -> bool:
        if node.proto is not None and node.proto.output[index : index + 1] == [""]:
            return True
        schema = self._find_schema(node)
        formals = schema.outputs if schema else []
        return index < len(formals) and formals[index].option == onnx.defs.OpSchema.FormalParameterOption.Optional


def _copy_as(info: onnx.ValueInfoProto, name: str, out: onnx.ValueInfoProto) -> None:
    out.CopyFrom(info)
    out.name = name
